import gzip
import tempfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from zipfile import ZipFile

import pandas as pd
import pytest
import zarr
from deltalake import DeltaTable, write_deltalake

from dsemiboost.errors import InputError, StoreError
from dsemiboost.files import Source, fingerprint, read_table


def test_directories_and_globs_are_read_in_natural_order(write_file, read_frame, tmp_path):
    for number in (10, 2, 1):
        write_file(f"a,b\n{number},0\n", f"day/part{number}.csv")
    write_file("not a table", "day/_SUCCESS")
    assert read_frame(tmp_path / "day")["a"].tolist() == [1, 2, 10]
    assert read_frame(f"{tmp_path}/day/part1*")["a"].tolist() == [1, 10]
    with pytest.raises(InputError, match="no such file or directory"):
        read_frame(tmp_path / "night")


def test_directory_includes_compressed_tables(write_file, read_frame, tmp_path):
    write_file(gzip.compress(b"a\n1\n"), "1.CSV.GZ")
    pd.DataFrame({"a": [2]}).to_parquet(tmp_path / "2.parquet.gzip", compression="gzip")
    write_file(gzip.compress(b"{}"), "manifest.json.gz")
    assert read_frame(tmp_path)["a"].tolist() == [1, 2]
    write_file("damaged", "3.csv.zst")
    with pytest.raises(InputError, match=r"3\.csv\.zst"):
        read_frame(tmp_path)


def test_zip_archive_must_contain_one_file(tmp_path, read_frame):
    path = tmp_path / "rows.zip"
    with ZipFile(path, "w") as archive:
        archive.mkdir("export")
        archive.writestr("__MACOSX/export/._a.csv", "icon")
        archive.writestr("export/a.csv", "a\n1\n")
    assert read_frame(path)["a"].tolist() == [1]
    with ZipFile(path, "a") as archive:
        archive.writestr("export/b.csv", "a\n2\n")
    with pytest.raises(InputError, match="holds 2 files"):
        read_frame(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("part-00001", "a\n2\n", "part-00001 has no known extension.*`format`"),
        ("empty.parquet", "", r"Cannot read .*empty\.parquet"),
        ("b.arff", "@relation r\n", r"b\.arff.*readable formats"),
        ("new\nline\x1b.csv", "b\n2\n", r"new\\nline\\x1b\.csv"),
    ],
)
def test_directory_entry_that_cannot_be_read_is_named(
    name, content, message, write_file, read_frame, tmp_path
):
    write_file("a\n1\n", "0.csv")
    write_file(content, name)
    with pytest.raises(InputError, match=message):
        read_frame(tmp_path)


@pytest.mark.parametrize("name", ["rows.arff", "rows.svm", "rows.txt", "rows"])
def test_unknown_format_error_lists_the_readable_formats(name, write_file, read_frame):
    with pytest.raises(InputError, match="readable formats are CSV, Parquet"):
        read_frame(write_file("1 1:0.5 3:2\n-1 2:0.1\n", name), label="y")


def test_every_file_is_read_or_reported(write_file, tmp_path, caplog):
    write_file("a\n1\n", "data/1.csv")
    write_file('{"a": 2}\n', "data/2.jsonl")
    (tmp_path / "data/3").symlink_to(write_file("a\n3\n", "elsewhere/rows.csv").parent)
    excluded = [
        write_file(c, f"data/{n}")
        for c, n in [("x", "a.md"), ("", "4.csv"), ("a", "5.csv"), ("a\n9", "_6.csv")]
    ]
    table = read_table(Source(path=tmp_path / "data"))
    assert table.features["a"].compute().tolist() == [1, 2, 3]
    assert set(table.summary["excluded_files"]) == set(map(str, excluded))
    assert "a.md" in caplog.text


@pytest.mark.parametrize("pattern", ["", "/**", "/**/*.csv", "/*"])
def test_own_output_is_not_read_as_data(pattern, write_file, read_frame, tmp_path):
    write_file("a\n1\n", "rows.csv")
    write_file('{"format": 1}', "out/dsemiboost-output.json")
    write_file("prediction\ncat\n", "out/runs/1/predictions.csv")
    write_file("{}", "predicted/_dsemiboost.json")
    write_file("prediction\ncat\n", "predicted/part-000000.csv")
    zarr.create_group(tmp_path / "store", attributes={"dsemiboost": {"kind": "store"}})
    assert read_frame(f"{tmp_path}{pattern}")["a"].tolist() == [1]


def test_output_directory_may_hold_the_data(write_file, read_frame, tmp_path):
    write_file("a\n1\n", "rows.csv")
    write_file('{"format": 1}', "dsemiboost-output.json")
    write_file("{}", "current.json")
    write_file("prediction\ncat\n", "runs/1/predictions.csv")
    assert read_frame(tmp_path)["a"].tolist() == [1]


