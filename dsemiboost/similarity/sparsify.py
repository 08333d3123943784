"""Reducing an all-pairs S to each row's strongest edges, for steps that follow edges."""

from collections.abc import Callable, Iterator
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from dsemiboost.execution.tasks import map_tasks
from dsemiboost.similarity.all_pairs import AllPairsSimilarity, BlockPair
from dsemiboost.similarity.base import SimilarityMatrix
from dsemiboost.similarity.graph import Edges, get_index_dtype
from dsemiboost.similarity.sparse import SparseSimilarity, symmetrize_edges
from dsemiboost.similarity.tiles import Tile

N_EDGES = 11  # the diagonal is usually among them


class StrongestEdges(NamedTuple):
    """The `N_EDGES` largest entries of each row, and their columns."""

    weights: np.ndarray
    columns: np.ndarray


def sparsify_matrix(S: SimilarityMatrix) -> SparseSimilarity:
    """Return S with the same row order and at most `N_EDGES` edges from each row, if dense."""
    if isinstance(S, SparseSimilarity):
        return S
    assert isinstance(S, AllPairsSimilarity)
    spans, chunks = S.spans, S.row_order.chunks[0]
    by_pair = map_tasks(
        "strongest-edges",
        _find_strongest_edges,
        S.pairs,
        S.source.operands,
        iterate_tiles=S.source.iterate_tiles,
        spans=spans,
    )
    parts: list[list[Any]] = [[] for _ in spans]
    for side in (0, 1):
        halves = map_tasks("strongest-edges", getitem, by_pair, [side] * len(by_pair))
        for pair, half in zip(S.pairs, halves, strict=True):
            if not (side and pair.on_diagonal):
                parts[(pair.i, pair.j)[side]].append(half)
    edges = map_tasks("list-edges", _list_edges, parts, spans, n_rows=S.shape[0])
    return SparseSimilarity(S.session, symmetrize_edges(edges, chunks), S.row_order, {}, chunks)


def _find_strongest_edges(
    pair: BlockPair, operand: Any, iterate_tiles: Callable[..., Iterator[Tile]], spans: list[slice]
) -> list[StrongestEdges]:
    """Return those of the chunk's rows and those of its columns."""
    sides = [
        StrongestEdges(np.zeros((n_rows, N_EDGES), np.float32), np.zeros((n_rows, N_EDGES), int))
        for n_rows in pair.region.shape
    ]
    if pair.on_diagonal:
        sides[1] = sides[0]
    for (rows, columns), values in iterate_tiles(pair, operand):
        _update_edges(sides[0], rows, values, spans[pair.j].start + columns.start)
        if not (pair.on_diagonal and rows == columns):
            _update_edges(sides[1], columns, values.T, spans[pair.i].start + rows.start)
    return sides


def _update_edges(edges: StrongestEdges, rows: slice, tile: np.ndarray, first_column: int) -> None:
    columns = np.broadcast_to(first_column + np.arange(tile.shape[1]), tile.shape)
    current = StrongestEdges(edges.weights[rows], edges.columns[rows])
    edges.weights[rows], edges.columns[rows] = _merge_edges(
        [current, StrongestEdges(tile, columns)]
    )


def _merge_edges(parts: list[StrongestEdges]) -> StrongestEdges:
    weights, columns = (np.hstack(arrays) for arrays in zip(*parts, strict=True))
    best = np.arange(len(weights))[:, None], np.argpartition(weights, -N_EDGES)[:, -N_EDGES:]
    return StrongestEdges(weights[best], columns[best])


def _list_edges(parts: list[StrongestEdges], span: slice, n_rows: int) -> Edges:
    (weights, columns), dtype = _merge_edges(parts), get_index_dtype(n_rows)
    rows, ranks = np.nonzero(weights)
    return Edges(
        (span.start + rows).astype(dtype), columns[rows, ranks].astype(dtype), weights[rows, ranks]
    )
