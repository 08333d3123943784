"""Timing and memory, each contender in a fresh process."""

import multiprocessing
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import contextmanager, suppress
from statistics import median
from typing import Any

import psutil


def run_in_new_process(contender: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    """The contender's figures, with the peak memory of its own process and of all it starts."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        driver = psutil.Process(pool.submit(_start_process).result())
        result, own, total = pool.submit(contender, *arguments), 0, 0
        while not wait([result], timeout=0.2).done:
            with suppress(psutil.NoSuchProcess):
                sizes = [p.memory_info().rss for p in [driver, *driver.children(recursive=True)]]
                own, total = max(own, sizes[0]), max(total, sum(sizes))
        return result.result() | {"driver MB": own // 10**6, "total MB": total // 10**6}


def _start_process() -> int:
    warnings.simplefilter("ignore")
    return psutil.Process().pid


def measure_seconds(work: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """The median time of `work`, and its last result."""
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - started)
    return median(seconds), result


@contextmanager
def start_cluster(n_workers: int, memory_limit: str = "auto") -> Iterator[Any]:
    """Single-threaded worker processes on loopback with their imports done, or None for 0."""
    from distributed import Client

    _import_libraries()
    if not n_workers:
        yield None
        return
    with Client(
        n_workers=n_workers,
        threads_per_worker=1,
        memory_limit=memory_limit,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=40,
    ) as client:
        client.run(_import_libraries)
        yield client


def _import_libraries() -> None:
    import dask_ml.preprocessing  # noqa: F401

    import dsemiboost.boosting.fit  # noqa: F401

    warnings.simplefilter("ignore")  # LogisticRegression() often stops at its iteration limit


class TrafficCounter:
    """A progress listener that counts the tasks and the bytes between workers in each round."""

    def __init__(self, client: Any) -> None:
        self._client, self._totals = client, []

    def __call__(self, step: Any) -> None:
        if step.phase == "Rounds":
            tasks = self._client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
            moved = self._client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total)
            self._totals.append((tasks, sum(moved.values())))

    def get_round_means(self) -> dict[str, float]:
        (tasks, moved), (more_tasks, more_moved) = self._totals[0], self._totals[-1]
        rounds = len(self._totals) - 1
        return {
            "tasks a round": (more_tasks - tasks) / rounds,
            "MB moved a round": (more_moved - moved) / rounds / 1e6,
        }
