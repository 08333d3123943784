"""The default's L, from the views' fit on the nodes to their extension over S."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits, make_blobs, make_moons
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, kneighbors_graph
from sklearn.svm import SVC
from sklearn.utils import shuffle

from dsemiboost.boosting import fit
from dsemiboost.evidence import build
from tests.problems import make_classifier


@pytest.fixture
def compute_evidence(monkeypatch):
    """Return a function that fits one round, and gives L in the order of X and the diagnostics."""
    propagate_labels, results = build.propagate_labels, []

    def record_evidence(S, *args):
        result = propagate_labels(S, *args)
        results.append(S.unsort_rows(result[0]).compute())
        return result

    def fit_model(X, y, learner=None, sample_weight=None, matrix=None, **parameters):
        model = make_classifier(estimator=learner or LogisticRegression(), n_rounds=1, **parameters)
        model.fit(X, y, sample_weight, similarity_matrix=matrix)
        return results.pop(), model.diagnostics_["evidence"]

    monkeypatch.setattr(fit, "propagate_labels", record_evidence)
    return fit_model


def keep_labels(truth, counts):
    y = np.full(len(truth), -1)
    for code, count in enumerate(np.broadcast_to(counts, truth.max() + 1)):
        y[np.flatnonzero(truth == code)[:count]] = code
    return y


def compute_accuracy(L, truth):
    return np.mean(L.argmax(axis=1) == truth)


@pytest.mark.parametrize("learner", [SVC(), KNeighborsClassifier(45)])
def test_digits_follow_the_graph_for_any_learner(compute_evidence, learner):
    X, truth = shuffle(*load_digits(return_X_y=True), random_state=0)
    L, facts = compute_evidence(pd.DataFrame(X / 16), keep_labels(truth, 5), learner)
    assert L.dtype == np.float32
    assert L.sum(axis=1) == pytest.approx(1, abs=1e-5)
    assert compute_accuracy(L, truth) > 0.9
    assert facts["weights"]["graph"] + facts["weights"]["clusters"] > 1


def test_one_label_for_each_moon_is_enough(compute_evidence):
    X, truth = make_moons(1000, noise=0.06, random_state=0)
    assert compute_accuracy(compute_evidence(X, keep_labels(truth, 1))[0], truth) > 0.98


@pytest.mark.parametrize("is_precomputed", [False, True])
def test_rows_outside_the_nodes_reveal_a_narrow_gap(compute_evidence, monkeypatch, is_precomputed):
    monkeypatch.setattr(build, "MAX_NODES", 200)
    X = np.random.default_rng(0).uniform(size=(8000, 2))
    height = X[:, 1] - 0.5 - 0.25 * np.sin(12 * X[:, 0])
    X, truth = X[abs(height) > 0.05], (height[abs(height) > 0.05] > 0).astype(int)
    y = keep_labels(truth, 10)

    def score_rows(n_rows):
        matrix = kneighbors_graph(X[:n_rows], 10) if is_precomputed else None
        similarity = "precomputed" if is_precomputed else "knn"
        L, facts = compute_evidence(X[:n_rows], y[:n_rows], matrix=matrix, similarity=similarity)
        assert facts["nodes"] < 260
        return compute_accuracy(L, truth[:n_rows])

    assert score_rows(len(X)) > 0.99
    assert score_rows(220) < 0.95


def test_clusters_that_ignore_the_classes_are_ignored(compute_evidence):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 6))
    X[:, 1:] += 6 * rng.normal(size=(6, 5))[rng.integers(6, size=1500)]
    truth = (X[:, 0] > 0).astype(int)
    y = keep_labels(truth, 25)
    labels_alone = LogisticRegression().fit(X[y >= 0], y[y >= 0]).score(X, truth)
    assert compute_accuracy(compute_evidence(X, y)[0], truth) > labels_alone - 0.01


def test_component_without_labels_gets_no_evidence(compute_evidence):
    X, truth = make_blobs([200, 200, 20], centers=[[0, 0], [6, 0], [90, 90]], random_state=0)
    L, _ = compute_evidence(X, keep_labels(truth, [5, 5, 0]))
    np.testing.assert_array_equal(L.any(axis=1), truth < 2)


@pytest.mark.parametrize("counts", [(38, 2), (10, 10), (10, 1)])
def test_separable_blobs_at_95_to_5_keep_their_sizes(compute_evidence, counts):
    X, truth = make_blobs([950, 50], centers=[[0, 0], [8, 0]], random_state=0)
    L, _ = compute_evidence(X, keep_labels(truth, counts))
    assert min(compute_accuracy(L[truth == code], code) for code in (0, 1)) > 0.97


def test_class_prior_is_met(compute_evidence):
    X, truth = make_blobs([900, 100], centers=[[0, 0], [2, 0]], random_state=0)
    y = keep_labels(truth, 10)
    plain, informed = (compute_evidence(X, y, class_prior=p)[0] for p in (None, [0.9, 0.1]))
    assert informed[y < 0].mean(axis=0) == pytest.approx([0.9, 0.1], abs=1e-3)
    assert compute_accuracy(informed, truth) > compute_accuracy(plain, truth) + 0.02


def test_sample_weights_decide_between_conflicting_labels(compute_evidence):
    X, truth = make_moons(600, noise=0.06, random_state=0)
    is_flipped = (keep_labels(truth, 20) >= 0) & (keep_labels(truth, 10) < 0)
    y = np.where(is_flipped, 1 - truth, keep_labels(truth, 20))
    for weight, expected in [(0.01, truth), (100, 1 - truth)]:
        L, _ = compute_evidence(X, y, sample_weight=np.where(is_flipped, weight, 1))
        assert compute_accuracy(L, expected) > 0.95


def test_labels_propagate_between_rows_with_many_copies(compute_evidence):
    X, truth = make_moons(300, noise=0.05, random_state=0)
    X, truth = np.tile(X, (15, 1)), np.tile(truth, 15)
    assert compute_accuracy(compute_evidence(X, keep_labels(truth, 5))[0], truth) > 0.98


def test_fewer_rows_than_neighbors(compute_evidence):
    L, _ = compute_evidence(np.array([[0.0], [9], [1], [8]]), np.array([0, 1, -1, -1]))
    assert L.sum(axis=1) == pytest.approx(1)
    assert L[2, 0] >= 0.5 <= L[3, 1]


def test_hundred_classes_and_a_single_label(compute_evidence):
    X, truth = make_blobs(800, 16, centers=100, random_state=0)
    L, _ = compute_evidence(X, keep_labels(truth, [1] + [3] * 99), GaussianNB())
    assert compute_accuracy(L, truth) > 0.99


def test_class_without_labels_gets_few_pseudo_labels(compute_evidence):
    X, truth = make_blobs(2000, centers=[[0, 0], [5, 0], [0, 5], [5, 5]], random_state=0)
    L, _ = compute_evidence(X, keep_labels(truth, [40, 40, 40, 0]))
    has_evidence = L.any(axis=1)
    assert has_evidence[truth == 3].mean() < 0.3
    assert has_evidence[truth < 3].mean() > 0.95
