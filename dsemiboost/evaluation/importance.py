"""The columns and words that matter most to a model overall."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_selection import f_classif

from dsemiboost.data.features import Features, estimate_feature_count
from dsemiboost.rows import Rows, take_rows
lazy from dsemiboost.classifier import SemiBoostClassifier

EXPLAINED_VALUES = 15_000  # each costs a few predictions
EXPLAINED_ROWS = (30, 300)  # minimum and maximum
MAX_EXPLAINED_COLUMNS = 100  # explaining all takes time quadratic in their number
SCREENING_ROWS = 1_000


def rank_features(
    model: SemiBoostClassifier, X: Rows, predicted: np.ndarray, n: int
) -> dict[str, float]:
    """Return the top `n` features' mean absolute contribution to the predictions of some rows."""
    rows = np.random.default_rng(0).permutation(X.shape[0])[:SCREENING_ROWS]
    X = take_rows(X, rows)
    columns = _screen_columns(model, X, predicted[rows])
    X = take_rows(X, slice(np.clip(EXPLAINED_VALUES // estimate_feature_count(X), *EXPLAINED_ROWS)))
    explained = model.explain_predictions(X, n, columns)
    features, contributions = (
        explained.filter(like=prefix).to_numpy().ravel() for prefix in ("feature_", "contribution_")
    )
    means = pd.Series(contributions, dtype=float).abs().groupby(features).sum() / X.shape[0]
    return means[means > 0].nlargest(n).to_dict()


def _screen_columns(model: SemiBoostClassifier, X: Rows, predicted: np.ndarray) -> list[Any] | None:
    """Of a wide table, keep the numeric columns that differ most between the predicted classes."""
    positions = Features.from_table(X, model.learner_columns, "learner_columns").positions
    if sparse.issparse(X) or len(positions) <= MAX_EXPLAINED_COLUMNS:
        return None
    frame = pd.DataFrame(X, copy=False).iloc[:, positions]
    numbers = frame.select_dtypes(["number", "bool"], exclude="timedelta")
    others = frame.columns.difference(numbers.columns, sort=False).tolist()
    if numbers.shape[1] <= MAX_EXPLAINED_COLUMNS:
        return None
    values = numbers.to_numpy(np.float32, na_value=np.nan)
    with warnings.catch_warnings(action="ignore"):  # a constant or empty column scores NaN
        scores, _ = f_classif(np.nan_to_num(values - np.nanmean(values, axis=0)), predicted)
    return others + numbers.columns[np.argsort(-scores)[:MAX_EXPLAINED_COLUMNS]].tolist()
