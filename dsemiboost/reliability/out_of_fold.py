"""The one record of held-out predictions, from which every estimate about a model is derived."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dsemiboost.rows import normalize_rows


@dataclass(frozen=True)
class OutOfFold:
    """Predictions for labeled rows, each by a fit that had not seen the row's label or group.

    Every array has one entry for each held-out label. No feature value is kept.
    """

    rows: np.ndarray  # positions in X
    codes: np.ndarray  # the given labels, as indices into `classes_`
    folds: np.ndarray
    groups: np.ndarray  # ids of duplicate and user-defined groups
    weights: np.ndarray  # sample weights
    probabilities: np.ndarray  # (n_labels, n_classes), of the boosted model
    labels_only: np.ndarray  # (n_labels, n_classes), of the learner on the labels alone
    importance: np.ndarray  # see LabelBias
    uncovered: float  # see LabelBias

    def weight_classes(self, class_weights: np.ndarray) -> Self:
        """Return the record with each class's probabilities multiplied by its weight."""
        factors = (class_weights / class_weights.max()).astype(np.float32)
        return replace(
            self,
            probabilities=normalize_rows(self.probabilities * factors),
            labels_only=normalize_rows(self.labels_only * factors),
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the stored form."""
        return {
            "rows": self.rows,
            "codes": self.codes,
            "folds": self.folds,
            "groups": self.groups,
            "weights": self.weights,
            "probabilities": self.probabilities,
            "labels_only": self.labels_only,
            "importance": self.importance,
            "uncovered": np.array([self.uncovered]),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Read the stored form."""
        return cls(
            rows=arrays["rows"],
            codes=arrays["codes"],
            folds=arrays["folds"],
            groups=arrays["groups"],
            weights=arrays["weights"],
            probabilities=arrays["probabilities"],
            labels_only=arrays["labels_only"],
            importance=arrays["importance"],
            uncovered=arrays["uncovered"].item(),
        )
