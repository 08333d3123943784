import tracemalloc

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

from dsemiboost.errors import InputError
from tests.problems import assert_same_model, keep_labels, make_classifier, make_problem

X, y, truth = make_problem(300)
FRAME = pd.DataFrame(X, columns=list("abcd"))


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(np.array(["x", "y", "z"])[truth]),
        pd.Series(truth, dtype="category"),
        pd.Series(truth, dtype="Int64"),
        pd.Series(truth, dtype=object),
        pd.Series(1_700_000_000 + truth),
        pd.Series(pd.Timestamp("2024-01-01", tz="CET") + pd.to_timedelta(truth, "s")),
        pd.Series(pd.to_timedelta(truth, "h")),
        pd.Series(list(np.eye(3)[truth])),
    ],
    ids=lambda column: str(column.dtype),
)
def test_fit_learns_from_each_dtype_with_missing_values(column):
    missing = (np.arange(300) % 25 == 0) & (y < 0)
    frame = pd.DataFrame({"signal": column.mask(missing), "flag": True, "empty": None, "tag": "x"})
    model = make_classifier(estimator=DecisionTreeClassifier(), n_rounds=1).fit(frame, y)
    assert model.score(frame[~missing], truth[~missing]) == 1


def test_columns_are_matched_by_name_and_unseen_levels_are_accepted():
    frame = FRAME.assign(color=["red", "blue"] * 150).set_axis(np.arange(300)[::-1])
    model = make_classifier(estimator=None).fit(frame, y)
    shuffled = frame[frame.columns[::-1]].assign(extra=1, color=frame["color"].astype("category"))
    pd.testing.assert_series_equal(model.predict(shuffled), model.predict(frame))
    assert model.predict(frame).index.equals(frame.index)
    assert model.score(frame.assign(color="green"), truth) > 0.7
    assert model.feature_names_in_.tolist() == [*"abcd", "color"]
    with pytest.raises(InputError, match=r"lacks 1 of the columns .*'b'"):
        model.predict(frame.drop(columns="b"))
    with pytest.raises(InputError, match="Column 'a' holds 'many' where a number"):
        model.predict(frame.assign(a="many"))


@pytest.mark.usefixtures("small_blocks")
def test_pipeline_receives_original_names_and_dtypes():
    note = np.array(["red fox", "blue whale", "green frog"])[truth]
    frame = FRAME.assign(note=note, size=pd.Categorical(truth % 2))
    prepare = make_column_transformer(
        (CountVectorizer(), "note"),
        (OneHotEncoder(), lambda X: X.select_dtypes("category").columns),
        remainder="passthrough",
    )
    model = make_classifier(estimator=make_pipeline(prepare, LogisticRegression())).fit(frame, y)
    assert {"countvectorizer__fox", "onehotencoder__size_1"} <= {
        *model.estimators_[0][0].get_feature_names_out()
    }


def test_similarity_and_learner_columns_are_independent():
    frame = FRAME.assign(cluster=100.0 * truth)
    model = make_classifier(similarity_columns=["cluster"], learner_columns=list("abcd")).fit(
        frame, y
    )
    assert model.estimators_[0].feature_names_in_.tolist() == list("abcd")
    assert model.score(FRAME, truth) > 0.93
    with pytest.raises(InputError, match="`similarity_columns` names 'e'"):
        make_classifier(similarity_columns=["e"]).fit(frame, y)


@pytest.mark.parametrize("method", ["auto", "paper"])
def test_missing_values_are_passed_to_learner(method):
    incomplete = X.copy()
    incomplete[::3, 1] = np.nan
    learner = HistGradientBoostingClassifier(max_iter=5, min_samples_leaf=2, learning_rate=0.5)
    assert (
        make_classifier(estimator=learner, method=method)
        .fit(incomplete, y)
        .score(incomplete, truth)
        > 0.75
    )
    with pytest.raises(InputError, match=r"LogisticRegression failed.*NaN"):
        make_classifier(method=method).fit(incomplete, y)


@pytest.mark.parametrize(
    ("container", "name"),
    [
        (np.asarray, "2"),
        (sparse.csr_array, "2"),
        (lambda X: pd.DataFrame(X, columns=[*"abcd"]), "'c'"),
    ],
)
def test_infinite_value_error_names_column(container, name):
    invalid = X.copy()
    invalid[250, 2] = -np.inf
    with pytest.raises(InputError, match=f"Column {name} of X holds an infinite"):
        make_classifier().fit(container(invalid), y)
    with pytest.raises(InputError, match=f"Column {name} of X holds an infinite"):
        make_classifier().fit(container(X), y).predict(container(invalid))


@pytest.mark.parametrize("method", ["auto", "paper"])
def test_degenerate_tables_fit(method):
    tiny = np.array([[0, 7], [0.1, 7], [5, 7], [5.1, 7]])
    assert make_classifier(method=method).fit(tiny, [0, -1, 1, -1]).predict(tiny).tolist() == [
        0,
        0,
        1,
        1,
    ]
    repeated = np.r_[X, np.tile(X[:1], (900, 1))]
    model = make_classifier(method=method).fit(repeated, np.r_[y, np.full(900, -1)])
    assert model.score(X, truth) > 0.8
    constant = make_classifier(method=method, column_types={0: "number"}).fit(np.ones((300, 2)), y)
    assert np.isfinite(constant.predict_proba(X[:, :2])).all()


