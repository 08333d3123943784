import numpy as np
from sklearn.datasets import make_blobs
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier

from dsemiboost.evidence import baseline
from dsemiboost.evidence import build as evidence
from tests.problems import keep_labels, make_classifier, make_problem


def test_labels_outside_the_nodes_are_used(monkeypatch):
    monkeypatch.setattr(evidence, "MAX_NODES", 100)
    X = np.random.default_rng(0).uniform(0, 8, (6_000, 2))
    checkerboard = X.astype(int).sum(axis=1) % 2  # too fine for the hundred labeled nodes
    y, learner = keep_labels(checkerboard, 1_500), KNeighborsClassifier(3)
    labels_alone = learner.fit(X[y >= 0], y[y >= 0]).score(X[y < 0], checkerboard[y < 0])
    model = make_classifier(estimator=learner).fit(X, y)
    assert model.score(X[y < 0], checkerboard[y < 0]) > labels_alone - 0.01


def test_label_subsampling_keeps_every_class(monkeypatch):
    monkeypatch.setattr(baseline, "LABELED_VALUES", 4 * 500)
    X, y, _ = make_problem(6_000, per_class=1_500)
    X[-1], y[-1] = 50, 3
    model = make_classifier().fit(X, y)
    assert 400 < model.diagnostics_["labeled_used"] < 600
    assert [len(member.classes_) for member in model.estimators_] == [4] * 3


def test_more_than_256_classes():
    X, truth = make_blobs(1_500, 8, centers=300, cluster_std=0.3, random_state=0)
    model = make_classifier(estimator=GaussianNB(var_smoothing=0.01), n_rounds=2)
    assert model.fit(X, keep_labels(truth, 1)).score(X, truth) > 0.99
    assert len(model.history_) == 2
