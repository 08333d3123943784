import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsemiboost.rows import factorize_rows, take_rows


def make_unaligned(array):
    """As Dask's spill files and messages return arrays."""
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize("layout", [np.asarray, make_unaligned, np.asfortranarray, np.flipud])
def test_take_rows_does_not_copy_other_rows(layout):
    rows = layout(np.arange(4_000_000.0).reshape(-1, 4))
    tracemalloc.start()
    taken = take_rows(rows, np.array([7, 2]))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert taken.tolist() == [rows[7].tolist(), rows[2].tolist()]
    assert peak < rows.nbytes / 100  # which includes what other threads allocate meanwhile


@given(st.integers(0, 2**31), st.sampled_from([2, 11, 3_000]), st.integers(1, 80))
def test_factorized_rows_equal_numpy_unique(seed, n_values, n_columns):
    rng = np.random.default_rng(seed)
    rows = rng.integers(n_values, size=(10, n_columns), dtype=np.uint16)[rng.integers(10, size=40)]
    rows[0, 0] ^= 1  # a key that overflowed would lose the first column
    ids, distinct = factorize_rows(rows)
    np.testing.assert_array_equal(distinct[ids], rows)
    assert len(distinct) == len(np.unique(rows, axis=0))