def test_partition_columns_do_not_depend_on_how_files_are_listed(write_file, read_frame, tmp_path):
    paths = [write_file("a\n1\n", f"run=1/d/site={site}/rows.csv") for site in "ns"]
    root = tmp_path / "run=1/d"
    for path in (root, f"{root}/*/*.csv", f"{root}/**", paths):
        assert read_frame(path).to_dict("list") == {"a": [1, 1], "site": ["n", "s"]}


def test_partition_date_is_a_feature_only_on_request(write_file, read_frame, tmp_path):
    for day in (5, 6):
        write_file("a\n1\n", f"date=2027-01-0{day}/rows.csv")
    table = read_table(Source(path=tmp_path))
    assert (list(table.features), list(table.summary["excluded_columns"])) == (["a"], ["date"])
    assert read_frame(tmp_path, partition_columns="date")["date"].dt.day.tolist() == [5, 6]


def test_delta_log_selects_the_files(tmp_path, read_frame):
    rows = pd.DataFrame({"a": [1, 2, 3], "site": ["n w/%", "s", "s"]})
    write_deltalake(tmp_path, rows, partition_by=["site"])
    before = fingerprint(Source(path=tmp_path))
    DeltaTable(tmp_path).delete("a = 2")
    assert sorted(read_frame(tmp_path).to_numpy().tolist()) == [[1, "n w/%"], [3, "s"]]
    assert fingerprint(Source(path=tmp_path)) != before
    for part in ("*/*.parquet", "site=s", f"site=s/{next((tmp_path / 'site=s').iterdir()).name}"):
        with pytest.raises(InputError, match="is a Delta table"):
            read_frame(f"{tmp_path}/{part}")


def test_delta_table_on_s3(s3, bucket, tmp_path, read_frame):
    for value in (1, 2):
        write_deltalake(tmp_path, pd.DataFrame({"a": [value]}), mode="overwrite")
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        s3.client.upload_file(path, bucket, f"t/{path.relative_to(tmp_path)}")
    assert read_frame(f"s3://{bucket}/t", storage_options=s3.storage_options)["a"].tolist() == [2]


def test_existing_paths_are_literal(write_file, read_frame, tmp_path):
    write_file("a,b\n1,0\n", "p1.csv")
    write_file("a,b\n3,0\n", "d[1]/part.csv")
    assert read_frame(write_file("a,b\n2,0\n", "p[1].csv"))["a"].tolist() == [2]
    assert read_frame(f"{tmp_path}/d[1]/*.csv")["a"].tolist() == [3]


def test_s3_paths_are_literal_and_listings_are_current(s3, bucket, read_frame):
    s3.client.put_object(Bucket=bucket, Key="day/", Body=b"")
    with pytest.raises(InputError, match="it contains no table"):
        read_frame(f"s3://{bucket}/day/")
    for value, name in enumerate(["p1.csv", "p[1].csv"]):
        s3.client.put_object(Bucket=bucket, Key=f"day/{name}", Body=f"a,b\n{value},0\n".encode())
        assert len(read_frame(f"s3://{bucket}/day")) == value + 1
    assert read_frame(f"s3://{bucket}/day/p[1].csv")["a"].tolist() == [1]
    with (
        s3.inject_fault("ExpiredToken", lambda request: "Range" in request.headers),
        pytest.raises(StoreError, match="ExpiredToken"),
    ):
        read_frame(f"s3://{bucket}/day/p1.csv")


@contextmanager
def serve_csv(status, send_length):
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            if send_length:
                self.send_header("Content-Length", "8")
            self.end_headers()

        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(b"a,b\n1,2\n")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/rows.csv"
        finally:
            server.shutdown()


def test_http_errors_name_their_cause(read_frame):
    with serve_csv(200, send_length=True) as url:
        assert read_frame(url).to_numpy().tolist() == [[1, 2]]
    with serve_csv(200, send_length=False) as url, pytest.raises(InputError, match="Length"):
        read_frame(url)
    with serve_csv(503, send_length=True) as url, pytest.raises(StoreError, match="503"):
        read_frame(url)


def test_reading_needs_no_temporary_directory(write_file, read_frame, monkeypatch):
    path = write_file("a;b\n1;2\n")
    monkeypatch.setattr(tempfile, "tempdir", str(path))
    assert read_frame(path).to_numpy().tolist() == [[1, 2]]


def test_directory_includes_json_lines_and_excludes_predictions(write_file, read_frame, tmp_path):
    write_file("a\n1\n", "a.csv")
    write_file('{"a": 2}\n{"a": 3}\n', "b.json")
    write_file('{"rows": 3}\n', "c.json")
    write_file("prediction,probability_p,probability_q\np,0.9,0.1\n", "d.csv")
    assert read_frame(tmp_path)["a"].tolist() == [1, 2, 3]
