import dask.array as da
import dask.dataframe as dd
import dask_ml.model_selection
import numpy as np
import pandas as pd
import pytest
import sklearn.model_selection
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import make_blobs
from sklearn.linear_model import LogisticRegression

from dsemiboost import LabeledKFold, SemiBoostClassifier
from dsemiboost.errors import InputError


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["p", "q", "r", None]), max_size=40), st.integers(2, 4))
def test_each_label_is_tested_once_and_no_class_leaves_training(extra, n_splits):
    y = np.array(["p", "p", "q", "q", "single", *extra], object)
    folds = list(LabeledKFold(n_splits).split(y, y))
    tested = np.concatenate([test for _, test in folds])
    counts = {label: y.tolist().count(label) for label in set(y) - {None}}
    assert sorted(tested) == [row for row, label in enumerate(y) if counts.get(label, 0) > 1]
    assert np.ptp([np.sum(y[test] == "p") for _, test in folds]) <= 1
    for train, test in folds:
        assert sorted([*train, *test]) == list(range(len(y)))
        assert set(y[train]) == set(y)


@pytest.mark.parametrize("noise", [0, 0.01])
def test_duplicate_rows_stay_in_one_fold(noise):
    rng = np.random.default_rng(0)
    originals = np.r_[np.repeat(np.arange(30), 3), np.arange(30, 400)]
    X = rng.normal(size=(400, 8))[originals] + noise * rng.normal(size=(460, 8))
    y = np.where(originals < 30, originals % 2, -1)
    for train, test in LabeledKFold().split(X, y):
        assert len(test) >= 15
        assert not set(originals[train]) & set(originals[test])


@pytest.mark.parametrize("is_lazy", [False, True])
def test_no_group_is_on_both_sides(is_lazy):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(300, 8)), columns=list("abcdefgh"))
    y = pd.Series(rng.choice([0, 1, -1], 300))
    groups = pd.Series(rng.integers(20, size=300)).map("site {}".format)
    inputs = [dd.from_pandas(data, 3) if is_lazy else data for data in (frame, y, groups)]
    folds = list(LabeledKFold(4).split(*inputs))
    assert sorted(np.concatenate([test for _, test in folds])) == list(np.flatnonzero(y >= 0))
    for train, test in folds:
        assert set(groups[train]) == set(groups) - set(groups[test])


def test_split_raises_on_too_few_labels():
    with pytest.raises(InputError, match="Cannot make 5 folds from the 2 labels"):
        list(LabeledKFold().split(None, [0, 0, 1, -1]))


@pytest.mark.parametrize("library", [sklearn, dask_ml])
def test_grid_search_scores_labeled_rows_only(library):
    X, y = make_blobs(440, centers=[[0, 0], [9, 9]], random_state=0)
    y[40:] = -1
    assert {np.sum(y[train] == -1) for train, _ in LabeledKFold(4).split(X, y)} == {400}
    if library is dask_ml:
        X, y = da.from_array(X, chunks=(100, -1)), da.from_array(y, chunks=100)
    model = SemiBoostClassifier(LogisticRegression(), random_state=0)
    search = library.model_selection.GridSearchCV(model, {"n_rounds": [1, 2]}, cv=LabeledKFold(4))
    assert search.fit(X, y).cv_results_["mean_test_score"].tolist() == [1, 1]
