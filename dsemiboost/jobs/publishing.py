"""The output directory: one directory for each run, and an index that names the current run.

A run writes its files, then its summary, and then replaces the index with a conditional write.
Readers therefore find either the previous run or the new one, complete. A directory that has a
summary is deleted only after the index has marked it as expired, so neither a restored run nor
the run of a process that has just lost its lock is ever removed as unfinished.
"""

import bisect
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any
from uuid import uuid4

from dsemiboost.errors import ClusterError, InputError, StoreError
from dsemiboost.jobs.attempts import ATTEMPTS_DIRECTORY, RunListing, list_attempts
from dsemiboost.jobs.summary import RunSummary
from dsemiboost.progress import logger
from dsemiboost.storage import Location, StorageIOError, check_lock_held, hold_lock
from dsemiboost.storage.lock import LOCK_DIRECTORY, LockLostError
from dsemiboost.storage.markers import MARKER_FILE, claim_directory

OUTPUT_FORMAT = 1
INDEX_FILE = "current.json"
MODEL_FILE, SCHEMA_FILE = "model.skops", "schema.json"
SUMMARY_FILE, REPORT_FILE = "summary.json", "report.html"
_RUN_FILES = (MODEL_FILE, SCHEMA_FILE, SUMMARY_FILE, REPORT_FILE)
_PREDICTIONS_PATTERN = re.compile(
    r"(current-)?predictions\.(parquet|csv)|\.(current-)?predictions\..*"
)
_RUN_ID_PATTERN = re.compile(r"\d{8}T\d{6}Z-[0-9a-f]{6}")
_STORE_ENTRY_GLOB = "store/*/" + "[0-9a-f]" * 32


def generate_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{uuid4().hex[:6]}"


