import os
import subprocess
import sys
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from pandas.testing import assert_frame_equal

from dsemiboost.errors import InputError
from dsemiboost.files import Source, fingerprint, read_table, survey


def test_source_import_does_not_import_numpy():
    code = "import sys; from dsemiboost.files import Source; assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_labeled_and_unlabeled_rows_in_separate_files(write_file, read_frame, tmp_path):
    pd.DataFrame({"b": [30], "a": [3]}).to_parquet(tmp_path / "rest.parquet")
    frame = read_frame([tmp_path / "rest.parquet", write_file("a,b,kind\n1,10,4\n")], label="kind")
    expected = {"b": [30.0, 10.0], "a": [3.0, 1.0], "y": pd.array([None, 4], "Int64")}
    assert_frame_equal(frame, pd.DataFrame(expected))


def test_labels_file_is_joined_by_id_and_overrides(write_file, read_frame, caplog):
    rows = write_file("id,a,kind\n007,1,cat\n7,2,cat\n=x,3,\n9,4,\n")
    labels = write_file("id;kind\n7;dog\n7;dog\n'=x;eel\n007;\n55;cat\n", "labels.csv")
    frame = read_frame(rows, id="id", labels=labels)
    assert frame["y"].fillna("").tolist() == ["cat", "dog", "eel", ""]
    assert "such as '55'" in caplog.text


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ("id,kind\n007,p\n007,q\n", {"id": "id"}, "different labels"),
        ("id,kind\n7,p\n", {"id": "id"}, "not in the data"),
        ("id,kind\n007,p\n", {}, "Set `id`"),
        ("id,kind\n007,p\n8,p\n9,p\n", {"id": "id"}, "2 of the 3 ids"),
        ("id,kind\n007,p\n,q\n", {"id": "id"}, "a label but no id"),
    ],
)
def test_labels_file_that_cannot_be_joined(labels, options, message, write_file, read_frame):
    with pytest.raises(InputError, match=message):
        read_frame(write_file("id,a\n007,1\n"), labels=write_file(labels, "labels.csv"), **options)


@pytest.mark.parametrize("row_group_size", [10, 50])
def test_parquet_with_vectors(row_group_size, tmp_path, read_frame, small_partitions):
    vectors = np.arange(150, dtype="float32").reshape(50, 3)
    stored = pd.DataFrame(
        {
            "id": np.arange(50) + 2**60,
            "embedding": [None, *vectors[1:]],
            "color": pd.Categorical(["red", "blue"] * 25),
            "at": pd.date_range("2024-01-01 01:00", periods=50, tz="Europe/Oslo"),
            "kind": [np.nan, 3.0] * 25,
        },
        index=np.arange(50) ** 2,
    )
    stored.to_parquet(tmp_path / "rows.parquet", row_group_size=row_group_size)
    assert read_table(Source(path=tmp_path)).features.npartitions > 1
    frame = read_frame(tmp_path, id="id", label="kind")
    vectors[0] = np.nan
    np.testing.assert_array_equal(frame.iloc[:, :3], vectors, strict=True)
    assert frame.columns[2:].tolist() == ["embedding_2", "color", "at", "y", "key"]
    assert frame.iloc[1, 3:].tolist() == ["blue", pd.Timestamp("2024-01-02"), 3, 2**60 + 1]
    assert (frame["y"].dtype, frame["y"].isna().sum()) == ("Int64", 25)


@pytest.mark.parametrize("values", [[[1.0, 2.0], [1.0]], [["a"], ["b"]], [{"a": 1}, {"a": 2}]])
def test_parquet_columns_that_cannot_be_features(values, tmp_path, read_frame):
    pd.DataFrame({"a": [1, 2], "odd": values}).to_parquet(tmp_path / "rows.parquet")
    with pytest.raises(InputError, match=r"'odd'.*`ignore`"):
        read_frame(tmp_path)
    assert read_frame(tmp_path, ignore="odd").columns.tolist() == ["a"]


