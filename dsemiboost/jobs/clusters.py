"""From a job's cluster settings to a supervised client."""

import errno
import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Thread
from typing import Any

import dask
from dask.system import CPU_COUNT
from dask.utils import format_bytes
from distributed import Client, LocalCluster
from distributed.system import MEMORY_LIMIT

from dsemiboost.errors import ClusterError, InputError, Setting
from dsemiboost.execution.preflight import inspect_workers
from dsemiboost.execution.session import Session
from dsemiboost.execution.watchdog import WORKER_TIMEOUT
from dsemiboost.jobs.config import ClusterSettings, import_object
from dsemiboost.progress import logger
from dsemiboost.storage import StorageIOError
lazy from dsemiboost.files import Table

_LOCAL_CLUSTER = "distributed.LocalCluster"
# A terminal sends SIGINT to the workers too, and each would print a traceback.
_IGNORE_SIGINT_PRELOAD = """
import multiprocessing, signal
if multiprocessing.parent_process():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
"""
# At their default rates, the profiler and the tick take a few percent of a core in each process.
_LEAN_MONITORING = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
}
_DASK_LOGGERS = ("distributed", "distributed.client", "tornado", "tornado.application", "asyncio")
_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
_MAX_CONNECT_SECONDS = 30
_FEATURE_COPY_COUNT, _GRAPH_BYTES_PER_ROW = 4, 500


@contextmanager
def connect_cluster(settings: ClusterSettings) -> Iterator[Client | None]:
    """Connect to or start the cluster that `settings` name, and make its client current.

    Yields None if they name no cluster: the work then runs on threads of this process.
    """
    if not (settings.connects_to_scheduler or settings.starts_cluster):
        yield None
        return
    with ExitStack() as stack:
        stack.enter_context(_suppress_dask_logs())
        stack.enter_context(dask.config.set({WORKER_TIMEOUT: settings.timeout}))
        if settings.connects_to_scheduler:
            client = stack.enter_context(_create_client(settings))
        else:
            stack.enter_context(dask.config.set({} if _is_debugging() else _LEAN_MONITORING))
            cluster = stack.enter_context(_start_cluster(settings))
            client = stack.enter_context(Client(cluster, set_as_default=False))
        stack.enter_context(client.as_current())
        stack.enter_context(Session(client).supervise_tasks())
        inspect_workers(Session(client))
        yield client


@contextmanager
def connect_scheduler(settings: ClusterSettings) -> Iterator[Client]:
    """Connect to a running scheduler, which need not have a worker."""
    if not settings.connects_to_scheduler:
        raise InputError("Name a running cluster with --scheduler or --scheduler-file.")
    with (
        _suppress_dask_logs(),
        _create_client(settings) as client,
        Session(client).supervise_tasks(),
    ):
        yield client


@contextmanager
def start_workers_if_needed(table: Table, settings: ClusterSettings) -> Iterator[None]:
    """Start local workers if `settings` name no cluster and a fit needs over half of the memory.

    Threads are faster while the data fits in memory. Workers can spill to disk.
    """
    has_cluster = settings.connects_to_scheduler or settings.starts_cluster
    is_automatic = settings.workers is None and not has_cluster
    if is_automatic and (required_bytes := _estimate_fit_bytes(table)) > MEMORY_LIMIT / 2:
        logger.info("The work needs about %s, so it uses workers.", format_bytes(required_bytes))
        with connect_cluster(settings.model_copy(update={"class_name": _LOCAL_CLUSTER})):
            yield
    else:
        yield


def _is_debugging() -> bool:
    return logger.isEnabledFor(logging.DEBUG)


@contextmanager
def _suppress_dask_logs() -> Iterator[None]:
    """Without `--debug`, drop the tracebacks that Dask logs beside the error that we raise."""
    with ExitStack() as stack:
        for dask_logger in map(logging.getLogger, () if _is_debugging() else _DASK_LOGGERS):
            stack.callback(setattr, dask_logger, "handlers", dask_logger.handlers)
            dask_logger.handlers = [logging.NullHandler()]
        yield


