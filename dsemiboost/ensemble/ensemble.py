"""The fitted ensemble: how its members' outputs become scores and probabilities."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import softmax
from sklearn import config_context

from dsemiboost.ensemble.guarding import protect_input
from dsemiboost.ensemble.probabilities import predict_class_probabilities, predicts_argmax
from dsemiboost.reliability.calibration import Calibration
from dsemiboost.reliability.decision import decide_classes
from dsemiboost.rows import Rows, normalize_rows

MAX_BASELINE_WEIGHT = 0.8
MIN_BASELINE_WEIGHT = 0.05  # below this, the baseline prediction is skipped
MAX_DILUTION = 10  # of a class: its frequency in the labels over that in the members' training sets


@dataclass(frozen=True)
class Ensemble:
    """Members that were fitted on class codes, and their weights α.

    Attributes
    ----------
    members : sequence of fitted classifiers
    weights : sequence of float
    n_classes : int
    soft : bool
        Whether the members' probabilities are averaged, or else their votes summed into H. The
        remaining attributes apply only if they are averaged.
    baseline : fitted classifier or None
        The learner on the labels alone.
    baseline_weight : float
        Its fraction of the result, from 0 to 1.
    class_factors : ndarray or None
        Multiply the members' probability of each class.
    smoothing : float
        The probability mass that is spread uniformly over the classes.
    calibration : Calibration or None
        Applied last, in place of `smoothing`.
    threshold : float or None
        Of two classes, the second is predicted from this probability, and not if it is the larger.
    """

    members: Sequence[Any]
    weights: Sequence[float]
    n_classes: int
    soft: bool
    baseline: Any = None
    baseline_weight: float = 0.0
    class_factors: np.ndarray | None = None
    smoothing: float = 0.0
    calibration: Calibration | None = None
    threshold: float | None = None

    def apply_corrections(
        self,
        baseline: Any,
        trust: float,
        label_counts: np.ndarray,
        pseudo_label_counts: Sequence[int],
    ) -> Ensemble:
        """Return the ensemble with its baseline weight, class factors and smoothing set.

        Parameters
        ----------
        baseline : fitted classifier
            The learner on the labels alone. Its weight grows as `trust` falls.
        trust : float
            The confidence in the label evidence, from 0 to 1.
        label_counts, pseudo_label_counts : one count for each class
            A class that the pseudo-labels dilute by more than `MAX_DILUTION` is upweighted. The
            smoothing shrinks with the square root of the label count.
        """
        baseline_weight = MAX_BASELINE_WEIGHT * (1 - trust)
        if baseline_weight < MIN_BASELINE_WEIGHT:
            baseline, baseline_weight = None, 0.0
        total_counts = label_counts + pseudo_label_counts
        dilution = (label_counts / label_counts.sum()) / (total_counts / total_counts.sum())
        is_diluted = dilution.max() > MAX_DILUTION
        return replace(
            self,
            baseline=baseline,
            baseline_weight=baseline_weight,
            class_factors=np.maximum(dilution / MAX_DILUTION, 1) if is_diluted else None,
            smoothing=0.5 / math.sqrt(label_counts.sum()),
        )

    def truncate_members(self, n_members: int) -> Ensemble:
        """Return the ensemble of the first `n_members` members."""
        return replace(self, members=self.members[:n_members], weights=self.weights[:n_members])

    def predict(self, X: Rows) -> np.ndarray:
        """Return the class code of each row."""
        if self.threshold is not None or self._is_calibrated_to_prior:
            return decide_classes(self.predict_proba(X), self.threshold).codes
        return (self._sum_probabilities(X) if self.soft else self._sum_votes(X)).argmax(axis=1)

    def predict_proba(self, X: Rows) -> np.ndarray:
        """Return the float64 probability of each class code."""
        if not self.soft:
            probabilities = softmax(self._sum_votes(X), axis=1)
            return (
                self.calibration.adjust_probabilities(probabilities)
                if self.calibration
                else probabilities
            )
        probabilities = self._sum_probabilities(X).astype(np.float64, copy=False)
        if self.calibration is not None:
            return self.calibration.adjust_probabilities(normalize_rows(probabilities))
        probabilities *= (1 - self.smoothing) / np.einsum("ij->i", probabilities)[:, None]
        probabilities += self.smoothing / self.n_classes
        return probabilities

    def predict_scores(self, X: Rows) -> np.ndarray:
        """Return log probabilities, up to a constant in each row. Without `soft`, that is H."""
        if self.soft:
            return np.log(self.predict_proba(X) + 1e-12)
        offsets = np.log(self.calibration.class_factors + 1e-300) if self.calibration else 0
        return self._sum_votes(X) + offsets

    def find_unanimous_rows(self, X: Rows, votes: np.ndarray) -> np.ndarray:
        """Return a mask of the rows whose prediction is known to be `votes[:, 0]`.

        `votes` holds each member's predicted code in one column.
        """
        if self._is_calibrated_to_prior or (
            self.soft and (self.class_factors is not None or not predicts_argmax(self.members[0]))
        ):
            return np.zeros(len(votes), bool)
        is_unanimous = (votes == votes[:, :1]).all(axis=1)
        if self.baseline is not None:
            is_unanimous &= self._predict_baseline(X).argmax(axis=1) == votes[:, 0]
        return is_unanimous

    @property
    def _is_calibrated_to_prior(self) -> bool:
        """Whether the calibration can change which class is the most probable."""
        return self.calibration is not None and bool(np.ptp(self.calibration.class_factors))

    def _sum_votes(self, X: Rows) -> np.ndarray:
        H, rows = np.zeros((X.shape[0], self.n_classes)), np.arange(X.shape[0])
        for member, weight in zip(self.members, self.weights, strict=True):
            H[rows, member.predict(protect_input(X, member))] += 2 * weight
        return H

    def _sum_probabilities(self, X: Rows) -> np.ndarray:
        """Return the corrected weighted sum of the probabilities, up to a factor in each row."""
        total = self._predict_weighted(0, X)
        with config_context(assume_finite=True):  # the first member has validated X
            for index in range(1, len(self.members)):
                total += self._predict_weighted(index, X)
            if self.class_factors is not None:
                total *= self.class_factors
            if self.baseline is not None:
                odds = self.baseline_weight / (1 - self.baseline_weight)
                total = normalize_rows(total) + odds * self._predict_baseline(X)
        return total

    def _predict_weighted(self, index: int, X: Rows) -> np.ndarray:
        probabilities = predict_class_probabilities(self.members[index], X, self.n_classes)
        # In place: on Dask's workers, an allocation costs more than this arithmetic.
        probabilities = np.require(probabilities, requirements=["W", "O"])
        probabilities *= self.weights[index]
        return probabilities

    def _predict_baseline(self, X: Rows) -> np.ndarray:
        return predict_class_probabilities(self.baseline, X, self.n_classes)
