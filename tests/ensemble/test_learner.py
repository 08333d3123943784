import importlib
import sys

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dsemiboost import load
from dsemiboost.ensemble.fingerprint import fingerprint_estimator
from dsemiboost.ensemble.learner import Learner
from dsemiboost.errors import InputError
from tests.problems import assert_same_model, make_classifier, make_problem

X, y, truth = make_problem(200, per_class=6)
SCALED = make_pipeline(StandardScaler(), LogisticRegression())
WEIGHTED_META_ESTIMATORS = [
    GridSearchCV(LogisticRegression(), {"alpha": [1, 2]}, cv=2),
    GridSearchCV(SCALED, {"logisticregression__alpha": [1, 2]}, cv=2),
    StackingClassifier([("linear", LogisticRegression())], cv=2),
    StackingClassifier([("scaled", SCALED)], cv=2),
    VotingClassifier([("scaled", SCALED)], voting="soft"),
    OneVsRestClassifier(LogisticRegression()),
]


@pytest.mark.parametrize("estimator", WEIGHTED_META_ESTIMATORS)
def test_sample_weight_reaches_classifiers_inside_meta_estimator(estimator):
    # Each row occurs with both labels, so only the weights say which is right.
    codes = (X[:, 0] > np.median(X[:, 0])).astype(int)
    order = np.random.default_rng(0).permutation(400)
    rows, labels = np.r_[X, X][order], np.r_[codes, 1 - codes][order]
    weights = np.repeat([1, 1e-6], 200)[order]
    member = Learner(estimator, np.arange(2), 0).fit(rows, labels, weights)
    assert np.mean(member.predict(X) == codes) > 0.9


def test_weighted_stack_of_pipelines_is_boosted_and_saved(tmp_path):
    estimator = StackingClassifier([("scaled", SCALED)], cv=2)
    model = make_classifier(estimator=estimator, n_rounds=1).fit(
        X, y, sample_weight=np.full(200, 2.0)
    )
    model.save(tmp_path / "model")
    assert_same_model(load(tmp_path / "model"), model, X)


@pytest.mark.parametrize(
    "estimator",
    [
        GridSearchCV(KNeighborsClassifier(), {"n_neighbors": [1]}),
        StackingClassifier([("neighbors", KNeighborsClassifier())]),
    ],
)
def test_inner_classifier_without_sample_weight_is_named(estimator):
    with pytest.raises(InputError, match=r"KNeighborsClassifier\.fit takes none"):
        make_classifier(estimator=estimator).fit(X, y, sample_weight=np.ones(200))


@pytest.mark.parametrize(
    "grid",
    [
        {"logisticregression__class_weight": [{1: 1e4}]},
        [{"logisticregression": [LogisticRegression(class_weight={1: 1e4})]}],
    ],
)
def test_class_weight_in_search_grid_applies_to_the_named_label(grid):
    learner = Learner(GridSearchCV(SCALED, grid, cv=2), np.array([1, 2]), 0)
    member = learner.fit(np.zeros((20, 1)), np.arange(20) % 2)
    assert member.predict([[0]]) == [0]  # the code of label 1


def test_missing_value_in_one_unlabeled_row_is_an_input_error():
    X = np.random.default_rng(0).normal(size=(200, 2))
    y = np.where(np.arange(200) < 40, X[:, 0] > 0, -1)
    X[-1, 1] = np.nan
    with pytest.raises(InputError, match="LogisticRegression failed: Input X contains NaN"):
        make_classifier(estimator=LogisticRegression()).fit(X, y)


def test_frozen_classifier_is_refused_with_the_reason():
    frozen = FrozenEstimator(DummyClassifier().fit(X, truth + 10))
    with pytest.raises(InputError, match="FrozenEstimator, which ignores `fit`"):
        make_classifier(estimator=frozen).fit(X, y)
    with pytest.raises(InputError, match="class codes 0 to 2"):
        make_classifier(estimator=StackingClassifier([("frozen", frozen)])).fit(X, y)


def test_frozen_transformer_keeps_its_state():
    scaler = FrozenEstimator(StandardScaler().fit(X))
    member = Learner(make_pipeline(scaler, LogisticRegression()), np.arange(3), 0).fit(
        X[:30], truth[:30]
    )
    np.testing.assert_allclose(member[0].mean_, X.mean(axis=0))


def test_lightgbm_gets_encoded_matrix_if_it_rejects_column_names():
    frame = pd.DataFrame(X, columns=["a[0]", "b:1", "c", "d"])
    estimator = LGBMClassifier(n_estimators=5, min_child_samples=2, verbose=-1)
    model = make_classifier(estimator=estimator, n_rounds=1).fit(frame, y)
    assert model.diagnostics_["encoded"]
    assert model.score(frame, truth) > 0.7


@pytest.mark.parametrize("is_imported", [False, True])
def test_fingerprint_changes_with_the_learners_source(is_imported, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def compute_fingerprint(offset):
        shift = f"def shift(X): return X + {offset}\n"
        (tmp_path / "edited_helper.py").write_text(shift)
        (tmp_path / "edited_learner.py").write_text(
            "from sklearn.dummy import DummyClassifier\n"
            f"{'from edited_helper import shift' if is_imported else shift}\n"
            "class Edited(DummyClassifier):\n"
            "    def fit(self, X, y): return super().fit(shift(X), y)\n"
        )
        for name in ("edited_learner", "edited_helper"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        estimator = make_pipeline(importlib.import_module("edited_learner").Edited())
        return fingerprint_estimator(estimator)

    assert compute_fingerprint(1) == compute_fingerprint(1) != compute_fingerprint(2)
