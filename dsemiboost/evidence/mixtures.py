"""Gaussian mixtures with one component for each class, fitted on labeled and unlabeled points.

`sources` has a row for each point. It holds a label's weight in the column of its class, and zeros
for an unlabeled point.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax
from sklearn.utils.extmath import row_norms

from dsemiboost.rows import make_spans

SHRINKAGE = 0.1  # of a covariance, toward a multiple of the identity
POOLING = 0.3  # of a class's covariance, toward the tied one
TEMPERATURE = 2  # mixtures that are fitted to pseudo-labels are overconfident
MAX_FULL_PARAMETERS = 2**18  # over all classes; it bounds the work for each row
MAX_FULL_DIMENSIONS = 64
MIN_MEMBERSHIP = 0.01  # a lower one is left out of a class's covariance
MIN_VARIANCE = 1e-9  # for points that coincide; the embedding's columns span about 1
CACHE_VALUES = 2**17  # intermediate values that stay in the CPU cache


@dataclass(frozen=True)
class IsotropicMixture:
    """Log posteriors of the form |z|² · curvatures + z · slopes + offsets."""

    curvatures: np.ndarray
    slopes: np.ndarray
    offsets: np.ndarray

    def predict_proba(self, points: np.ndarray) -> np.ndarray:
        # Classes are on the first axis: NumPy reduces along a short last axis slowly.
        scores = self.slopes.astype(np.float32) @ points.T
        scores += self.offsets.astype(np.float32)[:, None]
        if self.curvatures.any():
            scores += np.outer(self.curvatures.astype(np.float32), row_norms(points, squared=True))
        return softmax(scores, axis=0).T


@dataclass(frozen=True)
class FullMixture:
    """Log densities of the form offsets - |z @ axes @ whitening - centers|² / 2 for each class."""

    axes: np.ndarray  # (n_dimensions, n_axes)
    whitening: np.ndarray  # (n_axes, n_classes * n_axes)
    centers: np.ndarray  # (n_classes * n_axes,)
    offsets: np.ndarray

    def predict_proba(self, points: np.ndarray) -> np.ndarray:
        distances = np.empty((len(points), len(self.offsets)), np.float32)
        for span in make_spans(len(points), max(64, CACHE_VALUES // len(self.centers))):
            whitened = points[span] @ self.axes @ self.whitening
            whitened -= self.centers
            by_class = whitened.reshape(-1, self.axes.shape[1])
            distances[span] = row_norms(by_class, squared=True).reshape(len(whitened), -1)
        scores = np.ascontiguousarray((self.offsets - distances / 2).T)
        return softmax(scores / TEMPERATURE, axis=0).T


type Mixture = IsotropicMixture | FullMixture


def fit_tied_mixture(points: np.ndarray, sources: np.ndarray) -> IsotropicMixture:
    """Fit classes with one covariance: a discriminant that learns which directions matter."""
    return _run_em(_estimate_tied, points, sources, n_steps=3, label_weight=0.3)


def fit_spherical_mixture(points: np.ndarray, sources: np.ndarray) -> IsotropicMixture:
    """Fit spherical classes, each with its own variance, so that one may lie inside another."""
    return _run_em(_estimate_spherical, points, sources, n_steps=5, label_weight=0.05)


def refit_tied_mixture(
    points: np.ndarray, sources: np.ndarray, probabilities: np.ndarray
) -> IsotropicMixture:
    """Fit classes with one covariance, by one M step from `probabilities`."""
    membership = _restore_labels(probabilities, sources, label_weight=0.05)
    mixture = _estimate_tied(points, membership, np.zeros(sources.shape[1]))
    return replace(
        mixture, slopes=mixture.slopes / TEMPERATURE, offsets=mixture.offsets / TEMPERATURE
    )


def fit_full_mixture(
    points: np.ndarray, sources: np.ndarray, probabilities: np.ndarray
) -> FullMixture:
    """Fit a covariance for each class, by one M step from `probabilities`."""
    membership = _restore_labels(probabilities, sources, label_weight=0.05)
    axes = _find_principal_axes(points, n_classes=sources.shape[1])
    points = points @ axes
    sizes, means = _compute_moments(points, membership)
    covariances = np.empty((len(means), axes.shape[1], axes.shape[1]))
    for code, weights in enumerate(membership.T):
        members = np.flatnonzero(weights > MIN_MEMBERSHIP)
        deviations = points[members] - means[code].astype(np.float32)
        covariances[code] = (deviations.T * weights[members]) @ deviations / sizes[code]
    covariances += POOLING * (np.average(covariances, axis=0, weights=sizes) - covariances)
    ridges = SHRINKAGE * np.einsum("kii->k", covariances) / axes.shape[1] + 100 * MIN_VARIANCE
    factors = np.linalg.cholesky(covariances + ridges[:, None, None] * np.eye(axes.shape[1]))
    whitening = np.linalg.inv(factors)
    return FullMixture(
        axes,
        np.ascontiguousarray(np.vstack(list(whitening)).T, np.float32),
        np.einsum("kij,kj->ki", whitening, means).ravel().astype(np.float32),
        -np.log(np.einsum("kii->ki", factors)).sum(axis=1).astype(np.float32),
    )


def _find_principal_axes(points: np.ndarray, n_classes: int) -> np.ndarray:
    n_axes = min(MAX_FULL_DIMENSIONS, max(2, math.isqrt(MAX_FULL_PARAMETERS // n_classes)))
    if points.shape[1] <= n_axes:
        return np.eye(points.shape[1], dtype=np.float32)
    centered = points - points.mean(axis=0)
    return np.linalg.eigh(centered.T @ centered).eigenvectors[:, -n_axes:].copy()


def _restore_labels(
    probabilities: np.ndarray, sources: np.ndarray, label_weight: float
) -> np.ndarray:
    """Give the labeled points together at least `label_weight` times the weight of all points."""
    labeled = np.flatnonzero(np.einsum("ij->i", sources))
    membership = probabilities.copy()
    membership[labeled] = sources[labeled] * max(1, label_weight * len(sources) / len(labeled))
    return membership


def _run_em(
    estimate: Callable[[np.ndarray, np.ndarray, np.ndarray], IsotropicMixture],
    points: np.ndarray,
    sources: np.ndarray,
    n_steps: int,
    label_weight: float,
) -> IsotropicMixture:
    """Run EM from the labels' means. More steps would drift to clusters that are not classes."""
    labeled, codes = np.nonzero(sources)
    sizes, means = _compute_moments(points[labeled], sources[labeled])
    log_priors = np.log(sizes + 1)
    variance = np.square(points[labeled] - means[codes]).mean()
    variance = max(variance, points.var(axis=0).mean() / 2, MIN_VARIANCE)
    mixture = _make_linear_mixture(means, means / variance, log_priors)
    for _ in range(n_steps):
        membership = _restore_labels(mixture.predict_proba(points), sources, label_weight)
        mixture = estimate(points, membership, log_priors)
    return mixture