def test_numbers_stored_as_strings_are_parsed(tmp_path, read_frame):
    pd.DataFrame({"a": ["1.5", "2"]}).to_parquet(tmp_path / "rows.parquet")
    assert read_frame(tmp_path)["a"].tolist() == [1.5, 2]
    assert read_frame(tmp_path, text="a")["a"].tolist() == ["1.5", "2"]


@pytest.mark.parametrize(
    ("stored", "ids"),
    [
        (pa.array([" a", "e\u0301"]), [" a", "e\u0301"]),
        (pa.array([1.0, 12345678901234.0]), ["1", "12345678901234"]),
        (
            pa.array([UUID(int=i).bytes for i in (1, 2)], pa.uuid()),
            [str(UUID(int=i)) for i in (1, 2)],
        ),
    ],
)
def test_stored_ids_are_preserved_and_joined(stored, ids, tmp_path, write_file, read_frame):
    pq.write_table(pa.table({"id": stored, "a": [1, 2]}), tmp_path / "rows.parquet")
    frame = read_frame(
        tmp_path / "rows.parquet", id="id", labels=write_file(f"id,y\n{ids[1]},'-ve\n")
    )
    assert frame["key"].tolist() == ids
    assert frame["y"][1] == "-ve"


def test_parquet_columns_are_parsed_like_csv(tmp_path, read_frame):
    stored = {"__a": np.float32([-99.9]), "big": [2**60], "seen": ["2024-01-31"]}
    pd.DataFrame(stored).to_parquet(tmp_path / "rows.parquet")
    expected = {"__a": np.float32([np.nan]), "big": [2.0**60], "seen": [pd.Timestamp("2024-01-31")]}
    assert_frame_equal(read_frame(tmp_path, missing="-99.9"), pd.DataFrame(expected))


@pytest.mark.parametrize(
    ("trained", "later"), [("2024-01-31", 45322), ("true", 0.5), ("09:30", 930)]
)
def test_stored_numbers_are_not_cast_to_another_kind(
    trained, later, tmp_path, write_file, read_frame
):
    schema = read_table(Source(path=write_file(f"a,y\n{trained},p\n"), label="y")).schema
    pd.DataFrame({"a": [later]}).to_parquet(tmp_path / "new.parquet")
    with pytest.raises(InputError, match=f"holds '{later}'"):
        read_frame(tmp_path / "new.parquet", schema)


def test_duplicate_parquet_column_names_are_rejected(tmp_path, read_frame):
    pq.write_table(pa.table([[1], [2]], names=["a", "a"]), tmp_path / "rows.parquet")
    with pytest.raises(InputError, match="more than one column named 'a'"):
        read_frame(tmp_path)


def test_invalid_utf8_in_parquet_names_the_file(tmp_path, read_frame):
    strings = pa.array([b"\xff"]).view(pa.string())
    pq.write_table(pa.table({"a": strings}), tmp_path / "rows.parquet")
    with pytest.raises(InputError, match=r"rows\.parquet.*UTF8"):
        read_frame(tmp_path)


def test_partition_directories_are_columns(tmp_path, read_frame):
    stored = pd.DataFrame({"a": [1, 2, 3], "year": [2023, 2024, 2024], "kind": ["p", "q", None]})
    stored.to_parquet(tmp_path, partition_cols=["year", "kind"])
    frame = read_frame(tmp_path, label="kind").sort_values("a").fillna("")
    assert frame.to_numpy().tolist() == [[1, 2023, "p"], [2, 2024, "q"], [3, 2024, ""]]


