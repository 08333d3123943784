"""Values whose spelling or metadata decides what they mean."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr

from dsemiboost.data.encoder import Encoder
from dsemiboost.data.validation import validate_data
from dsemiboost.errors import InputError
from dsemiboost.files import Source, read_table
from tests.problems import make_classifier, make_problem

X, y, truth = make_problem(300, per_class=15)
NAMES = np.array(["spam", "ham", "eggs"], dtype=object)
DATES = pd.Series(pd.date_range("2023-01-01", periods=300, freq="25h"))
AMOUNTS = 97.25 * np.arange(1, 301)


def get_range(values, **options):
    [column] = validate_data(pd.DataFrame({"v": values}), y, **options)["columns"]
    return column["minimum"], column["maximum"]


@pytest.mark.parametrize(
    "date_format",
    [
        "%a, %d %b %Y %H:%M:%S GMT",
        "%A, %B %d, %Y",
        "%b %d %Y",
        "%d%b%Y",
        "%Y年%m月%d日",
        "%Y%m%dT%H%M%SZ",
        "%Y-%m-%d %H:%M:%S,000",
    ],
)
def test_date_spelling_gives_the_same_days(date_format):
    assert get_range(DATES.dt.strftime(date_format)) == pytest.approx(get_range(DATES), abs=0.99)


@pytest.mark.parametrize("marks", [",.", ".,"])
def test_declared_number_may_have_grouped_digits(marks):
    values = [f"${amount:,.2f}".translate(str.maketrans(",.", marks)) for amount in AMOUNTS]
    assert get_range(values, column_types={"v": "number"}) == (AMOUNTS[0], AMOUNTS[-1])


def test_comma_that_may_mark_thousands_or_decimals_raises():
    with pytest.raises(InputError, match="could mark decimals or thousands"):
        get_range([f"{1000 + row:,}" for row in range(300)], column_types={"v": "number"})


def test_multiplier_beside_bare_numbers_raises():
    with pytest.raises(InputError, match="several units"):
        get_range([f"{a / 1000:.1f}k" if a > 1000 else f"{a:.0f}" for a in AMOUNTS])


def test_dot_beside_bare_hundreds_in_a_file_raises(tmp_path):
    (path := tmp_path / "rows.tsv").write_text("a\tb\n993\t1\n1.028\t2\n")
    with pytest.raises(InputError, match="decimal or a number in the thousands"):
        read_table(Source(path=path))
    assert read_table(Source(path=path, thousands=".")).features["a"].max().compute() == 1028


def test_indian_digit_groups_are_read(tmp_path):
    (path := tmp_path / "rows.tsv").write_text("a\tb\n1,23,456\t1\n")
    source = Source(path=path, separator="tab", thousands=",")
    assert read_table(source).features["a"].max().compute() == 123_456


def test_time_zone_that_is_added_or_dropped_raises():
    naive = DATES.to_frame("day")
    local, utc = (DATES.dt.tz_localize(zone).to_frame("day") for zone in ("Asia/Tokyo", "UTC"))
    for trained, given in [(local, naive), (naive, local)]:
        with pytest.raises(InputError, match="'day' has the time zone"):
            Encoder.fit(trained).transform(given)
    encoder = Encoder.fit(naive)
    np.testing.assert_array_equal(encoder.transform(utc), encoder.transform(naive))


def test_case_that_differs_only_between_labeled_and_unlabeled_rows_raises():
    grades = np.array([*"ABCabc"])
    with pytest.raises(InputError, match="one case in the labeled rows"):
        validate_data(pd.DataFrame({"v": grades[truth + 3 * (y < 0)]}), y)
    [column] = validate_data(pd.DataFrame({"v": np.tile(grades, 50)}), y)["columns"]
    assert column["distinct"] == 6


def test_numeric_strings_in_place_of_levels_raise():
    encoder = Encoder.fit(pd.DataFrame({"meal": NAMES[truth]}))
    with pytest.raises(InputError, match=r"'meal' holds numbers such as .* such as 'eggs'"):
        encoder.transform(pd.DataFrame({"meal": truth.astype(str)}))
    assert not encoder.transform(pd.DataFrame({"meal": ["7"]})).any()


@pytest.mark.parametrize(
    "convert", [np.array, pd.Categorical, lambda v: pd.Categorical(map(str, v))]
)
def test_linear_learner_gets_numeric_codes_as_a_category(convert):
    frame = pd.DataFrame({"zip": convert(truth + 3 * (np.arange(300) % 2))})
    model = make_classifier(n_rounds=1, column_types={"zip": "category"}).fit(frame, y)
    assert model.score(frame, truth) == 1


def test_frame_for_a_model_of_an_array_warns():
    with pytest.warns(UserWarning, match="fitted without feature names"):
        make_classifier(n_rounds=1).fit(X, y).predict(pd.DataFrame(X, columns=[*"abcd"]))


@pytest.mark.parametrize("fault", ["lacks 1 of its 3 chunks", "attribute missing_value"])
def test_zarr_array_that_would_be_misread_raises(fault, tmp_path):
    array = zarr.create_array(tmp_path / "X", data=X, chunks=(100, 4))
    if "chunks" in fault:
        (tmp_path / "X/c/1/0").unlink()
    else:
        array.attrs["missing_value"] = -9999
    with pytest.raises(InputError, match=fault):
        validate_data(array, y)
    labels = zarr.create_array(tmp_path / "y", data=y, chunks=(100,), fill_value=-1)
    assert labels.nchunks_initialized == 1
    assert validate_data(da.from_zarr(array), labels)["labeled_rows"] == 45
