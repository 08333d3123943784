"""A lease-based lock on a directory, for any file system.

Each contender writes a lock file and then lists the others, so two cannot both find none. A lock
file is written once, and the lease is renewed in a separate heartbeat file. A holder whose lock
file was revoked therefore cannot recreate it, and `check_lock_held` detects the loss.
"""

import random
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread
from typing import Any
from uuid import uuid4

import psutil

from dsemiboost.errors import StoreError
from dsemiboost.progress import logger
from dsemiboost.storage.faults import StorageIOError
from dsemiboost.storage.location import Location

LOCK_DIRECTORY = ".dsemiboost-lock"
LEASE_SECONDS = 30.0  # The lock of another host expires after this long without a heartbeat.
_MAX_ATTEMPTS = 3
_RELEASED = {"released": True}  # The content of a lock file that could not be deleted.

# This process's lock files whose release failed, and is being retried.
_pending_releases: set[Location] = set()


class LockLostError(StoreError):
    """The lock's lease expired, and another process revoked it."""


@contextmanager
def hold_lock(directory: Location, lock_directory: Location | None = None) -> Iterator[Location]:
    """Hold the lock on `directory`, or raise `StoreError` if a live process holds it.

    Parameters
    ----------
    directory : Location
        The directory to lock.
    lock_directory : Location, optional
        A directory used only for the lock files. The default is `.dsemiboost-lock` in `directory`.

    Yields
    ------
    Location
        The lock file. It has a unique name, and exists while the lock is held.
    """
    for _ in range(_MAX_ATTEMPTS):
        lock_file = (lock_directory or directory / LOCK_DIRECTORY) / f"{uuid4().hex}.json"
        with _register_lock(lock_file):
            holder = _find_other_holder(lock_file)
            if holder is None:
                lock_file.parent.remove_temporary_files()
                yield lock_file
                return
        time.sleep(random.uniform(0, 0.3))  # Random backoff after lock contention.
    assert holder is not None
    raise StoreError(
        f"{directory} is in use by process {holder['pid']} on {holder['host']}. "
        "Wait for that run to finish, or specify another directory."
    )


def check_lock_held(lock_file: Location) -> None:
    """Raise `LockLostError` if the lock was revoked. Call it before publishing or deleting."""
    if _read_if_exists(lock_file) in (None, _RELEASED):
        raise LockLostError(
            f"This run lost its lock {lock_file}, so it published and deleted nothing. Another run "
            f"revokes a lock that was not renewed for {LEASE_SECONDS:.0f} s."
        )


def is_lock_active(lock_file: Location) -> bool:
    """Return whether the lock may be held. One of another host counts until it is revoked."""
    holder = _read_if_exists(lock_file)
    if holder in (None, _RELEASED) or lock_file in _pending_releases:
        return False
    return not _identify_host().items() <= holder.items() or _is_process_running(holder)


@contextmanager
def _register_lock(file: Location) -> Iterator[None]:
    """Write the lock file, renew its lease in a thread, and release it on exit."""
    process, stop = psutil.Process(), Event()
    holder = {**_identify_host(), "pid": process.pid, "started": process.create_time()}

    def renew_lease() -> None:
        while not stop.wait(LEASE_SECONDS / 10):
            with suppress(StorageIOError):  # The next renewal may succeed.
                _locate_heartbeat(file).write_json({**holder, "renewed": time.time()})

    file.write_json(holder)
    renewer = Thread(target=renew_lease, name="dsemiboost-lock", daemon=True)
    renewer.start()
    try:
        yield
    finally:
        stop.set()
        renewer.join()
        try:
            _revoke_lock(file)
        except StorageIOError as error:
            logger.warning("The lock was not released. %s", error)
            _pending_releases.add(file)
            Thread(target=_retry_release, args=[file], daemon=True).start()


def _retry_release(file: Location) -> None:
    # A notebook or worker outlives the outage, and would block other processes on its host.
    while file in _pending_releases:
        time.sleep(LEASE_SECONDS / 3)
        with suppress(StorageIOError):
            _revoke_lock(file)


def _find_other_holder(own_file: Location) -> dict[str, Any] | None:
    """Return the holder of another live lock file, revoking the expired ones on the way."""
    # A heartbeat without its lock file is removed too.
    names = {f"{child.name.partition('.')[0]}.json" for child in own_file.parent.list_children()}
    for name in sorted(names - {own_file.name, ".json"}):
        file = own_file.parent / name
        holder = _read_if_exists(file)
        if holder == _RELEASED:
            continue
        if holder is not None and _is_holder_alive(file, holder):
            return holder
        _revoke_lock(file)
    return None


def _revoke_lock(file: Location) -> None:
    try:
        _locate_heartbeat(file).remove_path()
        file.remove_path()
    except StorageIOError as error:  # The credentials may allow writes but not deletes.
        file.write_json(_RELEASED)
        logger.warning("A lock file was released but not deleted. %s", error)
    _pending_releases.discard(file)


def _is_holder_alive(file: Location, holder: dict[str, Any]) -> bool:
    if file in _pending_releases:
        return False
    if _identify_host().items() <= holder.items():
        return _is_process_running(holder)
    # Polling for a change does not depend on synchronized clocks.
    logger.warning("Waiting up to %.0f s for a lock held on %s.", LEASE_SECONDS, holder["host"])
    heartbeat_file = _locate_heartbeat(file)
    heartbeat = _read_if_exists(heartbeat_file)
    deadline = time.monotonic() + LEASE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(LEASE_SECONDS / 30)
        if (content := _read_if_exists(file)) in (None, _RELEASED):
            return False
        # Version 0.1 renews the lock file itself.
        if content != holder or _read_if_exists(heartbeat_file) != heartbeat:
            return True
    return False


def _is_process_running(holder: dict[str, Any]) -> bool:
    try:
        process = psutil.Process(holder["pid"])
        is_same_process = process.create_time() == holder["started"]
        return is_same_process and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _identify_host() -> dict[str, Any]:
    # Containers can share a host name. The start time of the first process distinguishes them.
    return {"host": socket.gethostname(), "since": psutil.Process(psutil.pids()[0]).create_time()}


def _locate_heartbeat(file: Location) -> Location:
    return file.parent / file.name.replace(".json", ".heartbeat")


def _read_if_exists(file: Location) -> Any:
    with suppress(FileNotFoundError):
        return file.read_json()
    return None
