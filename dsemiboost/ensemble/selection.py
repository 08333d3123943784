"""Choosing the weights of the default learner's models by cross-validation on the labels."""

from collections.abc import Mapping
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from dsemiboost.ensemble.candidates import project_rows
from dsemiboost.ensemble.defaults import DefaultLearner, prune_weights, validate_matrix
from dsemiboost.ensemble.portable import apply_operations
from dsemiboost.execution.threads import map_in_threads
from dsemiboost.folds import split_folds
from dsemiboost.reliability.duplicates import group_distinctive_copies
from dsemiboost.rows import Rows, take_rows

MIN_HELD_OUT_LABELS = 30
MAX_HELD_OUT_LABELS = 800  # further folds are skipped
MAX_SELECTION_LABELS = 5_000
MIN_COPY_FRACTION = 0.1  # fewer copies do not sway the weights, and may be chance
_WEIGHT_STEPS = 4
_EXPONENTS = (1, 1.5, 2, 3)
_BOOTSTRAP_SAMPLES = 100


def select_default_learner(
    X: Rows,
    codes: np.ndarray,
    sample_weight: np.ndarray | None,
    seed: int,
    table_width: int | None = None,
    has_text: bool = False,
    groups: np.ndarray | None = None,
    n_threads: int = 1,
) -> tuple[DefaultLearner, dict[str, Any]]:
    """Choose the default learner's weights by cross-validation on the labeled rows.

    Parameters
    ----------
    X : array or CSR matrix
        The labeled rows.
    codes : ndarray
        Their class codes.
    sample_weight : ndarray or None
    seed : int
    table_width, has_text
        As for `DefaultLearner`.
    groups : ndarray, default=None
        Rows with the same id are held out together, as duplicates are.
    n_threads : int, default=1
        The number of fits that run at once. The result does not depend on it.

    Returns
    -------
    learner : DefaultLearner
        Unfitted.
    summary : dict
        "weights" by model, the count of "held_out" labels, and each model's "accuracy" on them.
    """
    X, rng = validate_matrix(X), np.random.default_rng(seed)
    classes, y = np.unique(codes, return_inverse=True)
    learner = DefaultLearner(None, len(y), table_width, has_text, seed)
    names = learner.list_models(X, len(classes))
    weights, accuracy = learner.get_prior_weights(X, len(classes)), {}
    splits = []
    if len(names) > 1 and len(classes) > 1:
        rows = rng.permutation(len(y))
        rows = np.union1d(rows[:MAX_SELECTION_LABELS], np.unique(y, return_index=True)[1])
        groups = None if groups is None else groups[rows]
        groups = _group_labels(take_rows(X, rows), groups, table_width is not None, seed)
        splits = _split_labels(rows, y, groups, rng)
    if splits:
        held_out = np.concatenate([test for _, test in splits])
        row_weights = np.ones(len(held_out)) if sample_weight is None else sample_weight[held_out]
        predict = partial(_predict_held_out, learner, X, y, sample_weight)
        parts = map_in_threads(predict, product(names, splits), n_threads)
        probabilities = np.vstack(parts).reshape(len(names), len(held_out), -1)
        mixture = _fit_mixture(probabilities, y[held_out], row_weights, rng)
        weights = prune_weights(dict(zip(names, mixture.tolist(), strict=True)))
        scores = np.average(probabilities.argmax(axis=2) == y[held_out], 1, row_weights)
        accuracy = dict(zip(names, scores.round(4).tolist(), strict=True))
    held_out_count = sum(len(test) for _, test in splits)
    summary = {"weights": weights, "held_out": held_out_count, "accuracy": accuracy}
    return DefaultLearner(weights, len(y), table_width, has_text), summary


def describe_selection(summary: Mapping[str, Any]) -> str:
    """Format the summary of `select_default_learner` as one line."""
    vote = ", ".join(f"{name} {weight:.0%}" for name, weight in summary["weights"].items())
    count = summary["held_out"]
    basis = f"{count:,} held-out labels" if count else "the shape of the table"
    return f"default learner: {vote} (chosen by {basis})"


def _group_labels(X: Rows, groups: np.ndarray | None, is_scaled: bool, seed: int) -> np.ndarray:
    """Join the user's `groups` with the duplicates among the labeled rows X, if there are many."""
    groups = np.arange(X.shape[0]) if groups is None else groups
    joined = group_distinctive_copies(project_rows(X, is_scaled, seed), X, groups)
    n_merged = len(np.unique(groups)) - len(np.unique(joined))
    return joined if n_merged >= MIN_COPY_FRACTION * len(groups) else groups


def _split_labels(
    rows: np.ndarray, y: np.ndarray, groups: np.ndarray, rng: np.random.Generator
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Split `rows` into pairs of training and test rows, or none if too few can be held out."""
    splits, held_out_count = [], 0
    for fold in split_folds(y[rows], 5, rng, groups):
        if held_out_count < MAX_HELD_OUT_LABELS:
            splits.append((np.delete(rows, fold), rows[fold]))
            held_out_count += len(fold)
    return splits if held_out_count >= MIN_HELD_OUT_LABELS else []


def _predict_held_out(
    learner: DefaultLearner,
    X: Rows,
    y: np.ndarray,
    sample_weight: np.ndarray | None,
    model_and_split: tuple[str, tuple[np.ndarray, np.ndarray]],
) -> np.ndarray:
    name, (train, test) = model_and_split
    weights = None if sample_weight is None else sample_weight[train]
    operations = learner.fit_model(name, take_rows(X, train), y[train], weights)
    return apply_operations(operations, take_rows(X, test))


def _fit_mixture(
    probabilities: np.ndarray, y: np.ndarray, row_weights: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the mean, over bootstrap samples of the rows, of the weights with the least loss.

    The loss is the Brier score of the vote, at the best of a few exponents. It ranks votes much as
    their accuracy does, with less noise, and does not penalize a model for its calibration.
    """
    steps = product(range(_WEIGHT_STEPS + 1), repeat=len(probabilities))
    grid = np.array([each for each in steps if sum(each) == _WEIGHT_STEPS]) / _WEIGHT_STEPS
    with np.errstate(under="ignore"):
        votes = np.tensordot(grid, probabilities, axes=1)
        samples = rng.exponential(size=(len(y), _BOOTSTRAP_SAMPLES)) * row_weights[:, None]
        losses = [_compute_brier_scores(votes**exponent, y) @ samples for exponent in _EXPONENTS]
        return grid[np.min(losses, axis=0).argmin(axis=0)].mean(axis=0)


def _compute_brier_scores(votes: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the score of each vote and row, from odds of shape (votes, rows, classes)."""
    errors = votes / votes.sum(axis=2, keepdims=True)
    errors[:, np.arange(len(y)), y] -= 1
    return (errors**2).sum(axis=2)
