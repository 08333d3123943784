"""Estimating the fraction of rows in each class, and rescaling probabilities to match it."""

import numpy as np
from scipy.special import gammaln, polygamma, softmax
from scipy.stats import chi2

from dsemiboost.rows import normalize_rows

CONCENTRATIONS = np.array([0.5, 2, 8, 32, 1000])  # of Dirichlet priors, from skewed to uniform
PREDICTION_ERROR = 0.3  # the standard deviation of the log of a predicted fraction
MAX_CORRECTION = 0.7  # of the log of a predicted fraction
MIN_P_VALUE = 0.01


def estimate_class_fractions(label_counts: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Combine the fractions that a model predicts with those of the labels, by their precision.

    The labels count as a random sample under a mixture of Dirichlet priors. If their counts are
    more even than chance allows, they were chosen by class and are ignored.
    """
    n_labels, n_classes = label_counts.sum(), len(label_counts)
    statistic = n_classes * label_counts.var() / label_counts.mean()
    if chi2.cdf(statistic, n_classes - 1) < MIN_P_VALUE:
        return predicted
    prior = CONCENTRATIONS[:, None]
    counts, totals = label_counts + prior, n_labels + n_classes * prior
    log_evidence = (gammaln(counts) - gammaln(prior)).sum(axis=1, keepdims=True)
    posterior = softmax(log_evidence + gammaln(n_classes * prior) - gammaln(totals)).ravel()
    means, variances = np.log(counts / totals), polygamma(1, counts) - polygamma(1, totals)
    mean = posterior @ means
    variance = posterior @ (variances + means**2) - mean**2

    log_predicted = np.log(predicted + 1e-9)
    gain = PREDICTION_ERROR**2 / (PREDICTION_ERROR**2 + variance)
    correction = np.clip(gain * (mean - log_predicted), -MAX_CORRECTION, MAX_CORRECTION)
    return softmax(log_predicted + correction)


def fit_class_factors(probabilities: np.ndarray, fractions: np.ndarray, n_steps: int) -> np.ndarray:
    """Find factors under which the normalized rows average to `fractions` (Sinkhorn scaling)."""
    fractions = fractions.astype(probabilities.dtype)
    factors = np.ones_like(fractions)
    for _ in range(n_steps):
        totals = (1 / np.maximum(probabilities @ factors, 1e-20)) @ probabilities
        factors = fractions / np.maximum(totals, 1e-20)
        factors = np.maximum(factors / factors.max(), 1e-12)
    return factors


def rescale_classes(probabilities: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Normalize the rows, and move their mean toward `fractions`."""
    return normalize_rows(probabilities * fit_class_factors(probabilities, fractions, n_steps=5))
