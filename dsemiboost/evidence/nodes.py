"""The rows that stand for a table on one worker, with their graph and their labels."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dsemiboost.ensemble.probabilities import predict_class_probabilities
from dsemiboost.rows import Rows, take_rows

type FitLearner = Callable[[Rows, np.ndarray, np.ndarray | None], Any]


class Nodes(NamedTuple):
    """The contracted S, and the row that each of its nodes was grown from."""

    graph: sparse.csr_array
    points: np.ndarray | None  # None for a precomputed S
    X: Rows
    codes: np.ndarray  # negative without a label; every class has a label
    weights: np.ndarray | None  # sample weights
    frequent: Sequence[int] = ()  # the nodes at a point whose unlabeled copies were merged

    @property
    def n_classes(self) -> int:
        return int(self.codes.max()) + 1

    def get_label_weights(self) -> np.ndarray:
        """Return each label's sample weight at a mean of one, and zero for an unlabeled node."""
        is_labeled = self.codes >= 0
        weights = is_labeled * (1.0 if self.weights is None else self.weights)
        weights = np.maximum(weights / weights[is_labeled].mean(), 1e-6) * is_labeled
        return weights.astype(np.float32)

    def make_sources(self, held_out: np.ndarray) -> np.ndarray:
        """Return the weighted one-hot labels, without those of the nodes `held_out`."""
        sources = (self.codes[:, None] == np.arange(self.n_classes)).astype(np.float32)
        sources[held_out] = 0
        return sources * self.get_label_weights()[:, None]

    def fit_learner(self, fit: FitLearner, indices: np.ndarray, codes: np.ndarray) -> Any:
        """Fit on the nodes `indices`, or return None if the learner needs more rows."""
        weights = None if self.weights is None else self.weights[indices]
        with suppress(Exception):  # any other failure recurs in the rounds, which report it
            return self.check_learner(fit(take_rows(self.X, indices), codes, weights))
        return None

    def check_learner(self, learner: Any) -> Any:
        """Return `learner`, or None if it cannot predict, as nearest neighbors with few rows."""
        with suppress(Exception):
            predict_class_probabilities(learner, take_rows(self.X, slice(1)), self.n_classes)
            return learner
        return None
