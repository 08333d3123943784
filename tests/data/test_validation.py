import json
from datetime import time

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import pairwise_distances
from sklearn.neighbors import kneighbors_graph
from sklearn.pipeline import make_pipeline

from dsemiboost.data import validation
from dsemiboost.data.description import format_statistics, get_column_types
from dsemiboost.data.encoder import Encoder
from dsemiboost.data.frames import infer_feature_types
from dsemiboost.data.validation import validate_data
from dsemiboost.errors import InputError
from dsemiboost.files import Source, read_table
from tests.problems import assert_same_model, make_classifier, make_problem

X, y, truth = make_problem(300, per_class=15)
FRAME = pd.DataFrame(X, columns=[*"abcd"])
ROWS = np.arange(300)
NAMES = np.array(["spam", "ham", "eggs"], dtype=object)
WORDS = ["".join(chr(97 + int(digit)) * 2 for digit in str(row)) for row in ROWS]
LABELED_ONLY = "filled only in labeled rows"


def get_exclusions(statistics):
    return {c["name"]: c["excluded"] for c in statistics["columns"] if c["excluded"]}


@pytest.mark.parametrize("is_lazy", [False, True])
def test_index_in_another_order_raises(is_lazy):
    def convert(data, npartitions):
        return dd.from_pandas(data, npartitions=npartitions, sort=False) if is_lazy else data

    frame, labels = convert(FRAME, 2), pd.Series(y)
    with pytest.raises(InputError, match=r"same index in different orders.*y\.loc\[X\.index\]"):
        validate_data(frame, convert(labels.sample(frac=1, random_state=0), 3))
    with pytest.raises(InputError, match="same index in different orders"):
        validate_data(frame, convert(labels.set_axis(ROWS[::-1] * 1.0).to_frame(), 3))
    days = pd.to_datetime(ROWS, unit="D")
    with pytest.raises(InputError, match="same index in different orders"):
        validate_data(convert(FRAME.set_axis(days), 2), labels.set_axis(days.as_unit("ns"))[::-1])
    assert validate_data(frame, convert(labels, 3))["labeled_rows"] == 45
    assert validate_data(frame, convert(labels.set_axis(ROWS + 7), 3))["labeled_rows"] == 45


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("n", ROWS + 1, "a row counter"),
        ("n", ROWS % 100, "a row counter"),
        ("n", ROWS * 7 % 300, "a row counter"),
        ("n", ROWS.astype(str), "a row counter"),
        ("Unnamed: 0", ROWS**2, "a row counter"),
        ("customerId", ROWS**2, "a row counter"),
        ("n", np.where(ROWS == 5, np.nan, ROWS), "a row counter"),
        ("n", ROWS * 10, "a row counter"),
        ("n", ROWS + 10**10, "a row counter"),
        ("ticket_no", ROWS**2, "a row counter"),
        ("price_index", ROWS**2, None),
        ("day_of_year", ROWS + 1, None),
        ("n", 1900 + ROWS // 3, None),
        ("code", y, LABELED_ONLY),
        ("status", np.where(y < 0, "open", NAMES[y]), LABELED_ONLY),
        ("refund", np.where(y == 0, X[:, 0], 0), LABELED_ONLY),
        ("gain", np.where((y >= 0) & (ROWS % 2 == 0), X[:, 0], 0), None),
        ("alert", np.where((y >= 0) & (ROWS % 2 == 0), "raised", "clear"), None),
        ("status", np.where(y < 0, np.where(ROWS % 2, "open", "new"), NAMES[y]), LABELED_ONLY),
        ("note", np.where(y < 0, "-", [f"was {n} in case {n}" for n in WORDS]), LABELED_ONLY),
        ("id", np.r_[299, ROWS[:0:-1]], "a row counter"),
        ("id", np.r_[ROWS[1:] ** 2, 4], "a row counter"),
        ("id", ROWS + 10**18, "a row counter"),
        ("flag", ROWS == 0, None),
        ("amount", ROWS**2, None),
        ("store_id", ROWS * 7 % 60, None),
        ("seconds", 1_700_000_000 + ROWS, None),
        ("resolution", np.where(y < 0, None, NAMES[y]), LABELED_ONLY),
        ("resolution", np.where(y < 0, "", NAMES[y]), LABELED_ONLY),
        ("refund", np.where(y == 0, X[:, 0], np.nan), LABELED_ONLY),
        ("sparse", np.where((y == 0) | (ROWS % 40 == 0), X[:, 0], np.nan), None),
        ("late", np.where(y < 0, X[:, 0], np.nan), "filled only in unlabeled rows"),
        ("rare", np.where((y < 0) & (ROWS % 20 == 0), X[:, 0], np.nan), None),
        ("user", [f"u{n}" for n in ROWS], "an identifier"),
        ("one", 1.0, "constant"),
        ("none", None, "empty"),
    ],
)
def test_column_exclusion(name, values, reason):
    assert get_exclusions(validate_data(FRAME.assign(**{name: values}), y)).get(name) == reason


