"""Checks of the workers' software, access and capacity, made before any long work starts."""

import shutil
import tempfile
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import cloudpickle
from distributed import Client, Worker
from distributed.system import MEMORY_LIMIT

from dsemiboost.errors import ClusterError, Setting
from dsemiboost.execution.session import Session
from dsemiboost.execution.watchdog import can_spill, list_workers
from dsemiboost.storage import Location
from dsemiboost.version import __version__


class ClusterCapacity(NamedTuple):
    """The resources that a fit has. Sizes are in bytes."""

    n_workers: int
    task_memory: int  # of the thread that has least
    memory: int
    spill_space: int


def inspect_workers(session: Session, estimator: Any = None) -> ClusterCapacity:
    """Wait for a worker, check that each can run a fit of `estimator`, and measure capacity."""
    client = session.client
    if client is None:
        return ClusterCapacity(0, MEMORY_LIMIT // session.n_threads, MEMORY_LIMIT, 0)
    workers: dict[str, Any] = {}
    while not workers:  # the first worker may leave again
        session.wait_for_worker()
        check_versions(client)
        _run_check(client, _check_learner, cloudpickle.dumps(estimator))
        _run_check(client, _check_scratch_directory)
        workers = list_workers(client)
    free_disk = client.run(_get_free_disk, on_error="ignore")
    memory = {at: worker["memory_limit"] or MEMORY_LIMIT for at, worker in workers.items()}
    return ClusterCapacity(
        n_workers=len(workers),
        task_memory=min(memory[at] // worker["nthreads"] for at, worker in workers.items()),
        memory=sum(memory.values()),
        spill_space=sum(free_disk.get(at, 0) for at in workers if can_spill(workers[at])),
    )


def check_versions(client: Client) -> None:
    """Check that the scheduler and the workers have this version of the package.

    It submits no task, so it does not wait for a busy cluster.
    """

    # Nested, so that it is pickled by value and can report that the package is missing.
    def check_package(expected: str) -> str | None:
        try:
            actual = import_module("dsemiboost").__version__
            import_module("dsemiboost.classifier")
        except ImportError as error:
            return f"cannot import dsemiboost ({error}). Install dsemiboost {expected} there"
        return None if actual == expected else f"has dsemiboost {actual}. Install {expected} there"

    if problem := client.run_on_scheduler(check_package, __version__):
        raise ClusterError(f"The scheduler {problem}.")
    _run_check(client, check_package, __version__)


def check_worker_access(session: Session, sentinel_file: Location, setting: Setting) -> None:
    """Check that every worker sees `sentinel_file`, in the directory that `setting` names."""
    if session.client is None:
        return
    for address, exists in session.client.run(
        _try_exists, sentinel_file, on_error="ignore"
    ).items():
        if exists is not True:
            raise ClusterError(
                t"Worker {address} cannot see {sentinel_file}{f' ({exists})' if exists else ''}. "
                t"Set {setting} to a shared file system or a URL such as s3://bucket/name, and "
                t"give the workers access to it."
            )


def _run_check(client: Client, check: Callable[..., str | None], *args: Any) -> None:
    """Run `check` on every worker, and raise the first problem that it returns."""
    for address, problem in client.run(check, *args, on_error="ignore").items():
        if problem:
            raise ClusterError(f"Worker {address} {problem}.")


def _check_learner(pickled_estimator: bytes) -> str | None:
    try:
        cloudpickle.loads(pickled_estimator)
    except (ImportError, AttributeError) as error:
        return f"cannot load the learner ({error}). Install its module on every worker"
    return None


def _check_scratch_directory(dask_worker: Worker) -> str | None:
    try:
        tempfile.TemporaryFile(dir=dask_worker.local_directory).close()
    except OSError as error:
        return (
            f"cannot write to its local directory {dask_worker.local_directory} "
            f"({error.strerror}). Restart it with a writable local_directory"
        )
    return None


def _get_free_disk(dask_worker: Worker) -> int:
    return shutil.disk_usage(dask_worker.local_directory).free


def _try_exists(file: Location) -> bool | str:
    """Return whether `file` exists, or the type of the error. Its text can hold credentials."""
    try:
        return file.exists()
    except Exception as error:  # each file system has its own error types
        return type(error).__name__
