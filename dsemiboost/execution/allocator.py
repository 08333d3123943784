"""Reuse of freed memory between the tasks of a worker, and its release around a read.

Dask starts its workers with `MALLOC_TRIM_THRESHOLD_`, under which glibc returns every large array
to the operating system when it is freed. Each of NumPy's temporaries then page-faults anew, which
can take longer than the arithmetic on it.
"""

import ctypes
import math
import os
import platform
import time
from threading import Lock, Thread

import dask
import distributed
import psutil
import pyarrow as pa

RETENTION_SECONDS = 2.0
CHECK_INTERVAL = 0.02  # seconds

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # parameters of mallopt(3)
_DEFAULT_MMAP_THRESHOLD = 2**17
_MAX_MMAP_THRESHOLD = 2**25

_trim_threshold = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
_has_glibc = platform.libc_ver()[0] == "glibc"
_is_trimming = _trim_threshold.isdigit() and _has_glibc
_retention_lock = Lock()  # held for as long as memory is retained


def retain_freed_memory() -> None:
    """Keep freed memory for `RETENTION_SECONDS`, then release it and restore Dask's setting."""
    if _is_trimming and _retention_lock.acquire(blocking=False):
        _set_thresholds(mmap=_MAX_MMAP_THRESHOLD, trim=4 * _MAX_MMAP_THRESHOLD)
        Thread(target=_release_freed_memory, args=[_get_spill_target()], daemon=True).start()


def trim_memory() -> None:
    """Return freed memory to the operating system.

    Arrow's pool and each thread's arena would keep their own, which no other thread can reuse.
    Touching the pages again takes time, so this is only for the large temporaries of parsing.
    """
    pa.default_memory_pool().release_unused()
    if _has_glibc:
        ctypes.CDLL(None).malloc_trim(0)


def _get_spill_target() -> float:
    """Return the process size, in bytes, down to which the current worker spills."""
    try:
        limit = distributed.get_worker().memory_manager.memory_limit
    except ValueError:  # not on a worker
        return math.inf
    return (limit or math.inf) * (dask.config.get("distributed.worker.memory.target") or 1)


def _release_freed_memory(spill_target: float) -> None:
    """Also trim above `spill_target`. A worker that spills without shrinking spills everything."""
    libc, process = ctypes.CDLL(None), psutil.Process()
    deadline = time.monotonic() + RETENTION_SECONDS
    while time.monotonic() < deadline:
        time.sleep(CHECK_INTERVAL)
        if process.memory_info().rss > spill_target:
            libc.malloc_trim(0)
    _set_thresholds(mmap=_DEFAULT_MMAP_THRESHOLD, trim=int(_trim_threshold))
    libc.malloc_trim(0)
    _retention_lock.release()


def _set_thresholds(mmap: int, trim: int) -> None:
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, mmap)
    libc.mallopt(_M_TRIM_THRESHOLD, trim)
