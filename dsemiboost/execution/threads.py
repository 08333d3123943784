"""One BLAS and OpenMP thread for each task.

Dask supplies the parallelism, so native thread pools would only oversubscribe the cores. They
would also make the order of sums, and so the model, depend on the machine.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from threading import Lock

from threadpoolctl import OpenBLASController, ThreadpoolController


class _ProcessWideLimit:
    """A reference-counted limit: the first task to start sets it, and the last to end lifts it."""

    def __init__(self) -> None:
        self._lock, self._n_tasks, self._restore = Lock(), 0, ExitStack()

    @contextmanager
    def apply_limit(self, pools: ThreadpoolController) -> Iterator[None]:
        with self._lock:
            if not self._n_tasks:
                with _control_openblas():
                    self._restore.enter_context(pools.limit(limits=1))
            self._n_tasks += 1
        try:
            yield
        finally:
            with self._lock:
                self._n_tasks -= 1
                if not self._n_tasks:
                    with _control_openblas():
                        self._restore.close()


@contextmanager
def _control_openblas() -> Iterator[None]:
    """threadpoolctl ignores a limit from any thread but the first that set one. Reset that."""
    OpenBLASController.clear_controlling_thread(force=True)
    try:
        yield
    finally:
        OpenBLASController.clear_controlling_thread()


_process_wide_limit = _ProcessWideLimit()


@contextmanager
def limit_native_threads() -> Iterator[None]:
    """Limit BLAS and OpenMP to one thread, and restore the caller's settings afterwards."""
    per_thread, per_process = _find_thread_pools(len(sys.modules))
    with _process_wide_limit.apply_limit(per_process), per_thread.limit(limits=1):
        yield


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T], n_threads: int) -> list[R]:
    """Map within a task that runs alone, and so may use the `n_threads` of its process."""
    if n_threads <= 1:
        return list(map(function, items))
    with ThreadPoolExecutor(n_threads) as pool:
        return list(pool.map(limit_native_threads()(function), items))


@lru_cache(maxsize=1)
def _find_thread_pools(n_modules: int) -> tuple[ThreadpoolController, ThreadpoolController]:
    """Split the loaded pools by the scope of their limit. `n_modules` is only the cache key."""
    # Scanning the loaded libraries takes milliseconds, and only an import adds one.
    pools = ThreadpoolController()
    per_thread = [
        pool["filepath"]
        for pool in pools.info()
        if "openmp" in (pool["user_api"], pool.get("threading_layer"))
    ]
    per_process = [pool["filepath"] for pool in pools.info() if pool["filepath"] not in per_thread]
    return pools.select(filepath=per_thread), pools.select(filepath=per_process)
