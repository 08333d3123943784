import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from sklearn.base import clone
from sklearn.datasets import make_blobs
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier, NearestCentroid

from dsemiboost import SemiBoostClassifier, estimate_gain
from dsemiboost.evaluation.gain import (
    compute_effective_size,
    compute_overlap_factor,
    estimate_accuracy,
    estimate_difference,
)


def test_validation_scores_the_fitted_model_and_the_labels_only_learner(model, moons):
    X, y, truth = moons
    X_new, y_new = X[y.isna()] + 0.01, truth[y.isna()]
    gain = estimate_gain(model, X, y, validation=(X_new, y_new))
    labels_only = KNeighborsClassifier(11).fit(X[y.notna()], y.dropna())
    assert gain.with_unlabeled.value == pytest.approx(model.score(X_new, y_new))
    assert gain.labels_only.value == pytest.approx(labels_only.score(X_new, y_new))
    assert gain.helped
    assert repr(gain).startswith("The unlabeled rows helped.")


def test_memorized_random_labels_score_at_chance():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(500, 3)), np.r_[rng.integers(2, size=200), np.full(300, -1)]
    model = SemiBoostClassifier(KNeighborsClassifier(1), n_rounds=2, random_state=0)
    gain = estimate_gain(model, X, y, n_splits=3)
    assert gain.with_unlabeled.low < 0.5 < gain.with_unlabeled.high
    assert gain.helped is None
    # 200 labels in three folds are as informative as 80 independent ones.
    assert gain.with_unlabeled.high - gain.with_unlabeled.low == pytest.approx(0.214, abs=0.003)


def test_partitions_do_not_change_the_estimate_and_the_store_is_untouched(model, moons, tmp_path):
    X, y, _ = moons
    stored = clone(model).set_params(store=tmp_path / "store")
    options = {"n_splits": 2, "max_rows": 300}
    local = estimate_gain(stored, X, y, **options)
    lazy = estimate_gain(stored, dd.from_pandas(X, 4), dd.from_pandas(y, 3), **options)
    assert lazy == local
    assert lazy.held_out["row"].sort_values().tolist() == np.flatnonzero(y.notna()).tolist()
    assert "on a sample of 3" in lazy.basis
    assert not (tmp_path / "store").exists()


def test_validation_rows_that_are_labeled_training_rows_are_left_out(model, moons):
    X, y, truth = moons
    gain = estimate_gain(model, X, y, validation=(X, truth))
    assert gain.held_out["row"].tolist() == np.flatnonzero(y.isna()).tolist()
    assert "Another 24 equal a labeled training row" in gain.basis


@pytest.mark.parametrize("is_fitted", [False, True])
@pytest.mark.parametrize("leak", ["copies", "near-duplicates", "groups"])
def test_related_rows_do_not_inflate_the_estimate(leak, is_fitted):
    rng = np.random.default_rng(0)
    originals = np.r_[np.repeat(np.arange(60), 3), np.arange(60, 300)]
    X = rng.normal(size=(300, 10))[originals]
    X += {"copies": 0, "near-duplicates": 0.02, "groups": 0.5}[leak] * rng.normal(size=X.shape)
    y = np.where(originals < 60, originals % 2, -1)  # independent of X
    options = {"groups": originals} if leak == "groups" else {}
    model = SemiBoostClassifier(KNeighborsClassifier(1), n_rounds=1, random_state=0)
    gain = estimate_gain(model.fit(X, y, **options) if is_fitted else model, X, y, **options)
    assert gain.with_unlabeled.low < 0.5 < gain.with_unlabeled.high < 0.85


def test_estimate_is_declined_for_labels_from_one_extreme():
    X = np.random.default_rng(0).normal(size=(600, 4))
    y = np.where(X[:, 0] > 1.2, X[:, 1] > 0, -1)
    model = SemiBoostClassifier(LogisticRegression(), n_rounds=1, random_state=0).fit(X, y)
    gain = estimate_gain(model, X, y)
    assert np.isnan(gain.with_unlabeled).all()
    assert gain.helped is None
    assert "have no similar labeled row" in repr(gain)


