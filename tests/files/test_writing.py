import errno
import os
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import zarr
from python_calamine import CalamineWorkbook
from sklearn.linear_model import LogisticRegression

from dsemiboost import SemiBoostClassifier
from dsemiboost.errors import InputError, StoreError
from dsemiboost.files import Source, fingerprint, read_table, write_predictions, write_rows

ROWS = pd.DataFrame({"id": [f"{i:03}" for i in range(60)], "x": np.tile([-2.0, 2.0], 30)})
ROWS["x"] += np.linspace(0, 1, 60)
KINDS = ["cat", "dog"] * 30


@pytest.fixture(scope="module")
def model():
    model = SemiBoostClassifier(LogisticRegression(), n_rounds=2, random_state=0)
    return model.fit(ROWS[["x"]], pd.Series(KINDS).where(ROWS.index < 10))


@pytest.fixture
def table(write_file, small_partitions):
    return read_table(Source(path=write_file(ROWS.to_csv(index=False)), id="id"))


def read_output(path):
    if path.suffix == ".zarr":
        return pd.DataFrame({name: list(a[:]) for name, a in zarr.open_group(path).arrays()})
    if path.suffix == ".xlsx":
        sheet = CalamineWorkbook.from_path(path).get_sheet_by_index(0, load_merged_cells=False)
        header, *rows = sheet.to_python()
        return pd.DataFrame(rows, columns=header)
    if "jsonl" in path.name:
        return pd.read_json(path, lines=True, dtype={"id": str})
    if "sv" in path.name:
        return pd.read_csv(path, dtype={"id": str}, sep="\t" if "tsv" in path.name else ",")
    return pd.read_parquet(path)


@pytest.mark.parametrize(
    "name",
    ["p.csv", "p.tsv.gz", "p.csv.zip", "p.parquet", "p.zarr", "p.xlsx", "p.jsonl.gz", "directory"],
)
def test_predictions_keep_ids_and_order(name, model, table, tmp_path):
    assert table.features.npartitions > 3
    for _ in range(2):  # The second run replaces the first.
        assert write_predictions(model, table, tmp_path / "out" / name) == 60
    written = read_output(tmp_path / "out" / name)
    assert written["id"].tolist() == ROWS["id"].tolist()
    assert written["prediction"].tolist() == KINDS
    np.testing.assert_allclose(
        written[["probability_cat", "probability_dog"]], model.predict_proba(ROWS[["x"]]), atol=1e-6
    )
    assert [path.name for path in (tmp_path / "out").iterdir()] == [name]


def test_unrelated_files_are_not_replaced(model, table, tmp_path, write_file):
    write_predictions(model, table, tmp_path / "out")
    notes = write_file("mine", "out/notes.txt")
    for out in (tmp_path / "rows.csv", tmp_path / "out", notes):
        with pytest.raises(InputError, match="Specify a"):
            write_predictions(model, table, out)
    assert notes.read_text() == "mine"
    assert (tmp_path / "rows.csv").read_text() == ROWS.to_csv(index=False)


@pytest.mark.parametrize("name", ["p.csv", "directory"])
def test_failure_preserves_the_earlier_output(name, model, table, tmp_path, write_file):
    write_predictions(model, table, tmp_path / "out" / name)
    broken = write_file("x\n" + "1.0\n" * 200 + "oops\n", "broken.csv")
    with pytest.raises(InputError, match="'oops'"):
        write_predictions(
            model, read_table(Source(path=broken), table.schema), tmp_path / "out" / name
        )
    assert len(read_output(tmp_path / "out" / name)) == 60
    assert [path.name for path in (tmp_path / "out").iterdir()] == [name]


def test_unsupported_format_and_conflicting_id_are_rejected(model, table, tmp_path, write_file):
    with pytest.raises(InputError, match="Cannot write the format"):
        write_predictions(model, table, tmp_path / "p.xls")
    clash = Source(path=write_file("probability_cat,x\na,1\n"), id="probability_cat")
    with pytest.raises(InputError, match="cannot be named 'probability_cat'"):
        write_predictions(model, read_table(clash), tmp_path / "p.csv")


