"""Row operations that treat arrays, CSR matrices and data frames alike."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

type Rows = Any  # an ndarray, a CSR matrix, a DataFrame or a Series


def take_rows(rows: Rows, index: np.ndarray | slice) -> Rows:
    """Select rows by position."""
    if isinstance(rows, np.ndarray) and isinstance(index, np.ndarray) and _is_contiguous(rows):
        # Several times faster than indexing, on narrow rows.
        return np.asarray(rows).take(np.flatnonzero(index) if index.dtype == bool else index, 0)
    return rows.iloc[index] if isinstance(rows, pd.DataFrame | pd.Series) else rows[index]


def _is_contiguous(array: np.ndarray) -> bool:
    """`ndarray.take` first copies any other array whole, and deserialized ones can be unaligned."""
    return array.flags.aligned and array.flags.c_contiguous


def stack_rows(parts: Sequence[Rows]) -> Rows:
    """Concatenate parts. Empty ones are skipped, since their dtypes are often guesses."""
    parts = [part for part in parts if part.shape[0]] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if sparse.issparse(parts[0]):
        return sparse.vstack(parts, format="csr")
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    joined = pd.concat(parts)
    if isinstance(joined, pd.Series):
        return joined
    # pandas drops the categorical dtype when the parts list different categories.
    categorical = parts[0].select_dtypes("category").columns
    return joined.astype(dict.fromkeys(categorical, "category")) if len(categorical) else joined


def make_spans(n_rows: int, size: int) -> list[slice]:
    """Split `n_rows` into consecutive slices of at most `size` rows."""
    return [slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size)]


def chunks_to_spans(chunks: Sequence[int]) -> list[slice]:
    """Convert the row count of each block to its slice of the rows."""
    return [slice(*bounds) for bounds in pairwise(accumulate(chunks, initial=0))]


def spans_to_chunks(spans: Sequence[slice]) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in spans)


def make_row_indices(span: slice) -> np.ndarray:
    return np.arange(span.start, span.stop)


def group_indices(keys: np.ndarray, n_groups: int) -> list[np.ndarray]:
    """For each key from 0 to `n_groups`, the ascending indices of its rows."""
    # NumPy sorts 16-bit keys by radix, several times faster than wider ones.
    order = np.argsort(keys.astype(np.min_scalar_type(n_groups)), kind="stable")
    return np.split(order, np.cumsum(np.bincount(keys, minlength=n_groups))[:-1])


def sort_unique(values: np.ndarray) -> np.ndarray:
    """Sorted distinct integers. On millions of them, sorting beats the hashing in `np.unique`."""
    values = np.sort(values)
    return values[np.diff(values, prepend=values[:1] - 1) != 0]


def normalize_rows(values: np.ndarray) -> np.ndarray:
    """Scale each row to a sum of one. A row of zeros stays zero."""
    totals = np.einsum("ij->i", values)[:, None]
    return values / np.where(totals > 0, totals, 1)


def view_rows(points: np.ndarray) -> np.ndarray:
    """View each row as one opaque value, which sorts several times faster than `axis=0`."""
    return np.ascontiguousarray(points).view(f"V{points.itemsize * points.shape[1]}").ravel()


def factorize_rows(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `ids` and the `distinct` rows of small non-negative integers: `distinct[ids]`."""
    keys, n_keys, base = np.zeros(len(values), np.int64), 1, int(values.max(initial=0)) + 1
    for column in values.T:
        if n_keys * base > np.iinfo(keys.dtype).max:
            keys, n_keys = pd.factorize(keys)[0], len(keys)
        keys *= base
        keys += column
        n_keys *= base
    ids, distinct_keys = pd.factorize(keys)
    row_indices = np.empty(len(distinct_keys), np.intp)
    row_indices[ids] = np.arange(len(ids))
    return ids, values[row_indices]


def hash_rows(rows: Rows) -> np.ndarray:
    """Return a value for each row that only equal rows share."""
    if sparse.issparse(rows):
        weights = np.random.default_rng(0).random(rows.shape[1])
        return pd.util.hash_array(np.nan_to_num(rows @ weights))
    # CSV and Parquet copies of a value can differ in the last digits of a float64. Cells of object
    # columns, such as vectors, need not be hashable.
    frame = pd.DataFrame(rows, copy=False)
    conversions = {"f": np.float32, "O": str}
    dtypes = {
        name: conversions[d.kind] for name, d in frame.dtypes.items() if d.kind in conversions
    }
    return pd.util.hash_pandas_object(frame.astype(dtypes), index=False).to_numpy()
