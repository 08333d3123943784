"""Kernels of SemiBoost's objective F and its terms P and Q, for any number of classes.

P[i, k] is how much predicting class k for row i would lower F, and Q[i, k] how much it would raise
it. With two classes, P[:, 1] and P[:, 0] are the paper's p and q. See docs/method.md.

H is represented by a table of *votes*. Its column 0 flags the rows that the objective covers, and
each round appends the class codes that its member predicts. That takes one byte for each round in
place of four for each class, when rows are sent between workers.
"""

import math
from collections.abc import Sequence

import numba
import numpy as np

from dsemiboost.compilation import compile_kernel, declare_input
from dsemiboost.rows import factorize_rows, take_rows

MAX_SCORE = 30.0  # keeps exp(H) * exp(-H') finite in float32
MIN_EVIDENCE = 1e-20  # smaller values are rounding noise
MIN_ERROR = 1e-9  # keeps α finite when a learner agrees with every pseudo-label


def initialize_votes(is_covered: np.ndarray, n_classes: int) -> np.ndarray:
    return is_covered.astype(np.min_scalar_type(n_classes))[:, None]


def append_votes(votes: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    return np.column_stack([votes, predictions])


def compute_scores(votes: np.ndarray, alphas: Sequence[float], n_classes: int) -> np.ndarray:
    """Compute H, with each row centered."""
    H = np.full((len(votes), n_classes), -2 * sum(alphas) / n_classes, np.float32)
    flat, row_starts = H.reshape(-1), np.arange(0, H.size, n_classes)
    for alpha, predictions in zip(alphas, votes.T[1:], strict=True):
        flat[row_starts + predictions] += 2 * alpha
    return H


def compute_exponentials(votes: np.ndarray, alphas: Sequence[float], n_classes: int) -> np.ndarray:
    """Compute [E, R] = [exp(H), exp(-H)], with zeros in the rows that F does not cover."""
    ids, distinct = factorize_rows(votes)
    E = np.exp(compute_scores(distinct, alphas, n_classes).clip(-MAX_SCORE, MAX_SCORE))
    return take_rows(np.hstack([E, 1 / E]) * (distinct[:, :1] > 0), ids)


def compute_pq(L: np.ndarray, ER: np.ndarray, S_ER: np.ndarray, C: float) -> np.ndarray:
    """Compute [P, Q] from the label evidence L, [E, R] and the product S @ [E, R]."""
    PQ = np.empty(ER.shape, np.float32)
    _fill_pq(*(np.ascontiguousarray(each, np.float32) for each in (L, ER, S_ER)), C / 2, PQ)
    return PQ


def compute_objective(PQ: np.ndarray) -> float:
    """Compute these rows' part of F, which is the sum of Q."""
    return float(np.hsplit(PQ, 2)[1].sum(dtype=np.float64))


def assign_pseudo_labels(PQ: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's class with the largest P - Q, and that value as its confidence."""
    labels, confidence = np.empty(len(PQ), np.int64), np.empty(len(PQ), np.float32)
    _find_largest_differences(PQ, labels, confidence)
    return labels, np.where(confidence < MIN_EVIDENCE, 0, confidence)


def sum_pq(PQ: np.ndarray, votes: np.ndarray) -> list[float]:
    """Sum P and Q at the classes that the latest member predicts, which gives p and q."""
    predicted = np.arange(len(votes)), votes[:, -1]
    return [half[predicted].sum(dtype=np.float64) for half in np.hsplit(PQ, 2)]


def compute_error(p: float, q: float) -> float:
    """Compute ε = q / (p + q), which is one half if both are zero."""
    return float(q / (p + q)) if p + q > 0 else 0.5


def compute_alpha(error: float) -> float:
    """Compute α = ¼ ln((1 − ε) / ε)."""
    error = min(max(error, MIN_ERROR), 1 - MIN_ERROR)
    return math.log((1 - error) / error) / 4


@compile_kernel(*[declare_input(numba.float32, 2)] * 3, numba.float32, numba.float32[:, ::1])
def _fill_pq(
    L: np.ndarray, ER: np.ndarray, S_ER: np.ndarray, half_C: float, PQ: np.ndarray
) -> None:
    """P = R (L Σ'E + C/2 SE) and Q = E (Σ'LR + C/2 SR), where Σ' sums over the other classes.

    Σ' adds the classes before and after each one. Subtracting a class from the row's total would
    cancel to noise once that class dominates.
    """
    n_classes = L.shape[1]
    for row in range(len(L)):
        sum_E = sum_LR = np.float32(0)
        for k in range(n_classes):
            PQ[row, k], PQ[row, n_classes + k] = sum_E, sum_LR
            sum_E += ER[row, k]
            sum_LR += L[row, k] * ER[row, n_classes + k]
        sum_E = sum_LR = np.float32(0)
        for k in range(n_classes - 1, -1, -1):
            E, R = ER[row, k], ER[row, n_classes + k]
            other_E, other_LR = PQ[row, k] + sum_E, PQ[row, n_classes + k] + sum_LR
            PQ[row, k] = R * (L[row, k] * other_E + half_C * S_ER[row, k])
            PQ[row, n_classes + k] = E * (other_LR + half_C * S_ER[row, n_classes + k])
            sum_E += E
            sum_LR += L[row, k] * R


@compile_kernel(declare_input(numba.float32, 2), numba.int64[::1], numba.float32[::1])
def _find_largest_differences(PQ: np.ndarray, labels: np.ndarray, differences: np.ndarray) -> None:
    n_classes = PQ.shape[1] // 2
    for row in range(len(PQ)):
        label, largest = 0, PQ[row, 0] - PQ[row, n_classes]
        for k in range(1, n_classes):
            difference = PQ[row, k] - PQ[row, n_classes + k]
            if difference > largest:
                label, largest = k, difference
        labels[row], differences[row] = label, largest
