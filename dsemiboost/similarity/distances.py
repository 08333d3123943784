"""Detecting distances that were passed as a similarity matrix."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.stats import rankdata
from sklearn.preprocessing import normalize

from dsemiboost.data.source import RowSource
from dsemiboost.data.table import BlockTable, gather_rows
from dsemiboost.errors import InputError
from dsemiboost.execution.tasks import create_task, get_blocks
from dsemiboost.rows import Rows

_SAMPLE_ROWS = 20
_SAMPLE_ENTRIES = 500


def check_not_distances(matrix: Any, table: BlockTable) -> None:
    """Raise if a sample of a precomputed S grows with the distance between the rows of X."""
    session, span = table.session, slice(0, min(_SAMPLE_ROWS, table.n_rows))
    [head] = get_blocks(RowSource.from_data(matrix[span]).to_blocks(session, [span]))
    [(pairs, values)] = session.compute([create_task("sample-matrix", _sample_entries, head)])
    if len(np.unique(values)) < _SAMPLE_ROWS:
        return
    rows, indices = np.unique(pairs, return_inverse=True)
    selections = [rows[(s.start <= rows) & (rows < s.stop)] - s.start for s in table.spans]
    sample = gather_rows(table.numeric.blocks, selections)
    task = create_task("check-matrix", _correlate_with_distance, sample, indices, values)
    if (correlation := session.compute([task])[0]) > 0.5:
        raise InputError(
            "The values of similarity_matrix grow with the distance between rows (rank "
            f"correlation {correlation:.2f}), so they look like distances. Convert them to "
            "similarities, such as exp(-d**2 / sigma**2)."
        )


def _sample_entries(head: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and column indices, and the values, of some non-zero off-diagonal entries."""
    entries = sparse.coo_array(head.astype(np.float32))
    kept = np.flatnonzero(entries.row != entries.col)
    kept = kept[:: 1 + len(kept) // _SAMPLE_ENTRIES]
    return np.array(entries.coords)[:, kept], entries.data[kept]


def _correlate_with_distance(sample: Rows, pairs: np.ndarray, values: np.ndarray) -> float:
    """Return the highest rank correlation with the Euclidean, scaled or cosine distance."""
    points = sparse.csr_array(sample, dtype=np.float64, copy=True)
    points.data = np.nan_to_num(points.data)
    directions = normalize(points)
    squares = (points[pairs[0]] - points[pairs[1]]).power(2)
    totals = squares.sum(axis=0)
    distances = (
        squares.sum(axis=1),
        squares @ (1 / np.where(totals > 0, totals, 1)),
        (directions[pairs[0]] - directions[pairs[1]]).power(2).sum(axis=1),
    )
    ranks = rankdata(values)
    return max((np.corrcoef(rankdata(d), ranks)[0, 1] for d in distances if np.ptp(d)), default=0)
