"""Kernels that insert new rows into a sparse S, without a search for the neighbors of old rows.

A new row joins the end of the block that has its nearest cell. Its neighbors are searched among
the members of its `n_probes` nearest cells. Old rows gain the reverse of the new edges.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dsemiboost.rows import take_rows
from dsemiboost.similarity.cells import LISTS_PER_PROBE, Cells, index_points, probe_cells
from dsemiboost.similarity.graph import NeighborBlock, find_blocks, is_outside
from dsemiboost.similarity.neighbors import (
    Neighbors,
    compute_edge_weights,
    compute_group_means,
    exclude_own_ids,
    find_duplicates,
    find_nearest,
    find_nearest_in_groups,
)

AGREEMENT_QUERIES = 16  # for each block


class Members(NamedTuple):
    """Rows of X, with their cells and points."""

    rows: np.ndarray
    cells: np.ndarray
    points: np.ndarray


class CellIndex(NamedTuple):
    """The cells of all blocks, numbered block after block."""

    cells: Cells
    block_starts: np.ndarray  # each block's first cell, and then the number of cells

    def locate_cells(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the block of each of `cells`, and its number within that block."""
        blocks = find_blocks(cells, self.block_starts[1:])
        return blocks, (cells - self.block_starts[blocks]).astype(np.int32)


class Queries(NamedTuple):
    """New rows by position, each with one cell to search."""

    positions: np.ndarray
    cells: np.ndarray
    points: np.ndarray


class Matches(NamedTuple):
    """For each of `Queries`, its position and its nearest members of the cell."""

    positions: np.ndarray
    neighbors: np.ndarray
    distances: np.ndarray


def count_stored_neighbors(
    block: sparse.csr_array, points: np.ndarray, span: slice, k: int
) -> np.ndarray:
    """Count, for a few rows, the edges within the block that are still among the shortest.

    A row with m stored edges of that kind, up to `k`, should have them to its m nearest points of
    the block. The result is the number that are no longer than those, and the number checked.
    """
    rows = np.linspace(0, len(points) - 1, AGREEMENT_QUERIES).astype(int)
    nearest = find_nearest(points[rows], points, k + 1).distances[:, 1:]
    counts = np.zeros(2, int)
    for row, distances in zip(rows, nearest, strict=True):
        columns = block.indices[block.indptr[row] : block.indptr[row + 1]] - span.start
        columns = columns[(columns >= 0) & (columns < len(points))]
        # Stored edges that cross blocks may be among the k shortest, and cannot be checked here.
        n_checked = min(len(columns), k // 2 + 1)
        lengths = np.sort(np.square(points[columns] - points[row]).sum(axis=1))[:n_checked]
        counts += (lengths <= 1.001 * distances[-1]).sum(), n_checked
    return counts


def compute_cell_centers(points: np.ndarray, cells: np.ndarray) -> np.ndarray:
    return compute_group_means(points, cells, cells.max() + 1)


def index_cells(centers_by_block: Sequence[np.ndarray], n_probes: int) -> CellIndex:
    centers = np.concatenate(centers_by_block)
    n_probes = min(n_probes + 2, len(centers))  # a cell that spans two blocks takes two probes
    starts = np.cumsum([0, *map(len, centers_by_block)])
    return CellIndex(Cells(index_points(centers, LISTS_PER_PROBE * n_probes), n_probes), starts)


def address_new_rows(
    points: np.ndarray, span: slice, n_old: int, index: CellIndex
) -> tuple[np.ndarray, Members]:
    """Address the rows of a block of X from `n_old` on to the blocks of their nearest cells."""
    rows = np.arange(max(span.start, n_old), span.stop)
    points = take_rows(points, rows - span.start)
    blocks, cells = index.locate_cells(index.cells.centers.find_points(points, 1)[:, 0])
    return blocks, Members(rows, cells, points)


def join_members(rows: np.ndarray, cells: np.ndarray, points: np.ndarray, new: Members) -> Members:
    return Members(
        np.concatenate([rows, new.rows], dtype=rows.dtype),
        np.concatenate([cells, new.cells]),
        np.concatenate([points, new.points]),
    )


def address_queries(new: Members, span: slice, index: CellIndex) -> tuple[np.ndarray, Queries]:
    """Address the `new` rows, which end `span`, to the block of each cell that they probe."""
    probes = probe_cells(new.points, index.cells) if len(new.rows) else np.empty((0, 1), int)
    queries = np.nonzero(probes >= 0)[0]
    blocks, cells = index.locate_cells(probes[probes >= 0])
    return blocks, Queries(span.stop - len(new.rows) + queries, cells, new.points[queries])


def search_cells(
    members: Members, queries: Queries, span: slice, ends: np.ndarray, k: int
) -> tuple[np.ndarray, Matches]:
    """Search each query's cell, and address the matches back to the query's block."""
    # k + 1 copies of a point are enough.
    kept = np.delete(np.arange(len(members.rows)), find_duplicates(members.points, k + 1)[0])
    candidates = take_rows(members.points, kept), members.cells[kept]
    found = find_nearest_in_groups(queries.points, queries.cells, *candidates, k + 1)
    neighbors, distances = exclude_own_ids(found, queries.positions, span.start + kept)
    matches = Matches(queries.positions, neighbors.astype(members.rows.dtype), distances)
    return find_blocks(queries.positions, ends), matches


def merge_matches(members: Members, matches: Matches, span: slice, n_old: int) -> NeighborBlock:
    """Keep each new row's nearest matches over all its cells. The block had `n_old` rows."""
    k, n_new = matches.neighbors.shape[1], len(members.rows) - n_old
    # One slot for each pair of a new row and a cell that it probed.
    queries = matches.positions - (span.start + n_old)
    order = np.argsort(queries, kind="stable")
    slots = np.arange(len(order)) - queries[order].searchsorted(queries[order])
    shape = n_new, slots.max(initial=0) + 1, k
    neighbors, distances = np.full(shape, -1, members.rows.dtype), np.zeros(shape, np.float32)
    neighbors[queries[order], slots] = matches.neighbors[order]
    distances[queries[order], slots] = matches.distances[order]
    distances = np.where(neighbors >= 0, distances, np.inf).reshape(n_new, shape[1] * k)
    best = np.arange(n_new)[:, None], distances.argsort(axis=1, kind="stable")[:, :k]
    nearest = Neighbors(neighbors.reshape(distances.shape)[best], distances[best])
    return NeighborBlock(
        members.rows, members.cells, nearest.indices, compute_edge_weights(nearest)
    )


def add_old_edges(
    new: sparse.csr_array,
    old: sparse.csr_array,
    old_span: slice,
    old_ends: np.ndarray,
    shifts: np.ndarray,
) -> sparse.csr_array:
    """Add a block of the stored S, whose columns move by the `shifts` of their blocks."""
    shifts = shifts.astype(old.indices.dtype)
    indices = old.indices + shifts[find_blocks(np.array(old_span.start), old_ends)]
    outside = np.flatnonzero(is_outside(old.indices, old_span))
    indices[outside] = old.indices[outside] + shifts[find_blocks(old.indices[outside], old_ends)]
    indptr = np.pad(old.indptr, (0, new.shape[0] - old.shape[0]), mode="edge")
    return new + sparse.csr_array((old.data, indices, indptr), new.shape)
