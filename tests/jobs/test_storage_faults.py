"""Jobs on an S3 server that fails, denies requests, or is taken over by another process."""

from threading import Lock

import pandas as pd
import pytest

from dsemiboost.jobs.publishing import OutputDirectory
from dsemiboost.storage import Location
from tests.jobs.support import (
    make_moons_table,
    read_files,
    read_index,
    run_cli,
    run_successfully,
    run_variant,
)
from tests.processes import ModuleProcess

ANY_SCORE = ("--set", "publish.tolerance=1")
# The second run believes that it is on another host, and that a lease lasts 0.2 s.
OTHER_HOST = """
import socket
from dsemiboost.cli import main
from dsemiboost.storage import lock
socket.gethostname, lock.LEASE_SECONDS = lambda: "other", 0.2
raise SystemExit(main())
"""


@pytest.fixture
def url(bucket):
    return f"s3://{bucket}/out"


@pytest.fixture
def uploaded_run_id(s3, bucket, first_output):
    """Upload the output of one run, without its store, and return the run's id."""
    for path, data in read_files(first_output).items():
        if not (key := path.relative_to(first_output.parent)).is_relative_to("out/store"):
            s3.client.put_object(Bucket=bucket, Key=str(key), Body=data)
    return read_index(first_output)["current"]


@pytest.fixture
def run_job(job, url, out, first_run):
    """Run a variant of the job with its output on S3, and with a filled local store."""
    flags = ("--out", url, "--store", out / "store")
    return lambda number, *more: run_variant(job, number, *flags, *more)


def test_run_that_lost_its_lock_publishes_and_deletes_nothing(
    s3, bucket, job, url, run_job, tmp_path, uploaded_run_id
):
    (tmp_path / "other_host.py").write_text(OTHER_HOST)
    keep_one, state, delay_lock = ("--set", "publish.keep_runs=1"), {}, Lock()

    def run_on_other_host():
        flags = ("--out", url, "--store", tmp_path / "other", "--set", "model.seed=2", *keep_one)
        log, env = tmp_path / "log", {"AWS_ACCESS_KEY_ID": "other-host"}
        other = ModuleProcess("other_host", "run", job, *flags, *ANY_SCORE, log=log, env=env)
        state["code"] = other.wait()
        state["keys"] = [key for key in s3.list_keys(bucket) if "lock" not in key]
        state["current"] = OutputDirectory(url).current_run_id

    def take_over_during_outage(request):
        """Fail the first run's heartbeats, and delay its index write until a second publishes."""
        if request.method != "PUT" or "other-host" in request.headers["Authorization"]:
            return False
        if request.path.endswith("current.json"):
            with delay_lock:  # The client may time out and retry.
                if not state:
                    run_on_other_host()
        return request.path.endswith(".heartbeat")

    with s3.inject_fault("InternalError", take_over_during_outage):
        result = run_job(1, *keep_one)
    assert state["code"] == 0, (tmp_path / "log").read_text()
    assert result.code == 5
    assert "published nothing" in result.err
    assert s3.list_keys(bucket) == state["keys"]
    output = OutputDirectory(url)
    assert output.current_run_id == state["current"]
    assert output.has_model(output.current_run_id)


def test_run_stops_when_its_lock_is_revoked(s3, url, run_job):
    def revoke_lock(request):
        if request.method == "PUT" and request.path.endswith("model.skops"):
            (Location(url) / ".dsemiboost-lock").remove_path()

    with s3.inject_fault(None, revoke_lock):
        result = run_job(0)
    assert result.code == 5
    assert "lost its lock" in result.err
    assert OutputDirectory(url).run_ids == []


def test_s3_errors_exit_with_5(s3, bucket, url, run_job, tmp_path, uploaded_run_id):
    data_url = f"s3://{bucket}/rows.csv"
    s3.client.upload_file(str(tmp_path / "rows.csv"), bucket, "rows.csv")
    for code, condition in (
        ("ExpiredToken", lambda request: "rows.csv" in request.path),
        ("InternalError", lambda request: "rows.csv" in request.path and request.method == "GET"),
        ("ExpiredToken", lambda request: f"{uploaded_run_id}/model.skops" in request.path),
        ("InternalError", lambda request: "draft" in request.path),
    ):
        with s3.inject_fault(code, condition):
            assert run_job(1, "--set", f"data.path={data_url}").code == 5
    assert OutputDirectory(url).run_ids == [uploaded_run_id]


def test_denied_deletes_are_reported_and_retried(s3, url, run_job, uploaded_run_id):
    keep_one = ("--set", "publish.keep_runs=1")
    with s3.inject_fault("AccessDenied", lambda request: request.method == "DELETE"):
        result = run_job(1, *keep_one)
    assert result.code == 0
    assert f"Run {uploaded_run_id} was not pruned. Cannot delete" in result.err
    assert run_job(2, *keep_one).code == 0
    assert len((Location(url) / "runs").list_children()) == 1
    assert (Location(url) / "current.json").read_json().keys() == {"current", "runs", "predictions"}


def test_predict_reads_literal_names_and_creates_no_bucket(s3, bucket, job, out, first_run):
    for name, row_count in (("p[1].csv", 30), ("p1.csv", 40)):
        text = make_moons_table(row_count)[0].to_csv(index=False)
        s3.client.put_object(Bucket=bucket, Key=name, Body=text.encode())
    predict = ("predict", out, f"s3://{bucket}/p[1].csv", "--out")
    s3.client.put_object(Bucket=bucket, Key="empty/")
    with s3.inject_fault(
        "AccessDenied",
        lambda request: "/" not in request.path.strip("/") and request.method != "GET",
    ):
        run_successfully(
            *predict, f"s3://{bucket}/empty"
        )  # with no permission on the bucket itself
    assert len(pd.read_parquet(f"s3://{bucket}/empty/part-000000.parquet")) == 30

    result = run_cli(*predict, "s3://mistyped-bucket/out.csv")
    assert result.code == 5
    assert "bucket does not exist" in result.err
    assert "mistyped-bucket" not in str(s3.client.list_buckets())
