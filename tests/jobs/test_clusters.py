import errno
import os
import re
import signal
import socket
import subprocess
import sys

import dask
import pandas as pd
import psutil
import pytest

from dsemiboost import progress
from dsemiboost.execution.session import Session
from dsemiboost.jobs import clusters
from dsemiboost.jobs.config import ClusterSettings
from tests.jobs.support import read_predictions, run_cli, run_successfully
from tests.processes import Cluster, ModuleProcess, wait_until


def test_workers_start_above_memory_limit(job, out, first_output, monkeypatch):
    check = ("check", job.with_name("rows.csv"), "--label", "kind", "--id", "key")
    assert "LocalCluster" not in run_successfully(*check).err
    monkeypatch.setattr(clusters, "MEMORY_LIMIT", 100_000)
    assert "LocalCluster" in run_successfully("run", job).err
    expected = read_predictions(first_output)
    pd.testing.assert_frame_equal(read_predictions(out), expected, check_exact=True)


def test_full_temporary_directory_exits_with_5(job, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("distributed.LocalCluster", raise_disk_full)
    result = run_cli("run", job, "--workers", 1)
    assert result.code == 5
    assert re.search("temporary directory .* No space left", result.err)


def test_local_cluster_listens_only_on_loopback():
    def get_listening_addresses():
        sockets = psutil.Process().net_connections()
        return {
            connection.laddr for connection in sockets if connection.status == psutil.CONN_LISTEN
        }

    before = get_listening_addresses()
    with clusters.connect_cluster(ClusterSettings(workers=1, options={"processes": False})):
        assert {address.ip for address in get_listening_addresses() - before} == {"127.0.0.1"}


def test_unreachable_scheduler_exits_with_4(job, out):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        for flags in (("--scheduler", address), ("--scheduler-file", job.with_name("absent"))):
            result = run_cli("run", job, *flags, "--timeout", 0.3)
            assert result.code == 4
            assert str(flags[1]) in result.err.splitlines()[-1]
    assert not out.exists()


def test_unresponsive_port_times_out():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        # A new interpreter, whose output includes any warning of its resource tracker.
        command = f"-m dsemiboost status x --scheduler {address} --timeout 0.2 --quiet".split()
        result = subprocess.run([sys.executable, *command], capture_output=True, timeout=60)
    assert result.returncode == 4
    [message] = result.stderr.decode().splitlines()
    assert address in message


def test_wait_for_workers_is_logged_and_times_out(job, monkeypatch):
    monkeypatch.setattr(progress, "HEARTBEAT_SECONDS", 0.2)
    local = ("--set", "cluster.class=distributed.LocalCluster", "--workers", 0)
    result = run_cli("run", job, *local, "--timeout", 1.5)
    assert result.code == 4
    for line in ("Waiting up to 1.5 s", "Starting at 0/1 after", "no worker for 1.5 s"):
        assert line in result.err


def test_worker_timeout_applies_outside_fit():
    settings = ClusterSettings(workers=1, options={"processes": False}, timeout=1)

    def submit_without_workers():
        with clusters.connect_cluster(settings) as client:
            client.cluster.scale(0)
            wait_until(lambda: not client.nthreads())
            Session(client).compute([dask.delayed(int)()])

    with pytest.raises(clusters.ClusterError, match="no worker for 1 s"):
        submit_without_workers()


def test_local_worker_restarts_after_sigkill():
    with clusters.connect_cluster(ClusterSettings(workers=1, timeout=60)) as client:
        first = client.submit(os.getpid, pure=False).result()
        os.kill(first, signal.SIGKILL)
        assert client.submit(os.getpid, pure=False).result() != first


def test_scheduler_loss_exits_with_4_and_one_message(pausing_job, pause, out, tmp_path_factory):
    log = pause.with_name("run.log")
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_worker()
        arguments = ("run", pausing_job, "--scheduler", cluster.address, "--quiet")
        command = ModuleProcess("dsemiboost", *arguments, log=log)
        wait_until(pause.with_name("paused").exists)
        cluster.scheduler.kill()
        assert command.wait() == 4
    lines = [line for line in log.read_text().splitlines() if "Waiting up to" not in line]
    assert lines[0].startswith("dsemiboost: ")
    assert "scheduler" in lines[0]
    assert not re.search("Traceback|ERROR", log.read_text())
    assert not (out / "current.json").exists()


def test_worker_without_access_to_output_is_named(job, cluster):
    result = run_cli("run", job, "--out", "memory://only-here", "--scheduler", cluster.address)
    assert result.code == 4
    assert "cannot see" in result.err
    assert "s3://" in result.err
