"""Small seeded problems that many tests share."""

import numpy as np
from sklearn.datasets import make_blobs
from sklearn.linear_model import LogisticRegression

from dsemiboost import SemiBoostClassifier


def make_problem(n_rows=500, n_classes=3, per_class=4, spread=2.5, seed=0):
    """Return Gaussian blobs X, y with -1 for unlabeled, and the true classes."""
    X, truth = make_blobs(n_rows, 4, centers=n_classes, cluster_std=spread, random_state=seed)
    return X, keep_labels(truth, per_class), truth


def keep_labels(truth, per_class):
    y = np.full(len(truth), -1)
    for label in np.unique(truth):
        y[np.flatnonzero(truth == label)[:per_class]] = label
    return y


def make_classifier(**parameters):
    defaults = {"estimator": LogisticRegression(), "n_rounds": 3, "random_state": 0}
    return SemiBoostClassifier(**defaults | parameters)


def assert_same_model(first, second, X):
    np.testing.assert_array_equal(first.estimator_weights_, second.estimator_weights_)
    np.testing.assert_array_equal(first.predict_proba(X), second.predict_proba(X))
