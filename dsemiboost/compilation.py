"""Compiling a kernel with Numba when its module is imported, or loading it from the cache."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from scipy import sparse

type Kernel = Callable[..., None]


def declare_input(dtype: Any, ndim: int = 1) -> Any:
    """Return the type of a C-contiguous array that may be read-only."""
    return numba.types.Array(dtype, ndim, "C", readonly=True)


# Unsigned, so that indexing needs no test for a negative index.
CSR_TYPES = declare_input(numba.uint32), declare_input(numba.uint32), declare_input(numba.float32)


def get_csr_arrays(matrix: sparse.csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `indptr`, `indices` and `data` as `CSR_TYPES`, without a copy where possible."""
    indices, indptr = sparse.safely_cast_index_arrays(matrix, np.int32)
    data = np.ascontiguousarray(matrix.data, np.float32)
    return indptr.view(np.uint32), indices.view(np.uint32), data


def compile_kernel(*argument_types: Any) -> Callable[[Kernel], Kernel]:
    """Return a decorator for a function that writes to its last arguments, without the GIL."""

    def compile_function(function: Kernel) -> Kernel:
        signature = numba.void(*argument_types)
        try:
            return numba.njit(signature, nogil=True, cache=True)(function)
        except RuntimeError:  # no cache directory is writable
            return numba.njit(signature, nogil=True)(function)

    return compile_function
