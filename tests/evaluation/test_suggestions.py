import dask.dataframe as dd
import numpy as np
import pandas as pd
from pandas.testing import assert_frame_equal
from scipy import sparse
from sklearn.datasets import make_blobs
from sklearn.linear_model import LogisticRegression

from dsemiboost import SemiBoostClassifier, suggest_initial_labels, suggest_labels
from dsemiboost.evaluation import suggestions


def test_initial_suggestions_cover_small_clusters_and_show_their_values():
    points, clusters = make_blobs([900, 50, 30, 20], n_features=6, random_state=0)
    X = pd.DataFrame(points).rename(columns="x{}".format)
    chosen = suggest_initial_labels(dd.from_pandas(X, 3), 20)
    assert set(clusters[chosen["row"]]) == {0, 1, 2, 3}
    assert_frame_equal(chosen.drop(columns="row"), X.iloc[chosen["row"]], check_column_type=False)
    assert suggest_initial_labels(points, 20)["row"].tolist() == chosen["row"].tolist()


def test_suggestions_are_uncertain_unlabeled_and_spread():
    # The classes meet at x = 0, in four separate bands.
    X, band = make_blobs(800, centers=[[0, 8 * i] for i in range(4)], random_state=0)
    y = np.where(np.arange(800) < 60, X[:, 0] > 0, -1)
    model = SemiBoostClassifier(LogisticRegression(), n_rounds=2, random_state=0).fit(X, y)
    chosen = suggest_labels(model, sparse.csr_array(X), y, 12)
    assert chosen["row"].nunique() == 12
    assert chosen["row"].min() >= 60
    assert set(band[chosen["row"]]) == {0, 1, 2, 3}
    assert chosen["confidence"].mean() < model.predict_proba(X).max(axis=1).mean() - 0.05


def test_rows_of_an_unlabeled_class_come_first(digits):
    chosen = suggest_labels(digits.model, digits.X, digits.y, 30)
    assert digits.truth[chosen.index[0]] == 6
    assert (digits.truth[chosen.index[:10]] == 6).sum() >= 3


def test_a_small_novel_group_is_found_beyond_the_uniform_sample(monkeypatch):
    monkeypatch.setattr(suggestions, "POOL_ROWS", 200)
    monkeypatch.setattr(suggestions, "TOP_FRACTION", 0.1)
    X, classes = make_blobs(
        [2000, 2000, 15], centers=[[0, 0], [6, 0], [6, 20]], shuffle=False, random_state=0
    )
    y = np.where((np.arange(len(X)) % 100 == 50) & (classes < 2), classes, -1)
    model = SemiBoostClassifier(LogisticRegression(), n_rounds=1, random_state=0).fit(X, y)
    assert classes[suggest_labels(model, X, y, 3)["row"].iloc[0]] == 2


def test_dask_input_gives_the_same_rows_with_their_ids(model, moons, monkeypatch):
    monkeypatch.setattr(suggestions, "POOL_ROWS", 300)
    X, y, _ = moons
    ids = pd.Series([f"{i:04}" for i in range(len(X))], X.index, name="key")
    local = suggest_labels(model, X, y, 10, ids=ids)
    assert local.columns.tolist() == ["key", "row", "prediction", "confidence", "a", "b"]
    assert local["key"].astype(int).tolist() == local["row"].tolist() == list(local.index - 5000)
    X, y, ids = (dd.from_pandas(data, n) for data, n in ((X, 5), (y, 2), (ids, 3)))
    assert_frame_equal(suggest_labels(model, X, y, 10, ids=ids), local, check_dtype=False)


def test_no_row_is_suggested_twice_or_once_it_has_a_label(model, moons):
    X, _, truth = moons
    assert len(suggest_labels(model, X.iloc[[0, 1, 2] * 20], n=10)) == 3
    assert suggest_labels(model, X, truth).empty
