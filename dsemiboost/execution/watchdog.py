"""Waiting for work on a cluster, so that it never hangs or fails without a stated cause."""

import copy
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any

import dask
import distributed
from dask.utils import parse_timedelta
from distributed import Client, Future, KilledWorker
from distributed.comm import CommClosedError

from dsemiboost.errors import ClusterError, Setting
from dsemiboost.progress import logger

WORKER_TIMEOUT = "dsemiboost.worker-timeout"  # the Dask setting
CHECK_INTERVAL = 0.5  # seconds
HEARTBEAT_WARNING = 15.0  # seconds without a heartbeat, after which a worker is named in the log
_FAILED_STATES = ("error", "cancelled")


class Watchdog:
    """Waits for futures, while it checks that the cluster has workers and that they respond."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._timeout = parse_timedelta(dask.config.get(WORKER_TIMEOUT, "120s"))
        self._idle_since: float | None = None  # since when no worker has been running
        self._last_heartbeats: dict[str, tuple[float, float]] = {}  # its time, and when we saw it
        self._unresponsive: set[str] = set()

    def wait_for(self, futures: list[Future], report_count: Callable[[int], None]) -> None:
        """Wait for all the futures, report how many are done, and raise the first error."""
        # Polled, since the timeouts of `distributed.wait` leave cycles that keep results alive.
        started = last_check = time.monotonic()
        pending = list(futures)
        while pending:
            if pending[-1].status == "finished":
                pending.pop()
                continue
            now = time.monotonic()
            time.sleep(min(0.001 + (now - started) / 100, 0.02))
            if now - last_check > CHECK_INTERVAL or pending[-1].status in _FAILED_STATES:
                for future in pending:
                    if future.status in _FAILED_STATES:
                        _raise_task_error(future)
                report_count(sum(future.done() for future in futures))
                workers, last_check = list_workers(self._client), now
                self._check_worker_count(workers)
                self._check_heartbeats(workers)

    def _check_worker_count(self, workers: Mapping[str, Any]) -> None:
        if any(worker["status"] == "running" for worker in workers.values()):
            self._idle_since = None
        elif self._idle_since is None:
            self._idle_since = time.monotonic()
            if workers:
                logger.warning("Waiting: every worker is paused, as happens when memory is low.")
            else:
                logger.warning("Waiting up to %g s for the cluster to get a worker.", self._timeout)
        elif not workers and time.monotonic() - self._idle_since > self._timeout:
            raise ClusterError(
                t"The cluster has had no worker for {self._timeout:g} s. Start one, or raise "
                t"{Setting('cluster.timeout', python=f'the Dask setting {WORKER_TIMEOUT}')}."
            )

    def _check_heartbeats(self, workers: Mapping[str, Any]) -> None:
        """Name a frozen worker, and after the timeout let the scheduler reassign its tasks."""
        now = time.monotonic()
        for address, worker in workers.items():
            heartbeat, observed = self._last_heartbeats.get(address, (None, now))
            if heartbeat != worker["last_seen"]:  # so that the two clocks need not agree
                self._last_heartbeats[address] = worker["last_seen"], now
                self._unresponsive.discard(address)
            elif now - observed > max(self._timeout, HEARTBEAT_WARNING):
                logger.warning("Worker %s is unresponsive. Continuing without it.", address)
                self._client.run_on_scheduler(_remove_worker, address)
            elif now - observed > HEARTBEAT_WARNING and address not in self._unresponsive:
                self._unresponsive.add(address)
                logger.warning(
                    "Worker %s has sent no heartbeat for %.0f s. It is removed after %g s.",
                    *(address, now - observed, self._timeout),
                )


@contextmanager
def wrap_cluster_errors(client: Client) -> Iterator[None]:
    """Raise the cluster's failures as `ClusterError`, and release the futures on any error."""
    try:
        with _secede_from_thread_pool():
            yield
    except BaseException as error:
        # A notebook keeps the traceback, whose frames would keep the futures alive.
        traceback.clear_frames(error.__traceback__)
        if isinstance(error, KilledWorker):
            raise ClusterError(
                f"Task {error.task} exceeded distributed.scheduler.allowed-failures="
                f"{error.allowed_failures}: its workers kept dying. Their logs give the cause, "
                "which is most often too little memory."
            ) from error
        if isinstance(error, CommClosedError | CancelledError) or (
            isinstance(error, Exception)
            and not isinstance(error, ClusterError)
            and client.status != "running"
        ):
            raise ClusterError(
                "The scheduler went away or cancelled the work. Fit again; "
                "with a store, the fit resumes."
            ) from error
        raise


def list_workers(client: Client) -> dict[str, dict[str, Any]]:
    """Return what the scheduler knows of each worker, by address."""
    return client.scheduler_info(n_workers=-1)["workers"]


def can_spill(worker: Mapping[str, Any]) -> bool:
    """Whether a worker from `list_workers` may write data to its local directory."""
    thresholds = dask.config.get("distributed.worker.memory")
    return bool(worker["memory_limit"] and (thresholds["target"] or thresholds["spill"]))


def is_inside_task() -> bool:
    try:
        distributed.get_worker()
    except ValueError:
        return False
    return True


def _raise_task_error(future: Future) -> None:
    """Raise a copy of the error of a failed future.

    The client keeps the original for as long as the future exists. Raising it would attach the
    callers' frames, which hold that future and all others, so none would ever be released.
    """
    if future.status != "error":
        future.result()
    elif error := future.exception():
        raise copy.copy(error).with_traceback(future.traceback()) from error.__cause__


async def _remove_worker(address: str, dask_scheduler: distributed.Scheduler) -> None:
    # `Client.retire_workers` would wait for the worker to hand over its data.
    await dask_scheduler.remove_worker(address, stimulus_id="dsemiboost-unresponsive-worker")


@contextmanager
def _secede_from_thread_pool() -> Iterator[None]:
    """Free the slot of a task that drives a fit. A single-threaded worker would deadlock."""
    has_seceded = False
    if is_inside_task():
        with suppress(KeyError):  # the caller has seceded already
            distributed.secede()
            has_seceded = True
    try:
        yield
    finally:
        if has_seceded:
            distributed.rejoin()