def test_csv_output_escapes_formulas(tmp_path):
    path = tmp_path / "next.csv"
    write_rows(pd.DataFrame({"=id": ["007", "=1+1", "@a", "-1", "-a"], "n": -2}), path)
    assert path.read_text().splitlines() == [
        f'"{text}",{number}'
        for text, number in zip(
            ["'=id", "007", "'=1+1", "'@a", "-1", "'-a"], ['"n"', *[-2] * 5], strict=True
        )
    ]


def test_file_with_added_labels_is_not_replaced(tmp_path):
    path, rows = tmp_path / "next.csv", pd.DataFrame({"=row\nid": ["a"]})
    write_rows(rows, path)
    write_rows(rows, path)
    path.write_text("id,label\na,cat\n")
    with pytest.raises(InputError, match="has other columns"):
        write_rows(rows, path)


def test_s3_input_and_output_on_a_cluster(model, s3, bucket, client):
    root, options = f"s3://{bucket}", s3.storage_options
    ROWS[:25].to_csv(f"{root}/in/a.csv", index=False, storage_options=options)
    ROWS[25:].to_parquet(f"{root}/in/b.parquet", storage_options=options)
    source = Source(path=f"{root}/in", id="id", storage_options=options)
    table, before = read_table(source), fingerprint(source)
    for out in (f"{root}/p.parquet", f"{root}/p", f"{root}/p"):
        write_predictions(model, table, out, storage_options=options)
        written = pd.read_parquet(out, storage_options=options | {"use_listings_cache": False})
        assert written["prediction"].tolist() == KINDS
    write_predictions(model, table, f"{root}/p.zarr", storage_options=options)
    group = zarr.open_group(f"{root}/p.zarr", storage_options=options)
    assert group["id"][:].tolist() == ROWS["id"].tolist()
    group["X"] = np.eye(60, 2)
    stored = read_table(Source(path=f"{root}/p.zarr", storage_options=options))
    np.testing.assert_array_equal(stored.features, np.eye(60, 2))
    ROWS[1:25].to_csv(f"{root}/in/a.csv", index=False, storage_options=options)
    assert fingerprint(source) != before
    assert not [key for key in s3.list_keys(bucket) if "partial" in key]


@pytest.mark.parametrize("name", ["p.csv", "directory"])
def test_unwritable_output_is_a_storage_error(name, model, table, tmp_path, monkeypatch):
    def make_directory(path, *args, **kwargs):  # Permission bits do not apply to root.
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)

    monkeypatch.setattr(os, "mkdir", make_directory)
    with pytest.raises(StoreError, match="Read-only file system"):
        write_predictions(model, table, tmp_path / "out" / name)