def _estimate_tied(
    points: np.ndarray, membership: np.ndarray, log_priors: np.ndarray
) -> IsotropicMixture:
    sizes, means = _compute_moments(points, membership)
    scatter = (points.T * np.einsum("ij->i", membership)) @ points - (means.T * sizes) @ means
    covariance = scatter / sizes.sum()
    rounding_error = 1e-5 * np.square(means).sum(axis=1).max()
    ridge = max(SHRINKAGE * covariance.diagonal().mean(), rounding_error, MIN_VARIANCE)
    slopes = np.linalg.solve(covariance + ridge * np.eye(len(covariance)), means.T).T
    return _make_linear_mixture(means, slopes, log_priors)


def _estimate_spherical(
    points: np.ndarray, membership: np.ndarray, log_priors: np.ndarray
) -> IsotropicMixture:
    sizes, means = _compute_moments(points, membership)
    n_dimensions, norms = points.shape[1], row_norms(means, squared=True)
    scatter = row_norms(points, squared=True) @ membership - sizes * norms
    scatter = np.maximum(scatter, 0) / n_dimensions
    # Two rows' worth of the pooled variance keeps a class with one row from collapsing.
    variances = (scatter + 2 * scatter.sum() / sizes.sum()) / (sizes + 2) + MIN_VARIANCE
    offsets = log_priors - (norms / variances + n_dimensions * np.log(variances)) / 2
    return IsotropicMixture(-0.5 / variances, means / variances[:, None], offsets)


def _make_linear_mixture(
    means: np.ndarray, slopes: np.ndarray, log_priors: np.ndarray
) -> IsotropicMixture:
    offsets = log_priors - (means * slopes).sum(axis=1) / 2
    return IsotropicMixture(np.zeros(len(means)), slopes, offsets)


def _compute_moments(points: np.ndarray, membership: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute each class's total weight and mean."""
    sizes = membership.sum(axis=0, dtype=np.float64)
    return sizes, (membership.T @ points) / sizes[:, None]
