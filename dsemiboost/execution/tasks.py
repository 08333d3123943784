"""Block maps and reductions, with names that are readable on the Dask dashboard.

Per-row data is a dask array with one chunk for each block of rows. Any other value, such as a
fitted learner, is a `Delayed`. The layers are built from Dask's task objects, because
`da.map_blocks` and `dask.delayed` hash and traverse every argument, which takes longer than the
whole fit of a small table.

A graph holds the futures of its inputs, so nothing here may form a reference cycle: the workers'
memory would stay in use until the garbage collector runs.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import getitem
from typing import Any
from uuid import uuid4

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef
from dask.utils import ensure_dict

from dsemiboost.execution.allocator import retain_freed_memory
from dsemiboost.execution.threads import limit_native_threads

# One value for each block: the chunks of an array, lazy values, or plain ones.
type Blocks = da.Array | Iterable[Any]

SPLIT_EVERY = 16  # the fan-in of every reduction; it is fixed because it sets the order of sums
_INLINE_PREFIX = "inline-"


def map_blocks(
    name: str,
    function: Callable[..., Any],
    /,
    *inputs: Blocks,
    meta: Any = None,
    chunks: Sequence[float] | None = None,
    inline: bool = False,
    **options: Any,
) -> da.Array:
    """Apply `function` to each block of rows, and return the results as a dask array.

    Parameters
    ----------
    name : str
        The tasks' name on the dashboard.
    function : callable
        Takes one block of each input, then `options`.
    *inputs : dask array or iterable
        They have the same number of blocks.
    meta : array, optional
        An empty chunk of the result, as from `make_meta`. By default, the first input's.
    chunks : sequence of int, optional
        The row count of each result block. By default, the first input's.
    inline : bool, default=False
        Let a `Session` run each call inside the tasks that use its result. This suits a cheap
        call with a large result.
    **options
        The same for every block. A `Delayed` arrives as its value.
    """
    first: Any = inputs[0]
    if meta is None:
        meta = get_meta(first)
    all_chunks = (tuple(chunks or first.chunks[0]), *((size,) for size in meta.shape[1:]))
    name = make_unique_name(name, inline)
    graph = _build_graph(name, (0,) * (meta.ndim - 1), function, _zip_blocks(inputs), options)
    return da.Array(graph, name, all_chunks, meta=meta)


def map_tasks(
    name: str,
    function: Callable[..., Any],
    /,
    *inputs: Blocks,
    inline: bool = False,
    **options: Any,
) -> list[Delayed]:
    """Like `map_blocks`, for results that are not the chunks of an array."""
    name = make_unique_name(name, inline)
    graph = _build_graph(name, (), function, _zip_blocks(inputs), options)
    return [Delayed(key, graph, layer=name) for key in graph.layers[name]]


def create_task(name: str, function: Callable[..., Any], /, *args: Any, **options: Any) -> Delayed:
    """Create one lazy call. Lazy arguments, and lists of them, arrive as their values."""
    return map_tasks(name, function, *([arg] for arg in args), **options)[0]


def reduce_tree(name: str, combine: Callable[..., Any], parts: Blocks, **options: Any) -> Delayed:
    """Reduce `parts` in a fixed order by a tree of calls to `combine`, which takes a list."""
    level = get_blocks(parts)
    while True:
        groups = [level[start : start + SPLIT_EVERY] for start in range(0, len(level), SPLIT_EVERY)]
        level = map_tasks(name, combine, groups, **options)
        if len(level) == 1:
            return level[0]


def get_blocks(blocks: Blocks) -> list[Any]:
    """List the blocks. Those of a dask array become `Delayed` values."""
    if isinstance(blocks, da.Array):
        return [Delayed(key, blocks.dask, layer=blocks.name) for key in get_keys(blocks)]
    return list(blocks)


def get_keys(collection: da.Array | Delayed) -> list[Any]:
    return list(flatten(collection.__dask_keys__()))


def make_meta(dtype: Any, *n_columns: int) -> np.ndarray:
    """Make an empty chunk: of a vector, or of a matrix with `n_columns`."""
    return np.empty((0, *n_columns), dtype)


def get_meta(array: da.Array) -> Any:
    """Return an empty chunk with the dtype, columns and container type of `array`."""
    return type(meta_from_array(array))((0, *array.shape[1:]), dtype=array.dtype)


def unpack_task(name: str, task: Delayed, length: int) -> list[Delayed]:
    """Return a task for each item of the tuple that `task` returns."""
    return map_tasks(name, getitem, [task] * length, range(length))


def make_unique_name(name: str, inline: bool = False) -> str:
    """Return a key prefix. Dask would take a word such as `-evidence` for a hash, and hide it."""
    return f"{_INLINE_PREFIX if inline else ''}semiboost_{name.replace('-', '_')}-{uuid4().hex}"


def identity[T](value: T) -> T:
    return value


def merge_graphs(collections: Iterable[da.Array | Delayed]) -> dict[Any, Any]:
    """Merge the collections' graphs, and move each inline call into the tasks that use it."""
    graphs = {id(collection.dask): collection.dask for collection in collections}
    graph = ensure_dict(HighLevelGraph.merge(*graphs.values()), copy=True)
    inlined = {key for key, task in graph.items() if isinstance(task, Task) and _is_inline(key)}
    for key, task in graph.items():
        if isinstance(task, Task):
            _substitute_calls(graph, key, inlined)
    return graph


