import time

import pytest

from dsemiboost.errors import StoreError
from dsemiboost.storage import Location, check_lock_held, hold_lock, lock
from dsemiboost.storage.lock import LockLostError


@pytest.fixture
def move_to_other_host(monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.5)
    return lambda: monkeypatch.setattr(lock, "_identify_host", lambda: {"host": "other"})


def test_lock_on_path_with_glob_characters_is_released(root):
    for _ in range(2):
        with hold_lock(root / "store[1]") as lock_file:
            check_lock_held(lock_file)
    assert root.list_files() == []


def test_holder_detects_revocation_after_outage(s3, bucket, move_to_other_host):
    directory = Location(f"s3://{bucket}/out")
    with hold_lock(directory) as first:
        move_to_other_host()
        heartbeat = first.name.replace("json", "heartbeat")
        with (
            s3.inject_fault("InternalError", lambda r: r.method == "PUT" and heartbeat in r.path),
            hold_lock(directory) as second,
        ):
            check_lock_held(second)
        time.sleep(0.2)  # The first holder's renewals succeed again.
        with pytest.raises(LockLostError):
            check_lock_held(first)
    assert s3.list_keys(bucket) == []


def test_renewal_resumes_after_short_outage(s3, bucket, move_to_other_host, monkeypatch):
    with hold_lock(Location(f"s3://{bucket}/out")) as lock_file:
        with s3.inject_fault("InternalError"):
            time.sleep(0.2)
        move_to_other_host()
        monkeypatch.setattr(lock, "LEASE_SECONDS", 5.0)
        with pytest.raises(StoreError, match="in use"), hold_lock(Location(f"s3://{bucket}/out")):
            pass
        check_lock_held(lock_file)


def test_lock_is_released_when_deletes_are_denied(s3, bucket, caplog):
    with s3.inject_fault("AccessDenied", lambda request: request.method == "DELETE"):
        for _ in range(2):
            with hold_lock(Location(f"s3://{bucket}/out")):
                pass
    assert "Cannot delete" in caplog.text


def test_failed_release_does_not_block_same_process(s3, bucket):
    directory = Location(f"s3://{bucket}/out")
    with hold_lock(directory):
        s3.intercept = lambda request: "InternalError"
    s3.intercept = None
    with hold_lock(directory) as lock_file:
        assert lock_file.parent.list_children() == [lock_file]
