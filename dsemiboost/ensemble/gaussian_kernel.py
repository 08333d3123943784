"""Kernel ridge regression on a subset of the rows, the landmarks (the Nyström method)."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from joblib import Parallel, delayed
lazy from scipy.linalg import cho_factor, cho_solve

from dsemiboost.rows import make_spans
lazy from dsemiboost.execution.threads import limit_native_threads

PENALTY = 0.02
JITTER = 1e-8  # for each row; keeps the system definite where landmarks coincide
MIN_EXPONENT = -40  # avoids subnormal numbers, which are slow
PREDICT_BATCH_ROWS = 128  # their kernel values stay in the CPU cache
FIT_BATCH_ROWS = 2_000


@dataclass(frozen=True, eq=False)
class KernelExpansion:
    """`exp(-|x - landmarks|²) @ coefficients + intercepts` for each row x."""

    landmarks: np.ndarray  # (landmarks, inputs)
    coefficients: np.ndarray  # (landmarks, outputs)
    intercepts: np.ndarray

    @classmethod
    def fit(
        cls, X: np.ndarray, targets: np.ndarray, weights: np.ndarray, landmarks: np.ndarray | None
    ) -> Self:
        """Minimize the weighted squared error plus `PENALTY` times the function's squared norm.

        Without `landmarks`, every row is one, and the solution is exact.
        """
        intercepts = np.average(targets, axis=0, weights=weights)
        roots = np.sqrt(weights / weights.mean())[:, None]
        targets = (targets - intercepts) * roots
        if landmarks is None:
            landmarks = X.astype(np.float32)
            coefficients = _solve_dual(landmarks, targets, roots)
        else:
            landmarks = landmarks.astype(np.float32)
            coefficients = _solve_normal_equations(X, targets, roots, landmarks)
        coefficients = coefficients.astype(np.float32, order="C")
        return cls(landmarks, coefficients, intercepts.astype(np.float32))

    def transform_rows(self, X: np.ndarray) -> np.ndarray:
        factors = self._factors.astype(X.dtype, copy=False)
        coefficients = self.coefficients.astype(X.dtype, copy=False)
        scores = np.empty((len(X), len(self.intercepts)), X.dtype)
        for span in make_spans(len(X), PREDICT_BATCH_ROWS):
            np.matmul(_compute_kernel(X[span], factors), coefficients, out=scores[span])
        return scores + self.intercepts

    @cached_property
    def _factors(self) -> np.ndarray:
        return _factor_distances(self.landmarks)


def _solve_dual(X: np.ndarray, targets: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """Return a row of coefficients for each row of X. `roots` are the weights' square roots."""
    centers = X.astype(np.float64)
    factors = _factor_distances(centers)
    # The weights have a mean of one, so the condition number is at most len(X) / PENALTY, and
    # float32 suffices for the solve. The distances need float64.
    gram = np.zeros((len(X), len(X)), np.float32)
    for span in make_spans(len(X), PREDICT_BATCH_ROWS):
        upper = slice(span.start, None)
        kernel = _compute_kernel(centers[span], factors[:, upper])
        gram[span, upper] = kernel * roots[span] * roots[upper].T
    gram[np.diag_indices_from(gram)] += PENALTY
    return roots * _solve_positive(gram, targets.astype(np.float32))


def _solve_normal_equations(
    X: np.ndarray, targets: np.ndarray, roots: np.ndarray, landmarks: np.ndarray
) -> np.ndarray:
    """Like `_solve_dual`, with a row of coefficients for each of `landmarks`."""
    # These equations square the condition number, so they need float64.
    centers = landmarks.astype(np.float64)
    factors = _factor_distances(centers)
    gram = PENALTY * _compute_kernel(centers, factors)
    gram[np.diag_indices_from(gram)] += JITTER * len(X)
    moments = np.zeros((len(centers), targets.shape[1]))

    @limit_native_threads()  # the task's limit on OpenMP does not reach joblib's threads
    def multiply_batch(span: slice) -> tuple[np.ndarray, np.ndarray]:
        kernel = _compute_kernel(X[span].astype(np.float64), factors)
        kernel *= roots[span]
        return kernel.T @ kernel, kernel.T @ targets[span]

    # The batches are summed in order, so the result does not depend on the thread count.
    n_batches = 2 * math.ceil(len(X) / (2 * FIT_BATCH_ROWS))
    batches = map(delayed(multiply_batch), make_spans(len(X), math.ceil(len(X) / n_batches)))
    for batch_gram, batch_moments in Parallel(return_as="generator")(batches):
        gram += batch_gram
        moments += batch_moments
    return _solve_positive(gram, moments)


def _solve_positive(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Solve a positive definite system from its upper triangle, which is overwritten."""
    factor = cho_factor(matrix.T, lower=True, overwrite_a=True, check_finite=False)
    return cho_solve(factor, right, check_finite=False)


def _factor_distances(landmarks: np.ndarray) -> np.ndarray:
    """Return F such that [x, |x|², 1] @ F is -|x - landmarks|²."""
    norms = np.einsum("ij,ij->i", landmarks, landmarks)
    return np.ascontiguousarray(np.vstack([2 * landmarks.T, np.full_like(norms, -1), -norms]))


def _compute_kernel(X: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Compute each row's kernel values, given the result of `_factor_distances`."""
    extended = np.column_stack([X, np.einsum("ij,ij->i", X, X), np.ones(len(X), X.dtype)])
    exponents = extended @ factors
    return np.exp(exponents.clip(MIN_EXPONENT, 0, out=exponents), out=exponents)
