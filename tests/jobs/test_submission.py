import json
import signal

import pandas as pd
import pytest

from tests.clusters import start_local_cluster
from tests.jobs.support import (
    PAUSE_AT_ROUND,
    locate_current_run,
    read_predictions,
    read_summary,
    run_cli,
    run_successfully,
)
from tests.processes import Cluster, ModuleProcess, wait_until


def submit_job(job, cluster, *arguments):
    return run_successfully("submit", job, "--scheduler", cluster.address, *arguments).out.strip()


def get_status(run, cluster, *arguments):
    result = run_cli("status", run, "--scheduler", cluster.address, "--json", *arguments)
    assert result.out, result.err
    return json.loads(result.out)


def wait_for_pause(pause):
    pause.with_name("paused").unlink(missing_ok=True)
    wait_until(pause.with_name("paused").exists)


def assert_resumed(out, expected_predictions):
    assert read_summary(out)["fit"]["rounds_resumed"] >= PAUSE_AT_ROUND - 1
    pd.testing.assert_frame_equal(read_predictions(out), expected_predictions, check_exact=True)


def test_run_outlives_submitter_on_single_thread(
    pausing_job, pause, out, cluster, expected_predictions
):
    log = pause.with_name("submit.log")
    arguments = ("submit", pausing_job, "--scheduler", cluster.address, "--quiet")
    assert ModuleProcess("dsemiboost", *arguments, log=log).wait() == 0
    run = log.read_text().strip()
    wait_for_pause(pause)
    running = get_status(run, cluster)
    assert (running["state"], running["step"][0]) == ("running", "Rounds")
    # The only thread is busy, and submitting does not wait for it.
    queued = submit_job(
        pausing_job, cluster, "--out", out.with_name("other"), "--set", "data.id=absent"
    )

    pause.unlink()
    result = run_successfully("status", run, "--scheduler-file", cluster.file, "--wait")
    assert result.out.startswith(f"{run} finished\nPublished")
    assert locate_current_run(out).name == run
    assert get_status(queued, cluster, "--wait")["exit_code"] == 2
    pd.testing.assert_frame_equal(read_predictions(out), expected_predictions, check_exact=True)


def test_submit_rejects_version_mismatch(job, cluster, monkeypatch):
    monkeypatch.setattr("dsemiboost.execution.preflight.__version__", "0.0.0")
    result = run_cli("submit", job, "--scheduler", cluster.address)
    assert result.code == 4
    assert "Install 0.0.0 there" in result.err


def test_status_reports_error_and_exit_code(job, cluster):
    run = submit_job(job, cluster, "--set", "data.label=absent")
    result = run_cli("status", run, "--scheduler", cluster.address, "--wait")
    assert result.code == 2
    assert result.out.startswith(f"{run} failed")
    assert "absent" in result.out
    assert "knows no run" in run_cli("status", "other", "--scheduler", cluster.address).err


def test_cancelled_run_resumes_on_resubmission(
    pausing_job, pause, out, cluster, expected_predictions
):
    run = submit_job(pausing_job, cluster)
    wait_for_pause(pause)
    log = pause.with_name("cancel.log")
    cancelling = ModuleProcess("dsemiboost", "cancel", run, "--scheduler", cluster.address, log=log)
    wait_until(lambda: "The run stops" in log.read_text())
    pause.unlink()
    assert cancelling.wait() == 0
    assert f"{run} cancelled" in log.read_text()
    assert get_status(run, cluster)["exit_code"] == 130
    assert not (out / "current.json").exists()
    assert get_status(submit_job(pausing_job, cluster), cluster, "--wait")["exit_code"] == 0
    assert_resumed(out, expected_predictions)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_run_restarts_when_driving_worker_dies(
    pausing_job, pause, out, expected_predictions, tmp_path_factory, signal_number
):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        worker = cluster.add_worker()
        run = submit_job(pausing_job, cluster)
        wait_for_pause(pause)
        worker.send_signal(signal_number)
        wait_until(lambda: get_status(run, cluster)["state"] == "waiting")
        pause.unlink()
        cluster.add_worker()
        ended = get_status(run, cluster, "--wait")
    assert (ended["state"], ended["attempts"]) == ("finished", 2), ended["message"]
    assert_resumed(out, expected_predictions)


def test_resubmission_resumes_after_scheduler_restart(
    pausing_job, pause, out, cluster, expected_predictions, tmp_path_factory
):
    with Cluster(tmp_path_factory.mktemp("first_cluster")) as first_cluster:
        worker = first_cluster.add_worker()
        run = submit_job(pausing_job, first_cluster)
        wait_for_pause(pause)
        first_cluster.scheduler.kill()
        pause.unlink()
        worker.wait(60)  # a worker ends with its scheduler
    assert "submit the job again" in run_cli("status", run, "--scheduler", cluster.address).err
    assert get_status(submit_job(pausing_job, cluster), cluster, "--wait")["exit_code"] == 0
    assert_resumed(out, expected_predictions)


def test_status_reports_failed_driver_task(job, monkeypatch):
    monkeypatch.setattr("dsemiboost.jobs.submission._drive_run", lambda *_: 1 / 0)
    with start_local_cluster(0, processes=False) as cluster:
        scheduler = ("--scheduler", cluster.scheduler_address)
        run = run_successfully("submit", job, *scheduler).out.strip()
        assert run_successfully("status", run, *scheduler).out == f"{run} waiting\n"
        assert run_successfully("status", *scheduler).out == f"{run} waiting\n"
        cluster.scale(1)
        result = run_cli("status", run, *scheduler, "--wait")
        [listed] = json.loads(run_successfully("status", *scheduler, "--json").out)
    assert (listed["run"], listed["state"]) == (run, "failed")
    assert result.code == 4
    assert "task failed" in result.out
