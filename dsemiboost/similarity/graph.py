"""Kernels that build the sparse S block by block: routing, searching and symmetrizing.

The rows of S are sorted by cell. A row's index in that order is its *position*, and a block is a
range of positions, so that most of a row's neighbors are in its own block. The positions outside
a block that its rows refer to are the block's *halo*.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from dsemiboost.execution.threads import map_in_threads
from dsemiboost.rows import group_indices, make_row_indices, make_spans, sort_unique, take_rows
from dsemiboost.similarity.neighbors import (
    Neighbors,
    compute_edge_weights,
    find_duplicates,
    find_nearest_others,
)

MAX_QUERIES = 2_048  # of one cell at a time, so that threads can share a large cell


class PointRecords(NamedTuple):
    """Points on their way to the blocks in which they are members or candidates."""

    positions: np.ndarray
    rows: np.ndarray
    points: np.ndarray
    probes: np.ndarray  # the cells in which each is a candidate, padded with -1


class NeighborBlock(NamedTuple):
    """For each position of a block: its row of X, its cell, and its weighted neighbors."""

    row_order: np.ndarray
    cells: np.ndarray  # numbered from zero in each block
    neighbors: np.ndarray  # positions, padded with -1; after an append, of the new rows alone
    weights: np.ndarray


class Edges(NamedTuple):
    sources: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


def get_index_dtype(n_rows: int) -> type[np.signedinteger]:
    return np.int32 if n_rows < 2**31 else np.int64


def count_cell_members(probes: np.ndarray, n_cells: int) -> np.ndarray:
    return np.bincount(probes[:, 0], minlength=n_cells)


def assign_positions(probes: np.ndarray, offsets: np.ndarray, cell_sizes: np.ndarray) -> np.ndarray:
    """Sort rows by cell. `offsets` counts each cell's members in the earlier blocks of X."""
    counts = count_cell_members(probes, len(cell_sizes))
    starts = cell_sizes.cumsum() - cell_sizes + offsets
    positions = np.empty(len(probes), get_index_dtype(cell_sizes.sum()))
    positions[np.argsort(probes[:, 0], kind="stable")] = _concatenate_ranges(starts, counts)
    return positions


