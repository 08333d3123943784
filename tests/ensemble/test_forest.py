import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier

from dsemiboost.ensemble.conversion import convert_classifier


@given(
    forest_class=st.sampled_from([ExtraTreesClassifier, RandomForestClassifier]),
    row_count=st.integers(1, 50),
    layout=st.sampled_from(["dense", "missing", "sparse"]),
    scale=st.sampled_from([1e-30, 0.1, 1.0, 1e30]),
    seed=st.integers(0, 1000),
)
def test_converted_forest_equals_scikit_learn_exactly(forest_class, row_count, layout, scale, seed):
    rng = np.random.default_rng(seed)
    # Training values are even, so that odd test values fall exactly on the thresholds.
    X = np.vstack([2 * rng.integers(-3, 4, (row_count, 5)), rng.integers(-7, 8, (21, 5))]) * scale
    if layout == "missing":
        X[rng.random(X.shape) < 0.2] = np.nan
    X = sparse.csr_array(X) if layout == "sparse" else X
    forest = forest_class(3, max_leaf_nodes=12, random_state=seed)
    forest.fit(X[:row_count], rng.integers(0, 2, row_count) * 3)
    converted = pickle.loads(pickle.dumps(convert_classifier(forest)))
    np.testing.assert_array_equal(converted.predict_proba(X), forest.predict_proba(X))
    np.testing.assert_array_equal(converted.predict(X), forest.predict(X))


def test_converted_forest_equals_scikit_learn_across_row_chunks():
    X = np.random.default_rng(0).normal(size=(4_003, 300))
    forest = ExtraTreesClassifier(3, random_state=0).fit(X[:100], X[:100, 0] > 0)
    for rows in (X, sparse.csr_array(X)):
        actual = convert_classifier(forest).predict_proba(rows)
        np.testing.assert_array_equal(actual, forest.predict_proba(X))


@pytest.mark.parametrize(("row", "message"), [([1.0], "expected 2 columns"), ([np.inf, 0], "inf")])
def test_invalid_input_is_refused(row, message):
    converted = convert_classifier(ExtraTreesClassifier(1).fit([[0, 0], [1, 1]], [0, 1]))
    with pytest.raises(ValueError, match=message):
        converted.predict([row])
