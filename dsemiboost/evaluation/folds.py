"""Cross-validation folds for partly labeled data."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import BaseCrossValidator
from sklearn.utils import check_random_state

from dsemiboost.data.features import is_lazy
from dsemiboost.data.labels import validate_column
from dsemiboost.errors import InputError
from dsemiboost.evaluation.sample import open_sampler
from dsemiboost.folds import encode_groups, split_folds
from dsemiboost.reliability.duplicates import MAX_REFERENCE_ROWS
lazy from dsemiboost.classifier import SemiBoostClassifier


class LabeledKFold(BaseCrossValidator):
    """Stratified folds that test on labeled rows only, and train on all the other rows.

    Duplicate and near-duplicate labeled rows stay in one fold, and so do the rows of a group.
    Every training fold has every class, so the only label or group of a class is never held out.

    Parameters
    ----------
    n_splits : int, default=5
        The number of folds.
    unlabeled : default="auto"
        What marks an unlabeled row, as in `SemiBoostClassifier`.
    random_state : int, RandomState or None, default=0
        Shuffles the labels of each class.
    """

    __metadata_request__split = {"groups": True}  # noqa: RUF012

    def __init__(
        self, n_splits: int = 5, *, unlabeled: Any = "auto", random_state: Any = 0
    ) -> None:
        self.n_splits = n_splits
        self.unlabeled = unlabeled
        self.random_state = random_state

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return `n_splits`."""
        return self.n_splits

    def split(
        self, X: Any, y: Any = None, groups: Any = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the indices of each fold's training rows and test rows.

        Parameters
        ----------
        X : table of shape (n_rows, n_features)
            Searched for duplicates. Anything but a two-dimensional table is ignored.
        y : array or series of shape (n_rows,)
        groups : array or series of shape (n_rows,), optional
            The unlabeled rows of a test group are left out of that fold's training rows.
        """
        y = _compute_column(y, "y")
        groups = None if groups is None else _compute_column(groups, "groups")
        rows = np.arange(len(y))
        is_table = len(getattr(X, "shape", ())) == 2
        model = SemiBoostClassifier(unlabeled=self.unlabeled, verbose=False)
        with open_sampler(model, X if is_table else rows[:, None], y, groups=groups) as sampler:
            sample = sampler.draw_sample(None, MAX_REFERENCE_ROWS)
        labeled = sample.rows[sample.is_labeled]
        groups = rows if groups is None else encode_groups(groups, rows)
        folds = split_folds(
            sample.codes[sample.is_labeled],
            max(self.n_splits, 1),
            check_random_state(self.random_state),
            sample.group_labeled_rows() if is_table else groups[labeled],
        )
        if not 2 <= self.n_splits == len(folds):
            raise InputError(
                f"Cannot make {self.n_splits} folds from the {sum(map(len, folds))} labels that "
                "can be held out. n_splits must be at least 2, and at most the number of groups of "
                "duplicate or related labeled rows, not counting the only one of a class."
            )
        for fold in folds:
            test = np.sort(labeled[fold])
            yield rows[~np.isin(groups, groups[test])], test


def _compute_column(values: Any, name: str) -> np.ndarray | pd.Series:
    values = validate_column(values, name)
    return values.compute() if is_lazy(values) else values