def test_zarr_group(tmp_path, small_partitions):
    X, group = np.arange(120.0).reshape(40, 3), zarr.create_group(tmp_path / "rows")
    group.create_array("X", data=X, chunks=(8, 2))
    group.create_array("kind", data=np.arange(40) % 3 - 1)
    group.create_array("id", shape=(40,), dtype=str)[:] = [f"{i:03}" for i in range(40)]
    table = read_table(Source(path=tmp_path / "rows", label="kind", id="id"))
    assert table.features.numblocks == (table.labels.npartitions, 1) == (5, 1)
    np.testing.assert_array_equal(table.features, X)
    assert table.labels.compute().tolist()[:4] == [-1, 0, 1, -1]
    assert table.ids.compute().iloc[7] == "007"


def test_fingerprint_depends_only_on_content_and_options(write_file):
    path = write_file("a,b\n1,2\n")
    before, times = fingerprint(Source(path=path)), path.stat()
    assert fingerprint(Source(path=write_file("a,b\n1,2\n", "copy.csv"))) == before
    assert fingerprint(Source(path=path, ignore="a")) != before
    write_file("a,b\n1,3\n")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert fingerprint(Source(path=path)) != before


def test_fingerprint_of_zarr(tmp_path):
    array = zarr.create_array(tmp_path / "rows.zarr", data=np.ones((4, 2)), chunks=(2, 2))
    before = fingerprint(Source(path=tmp_path / "rows.zarr"))
    array[3, 1] = 2
    assert fingerprint(Source(path=tmp_path / "rows.zarr")) != before


def test_later_labels_file_corrects_an_earlier_one(write_file, tmp_path):
    rows = write_file("id,a,kind\n1,1,cat\n2,2,\n3,3,\n4,4,\n")
    write_file("id,kind\n2,cat\n3,cat\n4,dog\n9,dog\n", "labels/9.csv")
    write_file("id,kind\n1,dog\n2,dog\n3,\n4,dog\n", "labels/10.csv")
    table = read_table(Source(path=rows, id="id", labels=tmp_path / "labels"))
    assert table.labels.compute().tolist() == ["dog", "dog", "cat", "dog"]
    assert (table.summary["corrected_labels"], table.summary["unmatched_labels"]) == (2, 1)


def test_overlapping_files_raise_unless_the_id_is_a_group(
    write_file, read_frame, small_partitions, monkeypatch
):
    monkeypatch.setattr(survey, "MAX_CHECKED_IDS", 16)
    content = "id,a,y\n" + "".join(f"{i},1,p\n" for i in range(60))
    copies = [write_file(content, name) for name in ("a.csv", "b.csv")]
    with pytest.raises(InputError, match=r"occurs 2 times in column 'id'.*group='id'"):
        read_frame(copies, id="id", label="y")
    table = read_table(Source(path=copies, id="id", group="id"))
    assert table.groups.compute().tolist() == [str(i) for i in range(60)] * 2


def test_one_repeated_id_raises_unless_every_row_is_labeled(write_file, read_frame):
    content = "id,a,y\n0,1,p\n" + "".join(f"{i},1,p\n" for i in range(30))
    path = write_file(content)
    assert len(read_frame(path, id="id", label="y")) == 31
    with pytest.raises(InputError, match="'0' has a label in `labels` and occurs in 2 rows"):
        read_frame(path, id="id", label="y", labels=write_file("id,y\n0,p\n", "labels.csv"))
    for unlabeled in ("", "-1"):
        with pytest.raises(InputError, match="'0' occurs 2 times"):
            read_frame(write_file(f"{content}99,1,{unlabeled}\n"), id="id", label="y")


def test_one_id_in_two_files_raises(write_file):
    paths = [
        write_file("id,a\n" + "".join(f"{i},1\n" for i in range(start, start + 30)), f"{start}.csv")
        for start in (0, 29)
    ]
    with pytest.raises(InputError, match=r"'29' occurs 2 times.*files overlap"):
        read_table(Source(path=paths, id="id"))


