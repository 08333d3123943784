import datetime
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from dsemiboost.data.encoder import Encoder
from dsemiboost.data.features import Features
from dsemiboost.data.frames import infer_feature_types
from dsemiboost.errors import InputError
from tests.problems import keep_labels, make_classifier, make_problem

X, y, truth = make_problem(150)
SECONDS = np.array([0, 45_296, 86_399.5])


def encode(values, declared=None):
    frame = pd.DataFrame({"a": values})
    return Encoder.fit(frame, infer_feature_types(frame, {"a": declared})).transform(frame)


@pytest.mark.parametrize(
    "values",
    [
        ["00:00", "12:34:56", "23:59:59.5"],
        ["12:00 AM", "12:34:56 pm", "11:59:59.5 PM"],
        [datetime.time(0), datetime.time(12, 34, 56), datetime.time(23, 59, 59, 500_000)],
        pd.array((SECONDS * 1e6).astype(int), pd.ArrowDtype(pa.time64("us"))),
    ],
)
def test_time_of_day_is_encoded_as_seconds(values):
    np.testing.assert_array_equal(encode(values)[:, 0], SECONDS)


@pytest.mark.parametrize(
    ("values", "declared", "expected"),
    [
        (["1.5", "?", " 2"], None, [1.5, np.nan, 2]),
        ([f"{n}.5kg" for n in range(12)], None, np.arange(12) + 0.5),
        ([f"USD {n}" for n in range(12)], None, np.arange(12)),
        (["(0.25)", "0.5-", "$3"], "number", [-0.25, -0.5, 3]),
        (["007", "010"], "number", [7, 10]),
    ],
)
def test_formatted_numbers_are_parsed(values, declared, expected):
    np.testing.assert_array_equal(encode(values, declared)[:, 0], expected)


@pytest.mark.parametrize(
    ("values", "level_count"),
    [
        (["< 0 DM", "0 <= x < 200 DM", ">= 200 DM"], 3),
        (["1", "2", "3+"], 3),
        (["007", "7", "10"], 3),
        (["(0, 10]", "(10, 20]"], 2),
        ([f"{row}{seat}" for row in range(1, 6) for seat in "ABC"], 15),
        (["Paris", "paris", " PARIS", "Oslo"], 2),
        (["AA", "Aa", "aa"], 3),
        (pd.Series(["lone \ud800", "b"], dtype=object), 2),
        (["AS", "EU", "NA"], 3),
        (["Asia", "NA", None], 2),
        (["Asia", "NA", "?"], 1),
    ],
)
def test_categories_are_recognized(values, level_count):
    encoded = encode(values)
    assert encoded.shape[1] == level_count
    assert encoded.any(axis=0).all()
    assert encoded.sum(axis=1).max() == 1


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1.5", "2.5", "broken"], "'broken' where a number"),
        ([f"{n}.5{'kg' if n else 'g'}" for n in range(12)], "several units"),
        (["01/02/2024", "03/04/2024"], "are ambiguous"),
        (["[1, 2]", "[3, 4]", "[5]"], "vectors of 2 numbers"),
        (["[1. 2. ... 9.]"], "'...' where a number"),
    ],
)
def test_ambiguous_column_raises_until_its_type_is_declared(values, message):
    with pytest.raises(InputError, match=f"{message}.*column_types={{'a': 'category'}}"):
        encode(values)
    assert encode(values, "category").shape[1] == len(values)


@pytest.mark.parametrize("convert", [list, tuple, np.array, lambda row: row.tolist()])
def test_vectors_and_decimals_survive_dask_string_conversion(convert):
    matrix = np.array([[0.5, -1.0], [2.0, 1e-3]], np.float32)
    frame = pd.DataFrame({"a": [convert(row) for row in matrix], "b": [Decimal("1.5"), Decimal(3)]})
    strings = dd.from_pandas(frame, npartitions=1).compute()
    expected = np.c_[matrix, [1.5, 3]]
    np.testing.assert_array_equal(Encoder.fit(strings).transform(strings), expected)


def test_extreme_dates_are_encoded():
    dates = [datetime.date(1, 1, 1), datetime.date(2024, 1, 1), datetime.date(9999, 12, 31)]
    expected = [(date - dates[1]).days for date in dates]
    np.testing.assert_array_equal(encode(dates)[:, 0], expected)
    np.testing.assert_array_equal(encode([date.isoformat() for date in dates])[:, 0], expected)


def test_one_outlier_does_not_reduce_timestamp_precision():
    encoded = encode([0, *range(1_700_000_000, 1_700_000_300)])
    np.testing.assert_array_equal(np.diff(encoded[1:, 0]), 1)