def _substitute_calls(graph: dict[Any, Any], key: Any, inlined: set[Any]) -> Task:
    if calls := inlined & graph[key].dependencies:
        tasks = {call: _substitute_calls(graph, call, inlined) for call in calls}
        graph[key] = graph[key].substitute(tasks)
    return graph[key]


def _is_inline(key: Any) -> bool:
    return isinstance(key, tuple) and str(key[0]).startswith(f"{_INLINE_PREFIX}semiboost_")


def _zip_blocks(inputs: Sequence[Blocks]) -> Iterable[tuple[Any, ...]]:
    return zip(*map(get_blocks, inputs), strict=True) if inputs else [()]


def _build_graph(
    name: str,
    key_suffix: tuple[int, ...],
    function: Callable[..., Any],
    calls: Iterable[Sequence[Any]],
    options: dict[str, Any],
) -> HighLevelGraph:
    dependencies: dict[int, Any] = {}
    to_task_argument = partial(_to_task_argument, dependencies=dependencies)
    kwargs = {option: to_task_argument(value) for option, value in options.items()}
    layer: dict[Any, Task] = {}
    for index, args in enumerate(calls):
        key = (name, index, *key_suffix)
        layer[key] = Task(key, _run_kernel, function, *map(to_task_argument, args), **kwargs)
    layers: dict[str, Any] = {name: layer}
    edges: dict[str, set[str]] = {name: set()}
    for value in dependencies.values():
        graph = _get_layered_graph(value)
        layers.update(graph.layers)
        edges.update(graph.dependencies)
        edges[name].update(value.__dask_layers__())
    return HighLevelGraph(layers, edges)


def _get_layered_graph(value: Delayed) -> HighLevelGraph:
    if isinstance(value.dask, HighLevelGraph):
        return value.dask
    return HighLevelGraph.from_collections(value.__dask_layers__()[0], value.dask)


def _to_task_argument(value: Any, dependencies: dict[int, Any]) -> Any:
    """Replace lazy values by references to their keys, and add them to `dependencies`."""
    if isinstance(value, Delayed):
        dependencies[id(value.dask)] = value
        return TaskRef(value.key)
    if isinstance(value, list) and any(isinstance(item, Delayed) for item in value):
        return List(*(_to_task_argument(item, dependencies) for item in value))
    return value


def _run_kernel(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    retain_freed_memory()
    # The synchronous scheduler would inherit the caller's `np.errstate`; these are the defaults.
    with limit_native_threads(), np.errstate(all="warn", under="ignore"):
        return function(*args, **kwargs)
