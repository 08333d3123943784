"""Where tasks run: on the active `distributed.Client`, or on the local scheduler of Dask."""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from pickle import PickleBuffer
from typing import Any, Self

import cloudpickle
import dask
import dask.array as da
import dask.threaded
import distributed
import numpy as np
from dask.base import get_scheduler
from dask.callbacks import local_callbacks
from dask.delayed import Delayed
from dask.system import CPU_COUNT
from dask.task_spec import DataNode
from distributed import Client, Future
from distributed.comm import CommClosedError

from dsemiboost.execution.placement import make_annotations, select_workers
from dsemiboost.execution.spill import unwrap_block, wrap_block
from dsemiboost.execution.tasks import (
    create_task,
    get_keys,
    get_meta,
    identity,
    make_unique_name,
    map_blocks,
    map_tasks,
    merge_graphs,
)
from dsemiboost.execution.watchdog import Watchdog, is_inside_task, wrap_cluster_errors
from dsemiboost.progress import Listener, Step
from dsemiboost.rows import make_spans

type Lazy = da.Array | Delayed

MAX_EMBEDDED_BYTES = 50_000  # a value of this size travels inside the graph
MIN_BUFFER_BYTES = 1_000_000  # a smaller array is copied into its pickle, which saves a task
UPLOAD_PIECE_BYTES = 8_000_000  # below the size at which Dask warns of a large graph


class Session:
    """Computes lazy values, keeps their results where they were computed, and reports progress."""

    def __init__(self, client: Client | None = None, listener: Listener | None = None) -> None:
        self.client = client
        self.seconds: dict[str, float] = defaultdict(float)  # by phase
        self._listener = listener
        self._block_counts: set[int] = set()  # the lengths of the maps that workers share evenly
        self._unawaited: list[Lazy] = []
        self._last_step: Step | None = None

    @classmethod
    def from_context(cls, *, lazy_input: bool, listener: Listener | None = None) -> Self:
        """Use the active client, except for data in the memory of a task, as in a grid search."""
        if is_inside_task() and not lazy_input:
            return cls(None, listener)
        return cls(_get_client(get_scheduler()), listener)

    @property
    def n_threads(self) -> int:
        """The number of tasks that run at once in one process: this one, or any worker."""
        if self.client:
            return min(self.client.nthreads().values(), default=1)
        if _get_local_scheduler() is dask.get:
            return 1
        return dask.config.get("num_workers", None) or CPU_COUNT

    @contextmanager
    def supervise_tasks(self) -> Iterator[None]:
        """Raise the cluster's failures as `ClusterError`, and leave no data behind on it."""
        try:
            with wrap_cluster_errors(self.client) if self.client else nullcontext():
                yield
        finally:
            self._unawaited.clear()

    def report_step(self, step: Step) -> None:
        if self._listener and step != self._last_step:
            self._last_step = step
            self._listener(step)

    def wait_for_worker(self) -> None:
        """Wait until a task can run. The task also makes an adaptive cluster start a worker."""
        assert self.client
        with _annotate_span():
            future = self.client.submit(int, key=make_unique_name("ping"))
        Watchdog(self.client).wait_for([future], lambda n_done: None)

    def compute(self, values: Sequence[Lazy], phase: str = "") -> list[Any]:
        """Compute small values, or arrays of one chunk, and bring them to the driver."""
        results = self._wait_for_results(values, phase)
        return list(self.client.gather(results) if self.client else results)

    def persist(self, *values: Any, phase: str = "") -> list[Any]:
        """Compute arrays, `Delayed` values or lists of either, and keep the results on the workers.

        With a `phase`, this shows progress and waits. Without one it returns at once: errors
        surface where a result is used, and the inputs stay in memory until the next wait.
        """
        flat = [item for value in values for item in (value if type(value) is list else [value])]
        if self.client and not phase:
            self._unawaited += flat  # their inputs must live until the scheduler has seen them
            results = iter(self._submit_graph(flat))
        else:
            results = iter(self._wait_for_results(flat, phase))
        return _rebuild_collections(list(values), results)

    def cache_blocks(self, array: da.Array, *others: Any, phase: str = "") -> list[Any]:
        """Like `persist`, where `array` will be read many times, and so is spilled only once."""
        if self.client is None:
            return self.persist(array, *others, phase=phase)
        self.distribute_maps(array.numblocks[0])
        cached, *results = self.persist(map_tasks("cache", wrap_block, array), *others, phase=phase)
        layout = {"meta": get_meta(array), "chunks": array.chunks[0]}
        return [map_blocks("read-cache", unwrap_block, cached, inline=True, **layout), *results]

    def distribute_maps(self, *lengths: int) -> None:
        """From now on, prefer each worker for a range of the tasks of any map of these lengths."""
        self._block_counts.update(lengths)

    def upload_blocks(self, blocks: Iterator[Any], chunks: Sequence[int], meta: Any) -> da.Array:
        """Make an array of blocks that the driver holds."""
        uploads, n_blocks = [], len(chunks)
        workers = select_workers(self.client, n_blocks) if self.client else [[]] * n_blocks
        for block, preferred in zip(blocks, workers, strict=True):
            hints = {"workers": preferred, "allow_other_workers": True} | dask.get_annotations()
            with dask.annotate(**hints):
                uploads.append(self.broadcast_value("rows", block, inline=True))
        return map_blocks("rows", identity, uploads, meta=meta, chunks=chunks)

    def broadcast_value(self, name: str, value: Any, inline: bool = False) -> Delayed:
        """Make a value of the driver's available to tasks, and send it only once.

        It travels inside tasks, which the scheduler can rerun. Scattered data would be lost with
        the worker that held it.
        """
        if self.client is None:
            return _wrap_result(make_unique_name(name), value)
        frames = map(self._upload_frame, _pickle_value(value))
        return create_task(name, _unpickle_frames, *frames, inline=inline)

    def _upload_frame(self, frame: np.ndarray) -> list[Any]:
        """Send bytes in pieces. As arrays, they pass through the scheduler without being copied."""
        assert self.client
        if len(frame) <= MAX_EMBEDDED_BYTES:
            return [frame]
        with _annotate_span():
            futures = [
                self.client.submit(identity, frame[span], key=make_unique_name("upload"))
                for span in make_spans(len(frame), UPLOAD_PIECE_BYTES)
            ]
        return [_wrap_result(future.key, future) for future in futures]

    def _wait_for_results(self, values: Sequence[Lazy], phase: str) -> Sequence[Any]:
        """Compute every chunk of `values`. On a cluster, the results are finished futures."""
        started, n_keys = time.perf_counter(), len(_list_keys(values))

        def report_count(n_done: int) -> None:
            if phase:
                self.report_step(Step(phase, n_done, n_keys))

        report_count(0)
        if self.client:
            results = self._submit_graph(values)
            Watchdog(self.client).wait_for(results, report_count)
        else:
            results = _compute_locally(values, report_count)
        self._unawaited.clear()
        report_count(n_keys)
        if phase:
            self.seconds[phase] += time.perf_counter() - started
        return results

    def _submit_graph(self, values: Sequence[Lazy]) -> list[Future]:
        assert self.client
        if self.client.status != "running":
            raise CommClosedError(f"the client is {self.client.status}")
        graph, keys = merge_graphs(values), _list_keys(values)
        if all(isinstance(graph[key], Future) for key in keys):
            return [graph[key] for key in keys]
        annotations = make_annotations(self.client, graph, self._block_counts)
        with _annotate_span(), dask.annotate(**annotations):
            return self.client.get(graph, keys, sync=False)


