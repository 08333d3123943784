"""Scheduling hints: a preferred worker for each block of rows, and the priority of splits.

Dask assigns a task by the workers' estimated occupancy, which outweighs the transfer of a block.
The arrays of one block would end up on different workers, and be sent again in every round. The
preference is loose: tasks can still be stolen, and run elsewhere if their worker is lost or paused.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import dask
from distributed import Client

SPLIT_TASK = "shuffle_split"


def select_workers(client: Client, n_blocks: int) -> list[list[str]]:
    """Give each thread a range of blocks, since adjacent blocks exchange the most rows.

    The result has a list for each block: of one address, or of none if there is no worker.
    """
    slots = [worker for worker, count in sorted(client.nthreads().items()) for _ in range(count)]
    return [[slots[index * len(slots) // n_blocks]] if slots else [] for index in range(n_blocks)]


def make_annotations(
    client: Client, keys: Iterable[Any], block_counts: Collection[int]
) -> dict[str, Any]:
    """Annotate a graph with `keys`, whose block maps have a length in `block_counts`."""
    lengths = Counter(key[0] for key in keys if isinstance(key, tuple))
    annotations: dict[str, Any] = {}
    if splits := {name for name in lengths if SPLIT_TASK in str(name)}:
        annotations["priority"] = partial(_get_priority, splits=splits)
    if layers := {name: n for name, n in lengths.items() if n > 1 and n in block_counts}:
        by_length = {n: select_workers(client, n) for n in set(layers.values())}
        by_layer = {name: by_length[n] for name, n in layers.items()}
        annotations["workers"] = partial(_get_workers, by_layer=by_layer)
        annotations["allow_other_workers"] = True
    is_set_by_caller = not annotations.keys().isdisjoint(dask.get_annotations())
    return {} if is_set_by_caller else annotations


def _get_priority(key: Any, splits: Collection[Any]) -> int:
    """Split a partition at once. It would be spilled whole, and read again for each piece."""
    return int(isinstance(key, tuple) and key[0] in splits)


def _get_workers(key: Any, by_layer: Mapping[Any, Sequence[list[str]]]) -> list[str]:
    match key:
        case (name, int(index), *_) if index < len(by_layer.get(name, ())):
            return by_layer[name][index]
    return []