@pytest.mark.parametrize("method", ["auto", "paper"])
def test_unlabeled_component_is_counted_and_gets_no_pseudo_label(method):
    X, y, _ = make_problem(300, n_classes=2, spread=1)
    component = 300 + np.random.default_rng(0).normal(size=(20, 4))
    model = make_classifier(method=method).fit(np.r_[X, component], np.r_[y, np.full(20, -1)])
    assert model.diagnostics_["unreached"] == 20
    counts = model.history_.filter(like="pseudo_").sum(axis=1)
    # The paper's later rounds go on to smooth the votes within the component.
    assert (counts[: 1 if method == "paper" else None] <= 292).all()
    assert np.isfinite(model.estimator_weights_).all()


@pytest.mark.parametrize("lazy", [False, True])
def test_wide_sparse_rows_stay_sparse(lazy):
    rng, topic = np.random.default_rng(0), np.arange(2_000) % 2
    words = np.c_[rng.integers(200_000, size=(2_000, 15)), rng.integers(40, size=(2_000, 5))]
    words[:, 15:] += 40 * topic[:, None]
    X = sparse.csr_matrix((np.ones(40_000), words.ravel(), np.arange(2_001) * 20), (2_000, 200_000))
    tracemalloc.start()
    model = make_classifier(estimator=None, n_rounds=1)
    model.fit(da.from_array(X, (300, -1)) if lazy else X, keep_labels(topic, 10))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500e6
    assert model.score(X, topic) > 0.9


def test_dense_column_limit_is_enforced():
    with pytest.raises(InputError, match="limit for dense data"):
        make_classifier().fit(da.zeros((300, 200_000)), y)


@pytest.mark.usefixtures("small_blocks")
def test_fit_is_independent_of_partitioning(tmp_path):
    order = np.argsort(truth, kind="stable")  # so that partitions hold one class each
    frame = FRAME.assign(y=y).iloc[order].reset_index(drop=True)
    kept = frame[(frame.index < 90) | (frame.index >= 150)]
    lazy = dd.from_pandas(frame.assign(keep=frame.index.isin(kept.index)), chunksize=30)
    lazy = lazy[lazy["keep"]]
    X, labels = kept[[*"abcd"]].to_numpy(), kept["y"].to_numpy()
    stored = zarr.create_array(tmp_path, data=X, chunks=(50, 3))
    expected = make_classifier().fit(X, labels)
    for features, targets in [
        (lazy[[*"abcd"]].values, lazy["y"].values),
        (da.from_array(X, ((144, 0, 96), -1)), da.from_array(labels, ((72, 168),))),
        (stored, labels),
        (np.asfortranarray(X), lazy["y"]),
    ]:
        model = make_classifier().fit(features, targets)
        assert_same_model(model, expected, X)
        np.testing.assert_array_equal(model.transduction_, expected.transduction_)
        np.testing.assert_array_equal(model.predict(features), expected.predict(X), strict=True)


def test_shuffled_dask_frame_stays_aligned_or_raises():
    frame = FRAME.assign(y=y, truth=truth, key=np.arange(300))
    shuffled = dd.from_pandas(frame, npartitions=6).shuffle("key", shuffle_method="disk")
    model = make_classifier().fit(shuffled[[*"abcd"]], shuffled["y"])
    expected = model.predict(FRAME).where(y < 0, y)
    assert model.score(FRAME, truth) > 0.8
    assert model.transduction_.compute().to_dict() == expected.to_dict()
    with pytest.raises(InputError, match="may not line up"):
        make_classifier().fit(shuffled[[*"abcd"]].values, shuffled["y"].values)


def test_column_selection_accepts_mask_and_rejects_duplicates():
    by_mask = make_classifier(learner_columns=[False, False, True, True]).fit(X, y)
    assert_same_model(by_mask, make_classifier(learner_columns=[2, 3]).fit(X, y), X)
    with pytest.raises(InputError, match="none twice"):
        make_classifier(learner_columns=[2, 2]).fit(X, y)


def test_column_transformer_never_receives_encoded_matrix():
    learner = make_pipeline(make_column_transformer(("passthrough", [1, 2])), LogisticRegression())
    frame = FRAME.assign(a="text", b=FRAME["b"].mask(y == 0))
    with pytest.raises(InputError, match="NaN"):
        make_classifier(estimator=learner).fit(frame, y)


@pytest.mark.parametrize("dtype", [object, pd.ArrowDtype(pa.list_(pa.float32()))])
def test_vector_column_is_equivalent_to_matrix(dtype, tmp_path):
    vectors = np.tile(X, 100).astype(np.float32)
    frame = pd.DataFrame({"embedding": pd.Series(list(vectors), dtype=dtype)})
    model = make_classifier(n_rounds=1, store=tmp_path).fit(frame, y)
    plain = make_classifier(n_rounds=1).fit(vectors, y)
    np.testing.assert_allclose(model.predict_proba(frame), plain.predict_proba(vectors))
    assert model.diagnostics_["plan"]["working_data"] >= plain.diagnostics_["plan"]["working_data"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([f"user{n}" for n in range(300)], r"No column can be used.*an identifier\): odd"),
        ([{"n": 1}] * 300, "'odd' holds nested values"),
        ([[1.0, np.inf]] * 300, "'odd' of X holds an infinite"),
        (pd.Series([1, np.inf] * 150, dtype=object), "'odd' of X holds an infinite"),
    ],
)
def test_unusable_column_error_names_column(values, message):
    with pytest.raises(InputError, match=message):
        make_classifier(estimator=None).fit(pd.DataFrame({"odd": values}), y)


def test_inputs_are_not_modified():
    for method in ("auto", "paper"):
        features, labels = X.astype(np.float32), y.copy()
        features[3, 1] = np.nan
        features.flags.writeable = labels.flags.writeable = False
        model = make_classifier(estimator=None, method=method, n_rounds=1).fit(features, labels)
        assert np.isnan(features[3, 1])
        assert len(model.history_) == 1
