"""Accuracy with and without the unlabeled rows, on labels that neither fit saw."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dsemiboost.evaluation.cross_validation import (
    MAX_ROWS,
    N_SPLITS,
    HeldOutPredictions,
    draw_training_sample,
    predict_out_of_fold,
    predict_validation,
)
from dsemiboost.evaluation.sample import open_sampler
from dsemiboost.progress import Listener
lazy from dsemiboost.classifier import SemiBoostClassifier

Z_95 = 1.96
MAX_UNCOVERED = 0.25  # with more unlabeled rows unlike every labeled one, no estimate is given


class Interval(NamedTuple):
    """An estimate and its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Gain:
    """Accuracy with the unlabeled rows and without, and the difference, as fractions.

    Attributes
    ----------
    with_unlabeled, labels_only, difference : Interval
        NaN if the labeled rows are too unlike the others for any estimate.
    basis : str
        How the figures were obtained, or why there are none.
    held_out : DataFrame
        For each scored label: its `row` (and id), the `label`, the boosted model's `prediction`
        with its `confidence`, and the prediction from `labels_only`.
    """

    with_unlabeled: Interval
    labels_only: Interval
    difference: Interval
    basis: str
    held_out: pd.DataFrame = field(repr=False, compare=False)

    @property
    def is_estimated(self) -> bool:
        """False if the estimate was declined."""
        return not math.isnan(self.difference.value)

    @property
    def helped(self) -> bool | None:
        """True or False if the interval of `difference` excludes zero, and otherwise None."""
        return True if self.difference.low > 0 else False if self.difference.high < 0 else None

    @property
    def verdict(self) -> str:
        """`helped` as a sentence."""
        if not self.is_estimated:
            return "The labeled rows are too unlike the others to estimate accuracy."
        return {
            True: "The unlabeled rows helped.",
            False: "The unlabeled rows did harm.",
            None: "These labels cannot tell whether the unlabeled rows helped.",
        }[self.helped]

    def __repr__(self) -> str:
        if not self.is_estimated:
            return f"{self.verdict} {self.basis}"
        value, low, high = (100 * points for points in self.difference)
        return (
            f"{self.verdict} Accuracy is {self.with_unlabeled.value:.1%} with them and "
            f"{self.labels_only.value:.1%} without: {value:+.1f} points "
            f"(95% interval {low:+.1f} to {high:+.1f})."
        )


def estimate_gain(
    model: SemiBoostClassifier,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    groups: Any = None,
    validation: tuple[Any, Any] | None = None,
    n_splits: int = N_SPLITS,
    max_rows: int = MAX_ROWS,
    progress: Listener | None = None,
) -> Gain:
    """Estimate accuracy with and without the unlabeled rows.

    A model that was fitted on `X` and `y` has kept out-of-fold predictions, and these are scored.
    For any other model, copies are cross-validated.

    Parameters
    ----------
    model : SemiBoostClassifier
        It is not changed. Unless `validation` is given, it need not be fitted.
    X, y, sample_weight, groups
        The training data, in any form that `fit` takes.
    validation : (X, y), optional
        Rows whose labels played no part in the fit. `model` itself is scored on them.
    n_splits : int, default=5
        The number of folds. With any other than the default, each fold costs a fit.
    max_rows : int, default=20_000
        Those fits take a sample of at most this many labeled and unlabeled rows each.
    progress : callable, optional
        Takes each `dsemiboost.progress.Step`, in place of the bars.

    Returns
    -------
    Gain
    """
    with open_sampler(
        model, X, y, sample_weight=sample_weight, groups=groups, progress=progress
    ) as sampler:
        if validation is not None:
            return summarize_gain(predict_validation(model, sampler, validation))
        sample = draw_training_sample(model, sampler, max_rows)
        return summarize_gain(predict_out_of_fold(model, sampler, sample, n_splits))


def summarize_gain(held_out: HeldOutPredictions) -> Gain:
    """Score held-out predictions, or decline to where most rows are unlike the labeled ones."""
    record, weights = held_out.record, held_out.weights
    if record.uncovered > MAX_UNCOVERED:
        unknown = Interval(math.nan, math.nan, math.nan)
        basis = (
            f"About {record.uncovered:.0%} of the unlabeled rows have no similar labeled row. "
            "Label some rows chosen at random, or give validation rows."
        )
        return Gain(unknown, unknown, unknown, basis, held_out.to_frame())

    boosted = held_out.decisions.codes == record.codes
    labels_only = held_out.labels_only_codes == record.codes
    overlap = compute_overlap_factor(len(np.unique(record.folds)))
    accuracies = []
    for is_correct in (boosted, labels_only):
        n_effective = compute_effective_size(is_correct, weights, record.groups) / overlap
        accuracy = estimate_accuracy(float(weights @ is_correct), n_effective)
        # Nothing is known about the uncovered rows, so they may all be wrong.
        accuracies.append(accuracy._replace(low=accuracy.low * (1 - record.uncovered)))
    # The two fits of a fold have the same labels, so `overlap` mostly cancels in the difference.
    changes = boosted.astype(int) - labels_only
    difference = estimate_difference(
        float(weights @ (changes > 0)),
        float(weights @ (changes < 0)),
        compute_effective_size(changes, weights, record.groups),
    )
    return Gain(accuracies[0], accuracies[1], difference, held_out.basis, held_out.to_frame())


def compute_overlap_factor(n_splits: int) -> float:
    """Return the variance of a cross-validated accuracy, relative to that of independent scores.

    The folds' fits share most of their labels. Nadeau and Bengio correct for that with
    1/k + n_test/n_train in place of 1/k.
    """
    return 1 + n_splits / (n_splits - 1) if n_splits > 1 else 1


def compute_effective_size(values: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> float:
    """Return the number of independent, unweighted rows whose mean would be as precise.

    `weights` sum to 1. The variance of the mean is the cluster-robust one over `groups`.
    """
    groups = np.unique_inverse(groups).inverse_indices
    if not np.ptp(values.astype(float)):
        return float(1 / np.sum(np.bincount(groups, weights) ** 2))
    deviations = values - weights @ values
    variance_of_mean = np.sum(np.bincount(groups, weights * deviations) ** 2)
    return float(1 / max(variance_of_mean / (weights @ deviations**2), weights @ weights))


def estimate_accuracy(accuracy: float, n: float) -> Interval:
    """Return Wilson's interval for an accuracy on `n` independent rows."""
    accuracy = min(accuracy, 1.0)  # a sum of weights can exceed 1 by rounding
    center = (n * accuracy + Z_95**2 / 2) / (n + Z_95**2)
    radius = Z_95 * math.sqrt(n * accuracy * (1 - accuracy) + Z_95**2 / 4) / (n + Z_95**2)
    return Interval(accuracy, max(center - radius, 0), min(center + radius, 1))


def estimate_difference(win_rate: float, loss_rate: float, n: float) -> Interval:
    """Return Bonett and Price's paired interval, which adds one win and one loss to `n` rows."""
    wins, losses = (n * win_rate + 1) / (n + 2), (n * loss_rate + 1) / (n + 2)
    center = wins - losses
    radius = Z_95 * math.sqrt((wins + losses - center**2) / (n + 2))
    return Interval(win_rate - loss_rate, max(center - radius, -1), min(center + radius, 1))
