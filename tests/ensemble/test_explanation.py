import datetime

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from dsemiboost import load
from dsemiboost.errors import InputError
from tests.problems import make_classifier

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 4))
y = (X[:, 2] > 0).astype(int)
FILLER = RNG.choice(["please", "today", "account", "hello", "thanks", "again", "team"], (120, 5))


@pytest.fixture(scope="module")
def array_model():
    return make_classifier(learner_columns=[1, 2, 3]).fit(X, y)


def test_contribution_is_the_mean_probability_drop_over_training_quantiles(array_model):
    row, code = X[:1], array_model.predict(X[:1])[0]
    perturbed = np.repeat(row, 4, axis=0)
    perturbed[:, 2] = np.quantile(X[:, 2], [1 / 8, 3 / 8, 5 / 8, 7 / 8])
    probabilities = array_model.predict_proba(np.vstack([row, perturbed]))[:, code]
    explanation = array_model.explain_predictions(row, n=4).iloc[0]
    assert explanation.feature_1 == "x2"
    assert explanation.contribution_1 == pytest.approx(probabilities[0] - probabilities[1:].mean())
    assert abs(explanation.contribution_2) >= abs(explanation.contribution_3)
    assert pd.isna(explanation.feature_4)  # the learner reads three columns


def test_contributions_refer_to_the_class_that_the_threshold_selects(array_model, monkeypatch):
    row = X[array_model.predict(X) == 0][:1]
    expected = -array_model.explain_predictions(row).contribution_1.item()
    monkeypatch.setattr(array_model, "threshold_", 0.0)
    assert array_model.explain_predictions(row).contribution_1.item() == pytest.approx(expected)


def test_lazy_input_gives_the_same_explanations(array_model):
    expected = array_model.explain_predictions(X)
    for lazy in (da.from_array(X, (50, 2)), dd.from_pandas(pd.DataFrame(X), npartitions=2)):
        pd.testing.assert_frame_equal(array_model.explain_predictions(lazy).compute(), expected)


def test_invalid_count_is_refused(array_model):
    with pytest.raises(InputError, match="n must be"):
        array_model.explain_predictions(X, n=0)


def test_sparse_row_is_explained_by_its_stored_values():
    rows = sparse.csr_array(np.column_stack([X[:, 0], y, 1 - y]))
    explanations = make_classifier().fit(rows, y).explain_predictions(rows)
    assert explanations["feature_1"].tolist() == np.where(y, "x1", "x2").tolist()


def test_deciding_category_ranks_first_among_columns_of_all_types(tmp_path):
    frame = pd.DataFrame(
        {
            "amount": np.where(X[:, 0] > 1, np.nan, X[:, 0]),
            "count": pd.array(RNG.integers(0, 3, 120), "Int64"),
            "plan": pd.Categorical(np.where(y, "paid", "free")),
            "day": pd.date_range("2027-01-01", periods=120, freq="7h", tz="Asia/Tokyo"),
            "time": [datetime.time(hour) for hour in RNG.integers(0, 24, 120)],
            "vector": list(X[:, :2]),
        },
        index=np.arange(120)[::-1],
    )
    make_classifier(estimator=None).fit(frame, y).save(tmp_path / "model")
    explanations = load(tmp_path / "model").explain_predictions(frame.iloc[:9, ::-1])
    assert explanations.index.equals(frame.index[:9])
    assert set(explanations["feature_1"]) == {"plan"}


@pytest.mark.parametrize("uses_own_pipeline", [False, True])
def test_deciding_word_ranks_first(uses_own_pipeline):
    words = np.where(y, "Refund", "password")
    texts = [
        f"{a} {b} {word}, {c} {d} {e}" for word, (a, b, c, d, e) in zip(words, FILLER, strict=True)
    ]
    frame = pd.DataFrame({"body": texts, "size": X[:, 0]})
    own = make_pipeline(make_column_transformer((TfidfVectorizer(), "body")), LogisticRegression())
    model = make_classifier(estimator=own if uses_own_pipeline else None).fit(frame, y)
    explanations = model.explain_predictions(frame[:20])
    assert explanations["feature_1"].tolist() == [f"body: {word.lower()}" for word in words[:20]]


@pytest.mark.parametrize("container", [np.asarray, da.from_array])
def test_only_the_given_columns_are_explained(array_model, container):
    explained = array_model.explain_predictions(container(X[:5]), n=2, columns=[0, 1])
    explained = explained.compute() if hasattr(explained, "compute") else explained
    assert set(explained["feature_1"]) == {"x1"}  # the learner does not read column 0
    assert explained["feature_2"].isna().all()
