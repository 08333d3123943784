"""Measure the estimates, confidences and suggestions against the truth, on fully labeled data.

    python pipelines/reliability.py                           # all, on scikit-learn's digits
    python pipelines/reliability.py data/*.npz --check audit  # files that hold X and y

Each set is cut to 6,000 rows, of which a quarter is kept for testing. Of the others, a random few
keep their label. The model has default settings. All figures are in percent.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dsemiboost import (
    SemiBoostClassifier,
    estimate_gain,
    find_label_errors,
    suggest_initial_labels,
    suggest_labels,
)

LABELS_PER_CLASS = 22
FEW_LABELS_PER_CLASS = 5
N_SUGGESTIONS = 50
MIN_CLASSES = 6  # for the novelty and audit checks
N_BINS = 10

type Scores = dict[str, float]


@dataclass(frozen=True)
class Split:
    """Shuffled training and test rows, with the true class of each."""

    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray
    seed: int

    @classmethod
    def draw_rows(cls, X: np.ndarray, y: np.ndarray, seed: int) -> Self:
        rows = np.random.default_rng(seed).permutation(len(y))[:6000]
        X, y, n_train = X[rows].astype("float32"), y[rows].astype(int), len(rows) * 3 // 4
        return cls(X[:n_train], y[:n_train], X[n_train:], y[n_train:], seed)

    def select_labeled(self, per_class: int, excluded_class: int = -1) -> np.ndarray:
        """Take `per_class` random rows for each class, with at least one of every class."""
        rows = np.flatnonzero(self.y != excluded_class)
        first = rows[np.unique(self.y[rows], return_index=True)[1]]
        return np.r_[first, np.setdiff1d(rows, first)[: len(first) * (per_class - 1)]]

    def hide_labels(self, labeled: np.ndarray) -> np.ndarray:
        return np.where(np.isin(np.arange(len(self.y)), labeled), self.y, -1)

    def fit_model(self, labeled: np.ndarray) -> SemiBoostClassifier:
        return self._create_model().fit(self.X, self.hide_labels(labeled))

    def fit_labels_only(self, labeled: np.ndarray) -> SemiBoostClassifier:
        return self._create_model().fit(self.X[labeled], self.y[labeled])

    def score_model(self, model: SemiBoostClassifier) -> float:
        return float(np.mean(model.predict(self.X_test) == self.y_test))

    def _create_model(self) -> SemiBoostClassifier:
        return SemiBoostClassifier(random_state=self.seed, verbose=False)


def check_estimates(split: Split) -> Scores:
    """Calibration of `predict_proba`, and `estimate_gain` against the test rows."""
    labeled = split.select_labeled(LABELS_PER_CLASS)
    model = split.fit_model(labeled)
    confidence = model.predict_proba(split.X_test).max(axis=1)
    excess = confidence - (model.predict(split.X_test) == split.y_test)
    bins = np.minimum(confidence * N_BINS, N_BINS - 1).astype(int)
    gain = estimate_gain(model, split.X, split.hide_labels(labeled))
    accuracy = split.score_model(model)
    difference = accuracy - split.score_model(split.fit_labels_only(labeled))
    return {
        "calibration error": np.abs(np.bincount(bins, excess)).sum() / len(excess),
        "accuracy": accuracy,
        "estimated accuracy": gain.with_unlabeled.value,
        "accuracy in interval": gain.with_unlabeled.low <= accuracy <= gain.with_unlabeled.high,
        "gain": difference,
        "estimated gain": gain.difference.value,
        "gain in interval": gain.difference.low <= difference <= gain.difference.high,
    }


def check_novelty(split: Split) -> Scores:
    """AUROC for the test rows of one class that has no label."""
    if len(counts := np.bincount(split.y_test)) < MIN_CLASSES:
        return {}
    novel_class = np.random.default_rng(split.seed).choice(np.flatnonzero(counts >= 15))
    labeled = split.select_labeled(LABELS_PER_CLASS, novel_class)
    model = split.fit_model(labeled)
    scores = {
        "score_novelty": model.score_novelty(split.X_test),
        "low confidence": -model.predict_proba(split.X_test).max(axis=1),
        "labels only": -split.fit_labels_only(labeled).predict_proba(split.X_test).max(axis=1),
    }
    return {name: roc_auc_score(split.y_test == novel_class, s) for name, s in scores.items()}


def check_audit(split: Split) -> Scores:
    """Average precision for flipped labels, beside cleanlab's default ranking."""
    if len(classes := np.unique(split.y)) < MIN_CLASSES:
        return {}
    rng = np.random.default_rng(split.seed)
    labeled, y = split.select_labeled(LABELS_PER_CLASS), split.y.copy()
    flipped = rng.choice(labeled, len(labeled) // 5, replace=False)
    offsets = rng.integers(1, len(classes), len(flipped))
    y[flipped] = classes[(np.searchsorted(classes, y[flipped]) + offsets) % len(classes)]
    noisy = replace(split, y=y)
    ranked = find_label_errors(noisy.fit_model(labeled), noisy.X, noisy.hide_labels(labeled))
    is_flipped = ranked["row"].isin(flipped)

    # As in cleanlab: the out-of-fold probability of the given label, from five stratified folds.
    logistic = make_pipeline(StandardScaler(), LogisticRegression(max_iter=300))
    folds = StratifiedKFold(5, shuffle=True, random_state=split.seed)
    peer = cross_val_predict(
        logistic, split.X[labeled], y[labeled], cv=folds, method="predict_proba"
    )
    self_confidence = peer[np.arange(len(labeled)), np.unique_inverse(y[labeled]).inverse_indices]
    return {
        "find_label_errors": average_precision_score(is_flipped, -np.arange(len(ranked))),
        "cleanlab": average_precision_score(np.isin(labeled, flipped), -self_confidence),
        "suspect recall": ranked["suspect"][is_flipped].mean(),
        "suspect precision": is_flipped[ranked["suspect"]].mean(),
    }


def check_bias(split: Split) -> Scores:
    """One class thinned to 2%. Its first row and the 300 highest of its best column have labels."""
    rng = np.random.default_rng(split.seed)
    rare_class = rng.choice(np.flatnonzero(np.bincount(split.y) >= 100))
    is_rare = split.y == rare_class
    kept = np.flatnonzero(~is_rare | (is_rare.cumsum() <= (~is_rare).sum() / 49))
    X, y = split.X[kept], is_rare[kept].astype(int)
    split = Split(X, y, split.X_test, (split.y_test == rare_class).astype(int), split.seed)
    column = np.argmax((X[y == 1].mean(axis=0) - X.mean(axis=0)) / (X.std(axis=0) + 1e-9))
    labeled = np.union1d(np.argsort(-X[:, column], kind="stable")[:300], y.argmax())
    model = split.fit_model(labeled)
    weights = np.where(split.y_test, 1 / 49 / split.y_test.sum(), 1 / (1 - split.y_test).sum())
    boosted, labels_only = (
        average_precision_score(
            split.y_test, fitted.predict_proba(split.X_test)[:, 1], sample_weight=weights
        )
        for fitted in (model, split.fit_labels_only(labeled))
    )
    gain = estimate_gain(model, X, split.hide_labels(labeled))
    return {"average precision change": boosted - labels_only, "declined": not gain.is_estimated}


def check_initial(split: Split) -> Scores:
    """Accuracy with 50 labels from `suggest_initial_labels`, and with 50 random ones."""
    suggested = suggest_initial_labels(split.X, N_SUGGESTIONS)["row"].to_numpy()
    return _compare_with_random(split, np.empty(0, int), suggested)


def check_suggestions(split: Split) -> Scores:
    """Accuracy after 50 more labels from `suggest_labels`, and after 50 random ones."""
    labeled = split.select_labeled(FEW_LABELS_PER_CLASS)
    model, y = split.fit_model(labeled), split.hide_labels(labeled)
    suggested = suggest_labels(model, split.X, y, N_SUGGESTIONS)["row"].to_numpy()
    return _compare_with_random(split, labeled, suggested)


def _compare_with_random(split: Split, labeled: np.ndarray, suggested: np.ndarray) -> Scores:
    at_random = np.delete(np.arange(len(split.y)), labeled)[: len(suggested)]  # rows are shuffled
    baseline, accuracy = (
        split.score_model(split.fit_model(np.r_[labeled, rows])) for rows in (at_random, suggested)
    )
    return {"random": baseline, "suggested": accuracy, "difference": accuracy - baseline}


def load_data_sets(paths: list[Path]) -> Iterator[tuple[str, Any, Any]]:
    if not paths:
        yield "digits", *load_digits(return_X_y=True)
    for path in paths:
        with np.load(path) as data:
            yield path.stem, data["X"], data["y"]


CHECKS: dict[str, Callable[[Split], Scores]] = {
    "estimates": check_estimates,
    "novelty": check_novelty,
    "audit": check_audit,
    "bias": check_bias,
    "initial": check_initial,
    "suggestions": check_suggestions,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--check", action="append", choices=CHECKS, help="default: all")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_intermixed_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    for check in options.check or CHECKS:
        means = {}
        for name, X, y in load_data_sets(options.files):
            scores = [CHECKS[check](Split.draw_rows(X, y, seed)) for seed in seeds]
            means[name] = 100 * pd.DataFrame(scores, dtype=float).mean()
        table = pd.DataFrame(means).T.dropna(how="all")
        table.loc["mean"] = table.mean()
        print(f"{CHECKS[check].__doc__}\n{table.round(1).to_string()}\n", flush=True)


if __name__ == "__main__":
    main()
