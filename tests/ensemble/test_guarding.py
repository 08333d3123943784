import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from dsemiboost.ensemble import guarding
from tests.problems import assert_same_model, make_classifier, make_problem

X, y, _ = make_problem()


@pytest.fixture(autouse=True)
def disable_unconditional_copy(monkeypatch):
    monkeypatch.setattr(guarding, "MAX_ALWAYS_COPIED_VALUES", 0)


def halve_in_place(rows):
    rows /= 2
    return rows


@pytest.mark.parametrize("method", ["auto", "paper"])
@pytest.mark.parametrize("container", [np.array, pd.DataFrame])
@pytest.mark.parametrize(
    ("writing", "copying"),
    [
        (StandardScaler(copy=False), StandardScaler()),
        (FunctionTransformer(halve_in_place), FunctionTransformer(lambda rows: rows / 2)),
    ],
)
def test_in_place_learner_does_not_modify_input(writing, copying, container, method):
    rows = container(X.copy())
    first, second = (
        make_classifier(estimator=make_pipeline(step, LogisticRegression()), method=method).fit(
            rows, y
        )
        for step in (writing, copying)
    )
    assert_same_model(first, second, rows)
    np.testing.assert_array_equal(first.transduction_, second.transduction_)
    np.testing.assert_array_equal(rows, X)


def test_input_is_not_copied_for_read_only_learner():
    assert guarding.protect_input(X, make_pipeline(StandardScaler(), LogisticRegression())) is X
