"""The fit's out-of-fold record, and the calibration that is derived from it."""

import numpy as np
import pytest
from sklearn.datasets import load_digits, make_blobs
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.utils import shuffle

from tests.problems import keep_labels, make_classifier, make_problem


def test_record_and_confidence_match_the_accuracy_on_new_rows():
    X, y, truth = make_problem(3000, per_class=60, spread=5)
    model = make_classifier(estimator=ExtraTreesClassifier(10)).fit(X[:1000], y[:1000])
    record, accuracy = model.out_of_fold_, model.score(X[1000:], truth[1000:])
    np.testing.assert_array_equal(np.sort(record.rows), np.flatnonzero(y >= 0))
    np.testing.assert_array_equal(record.codes, y[record.rows])
    estimate = np.mean(record.probabilities.argmax(axis=1) == record.codes)
    assert estimate == pytest.approx(accuracy, abs=0.06)
    assert model.predict_proba(X[1000:]).max(axis=1).mean() == pytest.approx(accuracy, abs=0.06)


def test_default_learner_is_as_confident_as_it_is_accurate():
    X, truth = shuffle(*load_digits(return_X_y=True), random_state=0)
    model = make_classifier(estimator=None, n_rounds=2).fit(X[:1200], keep_labels(truth[:1200], 20))
    confidence = model.predict_proba(X[1200:]).max(axis=1).mean()
    assert confidence == pytest.approx(model.score(X[1200:], truth[1200:]), abs=0.03)


def test_copies_and_groups_share_a_fold():
    rng = np.random.default_rng(0)
    X = np.vstack([np.repeat(rng.normal(size=(60, 5)), 3, axis=0), rng.normal(size=(300, 5))])
    y = np.r_[np.repeat(np.arange(60) % 2, 3), np.full(300, -1)]  # unrelated to X
    model = make_classifier(estimator=ExtraTreesClassifier(5), n_rounds=1)
    record = model.fit(X, y, groups=np.arange(480) // 12).out_of_fold_
    folds = record.folds[np.argsort(record.rows)]
    assert not np.ptp(folds.reshape(-1, 12), axis=1).any()
    record = model.fit(X, y).out_of_fold_
    assert np.mean(record.probabilities.argmax(axis=1) == record.codes) < 0.7


def test_mean_probability_equals_class_prior():
    X, truth = make_blobs([1900, 100], centers=[[0, 0], [2, 0]], random_state=0)
    model = make_classifier(class_prior=[0.95, 0.05]).fit(X, keep_labels(truth, 30))
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(0.05, abs=0.015)


def test_biased_labels_give_the_learner_on_the_labels_alone():
    X, truth = make_blobs(1500, centers=2, cluster_std=2, random_state=0)
    y = np.where(X[:, 0] > np.quantile(X[:, 0], 0.9), truth, -1)
    model = make_classifier(n_rounds=1).fit(X, y)
    assert model.out_of_fold_.uncovered > 0.7
    assert model.diagnostics_["evidence"]["trust"] == 0
    expected = model.estimator.fit(X[y >= 0], y[y >= 0]).predict(X)
    np.testing.assert_array_equal(model.predict(X), expected)


def test_two_labels_a_class_do_not_claim_the_clusters_without_labels():
    X, digits = load_digits(return_X_y=True)
    truth = (digits == 8).astype(int)
    model, y = make_classifier(estimator=None), keep_labels(truth, 2)
    labels_alone = model.fit(X[y >= 0], y[y >= 0]).score(X, truth)
    assert model.fit(X, y).score(X, truth) > labels_alone - 0.015


def test_class_prior_applies_without_unlabeled_rows():
    X, truth = make_blobs([1900, 100], centers=[[0, 0], [2, 0]], random_state=0)
    is_labeled = keep_labels(truth, 100) >= 0
    model = make_classifier(class_prior=[0.95, 0.05]).fit(X[is_labeled], truth[is_labeled])
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(0.05, abs=0.015)


def test_record_of_a_linear_learner_does_not_take_the_accuracy_of_the_evidence():
    truth = np.arange(3000) % 2
    X = (
        np.random.default_rng(0).normal(size=(3000, 20)) * (1 + truth[:, None])
        + 0.4 * truth[:, None]
    )
    model = make_classifier().fit(X, keep_labels(truth, 300))
    record = model.out_of_fold_
    estimate = np.mean(record.probabilities.argmax(axis=1) == record.codes)
    assert estimate == pytest.approx(model.score(X, truth), abs=0.04)


def test_stored_evidence_keeps_the_record(tmp_path):
    X, y, _ = make_problem()
    first, second = (make_classifier(store=tmp_path, n_rounds=1).fit(X, y) for _ in range(2))
    assert second.diagnostics_["evidence_reused"]
    np.testing.assert_array_equal(
        first.out_of_fold_.probabilities, second.out_of_fold_.probabilities
    )
