import dask.dataframe as dd
import numpy as np
import pandas as pd
from sklearn.datasets import make_blobs
from sklearn.linear_model import LogisticRegression

from dsemiboost import SemiBoostClassifier, find_label_errors
from dsemiboost.evaluation import sample


def create_model():
    return SemiBoostClassifier(LogisticRegression(), n_rounds=1, random_state=0)


def test_flipped_labels_rank_first_with_their_true_class_and_values(digits):
    ranked = find_label_errors(digits.model, digits.X, digits.y)
    assert sorted(ranked["row"]) == np.flatnonzero(digits.y.notna()).tolist()
    assert ranked.index[:30].isin(digits.flipped).sum() >= 25
    found = ranked[ranked["suspect"] & ranked.index.isin(digits.flipped)]
    assert len(found) >= 20
    assert len(found) >= 0.9 * ranked["suspect"].sum()
    assert (found["prediction"] == digits.truth[found.index]).mean() > 0.85
    assert ranked[digits.X.columns].equals(digits.X.loc[ranked.index])


def test_random_labels_give_few_suspects():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(400, 3)), np.r_[rng.integers(2, size=200), np.full(200, -1)]
    assert find_label_errors(create_model().fit(X, y), X, y)["suspect"].sum() <= 5


def test_labels_changed_since_the_fit_are_cross_validated_again():
    points, y = make_blobs(200, centers=[[0, 0], [9, 9]], random_state=0)
    X, y = pd.DataFrame(points, columns=["label", "b"]), pd.Series(y).where(np.arange(200) < 40)
    model = create_model().fit(X, y)
    y[3], y[50] = 1 - y[3], 2
    ranked = find_label_errors(model, dd.from_pandas(X, 3), dd.from_pandas(y, 2))
    assert ranked["row"][ranked["suspect"]].tolist() == [3]
    assert ranked.loc[3, "label_value"] == points[3, 0]
    # The only label of class 2 cannot be checked.
    assert ranked["row"].iloc[-1] == 50
    assert np.isnan(ranked["label_probability"].iloc[-1])


def test_labels_beyond_the_sample_are_ranked_too(monkeypatch):
    monkeypatch.setattr(sample, "MIN_ROW_LIMIT", 100)
    monkeypatch.setattr(sample, "RAW_SAMPLE_VALUES", 0)
    X, y = make_blobs(600, centers=[[0, 0], [9, 9]], random_state=0)
    y[500:], y[:20] = -1, 1 - y[:20]
    ranked = find_label_errors(create_model(), X, y)
    assert len(ranked) == 500
    assert sorted(ranked["row"][:20]) == list(range(20))
