"""Records of the runs that have not published: running, failed and cancelled ones."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from dsemiboost.errors import StoreError
from dsemiboost.progress import logger
from dsemiboost.storage import Location
from dsemiboost.storage.lock import LOCK_DIRECTORY, LockLostError, is_lock_active

# Hidden, because the output directory may also be the data directory.
ATTEMPTS_DIRECTORY = ".dsemiboost-attempts"
_KILLED_REASON = "Its process was killed, or lost its lock."


class RunListing(NamedTuple):
    """One line of `dsemiboost runs`."""

    run_id: str
    state: str
    reason: str


def list_attempts(output: Location) -> list[RunListing]:
    """Return the recorded runs, oldest first."""
    attempts = []
    for file in (output / ATTEMPTS_DIRECTORY).list_children():
        with suppress(FileNotFoundError):  # The run has just published.
            record = file.read_json()
            state, reason = record["state"], record["reason"]
            if state == "running" and not is_lock_active(output / LOCK_DIRECTORY / record["lock"]):
                state, reason = "failed", _KILLED_REASON
            attempts.append(RunListing(file.name.removesuffix(".json"), state, reason))
    return attempts


@contextmanager
def record_attempt(
    lock_file: Location, run_id: str, keep_count: int, describe: Callable[[BaseException], str]
) -> Iterator[None]:
    """Record the run as running, and then its failure. On success the record is deleted.

    Parameters
    ----------
    lock_file : Location
        The lock that the run holds on its output directory.
    run_id : str
    keep_count : int
        The number of earlier records to keep.
    describe : callable
        Returns the message for an exception, without credentials.
    """
    directory = lock_file.parent.parent / ATTEMPTS_DIRECTORY
    file = directory / f"{run_id}.json"
    file.write_json({"state": "running", "reason": "", "lock": lock_file.name})
    try:
        with suppress(StoreError):  # Pruning the runs reports denied deletes.
            for expired in directory.list_children()[: -keep_count - 1]:
                expired.remove_path()
        yield
    except LockLostError:
        raise
    except BaseException as error:
        state = "cancelled" if isinstance(error, KeyboardInterrupt) else "failed"
        with suppress(StoreError):  # Without its lock, the run is listed as failed anyway.
            file.write_json({"state": state, "reason": describe(error)})
        raise
    try:
        file.remove_path()
    except StoreError as error:
        logger.warning("A run's record was not deleted. %s", error)
    directory.remove_if_empty()