def test_value_of_a_small_unlabeled_batch_is_a_placeholder_only_if_no_label_has_it():
    is_new = ROWS >= 250
    frame = FRAME.assign(weekday=np.where(is_new, 3, ROWS % 7), state=np.where(is_new, 9, truth))
    assert get_exclusions(validate_data(frame, np.where(is_new, -1, truth))).keys() == {"state"}


def test_excluded_columns_do_not_affect_the_model():
    frame = FRAME.assign(id=ROWS, resolution=np.where(y < 0, np.nan, y), other=X[::-1, 0])
    model = make_classifier(n_rounds=1, column_types={"other": "ignore"}).fit(frame, y)
    assert_same_model(model, make_classifier(n_rounds=1).fit(FRAME, y), FRAME)
    assert get_exclusions(model.diagnostics_["data"]).keys() == {"id", "resolution", "other"}
    assert "id" not in get_exclusions(validate_data(frame, y, column_types={"id": "number"}))


@pytest.mark.parametrize("convert", [pd.DataFrame, np.asarray])
def test_column_transformer_gets_a_constant_for_an_excluded_column(convert):
    selector = make_column_transformer(("passthrough", [0, 4]))
    model = make_classifier(estimator=make_pipeline(selector, LogisticRegression()), n_rounds=1)
    model.fit(convert(FRAME.assign(id=ROWS)), y)
    first, second = (model.predict_proba(convert(FRAME.assign(id=ids))) for ids in (ROWS, -ROWS))
    np.testing.assert_array_equal(first, second)
    assert model.estimators_[0][-1].coef_[:, 1].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("values", "expected_type"),
    [
        ([f"{value:.2f} mmol/L" for value in X[:, 0]], "number"),
        ([f"₹{value:.2f}" for value in X[:, 0]], "number"),
        ([f"{a:.2f};{b:.2f}" for a, b in X[:, :2]], "vector"),
        ([f"{{{a:.2f},{b:.2f}}}" for a, b in X[:, :2]], "vector"),
        ([f"{row % 24:02}:30:00Z" for row in ROWS], "time"),
        ([f"Rs. {value:.2f}" for value in X[:, 0]], "number"),
        ([f"{row % 24:02}:30:00-05:00" for row in ROWS], "time"),
        ([f"{row % 9:02}:00-{row % 9 + 8:02}:00" for row in ROWS], "category"),
        ([f"12/05/23 10:00 job {word} failed on host {word}" for word in WORDS], "text"),
        (["<0.5", "0.5", ">0.5"] * 100, "category"),
    ],
)
def test_type_of_strings(values, expected_type):
    assert infer_feature_types(pd.DataFrame({"a": values}))["a"].type == expected_type


@pytest.mark.parametrize(
    "levels",
    [
        ["No", "Yes", "no", "yes"],
        [*"MFmf"],
        ["New York", "Rome", "new_york", "ROME"],
        ["Köln", "Ave", "Koln", "ａｖｅ."],
    ],
)
def test_spellings_of_a_level_are_merged(levels):
    frame = pd.DataFrame({"a": levels})
    encoded = Encoder.fit(frame).transform(frame)
    np.testing.assert_array_equal(encoded[:2], encoded[2:])