def address_points(
    points: np.ndarray,
    probes: np.ndarray,
    positions: np.ndarray,
    span: slice,
    cell_sizes: np.ndarray,
    block_rows: int,
    k: int,
) -> tuple[np.ndarray, PointRecords]:
    """Address each point to every block of S in which it is a member or a candidate."""
    probes = probes.copy()
    probes[find_duplicates(points, k + 1)[0]] = -1  # k + 1 copies of a point are enough
    candidates, cells = np.nonzero(probes >= 0)[0], probes[probes >= 0]
    # A cell can span several blocks, and then each of them needs its candidates.
    cell_ends = cell_sizes.cumsum()
    first_blocks = (cell_ends - cell_sizes) // block_rows
    block_counts = np.where(cell_sizes > 0, (cell_ends - 1) // block_rows - first_blocks + 1, 0)
    repeats = block_counts[cells]
    blocks = np.r_[_concatenate_ranges(first_blocks[cells], repeats), positions // block_rows]
    indices = np.r_[candidates.repeat(repeats), np.arange(len(points))]
    blocks, sent = np.divmod(sort_unique(blocks * len(points) + indices), len(points))
    rows = (span.start + sent).astype(positions.dtype)
    records = PointRecords(positions[sent], rows, take_rows(points, sent), take_rows(probes, sent))
    return blocks.astype(np.int32), records


def search_block(
    records: PointRecords,
    span: slice,
    cell_sizes: np.ndarray,
    k: int,
    sigma: float | None,
    n_threads: int = 1,
) -> NeighborBlock:
    """Find the `k` neighbors of each position in `span`, cell by cell."""
    positions, rows, points, probes = records
    members = np.flatnonzero((positions >= span.start) & (positions < span.stop))
    members = members[np.argsort(positions[members])]

    neighbors = np.full((len(members), k), -1, positions.dtype)
    distances = np.zeros((len(members), k), np.float32)
    duplicates, originals = find_duplicates(take_rows(points, members), k)
    neighbors[duplicates] = span.start + originals
    searched = np.delete(np.arange(len(members)), duplicates)
    cells = cell_sizes.cumsum().searchsorted(make_row_indices(span), side="right")
    is_candidate = (probes >= cells[0]) & (probes <= cells[-1])
    candidates, n_cells = np.nonzero(is_candidate)[0], cells[-1] - cells[0] + 1
    batches = [
        (searched[in_cell[batch]], entries)
        for in_cell, entries in zip(
            group_indices(cells[searched] - cells[0], n_cells),
            group_indices(probes[is_candidate] - cells[0], n_cells),
            strict=True,
        )
        if len(entries)
        for batch in make_spans(len(in_cell), MAX_QUERIES)
    ]

    def search_batch(batch: tuple[np.ndarray, np.ndarray]) -> None:
        indices, entries = batch
        queries, others = members[indices], candidates[entries]
        neighbors[indices], distances[indices] = find_nearest_others(
            take_rows(points, queries),
            positions[queries],
            take_rows(points, others),
            positions[others],
            k,
        )

    map_in_threads(search_batch, batches, n_threads)
    weights = compute_edge_weights(Neighbors(neighbors, distances), sigma)
    local_cells = np.cumsum(np.diff(cells, prepend=cells[0]) > 0, dtype=np.int32)
    return NeighborBlock(rows[members], local_cells, neighbors, weights.astype(np.float32))


def list_edges(block: NeighborBlock, span: slice) -> Edges:
    """List the edges of the last `len(block.neighbors)` positions of `span`."""
    is_present = block.neighbors >= 0
    sources = span.stop - len(block.neighbors) + np.nonzero(is_present)[0]
    targets = block.neighbors[is_present]
    return Edges(sources.astype(targets.dtype), targets, block.weights[is_present])


def address_reversed_edges(
    edges: Edges, span: slice, block_ends: np.ndarray
) -> tuple[np.ndarray, Edges]:
    """Reverse the edges that leave `span`, and address each to the block of its new source."""
    leaving = _reverse_edges(edges, np.flatnonzero(is_outside(edges.targets, span)))
    return find_blocks(leaving.sources, block_ends), leaving


def symmetrize_block(edges: Edges, incoming: Edges, span: slice, n_rows: int) -> sparse.csr_array:
    """Build one block of (W + Wᵀ) / 2 from its own edges and those reversed by other blocks."""
    within = _reverse_edges(edges, np.flatnonzero(~is_outside(edges.targets, span)))
    sources, targets, weights = map(np.concatenate, zip(edges, within, incoming, strict=True))
    shape = span.stop - span.start, n_rows
    return sparse.csr_array((weights / 2, (sources - span.start, targets)), shape)


def find_blocks(indices: np.ndarray, block_ends: np.ndarray) -> np.ndarray:
    return block_ends.searchsorted(indices, side="right").astype(np.int32)


def find_halo(block: sparse.csr_array, span: slice) -> np.ndarray:
    return sort_unique(block.indices[is_outside(block.indices, span)])


def localize_columns(block: sparse.csr_array, halo: np.ndarray, span: slice) -> sparse.csr_array:
    """Renumber a block's columns: first its own positions, and then those of its `halo`."""
    outside = np.flatnonzero(is_outside(block.indices, span))
    indices = block.indices - span.start
    indices[outside] = block.shape[0] + halo.searchsorted(block.indices[outside])
    # The copy also releases the longer array that summing duplicate edges leaves behind.
    return sparse.csr_array((block.data.copy(), indices, block.indptr), block.shape)


def relabel_columns(block: sparse.csr_array, columns: np.ndarray) -> sparse.csr_array:
    """Move each entry from column j to column `columns[j]`."""
    return sparse.csr_array((block.data, columns[block.indices], block.indptr), block.shape)


def is_outside(positions: np.ndarray, span: slice) -> np.ndarray:
    return (positions < span.start) | (positions >= span.stop)


def _reverse_edges(edges: Edges, indices: np.ndarray) -> Edges:
    return Edges(edges.targets[indices], edges.sources[indices], edges.weights[indices])


def _concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())
