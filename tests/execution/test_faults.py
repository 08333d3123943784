import gc
import os
import signal
import sys
from importlib import import_module
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_info, threadpool_limits

from dsemiboost.errors import ClusterError, InputError
from dsemiboost.execution import watchdog
from tests.clusters import list_remaining_keys, start_local_cluster
from tests.problems import assert_same_model, make_classifier, make_problem
from tests.processes import Cluster

pytestmark = pytest.mark.usefixtures("small_blocks")
X, y, _ = make_problem()


class CrashingLearner(LogisticRegression):
    """Kills its worker in the middle of a round's fit, if the trigger file exists."""

    def fit(self, X, y):
        trigger = Path(dask.config.get("test.trigger", "/nonexistent"))
        if len(y) > 100 and trigger.exists():
            trigger.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().fit(X, y)


class ThreadRecordingLearner(LogisticRegression):
    def fit(self, X, y):
        self.threads_ = {pool["num_threads"] for pool in threadpool_info()}
        return super().fit(X, y)


def test_worker_loss_in_any_phase_gives_same_model(tmp_path):
    trigger = tmp_path / "trigger"
    kill_points = {("Cells", 9), ("Neighbors", 4), ("Rounds", 1)}

    def kill_worker(step):
        if step[:2] in kill_points:
            kill_points.remove(step[:2])
            client.wait_for_workers(1)
            held = client.has_what()
            busiest = max(held, key=lambda worker: len(held[worker]))
            for pid in client.run(os.getpid, workers=[busiest]).values():
                os.kill(pid, signal.SIGKILL)
        if step[:2] == ("Rounds", 2):
            trigger.touch()

    expected = make_classifier(estimator=CrashingLearner()).fit(X, y)
    with (
        dask.config.set({"test.trigger": str(trigger)}),
        start_local_cluster(2) as cluster,
        Client(cluster) as client,
    ):
        model = make_classifier(estimator=CrashingLearner(), store=tmp_path / "store").fit(
            X, y, progress=kill_worker
        )
    assert not kill_points
    assert not trigger.exists()
    assert_same_model(model, expected, X)


@pytest.mark.parametrize("method", ["auto", "paper"])
def test_fit_releases_keys_without_garbage_collection(client, method):
    gc.collect()
    gc.disable()
    try:
        model = make_classifier(method=method).fit(da.from_array(X, 90), y)
        assert list_remaining_keys(client) == []
    finally:
        gc.enable()
    np.testing.assert_array_equal(
        model.transduction_.compute(), np.where(y < 0, model.predict(X), y)
    )


def test_worker_memory_is_stable_over_repeated_fits():
    def count_objects():
        gc.collect()
        return sys.getallocatedblocks()

    held = []
    with (
        dask.config.set({"distributed.worker.profile.enabled": False}),
        dask.config.set({"distributed.admin.low-level-log-length": 10}),  # so that logs fill early
        dask.config.set({"distributed.admin.system-monitor.log-length": 10}),
        start_local_cluster(1, memory_limit="1GB") as cluster,
        Client(cluster) as client,
    ):
        for _ in range(5):
            model = make_classifier(n_rounds=30, learning_rate=0.05).fit(X[:150], y[:150])
            assert len(model.estimators_) == 30
            assert list_remaining_keys(client) == []
            held += client.run(count_objects).values()
    assert held[-1] < 1.015 * held[1]  # Dask caches the names of the last 100,000 keys


def test_tasks_have_dashboard_names(client, tmp_path):
    make_classifier(store=tmp_path).fit(*make_problem(2_500)[:2])
    names = client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.task_prefixes))
    assert "semiboost_search" in names
    assert "semiboost_contract" in names  # after a hyphen, Dask would take the word for a hash


def test_interrupt_releases_keys_while_traceback_exists(client):
    def interrupt(step):
        if step[:2] == ("Rounds", 1):
            raise KeyboardInterrupt

    gc.collect()
    with pytest.raises(KeyboardInterrupt) as kept:
        make_classifier().fit(X, y, progress=interrupt)
    assert list_remaining_keys(client) == []
    assert kept.tb is not None


def test_task_error_releases_keys_whether_the_fit_recovers_or_fails(client):
    frame = pd.DataFrame(X).add_prefix("x").assign(color=np.where(X[:, 0] > 0, "red", "blue"))
    assert make_classifier(n_rounds=1).fit(frame, y).diagnostics_["encoded"]
    gc.collect()
    assert list_remaining_keys(client) == []
    with pytest.raises(InputError, match="NaN") as kept:
        make_classifier().fit(np.where(X > 0, X, np.nan), y)
    assert isinstance(kept.value.__cause__, ValueError)
    assert list_remaining_keys(client) == []