@pytest.mark.parametrize("numbers", [[9, 17], [9.5, 17.0]])
@pytest.mark.parametrize(
    "times",
    [
        [time(9, 30), time(17)],
        ["09:30", "5:00 PM"],
        ["0 days 09:30:00", "0 days 17:00:00"],
        pd.to_timedelta(["9.5h", "17h"]),
    ],
)
def test_times_convert_to_each_other_and_never_to_or_from_numbers(times, numbers):
    times, numbers = pd.DataFrame({"a": times}), pd.DataFrame({"a": numbers})
    encoder = Encoder.fit(pd.DataFrame({"a": [time(0), time(23)]}))
    assert encoder.transform(times).tolist() == [[9.5 * 3600], [17 * 3600]]
    for trained, changed in ((times, numbers), (numbers, times)):
        with pytest.raises(InputError, match="Column 'a' holds"):
            Encoder.fit(trained).transform(changed)


def test_advice_for_formatted_numbers_keeps_them_numbers():
    frame = FRAME.assign(a=FRAME["a"].map("{:.1f}%".format))
    with pytest.raises(InputError, match=r"column_types={'a': 'number'}"):
        validate_data(frame, y)
    assert validate_data(frame, y, column_types={"a": "number"})["columns"][0]["maximum"] > 1


@pytest.mark.parametrize("dtype", [int, object, "category"])
def test_integer_codes_for_a_category_of_words_raise(dtype):
    with pytest.raises(InputError, match="where it held categories"):
        Encoder.fit(pd.DataFrame({"a": NAMES})).transform(pd.DataFrame({"a": ROWS}, dtype=dtype))


def test_sample_is_read_like_the_fitted_table():
    frame = FRAME.assign(n=ROWS, color=NAMES[truth])
    model = make_classifier(n_rounds=1, column_types={0: "number", "y": "category"}).fit(frame, y)
    assert get_column_types(model, frame[::9]) == {
        "a": "number",
        "n": "ignore",
        "color": "category",
    }


def test_table_without_a_usable_column_raises():
    with pytest.raises(InputError, match=r"No column can be used.*counter\): id.*constant\): a"):
        validate_data(pd.DataFrame({"id": ROWS, "a": "x"}), y)
    with pytest.raises(InputError, match="No column can be used"):
        validate_data(sparse.csr_array((300, 4)), y)


def test_all_problems_are_reported_at_once():
    frame = FRAME.assign(
        a=FRAME["a"].mask(ROWS == 9, 1e39),
        b=FRAME["b"].astype(str).mask(ROWS == 299, "broken"),
        c=["01/02/2024", "03/04/2024"] * 150,
    )
    with pytest.raises(InputError, match="4 problems") as error:
        validate_data(frame, np.where(y < 0, "unknown", NAMES[y]))
    assert all(word in str(error.value) for word in ("1e+39", "'broken'", "01/02", "'unknown'"))


@pytest.mark.parametrize("convert", [np.asanyarray, lambda X: da.from_array(X, 70, asarray=False)])
def test_masked_values_are_missing(convert):
    masked = np.ma.masked_array(X.astype(int), X > 5)
    statistics = validate_data(convert(masked), convert(np.ma.masked_array(truth, y < 0)))
    assert [column["missing"] for column in statistics["columns"]] == (X > 5).sum(0).tolist()
    assert statistics["labeled_rows"] == 45


