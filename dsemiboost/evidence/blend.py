"""A weighted geometric mean of views, with weights fitted to held-out labels.

A *view* gives each row class probabilities. Here it is the log of those, by the view's name.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_softmax

from dsemiboost.rows import normalize_rows

FLOOR = 0.02  # added to every probability, so that no single view can veto a class
MAX_WEIGHT = 10.0
MIN_WEIGHT = 0.02  # a view with a lower weight is not computed for the rows
PRIOR_PRECISION = 1.0
MIN_GAIN = 1.0  # in held-out log likelihood; a blend with this gain has a trust of one half
LEARNER_PENALTY = 3.0  # added to that in proportion to the learner's part of the weights
ERROR_FREE_BONUS = 4.0

type LogViews = Mapping[str, np.ndarray]
type Weights = dict[str, float]


class HeldOut(NamedTuple):
    """Views of labeled rows, each fitted without the row's label."""

    views: LogViews
    codes: np.ndarray
    label_weights: np.ndarray


def to_log_view(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.add(probabilities, FLOOR, dtype=np.float32))


def blend_views(views: LogViews, weights: Weights) -> np.ndarray:
    """Return the class probabilities of the weighted geometric mean of `views`."""
    scores = np.asarray(sum(weights[name] * view for name, view in views.items()))
    return normalize_rows(np.exp(scores - scores.max(axis=1, keepdims=True)))


def fit_weights(held_out: HeldOut, prior: Weights) -> Weights:
    """Find the most likely non-negative weights, under a Gaussian prior with the mean `prior`."""
    names = [name for name in prior if name in held_out.views]
    views = np.stack([held_out.views[name] for name in names], dtype=np.float64)
    mean = np.array([prior[name] for name in names])

    def compute_penalized_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = _compute_loss(weights, views, held_out)
        shift = weights - mean
        return loss + PRIOR_PRECISION * shift @ shift / 2, gradient + PRIOR_PRECISION * shift

    result = minimize(compute_penalized_loss, mean, jac=True, bounds=[(0, MAX_WEIGHT)] * len(mean))
    return dict(zip(names, result.x.tolist(), strict=True))


def estimate_trust(held_out: HeldOut, weights: Weights) -> float:
    """Estimate from 0 to 1 how clearly the blend beats the learner on the labels alone.

    With few labels some blend always does so by chance, and then it is usually the learner with
    small corrections. But a graph that predicts every held-out label shows clean clusters, and is
    trusted even if the learner leaves it nothing to gain.
    """
    # The learner may shrink to the class fractions, so that better calibration alone is no gain.
    n_labels, n_classes = held_out.views["learner"].shape
    counts = np.bincount(held_out.codes, held_out.label_weights, n_classes) + 1
    constant = np.broadcast_to(np.log(counts), (n_labels, n_classes))
    held_out = held_out._replace(views={**held_out.views, "constant": constant})

    def compute_loss(weights: Weights) -> float:
        views = np.stack([held_out.views[name] for name in weights], dtype=np.float64)
        return _compute_loss(np.array(list(weights.values())), views, held_out)[0]

    learner_alone = fit_weights(held_out, {"learner": 1.0, "constant": 0.5})
    gain = compute_loss(learner_alone) - compute_loss(weights)
    min_gain = MIN_GAIN + LEARNER_PENALTY * weights["learner"] / (sum(weights.values()) or 1)
    min_gain = min(min_gain, 2 * compute_loss({"graph": 3.0}) - ERROR_FREE_BONUS)
    return float(expit(gain - min_gain))


def shrink_weights(weights: Weights, trust: float) -> Weights:
    """Interpolate between the learner alone, at `trust` 0, and `weights`, at `trust` 1."""
    shrunk = {name: trust * weight for name, weight in weights.items()}
    shrunk["learner"] += 1 - trust
    return {name: weight * (weight >= MIN_WEIGHT) for name, weight in shrunk.items()}


def _compute_loss(
    weights: np.ndarray, views: np.ndarray, held_out: HeldOut
) -> tuple[float, np.ndarray]:
    """Compute the blend's negative log likelihood and its gradient."""
    labels = np.arange(len(held_out.codes)), held_out.codes
    log_blend = log_softmax(np.tensordot(weights, views, 1), axis=1)
    residuals = np.exp(log_blend)
    residuals[labels] -= 1
    gradient = np.tensordot(views, residuals * held_out.label_weights[:, None])
    return -held_out.label_weights @ log_blend[labels], gradient
