"""A two-sample test of the labeled rows against the unlabeled ones, and importance weights."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.spatial.distance import cdist
from scipy.stats import mannwhitneyu

MAX_ROWS = 3000  # of each kind, for fitting the discriminator
MIN_ROWS = 10
N_LANDMARKS = 32
RIDGE = 0.02  # per row, on standardized features
SIGNIFICANCE = 1e-3
MIN_AUC = 0.6  # a smaller shift changes no estimate, however significant many labels make it
MIN_DENSITY_RATIO = 0.1  # rows count as uncovered where labels are this much sparser than average


class LabelBias(NamedTuple):
    """How the labeled rows differ from the unlabeled ones."""

    importance: np.ndarray  # weights of mean 1 under which they match; all 1 if no shift is found
    uncovered: float  # the fraction of unlabeled rows that no weighting can stand for


def estimate_label_bias(
    labeled_points: np.ndarray, unlabeled_points: np.ndarray, groups: np.ndarray | None = None
) -> LabelBias:
    """Test whether the labeled rows are distributed like the unlabeled ones.

    A ridge discriminator scores every row without that row's own target. If the scores of the two
    kinds differ, their isotonic regression gives the density ratio.

    Parameters
    ----------
    labeled_points : ndarray of shape (n_labels, n_components)
    unlabeled_points : ndarray of shape (n_unlabeled, n_components)
        A uniform sample.
    groups : ndarray of shape (n_labels,), optional
        Group ids. The test takes one row of each group, since it needs independent rows.
    """
    no_bias = LabelBias(np.ones(len(labeled_points), np.float32), 0.0)
    rows = np.arange(len(labeled_points)) if groups is None else np.unique_all(groups).indices
    rows = rows[:: 1 + len(rows) // MAX_ROWS]
    reference = unlabeled_points[:: 1 + len(unlabeled_points) // MAX_ROWS]
    if min(len(rows), len(reference)) < MIN_ROWS:
        return no_bias

    features = _expand_features(np.vstack([labeled_points, reference]), len(reference))
    fitted = np.r_[rows, len(labeled_points) + np.arange(len(reference))]
    is_labeled = fitted < len(labeled_points)
    scores = _score_leave_one_out(features, fitted, is_labeled)
    test = mannwhitneyu(
        scores[rows], scores[len(labeled_points) :], alternative="greater", method="asymptotic"
    )
    if not (test.pvalue < SIGNIFICANCE and test.statistic > MIN_AUC * len(rows) * len(reference)):
        return no_bias

    order = np.argsort(scores[fitted], kind="stable")
    label_rates = isotonic_regression(is_labeled[order].astype(float)).x
    label_rates = np.interp(scores, scores[fitted][order], label_rates).clip(0, 1 - 1 / len(rows))
    density_ratios = label_rates / (1 - label_rates) * len(reference) / len(rows)
    importance = 1 / np.maximum(density_ratios[: len(labeled_points)], MIN_DENSITY_RATIO)
    uncovered = np.mean(density_ratios[len(labeled_points) :] < MIN_DENSITY_RATIO)
    return LabelBias((importance / importance.mean()).astype(np.float32), float(uncovered))


def _expand_features(points: np.ndarray, n_reference: int) -> np.ndarray:
    """Add radial features around the mean and around some of the last `n_reference` points."""
    indices = np.linspace(len(points) - n_reference, len(points) - 1, N_LANDMARKS).astype(int)
    distances = cdist(points, np.vstack([points[indices], points.mean(axis=0)]))
    bandwidth = max(np.median(distances[:, :-1].min(axis=1)), 1e-12)
    features = np.hstack([points, np.exp(-distances / bandwidth), distances[:, -1:]])
    features -= features.mean(axis=0)
    return features / np.maximum(features.std(axis=0), 1e-12)


def _score_leave_one_out(
    features: np.ndarray, fitted: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """Score all rows by a ridge regression on the rows `fitted`, each without its own target."""
    features = features - features[fitted].mean(axis=0)
    design, centered = features[fitted], targets - targets.mean()
    gram = design.T @ design + RIDGE * len(design) * np.eye(design.shape[1])
    projection = design @ np.linalg.inv(gram)
    leverages = np.einsum("ij,ij->i", projection, design)
    scores = features @ (centered @ projection)
    scores[fitted] = (scores[fitted] - leverages * centered) / (1 - leverages)
    return scores