def _estimate_fit_bytes(table: Table) -> int:
    features: Any = table.features
    if hasattr(features, "columns"):
        partition_count = features.npartitions
        middle = features.partitions[(partition_count - 1) // 2]
        [partition] = Session().compute(middle.to_delayed())
        row_count = partition_count * len(partition)
        feature_bytes = partition_count * partition.memory_usage(deep=True).sum()
    else:
        row_count, feature_bytes = len(features), features.nbytes
    return int(_FEATURE_COPY_COUNT * feature_bytes + _GRAPH_BYTES_PER_ROW * row_count)


def _create_client(settings: ClusterSettings) -> Client:
    """Connect to the scheduler that `settings` name. TLS follows Dask's configuration."""
    scheduler = settings.address or settings.scheduler_file
    connect_timeout = min(settings.timeout, _MAX_CONNECT_SECONDS)
    if settings.scheduler_file:
        _wait_for_scheduler_file(Path(settings.scheduler_file), settings.timeout)
    logger.info("Connecting to %s", scheduler)
    options: dict[str, Any] = {
        "scheduler_file": settings.scheduler_file,
        "timeout": connect_timeout,
        "set_as_default": False,  # a client that fails to connect would remain the default
    }
    connection = Future[Client]()

    def connect_client() -> None:
        try:
            connection.set_result(Client(settings.address, **options))
        except Exception as error:
            connection.set_exception(error)

    # Dask has no timeout for a port that accepts and never answers. The thread is a daemon, which
    # an executor's is not, so that it cannot block the exit.
    Thread(target=connect_client, name="dsemiboost-connect", daemon=True).start()
    try:
        return connection.result(connect_timeout + 2)
    except TimeoutError:
        raise ClusterError(
            f"No scheduler answers at {scheduler}. Check that the port is the scheduler's (often "
            "8786) and not the dashboard's, and check any TLS settings."
        ) from None
    except (OSError, TypeError, RuntimeError) as error:
        raise ClusterError(
            f"Cannot reach the scheduler at {scheduler}: {error}. "
            "Check that it runs, and check the address and any TLS settings."
        ) from error
    except ValueError as error:
        raise InputError(
            f"{scheduler} is no scheduler address: {error}. Expected the form tcp://host:8786."
        ) from error


def _wait_for_scheduler_file(path: Path, timeout: float) -> None:
    # Dask waits for the file without a timeout.
    deadline = time.monotonic() + timeout
    if not path.exists():
        logger.warning("Waiting up to %g s for a scheduler to write %s.", timeout, path)
    while not path.exists():
        if time.monotonic() > deadline:
            raise ClusterError(f"No scheduler wrote {path} in {timeout:g} s. Check that one runs.")
        time.sleep(0.1)


@contextmanager
def _start_cluster(settings: ClusterSettings) -> Iterator[Any]:
    name = settings.class_name or _LOCAL_CLUSTER
    cluster_class = import_object(name, Setting("cluster.class"), "dask_jobqueue.SLURMCluster")
    defaults = _get_local_options(settings.workers) if cluster_class is LocalCluster else {}
    logger.info("Starting %s", name)
    try:
        cluster = cluster_class(**defaults | settings.options)
    except (TypeError, ValueError) as error:
        raise InputError(t"{name} rejected {Setting('cluster.options')}: {error}") from error
    except Exception as error:  # each cluster manager has its own exception types
        if isinstance(error, OSError) and error.errno in _DISK_ERRNOS:
            raise StorageIOError(
                f"Cannot start {name}, since its temporary directory cannot be written: {error}. "
                "Free some space, or set DASK_TEMPORARY_DIRECTORY."
            ) from error
        raise ClusterError(f"Cannot start {name}: {error}") from error
    with cluster:
        if settings.max_workers:
            cluster.adapt(minimum=settings.workers or 0, maximum=settings.max_workers)
        elif settings.workers:
            cluster.scale(settings.workers)
        yield cluster


def _get_local_options(worker_count: int | None) -> dict[str, Any]:
    return {
        "n_workers": worker_count,
        "threads_per_worker": max(1, CPU_COUNT // worker_count) if worker_count else None,
        "host": "127.0.0.1",
        "protocol": "tcp://",
        "dashboard_address": "127.0.0.1:0",  # by default it listens on every interface
        "preload": [_IGNORE_SIGINT_PRELOAD],
        "silence_logs": logging.WARNING if _is_debugging() else logging.CRITICAL,
    }
