"""The distributed search for every row's nearest neighbors."""

import math
from functools import partial
from itertools import accumulate
from operator import add, itemgetter
from typing import Any, NamedTuple

import dask.array as da
from dask.delayed import Delayed

from dsemiboost.data.sizes import SAMPLE_VALUES
from dsemiboost.data.table import compute_fingerprint, sample_rows
from dsemiboost.execution.exchange import shuffle_records
from dsemiboost.execution.session import Session
from dsemiboost.execution.tasks import create_task, map_tasks, reduce_tree
from dsemiboost.rows import chunks_to_spans
from dsemiboost.similarity import cells, graph
from dsemiboost.similarity.graph import NeighborBlock
from dsemiboost.similarity.sparse import symmetrize_edges
from dsemiboost.storage.blocks import ArrayGroup

EXACT_ROWS = 20_000  # up to this size, the search is exact
RECALL_QUERIES = 400
_STORED_ARRAYS = ("row_order", "cells", "neighbors", "weights")


class SearchResult(NamedTuple):
    """A sparse S that is not yet stored."""

    matrix: da.Array
    blocks: list[Delayed]  # a persisted `NeighborBlock` for each chunk of `matrix`
    facts: dict[str, Any]


def search_neighbors(
    session: Session, points: da.Array, k: int, sigma: float | None, checkpoint: ArrayGroup | None
) -> SearchResult:
    """Sort the rows by cell, and search each block of positions.

    Parameters
    ----------
    session : Session
    points : dask array
        In equal blocks.
    k : int
        The number of neighbors.
    sigma : float or None
        The kernel width, or None to scale each row by its own neighbors.
    checkpoint : ArrayGroup or None
        Receives each finished block, and supplies those of an interrupted search.
    """
    spans = chunks_to_spans(points.chunks[0])
    partitioning, facts = _fit_cells(session, points, k)
    probes = map_tasks("probe-cells", cells.probe_cells, points, cells=partitioning)
    counts = map_tasks("count-members", graph.count_cell_members, probes, n_cells=facts["cells"])
    *offsets, sizes = accumulate(counts, _add_counts, initial=0)
    positions = map_tasks("sort-by-cell", graph.assign_positions, probes, offsets, cell_sizes=sizes)
    probes, positions, sizes = session.persist(probes, positions, sizes, phase="Cells")

    outgoing = map_tasks(
        "address-points",
        graph.address_points,
        *(points, probes, positions, spans),
        cell_sizes=sizes,
        block_rows=spans[0].stop,
        k=k,
        inline=True,
    )
    incoming = shuffle_records(outgoing, len(spans))
    search = partial(
        graph.search_block, k=k, sigma=sigma, n_threads=session.n_threads // len(spans)
    )
    blocks = map_tasks("search", search, incoming, spans, cell_sizes=sizes)
    if checkpoint:
        # Other hardware may round to other positions, for which the stored blocks are not valid.
        group = checkpoint / compute_fingerprint(session, positions)
        blocks, facts["blocks_resumed"] = _checkpoint_blocks(session, blocks, group)
    [blocks] = session.persist(blocks, phase="Neighbors")
    edges = map_tasks("list-edges", graph.list_edges, blocks, spans, inline=True)
    return SearchResult(symmetrize_edges(edges, points.chunks[0]), blocks, facts)


def _fit_cells(session: Session, points: da.Array, k: int) -> tuple[Delayed, dict[str, Any]]:
    """Fit the cells, with as many probes as the exact neighbors of a few rows require."""
    n_rows, n_dimensions = points.shape
    if n_rows <= EXACT_ROWS:
        single_cell = create_task("fit-cells", cells.make_single_cell, n_dimensions)
        return single_cell, {"search": "exact", "cells": 1}
    queries = sample_rows(points, RECALL_QUERIES)
    nearest = map_tasks("scan", cells.find_nearest_points, points, queries=queries, k=k + 1)
    exact = reduce_tree("scan-merge", cells.merge_nearest_points, nearest, k=k + 1)
    centers = _fit_centers(points)
    task = create_task("calibrate", cells.calibrate_probes, centers, queries, exact, n_rows)
    [result] = session.persist(task, phase="Cells")
    [facts] = session.compute([create_task("describe-cells", _describe_cells, result)])
    return create_task("get-cells", itemgetter(0), result), facts | {"searched_rows": n_rows}


def _fit_centers(points: da.Array) -> Delayed:
    """Fit the cells' centers on a sample, of which no task holds more than about one region's."""
    n_rows, n_dimensions = points.shape
    region_size = min(cells.REGION_SAMPLE_ROWS, SAMPLE_VALUES // n_dimensions)
    sample_size = n_rows // cells.CELL_ROWS * cells.SAMPLE_ROWS_PER_CELL
    sample = sample_rows(points, min(max(sample_size, EXACT_ROWS), region_size))
    if sample_size <= region_size:
        return create_task("fit-cells", cells.fit_cells, sample, n_rows)
    n_regions, fraction = math.ceil(sample_size / region_size), sample_size / n_rows
    regions = create_task("fit-regions", cells.fit_regions, sample, n_regions)
    outgoing = map_tasks(
        "address-sample",
        cells.address_sample,
        *(points, chunks_to_spans(points.chunks[0])),
        fraction=fraction,
        regions=regions,
        inline=True,
    )
    samples = shuffle_records(outgoing, n_regions)
    centers = map_tasks("fit-cells", cells.fit_region_cells, samples, fraction=fraction)
    return reduce_tree("fit-cells", cells.concatenate_centers, centers)


def _checkpoint_blocks(
    session: Session, blocks: list[Delayed], group: ArrayGroup
) -> tuple[list[Delayed], int]:
    """Read the blocks that `group` has, and write the others. Also count the former."""
    groups, is_stored = group.list_blocks(len(blocks)), [False] * len(blocks)
    if group.location.exists():
        is_stored = session.compute(map_tasks("verify", _verify_block, groups))
    reads = map_tasks("read-neighbors", _read_block, groups)
    writes = map_tasks("write-neighbors", _write_block, groups, blocks)
    choices = zip(is_stored, reads, writes, strict=True)
    return [read if stored else write for stored, read, write in choices], sum(is_stored)


def _add_counts(total: Any, counts: Delayed) -> Any:
    return create_task("count-members", add, total, counts)


def _describe_cells(result: tuple[cells.Cells, float]) -> dict[str, Any]:
    partitioning, recall = result
    return {
        "search": "approximate",
        "cells": partitioning.n_cells,
        "probes": partitioning.n_probes,
        "estimated_recall": round(recall, 4),
    }


def _verify_block(group: ArrayGroup) -> bool:
    return group.verify_arrays(*_STORED_ARRAYS)


def _read_block(group: ArrayGroup) -> NeighborBlock:
    return NeighborBlock(*map(group.read_array, _STORED_ARRAYS))


def _write_block(group: ArrayGroup, block: NeighborBlock) -> NeighborBlock:
    group.write_arrays(**dict(zip(_STORED_ARRAYS, block, strict=True)))
    return block