class OutputDirectory:
    """The runs in one output directory. Reading needs no lock, and changes need `hold_lock`.

    Attributes
    ----------
    current_run_id : str or None
        The run that the index names. None until a run is promoted, and if the index is lost.
    run_ids : list of str
        The published runs, oldest first.
    predictions_path : str or None
        The current model's predictions for the latest table, relative to the directory.
    """

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None = None) -> None:
        self._url = url.rstrip("/")
        self.storage_options = dict(storage_options or {})
        self.location = Location(url, storage_options)
        self.marker_file = self.location / MARKER_FILE.format(kind="output")
        self._lock_file: Location | None = None
        self._read_index()

    # Reading

    def locate_run(self, run_id: str) -> Location:
        return self.location / "runs" / run_id

    def get_url(self, run_id: str, file_name: str) -> str:
        return f"{self._url}/runs/{run_id}/{file_name}"

    def has_files(self, run_id: str, *file_names: str) -> bool:
        """Return whether the run still has these files. Users may move or delete them."""
        return _list_names(self.locate_run(run_id)) >= set(file_names)

    def has_model(self, run_id: str | None) -> bool:
        return run_id is not None and self.has_files(run_id, MODEL_FILE, SCHEMA_FILE)

    def read_summary(self, run_id: str) -> RunSummary | None:
        """Return the run's summary, or None if it was deleted or is damaged."""
        file = self.locate_run(run_id) / SUMMARY_FILE
        try:
            return RunSummary.from_dict(file.read_json())
        except FileNotFoundError:
            return None
        except StorageIOError:
            raise
        except StoreError, TypeError:
            logger.warning("%s is damaged, and is ignored.", file)
            return None

    def require_runs(self) -> list[str]:
        """Return `run_ids`, or raise `InputError` if there is none."""
        if not self.run_ids:
            raise InputError(
                f"{self.location} contains no published model. "
                "Specify the output directory of `dsemiboost fit` or `run`."
            )
        return self.run_ids

    def resolve_run_id(self, run_id: str | None = None) -> str:
        """Return `run_id` if that run is published or restored. The default is the current run."""
        run_ids, run_id = self.require_runs(), run_id or self.current_run_id
        if run_id is None:
            raise InputError(
                f"{self.location} has no current run. Make one of {', '.join(run_ids)} current "
                "with `dsemiboost accept --run`."
            )
        if run_id not in run_ids and run_id not in self._list_complete_runs():
            raise InputError(f"{self.location} has no run {run_id!r}. It has {', '.join(run_ids)}.")
        return run_id

    def list_runs(self) -> list[RunListing]:
        """Return every run that the directory knows of, published or not, oldest first."""
        listings = {attempt.run_id: attempt for attempt in list_attempts(self.location)}
        unlisted = set(self._list_complete_runs()).difference(listings, self._expired_run_ids)
        for run_id in [*self.run_ids, *unlisted.difference(self.run_ids)]:
            state, reason = "incomplete", "Its model or summary was deleted."
            if self.has_model(run_id) and (summary := self.read_summary(run_id)):
                state = "promoted" if summary.is_promoted else "not promoted"
                state, reason = state if run_id in self.run_ids else "restored", summary.reason
            state = "current" if run_id == self.current_run_id else state
            listings.pop(run_id, None)
            listings[run_id] = RunListing(run_id, state, reason)
        if not listings:
            self.require_runs()
        # By start time only: the stable sort keeps the index's order within one second.
        return sorted(listings.values(), key=lambda listing: listing.run_id.partition("-")[0])

    # Writing

    @contextmanager
    def hold_lock(self) -> Iterator[Location]:
        """Claim and lock the directory. If the first job is refused, remove what it created."""
        existed, initial_names = self.location.exists(), _list_names(self.location)
        self._claim_directory()
        is_removed = False
        try:
            with hold_lock(self.location) as self._lock_file:
                self.location.remove_temporary_files()
                self._read_index()
                try:
                    yield self._lock_file
                except (InputError, ClusterError) as error:
                    is_removed = self._remove_unused_output(error, initial_names)
                    raise
        finally:
            self._lock_file = None
            if is_removed:
                (self.location / LOCK_DIRECTORY).remove_if_empty()
            if is_removed and not existed:
                self.location.remove_if_empty()

    def check_lock(self) -> None:
        """Raise `LockLostError` if another process has revoked this one's lock."""
        assert self._lock_file is not None
        check_lock_held(self._lock_file)

    def restore_lost_index(self) -> None:
        """If the index is missing, make the last promoted run current."""
        if self.current_run_id is None and (run_id := self._find_last_promoted(self.run_ids)):
            logger.warning(
                "%s was missing. Run %s, the last promoted, is current.", INDEX_FILE, run_id
            )
            self._write_index(run_id, self.run_ids, self._find_predictions(run_id))

    @contextmanager
    def stage_run(self, run_id: str) -> Iterator[Location]:
        """Yield the run's directory, and delete its files unless the block publishes it."""
        self._prune_runs()
        try:
            yield self.locate_run(run_id)
        finally:
            try:
                self._read_index()  # A write can take effect and still report an error.
                # A remote index write that timed out can still take effect, so keep its run.
                self._prune_runs(run_id if self.location.is_local else None)
            except LockLostError:
                pass  # The new lock holder prunes.
            except StoreError as error:
                logger.warning("Runs were not pruned. %s", error)

    def publish_run(self, summary: RunSummary, keep_count: int) -> None:
        """Add the run to the index, and expire all but the current and last `keep_count` runs."""
        self.check_lock()
        (self.locate_run(summary.run_id) / SUMMARY_FILE).write_json(summary.to_dict())
        current = summary.run_id if summary.is_promoted else self.current_run_id
        run_ids = list(dict.fromkeys([*self.run_ids, summary.run_id]))
        expired = [run_id for run_id in run_ids[:-keep_count] if run_id != current]
        kept = [run_id for run_id in run_ids if run_id not in expired]
        predictions = self._find_predictions(summary.run_id, is_current=summary.is_promoted)
        self._write_index(current, kept, predictions, [*self._expired_run_ids, *expired])

    def publish_predictions(self, run_id: str) -> None:
        """Point the index at the current model's predictions, written by a run that failed."""
        predictions = self._find_predictions(run_id, is_current=False)
        self._write_index(self.current_run_id, self.run_ids, predictions, self._expired_run_ids)

    def accept_run(self, run_id: str | None = None) -> str:
        """Make `run_id` current, and the baseline of the next run. The default is the latest."""
        return self.roll_back(run_id or self.require_runs()[-1])

    def roll_back(self, run_id: str | None = None) -> str:
        """Make `run_id` current. The default is the last promoted run before the current one."""
        self.resolve_run_id(run_id)  # before the lock, which would claim any directory
        with self.hold_lock():
            run_id = self.resolve_run_id(run_id) if run_id else self._find_previous_run()
            if not self.has_model(run_id):
                raise InputError(f"The model of run {run_id} was deleted. Specify another run.")
            run_ids = list(self.run_ids)
            if run_id not in run_ids:
                bisect.insort(run_ids, run_id)
            expired = [other for other in self._expired_run_ids if other != run_id]
            self._write_index(run_id, run_ids, self._find_predictions(run_id), expired)
        return run_id

    # The index

    def _claim_directory(self) -> None:
        claim_directory(self.location, "output", (INDEX_FILE, "runs"), format_version=OUTPUT_FORMAT)

    def _read_index(self) -> None:
        self.current_run_id: str | None = None
        self.run_ids: list[str] = []
        self.predictions_path: str | None = None
        self._expired_run_ids: list[str] = []  # runs whose deletion is pending
        self._index_bytes: bytes | None = None
        if not self.marker_file.exists():
            return
        self._claim_directory()  # checks the format
        file = self.location / INDEX_FILE
        try:
            self._index_bytes = file.read_bytes()
        except FileNotFoundError:
            self.run_ids = self._list_complete_runs()
            return
        index: Any = None
        with suppress(ValueError):
            index = json.loads(self._index_bytes)
        match index:
            case {"current": current, "runs": list(run_ids)} if current in [*run_ids, None]:
                self.current_run_id, self.run_ids = current, run_ids
                self.predictions_path = index.get("predictions")
                self._expired_run_ids = index.get("expired", [])
            case _:
                raise StoreError(
                    f"{file} is damaged: it does not list its current run. Delete it, and select "
                    "a run with `dsemiboost rollback --to`."
                )

    def _write_index(
        self,
        current: str | None,
        run_ids: list[str],
        predictions: str | None,
        expired: Sequence[str] = (),
    ) -> None:
        index: dict[str, Any] = {"current": current, "runs": run_ids, "predictions": predictions}
        if expired:
            index["expired"] = expired
        data = json.dumps(index, indent=2).encode()
        self.check_lock()
        if not (self.location / INDEX_FILE).compare_and_swap(self._index_bytes, data):
            raise LockLostError(
                f"Another process changed {self.location / INDEX_FILE} during this run, so this "
                "run published nothing."
            )
        self._index_bytes, self._expired_run_ids = data, list(expired)
        self.current_run_id, self.run_ids, self.predictions_path = current, run_ids, predictions

    # Run directories

    def _list_run_directories(self) -> list[str]:
        return sorted(filter(_RUN_ID_PATTERN.fullmatch, _list_names(self.location / "runs")))

    def _list_complete_runs(self) -> list[str]:
        return [run for run in self._list_run_directories() if self.has_files(run, SUMMARY_FILE)]

    def _find_predictions(self, run_id: str, is_current: bool = True) -> str | None:
        """Return the path of the current model's predictions for the run's table, if any."""
        prefix = "predictions." if is_current else "current-predictions."
        names = (name for name in _list_names(self.locate_run(run_id)) if name.startswith(prefix))
        return next((f"runs/{run_id}/{name}" for name in sorted(names)), None)

    def _find_last_promoted(self, run_ids: list[str]) -> str | None:
        summaries = [summary for run in self.run_ids if (summary := self.read_summary(run))]
        promoted = {summary.run_id for summary in summaries if summary.is_promoted}
        accepted = {summary.previous_run_id for summary in summaries}  # were current at some time
        for run_id in reversed(run_ids):
            if run_id in promoted | accepted and self.has_model(run_id):
                return run_id
        return None

    def _find_previous_run(self) -> str:
        earlier = self.run_ids[: self.run_ids.index(self.resolve_run_id())]
        if run_id := self._find_last_promoted(earlier):
            return run_id
        raise InputError(
            f"{self.location} has no promoted run before {self.current_run_id}. "
            "List the runs with `dsemiboost runs`, and select one with --to."
        )

    def _prune_runs(self, own_run_id: str | None = None) -> None:
        """Delete expired and unfinished runs, and `own_run_id` if it was not published."""
        obsolete = [
            run_id
            for run_id in self._list_run_directories()
            if run_id not in self.run_ids
            and run_id not in (self.predictions_path or "")
            and (
                run_id in (own_run_id, *self._expired_run_ids)
                or not self.has_files(run_id, SUMMARY_FILE)
            )
        ]
        # Checked after listing, so that no directory in the list belongs to a later lock holder.
        self.check_lock()
        remaining = [run_id for run_id in obsolete if not self._remove_run(run_id)]
        expired = [run_id for run_id in self._expired_run_ids if run_id in remaining]
        if expired != self._expired_run_ids:
            self._write_index(self.current_run_id, self.run_ids, self.predictions_path, expired)

    def _remove_run(self, run_id: str) -> bool:
        """Delete the files that the run wrote, not those that users added. Return success."""
        directory = self.locate_run(run_id)
        try:
            directory.remove_temporary_files()
            for file in directory.list_children():
                if file.name in _RUN_FILES or _PREDICTIONS_PATTERN.fullmatch(file.name):
                    file.remove_path()
        except StorageIOError as error:
            logger.warning("Run %s was not pruned. %s", run_id, error)
            return False
        directory.remove_if_empty()
        return True

    def _remove_unused_output(self, error: Exception, initial_names: set[str]) -> bool:
        """Undo the claim on a new directory in which no work was stored. Return whether it did."""
        if isinstance(error, StoreError) or self.marker_file.name in initial_names or self.run_ids:
            return False
        with suppress(StoreError):  # The original error matters more.
            if not (self.location / _STORE_ENTRY_GLOB).glob():
                self.check_lock()
                for name in ("store", "runs", ATTEMPTS_DIRECTORY, self.marker_file.name):
                    if name not in initial_names:
                        (self.location / name).remove_path()
                return True
        return False


def _list_names(directory: Location) -> set[str]:
    return {child.name for child in directory.list_children()}
