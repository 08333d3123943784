"""Patching a stored sparse S, when the table is an earlier one with rows appended."""

from collections.abc import Mapping
from typing import Any

import dask.array as da
import numpy as np

from dsemiboost.data.source import RowSource
from dsemiboost.data.table import BlockTable, compute_fingerprint
from dsemiboost.execution.exchange import RowGather, shuffle_records
from dsemiboost.execution.session import Session
from dsemiboost.execution.tasks import (
    create_task,
    get_blocks,
    get_meta,
    map_blocks,
    map_tasks,
    reduce_tree,
)
from dsemiboost.rows import chunks_to_spans
from dsemiboost.similarity import graph, insertion
from dsemiboost.similarity.search import SearchResult
from dsemiboost.similarity.sparse import read_matrix, symmetrize_edges
from dsemiboost.storage.blocks import ArrayGroup
from dsemiboost.storage.store import Store, StoreEntry, read_entry_attributes

MAX_GROWTH = 2  # of the table since its last full search, and of a block over the planned size
MIN_AGREEMENT = 0.8  # the share of stored edges that must still link nearest neighbors
MAX_CANDIDATES = 3  # each stored S that may be a prefix costs one pass over the table


class RebuildRequiredError(Exception):
    """The stored S cannot be patched. The message gives the reason."""


def find_prefix_entry(
    table: BlockTable, store: Store, settings: Mapping[str, Any]
) -> StoreEntry | None:
    """Find the largest stored S with the same settings whose rows are the first rows of `table`.

    Return None if no smaller S is stored, and raise `RebuildRequiredError` if none can be patched.
    """
    candidates = [
        stored
        for stored in map(read_entry_attributes, store.list_entries("similarity"))
        if "searched_rows" in (stored.get("facts") or {})
        and stored["settings"]["rows"] < table.n_rows
        and {**stored["settings"], "data": settings["data"], "rows": table.n_rows} == settings
    ]
    if not candidates:
        return None
    # Only weights that are scaled row by row stay valid when the embedding is fitted again.
    if settings["sigma"] is not None or settings["sigma_percentile"] is not None:
        raise RebuildRequiredError("sigma or sigma_percentile is set")
    candidates.sort(key=lambda stored: -stored["settings"]["rows"])
    source = RowSource(get_blocks(table.blocks), table.blocks.chunks[0], get_meta(table.blocks))
    for stored in candidates[:MAX_CANDIDATES]:
        prefix = source.to_blocks(table.session, chunks_to_spans(stored["input_chunks"]))
        if compute_fingerprint(table.session, prefix) == stored["settings"]["data"]:
            return store.open_entry("similarity", stored["settings"])
    raise RebuildRequiredError("the earlier rows have changed, or are no longer the first ones")


def append_rows(session: Session, points: da.Array, prefix: StoreEntry, k: int) -> SearchResult:
    """Extend the S in `prefix` to all rows of `points`, or raise `RebuildRequiredError`."""
    facts, old_chunks = prefix.attributes["facts"], prefix.attributes["chunks"]
    n_rows, n_old = points.shape[0], sum(old_chunks)
    if n_rows > MAX_GROWTH * facts["searched_rows"]:
        raise RebuildRequiredError(f"the table has over {MAX_GROWTH} times its searched rows")
    group = prefix.group / "matrix"
    old_matrix, rows = read_matrix(group, old_chunks)
    cells = map_tasks("read-cells", _read_cells, group.list_blocks(len(old_chunks)))
    rows, cells = session.persist(rows, cells, phase="Cells")
    old_points = RowGather(session, rows, points.chunks[0])(points)
    [old_points] = session.persist(old_points, phase="Cells")
    _check_agreement(session, old_matrix, old_points, k)

    centers = map_tasks("cell-centers", insertion.compute_cell_centers, old_points, cells)
    index = create_task("index-cells", insertion.index_cells, centers, facts["probes"])
    spans = chunks_to_spans(points.chunks[0])
    first = next(number for number, span in enumerate(spans) if span.stop > n_old)
    inputs = get_blocks(points)[first:], spans[first:]
    outgoing = map_tasks("assign", insertion.address_new_rows, *inputs, n_old=n_old, index=index)
    new, index = session.persist(shuffle_records(outgoing, len(old_chunks)), index, phase="Cells")
    n_new = session.compute(map_tasks("count-rows", _count_members, new))
    chunks = np.add(old_chunks, n_new).tolist()
    if max(chunks) > MAX_GROWTH * points.chunks[0][0]:
        raise RebuildRequiredError("the new rows are concentrated in a few blocks")

    members = map_tasks("join", insertion.join_members, rows, cells, old_points, new, inline=True)
    spans, ends = chunks_to_spans(chunks), np.cumsum(chunks)
    outgoing = map_tasks("probe-cells", insertion.address_queries, new, spans, index=index)
    queries = shuffle_records(outgoing, len(chunks))
    outgoing = map_tasks("search", insertion.search_cells, members, queries, spans, ends=ends, k=k)
    matches = shuffle_records(outgoing, len(chunks))
    blocks = map_tasks("merge", insertion.merge_matches, members, matches, spans, old_chunks)
    [blocks] = session.persist(blocks, phase="Neighbors")

    edges = map_tasks("list-edges", graph.list_edges, blocks, spans, inline=True)
    matrix = map_blocks(
        "patch",
        insertion.add_old_edges,
        *(symmetrize_edges(edges, chunks), old_matrix, chunks_to_spans(old_chunks)),
        old_ends=np.cumsum(old_chunks),
        shifts=np.cumsum(n_new) - n_new,
    )
    facts = {key: facts[key] for key in ("search", "cells", "probes", "searched_rows")}
    return SearchResult(matrix, blocks, facts | {"patched": True, "appended_rows": n_rows - n_old})


def _check_agreement(session: Session, matrix: da.Array, points: da.Array, k: int) -> None:
    """Check that the stored edges still link near points in the embedding of today's table."""
    inputs = matrix, points, chunks_to_spans(matrix.chunks[0])
    counts = map_tasks("check-edges", insertion.count_stored_neighbors, *inputs, k=k)
    [(n_valid, n_checked)] = session.compute([reduce_tree("check-edges", sum, counts)], "Cells")
    if n_valid < MIN_AGREEMENT * n_checked:
        raise RebuildRequiredError(
            f"its embedding no longer fits the data: {n_valid / n_checked:.0%} of the checked "
            "edges still link nearest neighbors"
        )


def _read_cells(group: ArrayGroup) -> np.ndarray:
    return group.read_array("cells")


def _count_members(members: insertion.Members) -> int:
    return len(members.rows)