@pytest.mark.parametrize("module", ["worksheet", "packager"])
def test_full_temporary_directory_is_named_for_a_workbook(module, tmp_path, monkeypatch):
    def create_file(**_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(f"xlsxwriter.{module}.tempfile", SimpleNamespace(mkstemp=create_file))
    with pytest.raises(StoreError, match=r"temporary files in .*No space left.*TMPDIR"):
        write_rows(pd.DataFrame({"a": [1]}), tmp_path / "rows.xlsx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("lengths", [[60], [3, 57], [20, 1, 39]])
def test_split_partitions_keep_their_ids(model, tmp_path, lengths):
    (tmp_path / "rows").mkdir()
    for number, rows in enumerate(np.split(ROWS.index, np.cumsum(lengths)[:-1])):
        ROWS.loc[rows].to_parquet(tmp_path / "rows" / f"{number}.parquet", index=False)
    table = read_table(Source(path=tmp_path / "rows", id="id"))
    write_predictions(model, table, tmp_path / "out")
    written = pd.read_parquet(tmp_path / "out")
    assert written["id"].tolist() == ROWS["id"].tolist()
    np.testing.assert_allclose(written.iloc[:, 2:], model.predict_proba(ROWS[["x"]]))


def test_predictions_distinguish_given_and_inferred_labels(model, write_file, tmp_path):
    path = write_file("x,kind\n-2,dog\n-2,\n2,-1\n0.4,\n0.4,eel\n")
    table = read_table(Source(path=path, label="kind"))
    for _ in range(2):
        write_predictions(model, table, tmp_path / "p.csv", min_confidence=0.8)
    written = pd.read_csv(tmp_path / "p.csv").fillna("")
    assert written["prediction"].tolist() == ["cat", "cat", "dog", "", ""]
    assert written["label"].tolist() == ["dog", "cat", "dog", "", "eel"]
    assert written["label_source"].tolist() == ["given", "inferred", "inferred", "", "given"]


def test_threshold_decides_between_two_classes(model, table, tmp_path):
    threshold = np.median(model.predict_proba(ROWS[["x"]])[1::2, 1])
    write_predictions(model, table, tmp_path / "p.parquet", threshold=threshold)
    assert pd.read_parquet(tmp_path / "p.parquet")["prediction"].tolist().count("dog") == 15


def test_zarr_output_separates_similar_class_names(write_file, tmp_path):
    model = SemiBoostClassifier(LogisticRegression(), n_rounds=1, random_state=0)
    model.fit(ROWS[["x"]], pd.Series(["a/b", "a_b"] * 30).where(ROWS.index < 10))
    write_predictions(model, read_table(Source(path=write_file("x\n-2\n"))), tmp_path / "p.zarr")
    [row] = read_output(tmp_path / "p.zarr").to_dict("records")
    assert row["probability_a%2Fb"] > row["probability_a_b"]


@pytest.mark.parametrize("name", ["next.xlsx", "next.jsonl"])
def test_strings_and_long_ids_round_trip_as_labels(name, tmp_path, write_file, read_frame):
    ids = ["007", "=1+1", "{=A1}", "http://a", "1e5", "é\n_x000D_"]
    frame = pd.DataFrame({"id": ids, "n": 2**60 + 1, "kind": ["=a", "b"] * 3})
    for _ in range(2):
        write_rows(frame, tmp_path / name)
    stored = read_frame(tmp_path / name, id="n", group="n", text="id")
    assert (stored["id"].tolist(), stored["key"][0]) == (ids, str(2**60 + 1))
    rows = write_file(frame[["id", "n"]].to_csv(index=False))
    joined = read_frame(rows, id="id", label="kind", labels=tmp_path / name)
    assert joined["y"].tolist() == frame["kind"].tolist()
    with pytest.raises(InputError, match="has other columns"):
        write_rows(frame[["id", "n"]], tmp_path / name)


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl", "rows.xlsx"])
def test_times_round_trip(name, tmp_path, read_frame):
    frame = pd.DataFrame({"a": pd.to_timedelta(["9.5h", None, "-50h"]).as_unit("us"), "b": 1.5})
    write_rows(frame, tmp_path / name)
    pd.testing.assert_frame_equal(read_frame(tmp_path / name), frame)


def test_predictions_carry_novelty_and_explanations(model, write_file, tmp_path):
    table = read_table(Source(path=write_file(ROWS[:6].to_csv(index=False)), id="id"))
    for _ in range(2):
        write_predictions(model, table, tmp_path / "p.parquet", novelty=True, explanations=True)
    written, X = pd.read_parquet(tmp_path / "p.parquet"), ROWS[["x"]][:6]
    np.testing.assert_allclose(written["novelty"], model.score_novelty(X), atol=1e-6)
    expected = model.explain_predictions(X)
    pd.testing.assert_frame_equal(written[expected.columns], expected)