def test_sample_weight_weights_the_score_and_progress_is_reported():
    X, y = make_blobs(300, centers=[[0, 0], [9, 9]], random_state=0)
    y[60:], y[:10] = -1, 1 - y[:10]
    weights = np.r_[np.zeros(4), np.full(6, 1e-3), np.ones(290)]
    model, steps = SemiBoostClassifier(LogisticRegression(), n_rounds=1, random_state=0), []
    gain = estimate_gain(model, X, y, sample_weight=weights, n_splits=2, progress=steps.append)
    assert gain.held_out["row"].tolist() == list(range(4, 60))
    assert gain.with_unlabeled.value == pytest.approx(50 / 50.006)
    assert steps[-1][:3] == ("Cross-validation", 2, 2)


@pytest.mark.parametrize("class_weight", [None, {1: 1}, {1: 4}])
def test_class_prior_reweights_both_accuracies_and_is_no_gain(class_weight):
    X, truth = make_blobs([950, 50], centers=[[0, 0], [2, 0]], random_state=0)
    y = np.where(pd.Series(truth).groupby(truth).cumcount() < 40, truth, -1)
    model = SemiBoostClassifier(
        LogisticRegression(),
        class_prior=[19, 1],
        class_weight=class_weight,
        n_rounds=1,
        random_state=0,
    )
    gain = estimate_gain(model.fit(X, y), X, y)
    assert gain.with_unlabeled.value == pytest.approx(model.score(X, truth), abs=0.03)
    assert gain.difference.value == pytest.approx(0, abs=0.03)


def test_effective_size_counts_identical_rows_of_a_group_once():
    values, weights = np.repeat(np.arange(20) % 4 == 0, 3), np.full(60, 1 / 60)
    assert compute_effective_size(values, weights, np.arange(60)) == pytest.approx(60)
    assert compute_effective_size(values, weights, np.arange(60) // 3) == pytest.approx(20)


@pytest.mark.parametrize("n", [15, 100])
def test_intervals_cover_the_truth(n):
    # Both correct, only the first, only the second, neither.
    outcomes = np.random.default_rng(0).choice(4, (1000, n), p=[0.8, 0.1, 0.02, 0.08])
    trials = list(zip(outcomes < 2, outcomes % 2 == 0, strict=True))
    accuracies = np.array([estimate_accuracy(first.mean(), n) for first, _ in trials])
    differences = np.array(
        [estimate_difference(np.mean(a & ~b), np.mean(b & ~a), n) for a, b in trials]
    )
    for intervals, truth in ((accuracies, 0.9), (differences, 0.08)):
        assert np.mean((intervals[:, 1] <= truth) & (truth <= intervals[:, 2])) > 0.92


def test_overlap_factor_restores_the_interval_coverage():
    rng, learner = np.random.default_rng(0), NearestCentroid()
    y, folds = np.arange(30) % 2, np.arange(30) // 6
    uncorrected, corrected = [], []
    for X in rng.normal(size=(150, 30, 10)) + 0.3 * y[:, None]:
        is_correct = np.concatenate(
            [
                learner.fit(X[folds != k], y[folds != k]).predict(X[folds == k]) == y[folds == k]
                for k in range(5)
            ]
        )
        first, second = learner.fit(X, y).centroids_
        normal = (second - first) / np.linalg.norm(second - first)
        threshold = normal @ (first + second) / 2
        truth = (norm.cdf(threshold) + norm.cdf(0.3 * normal.sum() - threshold)) / 2
        for covered, overlap in ((uncorrected, 1), (corrected, compute_overlap_factor(5))):
            interval = estimate_accuracy(is_correct.mean(), len(is_correct) / overlap)
            covered.append(interval.low <= truth <= interval.high)
    assert np.mean(uncorrected) < 0.95 <= np.mean(corrected)
