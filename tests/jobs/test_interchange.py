"""A model from a job and one from Python read the same raw values alike, in both interfaces."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest

from dsemiboost import load, suggest_labels
from dsemiboost.files import Source, read_table
from tests.jobs.support import read_predictions, run_successfully
from tests.problems import make_classifier

READING = {"label": "kind", "numbers": "price", "thousands": ",", "missing": "-999"}
TOLERANCE = 1e-4  # float32 products depend on the size of the batch
AMBIGUOUS_ROW = 5  # of 06/01/2024


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, days = np.random.default_rng(0), np.arange(300)
    prices = rng.uniform(100, 3_000, 300)
    rows = pd.DataFrame(
        {
            "day": pd.date_range("2024-01-01", periods=300).strftime("%d/%m/%Y"),
            "price": [f"${price:,.2f}" for price in prices],
            "depth": np.where(days % 7, rng.normal(size=300).round(3), -999),
            "kind": pd.Series(np.where(days + prices / 10 > 300, "a", "b")).where(days % 3 == 0),
        }
    )
    rows.to_csv("rows.csv", index=False)
    return rows


def test_model_of_a_job_reads_a_raw_frame_with_the_options_of_the_job(rows, tmp_path):
    options = "--numbers", "price", "--thousands", ",", "--missing=-999", "--n-rounds", 1
    run_successfully("fit", "rows.csv", "--label", "kind", "--out", "out", "--no-report", *options)
    expected = read_predictions(tmp_path / "out").filter(like="probability").to_numpy()
    load("out").save("copy.zip")
    model, row = load("copy.zip"), rows.iloc[[AMBIGUOUS_ROW]]
    np.testing.assert_allclose(model.predict_proba(rows), expected, atol=TOLERANCE)
    np.testing.assert_allclose(model.predict_proba(row), expected[[AMBIGUOUS_ROW]], atol=TOLERANCE)
    assert model.score_novelty(row) == pytest.approx(model.score_novelty(rows)[AMBIGUOUS_ROW], 1e-4)
    assert model.explain_predictions(row).feature_1.item() in ("day", "price")
    X, parsed = rows.drop(columns="kind"), read_table(Source(path="rows.csv", **READING)).features
    suggested = [suggest_labels(model, each, rows["kind"], 5) for each in (X, parsed.compute())]
    assert suggested[0]["row"].tolist() == suggested[1]["row"].tolist()
    for other in (
        pd.read_csv("rows.csv", dtype=str),
        pd.read_csv("rows.csv", dtype_backend="pyarrow"),
        pl.read_csv("rows.csv"),
        dd.read_csv("rows.csv"),
    ):
        np.testing.assert_allclose(np.asarray(model.predict_proba(other)), expected, atol=TOLERANCE)

    run_successfully("predict", "copy.zip", "rows.csv", "--out", "predicted.csv")
    actual = pd.read_csv("predicted.csv").filter(like="probability")
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE)


def test_model_from_python_reads_a_file_with_the_formats_of_its_frame(rows):
    X = rows.drop(columns="kind")
    model = make_classifier(n_rounds=1, column_types={"price": "number"}).fit(X, rows["kind"])
    model.save("model.zip")
    X.iloc[[AMBIGUOUS_ROW]].to_csv("row.csv", index=False)
    run_successfully("predict", "model.zip", "row.csv", "--out", "predicted.csv")
    actual = pd.read_csv("predicted.csv").filter(like="probability")
    np.testing.assert_allclose(actual, model.predict_proba(X)[[AMBIGUOUS_ROW]], atol=TOLERANCE)


def test_markers_match_padded_strings_and_parsed_dates(rows, tmp_path):
    dates = pd.date_range("2024-01-01", periods=300).strftime("%Y-%m-%d")
    is_known = np.arange(300) % 5 > 0
    sites = np.where(is_known, np.resize(["north", "south"], 300), " unk")
    rows.assign(day=dates.where(is_known, "9999-12-31"), price=sites).to_csv(
        "rows.csv", index=False
    )
    options = "--missing", "9999-12-31", "--missing", "unk", "--n-rounds", 1, "--no-report"
    run_successfully("fit", "rows.csv", "--label", "kind", "--out", "out", *options)
    actual = load("out").predict_proba(pl.read_csv("rows.csv", try_parse_dates=True))
    expected = read_predictions(tmp_path / "out").filter(like="probability")
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE)


def test_column_of_vectors_is_read_by_both_interfaces(rows, tmp_path):
    vectors = np.random.default_rng(0).normal(size=(300, 3)) + (rows[["kind"]] == "a").to_numpy()
    rows = rows[["depth", "kind"]].assign(embedding=list(vectors.astype(np.float32)))
    rows.to_parquet("rows.parquet")
    options = "--label", "kind", "--out", "out", "--n-rounds", 1, "--no-report"
    run_successfully("fit", "rows.parquet", *options)
    expected = read_predictions(tmp_path / "out").filter(like="probability")
    np.testing.assert_allclose(load("out").predict_proba(rows), expected, atol=TOLERANCE)

    model = make_classifier(n_rounds=1).fit(rows.drop(columns="kind"), rows["kind"])
    model.save("model.zip")
    run_successfully("predict", "model.zip", "rows.parquet", "--out", "predicted.csv")
    actual = pd.read_csv("predicted.csv").filter(like="probability")
    np.testing.assert_allclose(actual, model.predict_proba(rows), atol=TOLERANCE)
    run_successfully("suggest", "model.zip", "rows.parquet", "--label", "kind", "--out", "next.csv")
    assert len(pd.read_csv("next.csv")) == 50
