"""Greedy V-optimal design: the rows whose labels most reduce a Gaussian process's variance.

The variance depends on which rows have a label, and not on the labels, so a whole batch can be
selected at once. Each selected row lowers the variance around it, which spreads the batch.
"""

import numpy as np
from scipy import sparse
from scipy.stats import rankdata
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import normalize

from dsemiboost.reliability.novelty import compute_transitions

N_LANDMARKS = 512  # the rank of the Nyström approximation of the kernel
NOISE_VARIANCE = 0.1  # of a label, relative to the prior variance
N_LOCAL_STEPS = 4  # of the random walk that defines a row's neighborhood
SHRINKAGE = 0.1  # of the local covariance, toward a multiple of the identity
N_GRAPH_COMPONENTS = 96
N_GRAPH_STEPS = 12
GRAPH_WEIGHT = 0.6


def compute_coordinates(points: np.ndarray, graph: sparse.sparray) -> np.ndarray:
    """Describe each row by its direction, the rank of its radius, and its position in `graph`.

    The points are whitened by their covariance within neighborhoods, which approximates that
    within classes. The rank keeps outliers from dominating the distances.
    """
    transition, centered = compute_transitions(graph), points - points.mean(axis=0, dtype=float)
    residuals = centered - _smooth_values(transition, centered, N_LOCAL_STEPS)
    variances, axes = np.linalg.eigh(residuals.T @ residuals)
    whitened = centered @ axes / np.sqrt(variances + (SHRINKAGE * variances.mean() or 1))
    radius_ranks = rankdata(np.linalg.norm(whitened, axis=1)) / len(points)
    # After smoothing, random vectors are similar where short walks connect the rows.
    noise = np.random.default_rng(0).standard_normal((len(points), N_GRAPH_COMPONENTS), np.float32)
    positions = _smooth_values(transition, noise, N_GRAPH_STEPS)
    positions = GRAPH_WEIGHT * normalize(positions - positions.mean(axis=0))
    return np.column_stack([normalize(whitened), radius_ranks, positions])


def select_design(
    coordinates: np.ndarray,
    weights: np.ndarray,
    is_labeled: np.ndarray,
    candidates: np.ndarray,
    n: int,
) -> np.ndarray:
    """Select up to `n` of `candidates`, each for the largest drop in weighted total variance.

    Parameters
    ----------
    coordinates : ndarray of shape (n_rows, n_coordinates)
    weights : ndarray of shape (n_rows,)
        The weight of each row's variance in the total.
    is_labeled : bool ndarray of shape (n_rows,)
        The rows on which the process is already conditioned.
    candidates : int ndarray
    n : int
    """
    features = _compute_kernel_features(coordinates, weights)
    # The prior variance that the approximation omits acts as further noise.
    noise = NOISE_VARIANCE + 1 - np.einsum("ij,ij->i", features, features)
    observed = features[is_labeled] / np.sqrt(noise[is_labeled, None])
    covariance = np.linalg.inv(np.eye(features.shape[1]) + observed.T @ observed)
    moments = (features.T * weights) @ features

    # Labeling a candidate lowers the total by its entry of reductions / variances.
    features, noise = features[candidates], noise[candidates]
    projected = features @ covariance
    variances = np.einsum("ij,ij->i", projected, features) + noise
    reductions = np.einsum("ij,ij->i", projected @ moments, projected)
    selected = []
    for _ in range(min(n, len(candidates))):
        selected.append(best := np.argmax(reductions / variances))
        update = covariance @ features[best] / np.sqrt(variances[best])
        weighted = moments @ update
        own, cross = features @ update, features @ (covariance @ weighted)
        reductions += own * (own * (update @ weighted) - 2 * cross)
        reductions[best] = -np.inf
        variances -= own**2
        covariance -= np.outer(update, update)
    return candidates[selected]


def _compute_kernel_features(coordinates: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return features whose inner products approximate an RBF kernel where `weights` is high."""
    keys = weights / np.random.default_rng(0).exponential(size=len(weights))
    landmarks = np.argsort(-keys, kind="stable")[:N_LANDMARKS]  # a weighted sample
    gamma = 1 / (coordinates.var(axis=0).sum() or 1)
    kernel = rbf_kernel(coordinates, coordinates[landmarks], gamma=gamma)
    eigenvalues, eigenvectors = np.linalg.eigh(kernel[landmarks])
    return kernel @ (eigenvectors / np.sqrt(np.maximum(eigenvalues, 1e-6)))


def _smooth_values(transition: sparse.csr_array, values: np.ndarray, n_steps: int) -> np.ndarray:
    for _ in range(n_steps):
        values = transition @ values
    return values
