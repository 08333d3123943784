"""One-vs-rest linear SVMs on sparse rows, by dual coordinate descent (Hsieh et al., 2008).

The problem is that of `LinearSVC(class_weight="balanced")`. liblinear reads the rows once for each
class, and has one random generator for the process. Here one read serves all classes.
"""

import numba
import numpy as np
from scipy import sparse

from dsemiboost.compilation import CSR_TYPES, compile_kernel, declare_input, get_csr_arrays

TOLERANCE = 0.1  # of the range of a class's projected gradients in one epoch
MAX_EPOCHS = 200


def solve_linear_svm(
    X: sparse.csr_array, y: np.ndarray, costs: np.ndarray, seed: int, tolerance: float = TOLERANCE
) -> tuple[np.ndarray, np.ndarray]:
    """Minimize |w|² / 2 plus the squared hinge losses, each times its row's `costs`.

    `y` holds class indexes from 0 with none absent. The intercepts are penalized like coefficients.

    Returns
    -------
    coefficients : float32 ndarray of shape (n_features, n_outputs)
        Two classes have one output, which is positive for the second.
    intercepts : float32 ndarray of shape (n_outputs,)
    """
    totals, costs = np.bincount(y, costs), costs.astype(np.float64)
    balanced = costs * (totals.mean() / np.where(totals > 0, totals, 1))[y]
    n_outputs = 1 if len(totals) == 2 else len(totals)
    # Column 0 applies where a row is a negative example, and column 1 where it is a positive one.
    ridges = 0.5 / np.column_stack([balanced if n_outputs == 1 else costs, balanced]).clip(1e-30)
    X = sparse.hstack([X, np.ones((len(y), 1))], "csr", np.float32)
    problem = *get_csr_arrays(X), y.astype(np.int64) - (n_outputs == 1), ridges

    weights = np.zeros((X.shape[1], n_outputs), np.float32)
    duals, rng = np.zeros((len(y), n_outputs), np.float32), np.random.default_rng(seed)
    for _ in range(MAX_EPOCHS):
        bounds = np.zeros((2, n_outputs), np.float32)
        _run_epoch(*problem, rng.permutation(len(y)), weights, duals, bounds)
        if np.ptp(bounds, axis=0).max() <= tolerance:
            break
    return weights[:-1], weights[-1]


@compile_kernel(
    *CSR_TYPES,
    declare_input(numba.int64),
    declare_input(numba.float64, 2),
    declare_input(numba.int64),
    *[numba.float32[:, ::1]] * 3,
)
def _run_epoch(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    positive_outputs: np.ndarray,
    ridges: np.ndarray,
    order: np.ndarray,
    weights: np.ndarray,
    duals: np.ndarray,
    bounds: np.ndarray,
) -> None:
    """Update every row's `duals` once, and widen `bounds` to the projected gradients."""
    n_outputs = weights.shape[1]
    scores, steps = np.empty((2, n_outputs), np.float32)
    for row in order:
        scores[:], squared_norm = 0, np.float32(0)
        for entry in range(indptr[row], indptr[row + 1]):
            value, column = values[entry], indices[entry]
            squared_norm += value * value
            for output in range(n_outputs):
                scores[output] += value * weights[column, output]
        for output in range(n_outputs):
            is_positive = int(output == positive_outputs[row])
            sign, ridge, dual = 2 * is_positive - 1, ridges[row, is_positive], duals[row, output]
            gradient = sign * scores[output] - 1 + ridge * dual
            projected = gradient if dual > 0 else min(gradient, 0)
            bounds[0, output] = min(bounds[0, output], projected)
            bounds[1, output] = max(bounds[1, output], projected)
            duals[row, output] = max(dual - gradient / (squared_norm + ridge), 0)
            steps[output] = sign * (duals[row, output] - dual)
        if steps.any():
            for entry in range(indptr[row], indptr[row + 1]):
                value, column = values[entry], indices[entry]
                for output in range(n_outputs):
                    weights[column, output] += value * steps[output]
