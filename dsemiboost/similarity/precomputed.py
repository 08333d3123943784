"""The user's own S, dense or sparse, in memory or lazy. It is symmetrized as (S + Sᵀ) / 2."""

from typing import Any

import dask.array as da
import numpy as np
import zarr
from scipy import sparse

from dsemiboost.data.features import is_lazy, is_sparse
from dsemiboost.data.source import RowSource
from dsemiboost.data.table import compute_fingerprint
from dsemiboost.errors import InputError
from dsemiboost.execution.session import Session
from dsemiboost.execution.tasks import get_blocks, map_tasks
from dsemiboost.rows import Rows, spans_to_chunks
from dsemiboost.similarity.all_pairs import AllPairsSimilarity, list_block_pairs, persist_tiles
from dsemiboost.similarity.base import SimilarityMatrix
from dsemiboost.similarity.graph import Edges, get_index_dtype
from dsemiboost.similarity.sparse import SparseSimilarity, symmetrize_edges


def validate_matrix(S: Any, n_rows: int) -> Any:
    """Convert `similarity_matrix` to an array, CSR matrix or dask array of the right shape."""
    if isinstance(S, SimilarityMatrix):
        S = S.to_dask()
    if isinstance(S, zarr.Array):
        S = da.from_zarr(S)
    if not is_lazy(S):
        S = sparse.csr_array(S) if sparse.issparse(S) else np.asarray(S)
    if S.shape != (n_rows, n_rows):
        raise InputError(
            f"similarity_matrix has shape {S.shape}; expected {(n_rows, n_rows)}, a row and a "
            "column for each row of X."
        )
    return S


def load_precomputed(session: Session, S: Any, spans: list[slice]) -> SimilarityMatrix:
    chunks = spans_to_chunks(spans)
    if is_sparse(S):
        rows = RowSource.from_data(S).to_blocks(session, spans)
        [edges] = session.persist(map_tasks("list-edges", _list_edges, rows, spans))
        row_order = da.arange(S.shape[0], chunks=(chunks,), dtype=get_index_dtype(S.shape[0]))
        facts = {"fingerprint": compute_fingerprint(session, edges)}
        return SparseSimilarity(session, symmetrize_edges(edges, chunks), row_order, facts, chunks)
    # Slicing the columns first keeps whole rows of S, which are long, out of every task.
    columns = [RowSource.from_data(S[:, span]).to_blocks(session, spans) for span in spans]
    grid, pairs = [get_blocks(column) for column in columns], list_block_pairs(chunks)
    upper, lower = [grid[p.j][p.i] for p in pairs], [grid[p.i][p.j] for p in pairs]
    source = persist_tiles(session, map_tasks("symmetrize", _average_chunks, upper, lower))
    facts = {"fingerprint": compute_fingerprint(session, source.operands)}
    return AllPairsSimilarity(session, chunks, source, facts)


def _validate_entries(values: np.ndarray) -> np.ndarray:
    values = values.astype(np.float32)
    if not (np.isfinite(values) & (values >= 0)).all():
        raise InputError(
            "similarity_matrix has a negative, missing or infinite entry. "
            "Similarities must be finite and zero or more."
        )
    return values


def _average_chunks(upper: np.ndarray, lower: np.ndarray) -> np.ndarray:
    return (_validate_entries(upper) + _validate_entries(lower).T) / 2


def _list_edges(rows: Rows, span: slice) -> Edges:
    entries, dtype = rows.tocoo(), get_index_dtype(rows.shape[1])
    sources = span.start + entries.row.astype(dtype)
    return Edges(sources, entries.col.astype(dtype), _validate_entries(entries.data))
