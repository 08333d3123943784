"""Temperature scaling of class probabilities, fitted on out-of-fold predictions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
lazy from scipy.optimize import minimize_scalar

FLOOR = 0.02  # spread over the classes first, since no exponent can raise a tree's zero
MAX_EXPONENT = 8.0
PRIOR_PRECISION = 2.0  # of the log exponent; it keeps the exponent near 1 when labels are few
N_SCALING_STEPS = 30


@dataclass(frozen=True)
class Calibration:
    """Maps probabilities p to the normalized class_factors · (p + FLOOR / K) ** exponent."""

    exponent: float
    class_factors: np.ndarray  # all 1 without a class prior, so that the argmax is unchanged

    def adjust_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        """Return calibrated float64 probabilities."""
        scaled = np.add(probabilities, FLOOR / len(self.class_factors), dtype=np.float64)
        scaled **= self.exponent
        scaled *= self.class_factors
        return scaled / scaled.sum(axis=1, keepdims=True)

    def weight_classes(self, class_weights: np.ndarray) -> Calibration:
        """Return the calibration that also multiplies each class's probability by its weight."""
        return Calibration(self.exponent, self.class_factors * class_weights / class_weights.max())

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the stored form."""
        return {"exponent": np.array([self.exponent]), "class_factors": self.class_factors}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Read the stored form."""
        return cls(arrays["exponent"].item(), arrays["class_factors"])


def fit_calibration(
    probabilities: np.ndarray,
    codes: np.ndarray,
    weights: np.ndarray | None = None,
    *,
    class_prior: np.ndarray | None = None,
    unlabeled_probabilities: np.ndarray | None = None,
) -> Calibration:
    """Fit the exponent that maximizes the likelihood of held-out labels.

    Parameters
    ----------
    probabilities : ndarray of shape (n_labels, n_classes)
        Out-of-fold probabilities. There may be no rows.
    codes : ndarray of shape (n_labels,)
    weights : ndarray of shape (n_labels,), optional
    class_prior : ndarray of shape (n_classes,), optional
        The class fractions that the mean calibrated probabilities must equal.
    unlabeled_probabilities : ndarray of shape (n_unlabeled, n_classes), optional
        The model's probabilities on a uniform sample of unlabeled rows, over which that mean is
        taken. Without them it is taken over the labeled rows, reweighted to `class_prior`.
    """
    n_labels, n_classes = probabilities.shape
    weights = np.ones(n_labels) if weights is None else weights.astype(np.float64)
    if class_prior is not None:
        weights = reweight_classes(weights, codes, class_prior)
    weights = weights / max(weights.mean(), 1e-30) if n_labels else weights
    # Platt's soft targets: n correct predictions do not justify an error rate below 1 / (n + 2).
    smoothing = 1 / (n_labels + 2)
    targets = np.eye(n_classes)[codes] * (1 - smoothing) + smoothing / n_classes

    def make_calibration(log_exponent: float) -> Calibration:
        calibration = Calibration(float(np.exp(log_exponent)), np.ones(n_classes))
        if class_prior is None:
            return calibration
        rows, row_weights = (probabilities, weights)
        if unlabeled_probabilities is not None and len(unlabeled_probabilities):
            rows, row_weights = unlabeled_probabilities, np.ones(len(unlabeled_probabilities))
        factors = _match_class_prior(
            calibration.adjust_probabilities(rows), row_weights, class_prior
        )
        return Calibration(calibration.exponent, factors)

    def compute_loss(log_exponent: float) -> float:
        log_likelihoods = targets * np.log(
            make_calibration(log_exponent).adjust_probabilities(probabilities)
        )
        return PRIOR_PRECISION * log_exponent**2 / 2 - weights @ log_likelihoods.sum(axis=1)

    bound = np.log(MAX_EXPONENT)
    best = minimize_scalar(compute_loss, bounds=(-bound, bound), options={"xatol": 0.01})
    return make_calibration(best.x)


def reweight_classes(weights: np.ndarray, codes: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Rescale `weights` so that each class's total is its entry in `fractions`."""
    totals = np.bincount(codes, weights, len(fractions))
    return weights * (fractions / np.maximum(totals, 1e-30))[codes]


def _match_class_prior(
    probabilities: np.ndarray, weights: np.ndarray, class_prior: np.ndarray
) -> np.ndarray:
    """Return class factors under which the rows average to `class_prior` (Sinkhorn scaling)."""
    factors = np.ones(len(class_prior))
    for _ in range(N_SCALING_STEPS):
        factors = class_prior / ((weights / (probabilities @ factors)) @ probabilities + 1e-300)
        factors = np.maximum(factors / factors.max(), 1e-100)
    return factors