def test_statistics_match_pandas_for_any_block_size(monkeypatch):
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(ROWS, "D")
    frame = pd.DataFrame({"a": FRAME["a"].mask(ROWS < 7), "day": days, "name": NAMES[truth]})
    statistics = validate_data(frame, y)
    number, date, category = statistics["columns"]
    assert [number[key] for key in ("missing", "minimum", "maximum")] == [
        7,
        frame["a"].min(),
        frame["a"].max(),
    ]
    assert number["percentiles"]["25"] == frame["a"].quantile(0.25, interpolation="lower")
    exponents = np.floor(np.log2(frame["a"].dropna().abs())).astype(int).astype(str)
    assert number["magnitudes"] == exponents.value_counts().to_dict()
    assert number["negative"] == (frame["a"] < 0).sum()
    assert (date["type"], category["levels"]) == ("date", dict.fromkeys(NAMES, 1 / 3))
    assert "2024-01-01 to 2024-10-26" in format_statistics(statistics)
    assert json.loads(json.dumps(statistics, allow_nan=False)) == statistics
    monkeypatch.setattr(validation, "_MIN_BLOCK_ROWS", 50)
    assert validate_data(dd.from_pandas(frame, npartitions=3), y) == statistics


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["AS", "EU", "NA", ""], ["AS", "EU", "NA"]),
        (["cat", "dog", "NA"], ["cat", "dog"]),
        (["'-1'", "'1'", ""], ["'-1'", "'1'"]),
        (["AS", "EU", "NA"], None),
        (["yes", "no", "N/A", ""], None),
        (["Asia", "Europe", "NA", ""], None),
    ],
)
def test_file_labels_keep_their_meaning_or_raise(labels, expected, tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("a,y\n" + "".join(f"1.5,{label}\n" for label in labels))
    if expected is None:
        with pytest.raises(InputError, match=r"'N/?A'.*ambiguous.*`missing`.*`text`"):
            read_table(Source(path=path, label="y"))
    else:
        table = read_table(Source(path=path, label="y"))
        assert table.labels.compute().dropna().tolist() == expected


@pytest.mark.parametrize(
    "distances",
    [
        pairwise_distances(X),
        kneighbors_graph(X, 10, mode="distance"),
        pairwise_distances(X, metric="cosine"),
    ],
    ids=["dense", "sparse", "cosine"],
)
def test_distances_given_as_similarities_raise(distances):
    with pytest.raises(InputError, match="grow with the distance"):
        make_classifier(similarity="precomputed").fit(FRAME, y, similarity_matrix=distances)


@settings(max_examples=5)
@given(st.permutations(range(300)), st.permutations([*"abcdef"]))
def test_row_and_column_order_do_not_change_how_a_table_is_read(rows, columns):
    frame = FRAME.assign(e=NAMES[truth], f=[f"{value:.2f} kg" for value in X[:, 0]])
    expected = {column["name"]: column for column in validate_data(frame, y)["columns"]}
    actual = validate_data(frame.iloc[rows][columns], y[rows])["columns"]
    assert actual == [expected[name] for name in columns]


@pytest.mark.parametrize("seed", range(2))
def test_order_split_and_format_do_not_change_the_accuracy(seed, tmp_path):
    rng, frame = np.random.default_rng(seed), FRAME.assign(y=y)
    expected = make_classifier(n_rounds=1).fit(X, y).score(X, truth)
    shuffled = frame.iloc[rng.permutation(300), rng.permutation(5)]
    split = rng.integers(50, 250)
    shuffled[:split].to_csv(tmp_path / "1.csv", index=False)
    shuffled[split:].to_json(tmp_path / "2.jsonl", orient="records", lines=True)
    table = read_table(Source(path=tmp_path, label="y"))
    model = make_classifier(n_rounds=1).fit(table.features, table.labels)
    assert model.score(FRAME, truth) == pytest.approx(expected, abs=0.02)


FRAGMENTS = [*"0127.,:-/[]() eE%$<'", "kg", "NA", "2024", "PM", "Jan", "true", "\u0663", "中", "\0"]


@settings(max_examples=100)
@given(st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join), min_size=1))
def test_any_strings_are_encoded_or_raise_an_input_error(values):
    frame = pd.DataFrame({"a": values})
    try:
        assert len(Encoder.fit(frame).transform(frame)) == len(values)
    except InputError as error:
        assert "'a'" in str(error)  # noqa: PT017