def test_column_that_differs_from_the_label_in_case_is_ambiguous(write_file, read_frame):
    path = write_file("a,Kind,kind\n1,cat,p\n")
    with pytest.raises(InputError, match=r"'Kind' and 'kind'.*`ignore`"):
        read_frame(path, label="kind")
    assert read_frame(path, label="kind", ignore="Kind").to_numpy().tolist() == [[1, "p"]]


def test_added_column_is_excluded_and_removed_column_is_an_error(write_file, tmp_path):
    write_file("a,b\n1,2\n", "1.csv")
    write_file("c,b,a\n9,4,3\n", "2.csv")
    table = read_table(Source(path=tmp_path))
    assert table.features.compute().to_numpy().tolist() == [[1, 2], [3, 4]]
    assert "2.csv has it" in table.summary["excluded_columns"]["c"]
    write_file("a,c\n5,6\n", "3.csv")
    with pytest.raises(InputError, match=r"3\.csv has no column 'b'"):
        read_table(Source(path=tmp_path))


def test_feature_names_select_columns_without_a_schema(write_file):
    table = read_table(Source(path=write_file("B,other,a\n1,x,2\n")), feature_names=["a", "b"])
    assert table.features.compute().to_dict("list") == {"a": [2], "b": [1]}


def test_small_files_share_a_partition(write_file, tmp_path):
    for index in range(20):
        write_file(f"a,b\n{index},x\n", f"{index}.csv")
    features = read_table(Source(path=tmp_path)).features
    assert (features.npartitions, features["a"].compute().tolist()) == (1, list(range(20)))


def test_missing_zarr_chunk_is_ambiguous(tmp_path):
    path = tmp_path / "rows.zarr"
    zarr.create_array(path, data=np.ones((4, 2)), chunks=(2, 2))
    (path / "c/1/0").unlink()
    with pytest.raises(InputError, match=r"'c/1/0'.*fill_missing_chunks=True"):
        read_table(Source(path=path)).features.compute()
    assert read_table(Source(path=path, fill_missing_chunks=True)).features.sum().compute() == 4


def test_zarr_scale_and_fill_attributes_are_applied(tmp_path):
    attributes = {"scale_factor": 0.5, "add_offset": 10, "_FillValue": -1}
    zarr.create_array(tmp_path / "a.zarr", data=np.int16([[2, -1, 99]]), attributes=attributes)
    features = read_table(Source(path=tmp_path / "a.zarr", missing="99")).features
    np.testing.assert_array_equal(features, [[11, np.nan, np.nan]], strict=True)


WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "tsv.gz": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "jsonl": lambda frame, path: frame.to_json(
        path, orient="records", lines=True, date_format="iso"
    ),
}


@pytest.mark.parametrize("seed", range(len(WRITERS)))
def test_table_is_invariant_to_row_order_column_order_split_and_format(seed, tmp_path, read_frame):
    rng = np.random.default_rng(seed)
    values = {
        "mass": rng.normal(size=40).round(6),
        "town": rng.choice(["Oslo", "São Paulo", 'a, "b"'], 40),
        "seen": pd.to_datetime(rng.integers(10**9, 2 * 10**9, 40), unit="s").as_unit("us"),
        "tame": pd.array(rng.random(40) < 0.5, "boolean"),
        "y": pd.array(rng.integers(3, size=40), "Int64"),
    }
    expected = pd.DataFrame(values).mask(rng.random((40, 5)) < 0.2)
    expected["key"] = [f"{i:03}" for i in range(40)]
    shuffled = rng.permutation(40)
    extensions = np.roll(list(WRITERS), seed)[: 1 + seed]
    for index, rows in enumerate(np.array_split(shuffled, len(extensions))):
        part = expected.loc[rows, rng.permutation(expected.columns)]
        WRITERS[extensions[index]](part, tmp_path / f"{index}.{extensions[index]}")
    frame = read_frame(tmp_path, label="y", id="key")
    assert_frame_equal(frame, expected.loc[shuffled].reset_index(drop=True), check_like=True)