def test_learner_encoder_adds_date_cycles_and_missing_indicators():
    dates = pd.Series(pd.date_range("1969-12-01 00:30", periods=90, freq="131h"))
    frame = pd.DataFrame({"mass": [1.0, np.nan] * 45, "at": dates, "color": ["red", None] * 45})
    encoder = Encoder.fit(frame).add_learner_features(frame, frame[:2], accepts_sparse=True)
    _, mass_missing, _, hour, weekday, month, _, color_missing = encoder.transform(frame).T
    np.testing.assert_array_equal([mass_missing, color_missing], [frame["mass"].isna()] * 2)
    np.testing.assert_array_equal(hour, dates.dt.hour + 0.5)
    np.testing.assert_array_equal([weekday, month + 1], [dates.dt.day_of_week, dates.dt.month])


def test_level_that_occurs_only_in_labeled_rows_is_encoded():
    sample, labeled = pd.DataFrame({"a": ["x", "y"] * 5}), pd.DataFrame({"a": ["rare", "x"]})
    encoder = Encoder.fit(sample).add_learner_features(sample, labeled, accepts_sparse=True)
    assert encoder.transform(labeled).tolist() == [[0, 0, 1], [1, 0, 0]]


@pytest.mark.parametrize("accepts_sparse", [True, False])
def test_every_level_of_a_large_category_gets_a_column(accepts_sparse):
    frame = pd.DataFrame({"a": [f"level{n % 500}" for n in range(1500)]})
    encoder = Encoder.fit(frame).add_learner_features(frame, frame[:9], accepts_sparse)
    features = Features.from_dict(Features(1, ["a"], None, encoder).to_dict())
    encoded = features(frame[:500])
    assert encoder.is_sparse == accepts_sparse
    assert sorted(encoded.nonzero()[1]) == list(range(500))


@pytest.mark.parametrize(
    ("trained", "later"),
    [
        (["true", "false"], [True, False]),
        ([True, False], ["TRUE", "false"]),
        (["31/01/2024", "01/02/2024"], pd.to_datetime(["2024-01-31", "2024-02-01"])),
        (pd.to_datetime(["2024-01-31", "2024-02-01"]), ["2024-01-31", "2024-02-01"]),
        (pd.Categorical([1, 2]), [1.0, 2.0]),
        (["Red", "Blue"], ["red ", "BLUE"]),
        ([1.5, 2], ["1.5", "2"]),
    ],
)
def test_changed_dtype_is_converted_where_exact(trained, later):
    encoder = Encoder.fit(pd.DataFrame({"a": trained}))
    np.testing.assert_array_equal(encoder.transform(pd.DataFrame({"a": later})), encode(trained))


@pytest.mark.parametrize(
    ("trained", "later"),
    [
        (pd.to_datetime(["2024-01-31", "2024-02-01"]), [1_706_659_200, 1_706_745_600]),
        ([1.5, 2], pd.to_datetime(["2024-01-31", "2024-02-01"])),
        (["red", "blue"], [0, 1]),
    ],
)
def test_changed_dtype_raises_where_inexact(trained, later):
    with pytest.raises(InputError, match="Column 'a' holds"):
        Encoder.fit(pd.DataFrame({"a": trained})).transform(pd.DataFrame({"a": later}))


def test_changed_dtype_raises_for_a_learner_that_takes_the_frame():
    frame = pd.DataFrame({"a": np.where(truth == 0, "true", "false"), "b": X[:, 0]})
    encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["a"]))
    model = make_classifier(estimator=make_pipeline(encoder, LogisticRegression()), n_rounds=1).fit(
        frame, y
    )
    with pytest.raises(InputError, match="'a' holds bool values, where it held strings"):
        model.predict(frame.assign(a=truth == 0))
    with pytest.warns(UserWarning, match="X does not have valid feature names"):
        Features.from_table(frame).check_columns(X[:, :2])


@pytest.mark.parametrize(
    "convert",
    [pl.from_pandas, pa.Table.from_pandas, lambda frame: pl.from_pandas(frame).lazy()],
    ids=["polars", "arrow", "lazy polars"],
)
def test_other_frame_libraries_behave_like_pandas(convert):
    frame = pd.DataFrame(X, columns=[*"abcd"]).assign(e=pd.Categorical(["x", "y"] * 75))
    model = make_classifier(n_rounds=1).fit(convert(frame), pl.Series(y))
    expected = make_classifier(n_rounds=1).fit(frame, y).predict_proba(frame)
    np.testing.assert_array_equal(model.predict_proba(convert(frame[[*"edcba"]])), expected)


def test_lazy_frame_without_a_fixed_row_order_raises():
    frame = pl.from_numpy(X).with_columns(y=y).lazy().select(pl.all().shuffle())
    with pytest.raises(InputError, match="LazyFrame gives its rows in another order"):
        make_classifier().fit(frame.drop("y"), frame.select("y"))


def test_dense_only_learner_is_fitted_on_text():
    notes = np.array(["red fox number", "blue whale number", "green frog number"])[truth]
    frame = pd.DataFrame({"note": [f"{note} {index}" for index, note in enumerate(notes)]})
    learner = HistGradientBoostingClassifier(max_iter=3, min_samples_leaf=2, learning_rate=1)
    model = make_classifier(estimator=learner, n_rounds=1).fit(frame, keep_labels(truth, 10))
    assert model.score(frame, truth) > 0.9
