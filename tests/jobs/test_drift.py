import numpy as np
import pandas as pd
import pytest

from dsemiboost.data.validation import validate_data
from dsemiboost.jobs.drift import find_table_drift


def make_rows(row_count, seed, day=20):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "centered": rng.normal(size=row_count),
            "price": rng.normal(50, 10, row_count),
            "skewed": rng.lognormal(0, 1.5, row_count),
            "sparse": rng.random(row_count) * (rng.random(row_count) < 0.05),
            "optional": np.where(rng.random(row_count) < 0.3, np.nan, rng.random(row_count)),
            "day": rng.integers(max(day - 8, 1), day + 1, row_count),
            "is_weekday": (rng.random(row_count) < 0.7) * int(day > 1),
            "site": rng.choice(["north", "south"], row_count),
            "label": np.where(rng.random(row_count) < 0.1, rng.choice(["a", "b"], row_count), None),
        }
    )


def compute_statistics(*frames):
    rows = pd.concat(frames, ignore_index=True)
    return validate_data(rows.drop(columns="label"), rows["label"])


OLD_ROWS = make_rows(3000, seed=0)


@pytest.fixture(scope="module")
def old():
    return compute_statistics(OLD_ROWS)


@pytest.mark.parametrize("row_count", [12, 60, 3000])
def test_growth_sliding_window_and_resampling_pass(old, row_count):
    for seed in range(1, 4):
        added = make_rows(row_count, seed, day=1)  # a Sunday that starts a month
        assert find_table_drift(old, compute_statistics(OLD_ROWS, added)) == []
        window = OLD_ROWS[min(row_count, 1000) :]
        assert find_table_drift(old, compute_statistics(window, added)) == []
        assert find_table_drift(old, compute_statistics(make_rows(3000 + row_count, seed))) == []


@pytest.mark.parametrize(
    ("column", "factor"),
    [(column, factor) for column in ("centered", "price", "skewed") for factor in (100, 0.005, 0)]
    + [("price", np.nan), ("price", 10), ("price", -1), ("skewed", -1)],
)
def test_change_in_two_percent_of_appended_rows_names_the_column(old, column, factor):
    added = make_rows(60, seed=1)
    added[column] *= factor
    [problem] = find_table_drift(old, compute_statistics(OLD_ROWS, added))
    assert problem.startswith(f"column {column!r}")


def test_unit_change_is_found_in_wide_table():
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 300)))
    old = validate_data(rows)
    rows[299] *= 100
    [problem] = find_table_drift(old, validate_data(rows))
    assert problem.startswith("column '299'")


def test_unit_change_is_found_in_sliding_window(old):
    added = make_rows(60, seed=1).assign(price=lambda rows: rows["price"] * 100)
    [problem] = find_table_drift(old, compute_statistics(OLD_ROWS[60:], added))
    assert problem.startswith("column 'price' has 60 values that are roughly")


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (OLD_ROWS[:300], "the rows fell from 3,000 to 300"),
        (OLD_ROWS.replace({"label": {"b": "c"}}), "class 'b' had"),
        (OLD_ROWS.assign(price=0.0), "column 'price' is now constant"),
        (OLD_ROWS.assign(price=np.nan), "column 'price' is now empty"),
        (OLD_ROWS.drop(columns="price"), "column 'price' is missing"),
        (OLD_ROWS.assign(price=OLD_ROWS["price"] - 150), "column 'price' has the median"),
        (OLD_ROWS.assign(price=OLD_ROWS["site"]), "changed from number to category"),
        (OLD_ROWS.assign(site=OLD_ROWS["site"].str[0]), "earlier categories in only 0%"),
    ],
)
def test_broken_table_is_described(old, rows, expected):
    assert expected in find_table_drift(old, compute_statistics(rows))[0]


def test_recoded_category_in_appended_rows_is_named_and_one_new_level_passes(old):
    added = make_rows(200, seed=1)
    recoded = added.replace({"site": {"north": "N", "south": "S"}})
    [problem] = find_table_drift(old, compute_statistics(OLD_ROWS, recoded))
    assert problem.startswith("column 'site' has new categories")
    assert find_table_drift(old, compute_statistics(OLD_ROWS, added.assign(site="east"))) == []


@pytest.mark.parametrize("sign", [1, -1])
def test_sign_change_is_named_and_zero_crossing_passes(sign):
    rates = sign * np.random.default_rng(0).normal(6, 2, 3000).clip(0.2)
    rows, added = OLD_ROWS.assign(rate=rates), make_rows(200, seed=1)
    old, crossed = compute_statistics(rows), added.assign(rate=rates[:200] - 9 * sign)
    assert find_table_drift(old, compute_statistics(rows, crossed)) == []
    [problem] = find_table_drift(old, compute_statistics(rows, added.assign(rate=-rates[:200])))
    assert problem.startswith(f"column 'rate' is {'negative' if sign > 0 else 'positive'} in most")


@pytest.mark.parametrize(
    "corrupt",
    [lambda text: text[:3], lambda text: text.encode().hex(), lambda _: "[object Object]"],
)
def test_corrupt_text_in_appended_rows_is_named(corrupt):
    rng, words = np.random.default_rng(0), ["my", "card", "was", "not", "sent", "why", "late"]
    lengths = 2 + rng.poisson(5, 3060)
    notes = pd.Series([" ".join(rng.choice(words, length)) for length in lengths])
    rows, added = OLD_ROWS.assign(note=notes[:3000]), make_rows(60, seed=1)
    old, texts = compute_statistics(rows), notes[3000:].reset_index(drop=True)
    assert find_table_drift(old, compute_statistics(rows, added.assign(note=texts))) == []
    problems = find_table_drift(
        old, compute_statistics(rows, added.assign(note=texts.map(corrupt)))
    )
    assert problems == ["column 'note' has at most two words in most of the new rows"]


def test_zero_in_place_of_an_age_is_named():
    rows = OLD_ROWS.assign(age=18 + np.arange(3000) % 70)
    new = compute_statistics(rows, make_rows(60, seed=1).assign(age=0))
    expected = ["column 'age' is zero in most of the new rows"]
    assert find_table_drift(compute_statistics(rows), new) == expected
