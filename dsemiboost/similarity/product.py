"""The product of a CSR block of S with a matrix that has few distinct rows."""

import numba
import numpy as np
from scipy import sparse

from dsemiboost.compilation import CSR_TYPES, compile_kernel, declare_input, get_csr_arrays


def multiply_factorized(block: sparse.csr_array, ids: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Compute `block @ table[ids]` in float32, where column i of `block` is also its row i.

    Most neighbors have a row's own id, and such an edge takes one addition for all columns.
    """
    product = np.zeros((block.shape[0], table.shape[1]), np.float32)
    table = np.ascontiguousarray(table, np.float32)
    _add_products(*get_csr_arrays(block), ids.astype(np.uint32), table, product)
    return product


@compile_kernel(
    *CSR_TYPES,
    declare_input(numba.uint32),
    declare_input(numba.float32, 2),
    numba.float32[:, ::1],
)
def _add_products(
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    ids: np.ndarray,
    table: np.ndarray,
    product: np.ndarray,
) -> None:
    for row in range(len(product)):
        own_id, own_weight = ids[row], np.float32(0)
        for edge in range(indptr[row], indptr[row + 1]):
            other_id = ids[indices[edge]]
            if other_id == own_id:
                own_weight += weights[edge]
                continue
            for column in range(table.shape[1]):
                product[row, column] += weights[edge] * table[other_id, column]
        for column in range(table.shape[1]):
            product[row, column] += own_weight * table[own_id, column]
