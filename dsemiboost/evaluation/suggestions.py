"""The rows most worth labeling: the first ones with no model, and later ones with one."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.stats import rankdata
from sklearn.utils.validation import check_is_fitted

from dsemiboost.errors import InputError
from dsemiboost.evaluation.contraction import contract_similarity
from dsemiboost.evaluation.design import compute_coordinates, select_design
from dsemiboost.evaluation.neighborhoods import GRAPH_ROWS, find_unlabeled_regions
from dsemiboost.evaluation.sample import RowSample, open_sampler
from dsemiboost.progress import Listener
from dsemiboost.reliability.decision import decide_classes
from dsemiboost.rows import Rows, take_rows
lazy from dsemiboost.classifier import SemiBoostClassifier

POOL_ROWS = GRAPH_ROWS
POOL_ROWS_PER_SUGGESTION = 4
TOP_FRACTION = 0.025  # of the pool's size: the table's most uncertain rows, and its most novel
MIN_WEIGHT = 1e-6  # keeps the other rows in the design when few are uncertain


def suggest_initial_labels(
    X: Any, n: int = 50, *, ids: Any = None, progress: Listener | None = None
) -> pd.DataFrame:
    """Choose the first `n` rows to label, which together represent the table.

    Parameters
    ----------
    X : table
        In any form that `fit` takes.
    n : int, default=50
        Fewer are returned if there are fewer distinct rows.
    ids : array or series, optional
        An id for each row, copied to the result.
    progress : callable, optional
        Takes each `dsemiboost.progress.Step`, in place of the bars.

    Returns
    -------
    DataFrame
        The id, the `row`'s position in X, and the columns of X if it is a frame. The most
        informative row comes first. The index is that of X, if it has one.
    """
    _check_count(n)
    with open_sampler(SemiBoostClassifier(), X, None, ids=ids, progress=progress) as sampler:
        pool = sampler.draw_sample(0, max(POOL_ROWS, POOL_ROWS_PER_SUGGESTION * n))
    return pool.describe_rows(_select_rows(pool, pool.graph, np.ones(len(pool.rows)), n))


def suggest_labels(
    model: SemiBoostClassifier,
    X: Any,
    y: Any = None,
    n: int = 50,
    *,
    ids: Any = None,
    progress: Listener | None = None,
) -> pd.DataFrame:
    """Choose `n` unlabeled rows that are uncertain, far from the labels and spread over the data.

    Parameters
    ----------
    model : SemiBoostClassifier
        Fitted.
    X, y
        In any form that `fit` takes. Without `y`, every row counts as unlabeled.
    n : int, default=50
        Fewer are returned if there are fewer distinct unlabeled rows.
    ids : array or series, optional
        An id for each row, copied to the result.
    progress : callable, optional
        Takes each `dsemiboost.progress.Step`, in place of the bars.

    Returns
    -------
    DataFrame
        The id, the `row`'s position in X, the model's `prediction` with its `confidence`, and the
        columns of X if it is a frame. Rows of large groups with no label nearby come first. The
        index is that of X, if it has one.
    """
    _check_count(n)
    check_is_fitted(model)
    pool_rows = max(POOL_ROWS, POOL_ROWS_PER_SUGGESTION * n)
    with open_sampler(model, X, y, ids=ids, progress=progress) as sampler:
        if sampler.n_unlabeled > pool_rows:
            # A uniform sample of a large table would miss small groups of uncertain or novel rows.
            n_top = int(TOP_FRACTION * pool_rows)
            top_rows = sampler.find_top_rows(partial(_score_rows, model), n_top)
            pool = sampler.draw_sample(GRAPH_ROWS, pool_rows, top_rows)
            graph, row_counts = contract_similarity(model, sampler, pool)
        else:
            pool = sampler.draw_sample(GRAPH_ROWS, pool_rows)
            graph, row_counts = pool.graph, np.ones(len(pool.rows))
    unlabeled = np.flatnonzero(~pool.is_labeled)
    if not len(unlabeled):
        return pool.describe_rows(unlabeled, prediction=model.classes_[:0], confidence=np.empty(0))

    probabilities = np.asarray(model.predict_proba(take_rows(pool.X, unlabeled)))
    regions = find_unlabeled_regions(pool, graph)
    # The exponent concentrates the weight on a fraction n / (n + n_labeled) of the rows, where the
    # new labels are then as dense as the others. Denser labels on the class boundaries mislead
    # the next fit, which takes each label as typical of its class.
    ranks = rankdata(_compute_uncertainty(probabilities), "max") / len(unlabeled)
    weights = np.zeros(len(pool.rows))
    weights[unlabeled] = ranks ** (pool.class_counts.sum() / n) + MIN_WEIGHT
    for region in regions:  # A model can be confident about a class that it has not seen.
        weights[region] = np.maximum(weights[region], weights.mean())
    chosen = _put_regions_first(_select_rows(pool, graph, weights * row_counts, n), regions)[:n]
    codes, confidence = decide_classes(
        probabilities[unlabeled.searchsorted(chosen)], model.threshold_
    )
    return pool.describe_rows(chosen, prediction=model.classes_[codes], confidence=confidence)


def _select_rows(
    pool: RowSample, graph: sparse.csr_array, weights: np.ndarray, n: int
) -> np.ndarray:
    """Select `n` unlabeled rows of `pool`, and of equal rows only one."""
    unlabeled = np.flatnonzero(~pool.is_labeled)
    distinct = np.unique(pool.points[unlabeled], return_index=True, axis=0)[1]
    coordinates = compute_coordinates(pool.points, graph)
    return select_design(coordinates, weights, pool.is_labeled, unlabeled[np.sort(distinct)], n)


def _put_regions_first(chosen: np.ndarray, regions: list[np.ndarray]) -> np.ndarray:
    """Order `chosen`: one row of each region, added if need be, then the regions' other rows."""
    members = [chosen[np.isin(chosen, region)] for region in regions]
    leaders = [[*rows, region[0]][:1] for rows, region in zip(members, regions, strict=True)]
    return pd.unique(np.concatenate([*leaders, *members, chosen]))


def _score_rows(model: SemiBoostClassifier, X: Rows) -> np.ndarray:
    """Return a column of uncertainty and, if the model can score it, one of novelty."""
    scores = [_compute_uncertainty(np.asarray(model.predict_proba(X)))]
    with suppress(InputError):
        scores.append(np.asarray(model.score_novelty(X)))
    return np.column_stack(scores)


def _compute_uncertainty(probabilities: np.ndarray) -> np.ndarray:
    """Return the negative margin between the two likeliest classes."""
    second, first = np.partition(probabilities, -2, axis=1)[:, -2:].T
    return second - first


def _check_count(n: int) -> None:
    if n < 1:
        raise InputError(f"n must be at least 1, got {n}.")