def _compute_locally(values: Sequence[Lazy], report_count: Callable[[int], None]) -> list[Any]:
    keys = _list_keys(values)
    pending = set(keys)

    def count_task(key: Any, *_: Any) -> None:
        pending.discard(key)
        report_count(len(keys) - len(pending))

    # The callbacks are the caller's progress bars and profilers. Concurrent tasks can restore each
    # other's warning filters in place of the caller's.
    with local_callbacks() as callbacks, warnings.catch_warnings():
        callbacks = [*callbacks, (None, None, None, count_task, None)]
        return list(_get_local_scheduler()(merge_graphs(values), keys, callbacks=callbacks))


def _get_local_scheduler() -> Any:
    """Return the scheduler that Dask's configuration names, or else its threads."""
    if is_inside_task():
        return dask.get
    configured = get_scheduler()
    return dask.threaded.get if configured is None or _get_client(configured) else configured


def _get_client(scheduler: Any) -> Client | None:
    owner = getattr(scheduler, "__self__", None)
    return owner if isinstance(owner, Client) else None


def _annotate_span() -> AbstractContextManager[None]:
    """Submit tasks in one span. Dask would open one after each idle period, and keep it."""
    return dask.annotate(span=_create_span(repr(dask.get_annotations().get("span"))))


@lru_cache(maxsize=1)
def _create_span(parent_span: str) -> Any:
    with distributed.span("dsemiboost"):
        return dask.get_annotations()["span"]


def _list_keys(values: Iterable[Lazy]) -> list[Any]:
    return [key for value in values for key in get_keys(value)]


def _rebuild_collections(value: Any, results: Iterator[Any]) -> Any:
    """Replace the graph of each collection in `value` by its next `results`."""
    if type(value) is list:
        return [_rebuild_collections(item, results) for item in value]
    graph = {key: _to_graph_node(key, next(results)) for key in get_keys(value)}
    if isinstance(value, Delayed):
        return Delayed(value.key, graph)
    rebuild, args = value.__dask_postpersist__()
    return rebuild(graph, *args)


def _to_graph_node(key: Any, result: Any) -> Future | DataNode:
    return result if isinstance(result, Future) else DataNode(key, result)


def _wrap_result(key: Any, result: Any) -> Delayed:
    return Delayed(key, {key: _to_graph_node(key, result)})


def _pickle_value(value: Any) -> list[np.ndarray]:
    """Return the bytes of a pickle, and then a view of each large buffer that it refers to."""
    buffers: list[memoryview] = []

    def keep_in_band(buffer: PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes >= MIN_BUFFER_BYTES:
            buffers.append(buffer.raw())
        return not is_large

    pickled = cloudpickle.dumps(value, protocol=5, buffer_callback=keep_in_band)
    return [np.frombuffer(frame, np.uint8) for frame in (pickled, *buffers)]


def _unpickle_frames(*frames: Sequence[np.ndarray]) -> Any:
    pickled, *buffers = map(np.concatenate, frames)
    return cloudpickle.loads(pickled.data, buffers=buffers)
