"""The sparse S: a dask array of CSR chunks, whose product exchanges only each block's halo."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.delayed import Delayed
from scipy import sparse

from dsemiboost.execution.exchange import RowGather, shuffle_records
from dsemiboost.execution.session import Session
from dsemiboost.execution.tasks import make_meta, map_blocks, map_tasks
from dsemiboost.rows import chunks_to_spans, factorize_rows, make_row_indices
from dsemiboost.similarity import graph
from dsemiboost.similarity.base import RowTransform, SimilarityMatrix, to_float32
from dsemiboost.similarity.product import multiply_factorized
from dsemiboost.storage.blocks import ArrayGroup


class SparseSimilarity(SimilarityMatrix):
    """S with CSR chunks ((rows, ...), (n_rows,)), and with its rows sorted by cell.

    Dask's own `matrix @ V` would make every block depend on all of V. Here each block gathers only
    the rows of V in its halo, and its columns are renumbered once to match.

    Parameters
    ----------
    session : Session
    matrix, row_order, facts, input_chunks
        As the attributes of `SimilarityMatrix`. The two arrays are computed here.
    """

    def __init__(
        self,
        session: Session,
        matrix: da.Array,
        row_order: da.Array,
        facts: dict[str, Any],
        input_chunks: Sequence[int],
    ) -> None:
        chunks = matrix.chunks[0]
        spans, unknown = chunks_to_spans(chunks), [np.nan] * len(chunks)
        meta = make_meta(row_order.dtype)
        halo = map_blocks("find-halo", graph.find_halo, matrix, spans, meta=meta, chunks=unknown)
        local = map_blocks("localize", graph.localize_columns, matrix, halo, spans)
        weight_sums = map_tasks("sum-weights", _sum_weights, local)
        self._local, self.halo_indices, row_order, self._weight_sums = session.cache_blocks(
            local, halo, row_order, weight_sums, phase="Similarity"
        )
        super().__init__(session, row_order, {"layout": "sparse", **facts}, input_chunks)
        self._gather_halo = RowGather(session, self.halo_indices, chunks)
        self._gather_sorted = RowGather(session, row_order, input_chunks)
        self.matrix = map_blocks(
            "matrix", _globalize_columns, self._local, self.halo_indices, spans
        )

    def map_neighborhoods(
        self, name: str, function: Callable[..., Any], V: da.Array, meta: Any, **options: Any
    ) -> da.Array:
        """Apply `function(block, values, **options)` to each CSR block of S.

        `values` holds the block's own rows of V and then its halo's, one for each column of
        `block`. With `operator.matmul` as the function, the result is S @ V.
        """
        operands = self._local, V, self._gather_halo(V)
        return map_blocks(
            name, _apply_to_block, *operands, meta=meta, inline=True, kernel=function, **options
        )

    def multiply_blocks(self, V: da.Array) -> da.Array:
        meta = make_meta(np.float32, V.shape[1])
        return self.map_neighborhoods("multiply", _multiply_block, V, meta)

    def multiply_encoded(self, codes: da.Array, expand: RowTransform, n_columns: int) -> da.Array:
        meta = make_meta(np.float32, n_columns)
        return self.map_neighborhoods("multiply", _multiply_codes, codes, meta, expand=expand)

    def compute_mean_degree(self) -> float:
        return sum(self.session.compute(self._weight_sums)) / self.shape[0]

    def sort_rows(self, array: da.Array) -> da.Array:
        return self._gather_sorted(array)

    def unsort_rows(self, array: da.Array) -> da.Array:
        return self._gather_unsorted(array)

    def to_dask(self) -> da.Array:
        halo_rows = self._gather_halo(self.row_order)
        by_row = map_blocks("relabel", _relabel_by_row, self._local, self.row_order, halo_rows)
        # Dask concatenates SciPy's matrix classes, but not its array classes.
        meta = sparse.csr_matrix((0, self.shape[1]), dtype=np.float32)
        return map_blocks("unsort", sparse.csr_matrix, self.unsort_rows(by_row), meta=meta)

    @cached_property
    def _gather_unsorted(self) -> RowGather:
        """The gather by the inverse permutation of `row_order`."""
        chunks = self.input_chunks
        inputs, ends = (self.row_order, self.spans), np.cumsum(chunks)
        pairs = map_tasks("pair-rows", _address_by_row, *inputs, ends=ends, inline=True)
        positions = map_blocks(
            "invert-order",
            _sort_positions_by_row,
            shuffle_records(pairs, len(chunks)),
            meta=make_meta(self.row_order.dtype),
            chunks=chunks,
        )
        return RowGather(self.session, positions, self.row_order.chunks[0])


def symmetrize_edges(edges: Sequence[Delayed], chunks: Sequence[int]) -> da.Array:
    """Build (W + Wᵀ) / 2 from the `Edges` of W that start in each block."""
    spans, ends = chunks_to_spans(chunks), np.cumsum(chunks)
    outgoing = map_tasks(
        "reverse", graph.address_reversed_edges, edges, spans, block_ends=ends, inline=True
    )
    inputs, n_rows = (edges, shuffle_records(outgoing, len(chunks)), spans), sum(chunks)
    meta = make_csr_meta(n_rows)
    return map_blocks(
        "symmetrize", graph.symmetrize_block, *inputs, meta=meta, chunks=chunks, n_rows=n_rows
    )


def write_matrix_block(
    group: ArrayGroup, block: sparse.csr_array, row_order: np.ndarray, **others: np.ndarray
) -> None:
    group.write_arrays(
        data=block.data, indices=block.indices, indptr=block.indptr, row_order=row_order, **others
    )


def read_matrix(group: ArrayGroup, chunks: Sequence[int]) -> tuple[da.Array, da.Array]:
    """Open a stored S and its row order as dask arrays."""
    groups, n_rows = group.list_blocks(len(chunks)), sum(chunks)
    meta, order_meta = make_csr_meta(n_rows), make_meta(graph.get_index_dtype(n_rows))
    return (
        map_blocks("read-matrix", _read_block, groups, meta=meta, chunks=chunks, n_rows=n_rows),
        map_blocks("read-order", _read_row_order, groups, meta=order_meta, chunks=chunks),
    )


def _read_block(group: ArrayGroup, n_rows: int) -> sparse.csr_array:
    data, indices, indptr = map(group.read_array, ("data", "indices", "indptr"))
    return sparse.csr_array((data, indices, indptr), (len(indptr) - 1, n_rows))


def _read_row_order(group: ArrayGroup) -> np.ndarray:
    return group.read_array("row_order")


def make_csr_meta(n_columns: int) -> sparse.csr_array:
    return sparse.csr_array((0, n_columns), dtype=np.float32)


def _sum_weights(block: sparse.csr_array) -> float:
    return float(block.data.sum(dtype=np.float64))


def _apply_to_block(
    local: sparse.csr_array,
    own: np.ndarray,
    halo: np.ndarray,
    kernel: Callable[..., Any],
    **options: Any,
) -> Any:
    shape = len(own), len(own) + len(halo)
    block = sparse.csr_array((local.data, local.indices, local.indptr), shape)
    return kernel(block, np.concatenate([own, halo]), **options)


def _multiply_block(block: sparse.csr_array, values: np.ndarray) -> np.ndarray:
    return block @ to_float32(values)


def _multiply_codes(block: sparse.csr_array, codes: np.ndarray, expand: RowTransform) -> np.ndarray:
    ids, distinct = factorize_rows(codes)
    return multiply_factorized(block, ids, expand(distinct))


def _globalize_columns(local: sparse.csr_array, halo: np.ndarray, span: slice) -> sparse.csr_array:
    return _relabel_by_row(local, make_row_indices(span).astype(halo.dtype), halo)


def _relabel_by_row(local: sparse.csr_array, own: np.ndarray, halo: np.ndarray) -> sparse.csr_array:
    return graph.relabel_columns(local, np.concatenate([own, halo]))


class _RowPositions(NamedTuple):
    rows: np.ndarray
    positions: np.ndarray


def _address_by_row(
    row_order: np.ndarray, span: slice, ends: np.ndarray
) -> tuple[np.ndarray, _RowPositions]:
    """Address each position to the block of X that holds its row."""
    positions = make_row_indices(span).astype(row_order.dtype)
    return graph.find_blocks(row_order, ends), _RowPositions(row_order, positions)


def _sort_positions_by_row(pairs: _RowPositions) -> np.ndarray:
    return pairs.positions[np.argsort(pairs.rows)]
