"""Moving rows between B blocks with O(B log B) tasks and dependencies, in place of B².

Both exchanges are butterfly networks: log B stages of B nodes, each with a bounded fan-in.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import getitem
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.delayed import Delayed

from dsemiboost.execution.placement import SPLIT_TASK
from dsemiboost.execution.session import Session
from dsemiboost.execution.tasks import get_blocks, get_meta, map_blocks, map_tasks
from dsemiboost.rows import Rows, make_spans, sort_unique, stack_rows, take_rows

MAX_FAN_IN = 12

# The target block of each record, and the records as a named tuple of equally long arrays.
type Addressed = tuple[np.ndarray, Any]


def shuffle_records(sources: Sequence[Delayed], n_targets: int) -> list[Delayed]:
    """Send each of the sources' `Addressed` records to its target block, in source order.

    This is for large data that moves once. No task holds much more than one source.
    """
    return _shuffle_to_range(list(sources), slice(0, n_targets))


class RowGather:
    """Fancy indexing, `array[indices]`, for any array whose blocks have the row counts `chunks`.

    This is for data that moves in every round, so the routes are computed once and persisted.
    """

    def __init__(self, session: Session, indices: da.Array, chunks: Sequence[int]) -> None:
        self._chunks = indices.chunks[0]
        self._root = _plan_stage(get_blocks(indices), list(accumulate(chunks, initial=0)))
        stages = self._root.list_stages()
        for stage, routes in zip(stages, session.persist(*(s.routes for s in stages)), strict=True):
            stage.routes[:] = routes

    def __call__(self, array: da.Array) -> da.Array:
        return map_blocks(
            "gather-rows",
            _follow_route,
            self._root.list_inputs(get_blocks(array)),
            self._root.routes,
            meta=get_meta(array),
            chunks=self._chunks,
            inline=True,
        )


class _Route(NamedTuple):
    offsets: list[np.ndarray]  # the rows to take from each input
    permutation: np.ndarray | None  # restores the requested order, unless that is ascending


class _Stage(NamedTuple):
    """Nodes that read either all source blocks, or one node of each earlier stage."""

    routes: list[Delayed]
    parents: list[tuple[slice, _Stage]]  # each serves a range of the source blocks
    fan_in: int  # this many consecutive nodes share their inputs

    def list_stages(self) -> list[_Stage]:
        return [self, *(stage for _, parent in self.parents for stage in parent.list_stages())]

    def list_inputs(self, blocks: list[Delayed]) -> list[list[Delayed]]:
        if not self.parents:
            return [blocks] * len(self.routes)
        outputs = [
            map_tasks(
                "gather-relay", _follow_route, parent.list_inputs(blocks[span]), parent.routes
            )
            for span, parent in self.parents
        ]
        return _transpose_outputs(outputs, len(self.routes), self.fan_in)


def _plan_stage(requests: list[Delayed], bounds: list[int]) -> _Stage:
    """Plan the nodes that deliver the rows `requests`, from the blocks between `bounds`."""
    n_sources = len(bounds) - 1
    if n_sources <= MAX_FAN_IN:
        return _Stage(map_tasks("gather-route", _find_route, requests, bounds=bounds), [], 1)
    groups = _split_evenly(n_sources)
    batches = [requests[batch] for batch in make_spans(len(requests), len(groups))]
    parents, supplies = [], []
    for group in groups:
        own_bounds = bounds[group.start : group.stop + 1]
        limits = own_bounds[0], own_bounds[-1]
        supplies.append(map_tasks("gather-request", _merge_requests, batches, limits=limits))
        parents.append((group, _plan_stage(supplies[-1], own_bounds)))
    supplied = _transpose_outputs(supplies, len(requests), len(groups))
    bounds = [*(bounds[group.start] for group in groups), bounds[-1]]
    routes = map_tasks("gather-route", _find_route, requests, supplied, bounds=bounds)
    return _Stage(routes, parents, len(groups))


def _transpose_outputs(outputs: list[list[Delayed]], n_nodes: int, fan_in: int) -> list[list[Any]]:
    """List for each node the output of every parent stage that serves its batch."""
    return [[output[node // fan_in] for output in outputs] for node in range(n_nodes)]


def _split_evenly(n_blocks: int) -> list[slice]:
    """Split blocks into ranges, so that there are the fewest stages, all of one fan-in."""
    n_stages = max(1, math.ceil(math.log(n_blocks, MAX_FAN_IN)))
    return make_spans(n_blocks, math.ceil(n_blocks / math.ceil(n_blocks ** (1 / n_stages))))


def _merge_requests(requests: list[np.ndarray], limits: tuple[int, int]) -> np.ndarray:
    inside = [request[(request >= limits[0]) & (request < limits[1])] for request in requests]
    return sort_unique(np.concatenate(inside))


def _find_route(
    request: np.ndarray, supplied: list[np.ndarray] | None = None, *, bounds: list[int]
) -> _Route:
    """Locate the rows `request` in inputs that hold the `supplied` rows, or else all rows."""
    permutation = None
    if (request[1:] < request[:-1]).any():
        order = np.argsort(request)
        request, permutation = request[order], np.empty(len(order), np.int32)
        permutation[order] = np.arange(len(order))
    parts = np.split(request, request.searchsorted(np.array(bounds[1:-1], request.dtype)))
    if supplied is None:
        offsets = [part - start for part, start in zip(parts, bounds[:-1], strict=True)]
    else:
        offsets = [rows.searchsorted(part) for part, rows in zip(parts, supplied, strict=True)]
    return _Route([part.astype(np.int32, copy=False) for part in offsets], permutation)


def _follow_route(inputs: list[Rows], route: _Route) -> Rows:
    rows = stack_rows(list(map(take_rows, inputs, route.offsets, strict=True)))
    return rows if route.permutation is None else take_rows(rows, route.permutation)


def _shuffle_to_range(sources: list[Delayed], targets: slice) -> list[Delayed]:
    if targets.stop - targets.start == 1:
        return map_tasks("shuffle-merge", _concatenate_records, [sources], inline=True)
    groups = _split_evenly(targets.stop - targets.start)
    bounds = [*(targets.start + group.start for group in groups), targets.stop]
    partitions = map_tasks("shuffle-partition", _partition_records, sources, bounds=bounds)
    repeated = [partition for _ in groups for partition in partitions]
    indices = [index for index in range(len(groups)) for _ in partitions]
    all_pieces = map_tasks(SPLIT_TASK, getitem, repeated, indices)
    results = []
    for span, (start, stop) in zip(
        make_spans(len(all_pieces), len(partitions)), pairwise(bounds), strict=True
    ):
        pieces = all_pieces[span]
        if stop - start > 1:
            batches = [pieces[batch] for batch in make_spans(len(pieces), len(groups))]
            pieces = map_tasks("shuffle-merge", _concatenate_addressed, batches, inline=True)
        results += _shuffle_to_range(pieces, slice(start, stop))
    return results


def _partition_records(addressed: Addressed, bounds: list[int]) -> list[Addressed]:
    targets, records = addressed
    order = np.argsort(targets.astype(np.min_scalar_type(bounds[-1])), kind="stable")
    return [
        (targets[part], type(records)(*(take_rows(column, part) for column in records)))
        for part in np.split(order, targets[order].searchsorted(bounds[1:-1]))
    ]


def _concatenate_addressed(parts: list[Addressed]) -> Addressed:
    return np.concatenate([targets for targets, _ in parts]), _concatenate_records(parts)


def _concatenate_records(parts: list[Addressed]) -> Any:
    records = [records for _, records in parts]
    return type(records[0])(*map(stack_rows, zip(*records, strict=True)))