def test_missing_learner_module_is_named_before_work(client, tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text(
        "from sklearn.linear_model import LogisticRegression\nclass Mine(LogisticRegression): pass"
    )
    monkeypatch.syspath_prepend(tmp_path)
    learner, steps = import_module("only_here").Mine(), []
    with pytest.raises(ClusterError, match=r"Worker .* cannot load the learner .*only_here"):
        make_classifier(estimator=learner).fit(X, y, progress=steps.append)
    assert steps == []


def test_worker_without_package_is_named(client):
    def hide_package():
        import dsemiboost.classifier

        dsemiboost.kept, sys.modules["dsemiboost.classifier"] = dsemiboost.classifier, None

    client.run(hide_package)
    try:
        with pytest.raises(ClusterError, match=r"Worker .* cannot import dsemiboost"):
            make_classifier().fit(X, y)
    finally:
        client.run(
            lambda: sys.modules.update({"dsemiboost.classifier": sys.modules["dsemiboost"].kept})
        )


def test_store_invisible_to_workers_is_named(client):
    with pytest.raises(ClusterError, match=r"cannot see .*only-in-the-driver"):
        make_classifier(store="memory://only-in-the-driver").fit(X, y)


def test_empty_cluster_times_out_unless_adaptive(caplog):
    with start_local_cluster(0) as cluster, Client(cluster):
        with (
            dask.config.set({"dsemiboost.worker-timeout": "0.5s"}),
            pytest.raises(ClusterError, match=r"no worker for 0\.5 s"),
        ):
            make_classifier().fit(X, y)
        assert "Waiting" in caplog.text
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=50)
        model = make_classifier().fit(X, y)
    assert_same_model(model, make_classifier().fit(X, y), X)


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGTERM])
def test_lost_scheduler_is_named(tmp_path, stop_signal):
    def stop_scheduler(step):
        if step[:2] == ("Rounds", 1):
            cluster.scheduler.send_signal(stop_signal)
            cluster.scheduler.wait()

    with Cluster(tmp_path) as cluster, Client(cluster.address, timeout=3):
        cluster.add_worker()
        with pytest.raises(ClusterError, match="scheduler went away"):
            make_classifier().fit(X, y, progress=stop_scheduler)


def test_tasks_use_one_thread_and_restore_settings():
    with start_local_cluster(1, processes=False, threads_per_worker=2) as cluster, Client(cluster):
        make_classifier(n_rounds=1).fit(X, y)  # loads every library
        with threadpool_limits(2):
            before = threadpool_info(), dict(os.environ), repr(dask.config.config)
            model = make_classifier(estimator=ThreadRecordingLearner()).fit(X, y)
            assert (threadpool_info(), dict(os.environ), repr(dask.config.config)) == before
    assert [member.threads_ for member in model.estimators_] == [{1}] * 3


def test_fit_inside_task_does_not_deadlock():
    with start_local_cluster(1, processes=False) as cluster, Client(cluster) as client:
        lazy = client.submit(lambda: make_classifier().fit(da.from_array(X, 200), y)).result(60)
        eager = client.submit(lambda: make_classifier().fit(X, y)).result(60)
    assert_same_model(lazy, eager, X)


def test_frozen_worker_is_named_and_fit_continues(monkeypatch, caplog):
    def freeze_worker(step):
        if step[:2] == ("Rounds", 1):
            os.kill(pid, signal.SIGSTOP)

    monkeypatch.setattr(watchdog, "HEARTBEAT_WARNING", 3.0)
    with start_local_cluster(2) as cluster, Client(cluster) as client:
        make_classifier(n_rounds=1).fit(X, y)  # imports hold up heartbeats too
        address, pid = client.run(os.getpid).popitem()
        try:
            with dask.config.set({"dsemiboost.worker-timeout": "4s"}):
                model = make_classifier().fit(X, y, progress=freeze_worker)
        finally:
            os.kill(pid, signal.SIGKILL)
    assert f"Worker {address} is unresponsive" in caplog.text
    assert_same_model(model, make_classifier().fit(X, y), X)


def test_worker_without_scratch_directory_is_named(client):
    address, worker = client.scheduler_info()["workers"].popitem()
    directory = Path(worker["local_directory"])
    moved = directory.rename(directory.with_name("moved"))
    try:
        with pytest.raises(ClusterError, match=f"Worker {address} cannot write to its local dir"):
            make_classifier().fit(X, y)
    finally:
        moved.rename(directory)
