import errno
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import numpy as np
import pytest
import zarr

from dsemiboost.errors import InputError, StoreError
from dsemiboost.storage import Location, StorageIOError
from dsemiboost.storage.markers import claim_directory, write_directory_format
from dsemiboost.storage.zarr_store import open_zarr_store

OPERATIONS = {
    "exists": Location.exists,
    "is_directory": Location.is_directory,
    "list_children": Location.list_children,
    "list_files": Location.list_files,
    "read_bytes": Location.read_bytes,
    "glob": lambda location: (location / "*").glob(),
    "claim_directory": lambda location: claim_directory(location, "store"),
}


def write_files(root, *paths):
    for path in paths:
        (root / path).write_bytes(path.encode())


def list_paths(root):
    return sorted(file.location.get_relative_path(root) for file in root.list_files())


@pytest.mark.parametrize("name", ["out[1]", "out?", "out*"])
def test_paths_with_glob_characters_are_literal(root, name):
    write_files(root, "out1/keep.txt", f"{name}/a[0].txt")
    (root / name / "a[0].txt").move_file(root / name / "b[0].txt")
    assert (root / name / "b[0].txt").read_bytes() == f"{name}/a[0].txt".encode()
    for _ in range(2):
        zarr.create_array(open_zarr_store(root / name), data=np.arange(3), overwrite=True)
    assert list(zarr.open_array(open_zarr_store(root / name, True), mode="r")[:]) == [0, 1, 2]
    (root / name).remove_path()
    assert list_paths(root) == ["out1/keep.txt"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("p[1]/*.csv", ["p[1]/a.csv"]),
        ("p[12]/*.csv", ["p1/b.csv"]),
        ("p1/**/*.csv", ["p1/b.csv", "p1/deep/c.csv"]),
        ("*/deep", ["p1/deep"]),
        ("missing/*.csv", []),
    ],
)
def test_glob_treats_existing_parts_as_literal(root, pattern, expected):
    write_files(root, "p[1]/a.csv", "p1/b.csv", "p1/deep/c.csv")
    assert [match.get_relative_path(root) for match in (root / pattern).glob()] == expected


def test_compare_and_swap_requires_expected_content(root):
    file = root / "index"
    assert file.compare_and_swap(None, b"first")
    assert not file.compare_and_swap(None, b"second")
    assert not file.compare_and_swap(b"other", b"second")
    assert file.compare_and_swap(b"first", b"third")
    assert file.read_bytes() == b"third"


@pytest.mark.parametrize("expected", [None, b"first"])
def test_compare_and_swap_on_s3_detects_write_after_comparison(s3, bucket, expected):
    file = Location(f"s3://{bucket}/index")
    if expected:
        file.write_bytes(expected)

    def write_concurrently(request):
        if request.if_match or request.if_none_match:
            s3.client.put_object(Bucket=bucket, Key="index", Body=b"concurrent")

    with s3.inject_fault(None, write_concurrently):
        assert not file.compare_and_swap(expected, b"late")
    assert file.read_bytes() == b"concurrent"


def test_compare_and_swap_works_on_server_without_conditional_writes(s3, bucket):
    with s3.inject_fault("NotImplemented", lambda request: request.if_none_match):
        assert Location(f"s3://{bucket}/index").compare_and_swap(None, b"first")


@pytest.mark.parametrize("code", ["InternalError", "ExpiredToken", "AccessDenied"])
def test_s3_error_is_not_a_missing_path(s3, bucket, code):
    with s3.inject_fault(code):
        for operation in OPERATIONS.values():
            with pytest.raises(StorageIOError, match=f"s3://{bucket}/data"):
                operation(Location(f"s3://{bucket}/data"))


@pytest.mark.parametrize("name", OPERATIONS)
def test_stale_handle_is_not_a_missing_path(tmp_path, monkeypatch, name):
    def raise_stale_handle(*_, **__):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    location = Location(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", raise_stale_handle)
        patch.setattr("builtins.open", raise_stale_handle)
        with pytest.raises(StorageIOError, match="Stale"):
            OPERATIONS[name](location)


def test_missing_bucket_is_reported_and_not_created(s3):
    directory = Location("s3://mistyped-bucket/out")
    directory.make_directory()
    with pytest.raises(StorageIOError, match="bucket does not exist"):
        claim_directory(directory, "output")
    assert "mistyped-bucket" not in str(s3.client.list_buckets())


def test_listing_shows_objects_of_other_writers(s3, bucket):
    directory = Location(f"s3://{bucket}/data")
    write_files(directory, "a")
    assert list_paths(directory) == ["a"]
    s3.client.put_object(Bucket=bucket, Key="data/b", Body=b"new")
    s3.client.put_object(Bucket=bucket, Key="data/a", Body=b"longer")
    assert [entry.size for entry in directory.list_entries()] == [6, 3]


def test_denied_delete_raises(s3, bucket):
    directory = Location(f"s3://{bucket}/data")
    write_files(directory, "a")
    with (
        s3.inject_fault("AccessDenied", lambda request: request.method == "DELETE"),
        pytest.raises(StorageIOError, match=r"Cannot delete .*AccessDenied"),
    ):
        directory.remove_path()


def test_s3_directory_placeholder_is_an_empty_directory(s3, bucket):
    s3.client.put_object(Bucket=bucket, Key="empty/")
    directory = Location(f"s3://{bucket}/empty")
    assert directory.is_directory()
    assert directory.list_children() == directory.list_files() == []
    assert claim_directory(directory, "store") == 1
    directory.remove_path()
    assert s3.list_keys(bucket) == []


def test_list_files_follows_symbolic_links(tmp_path):
    write_files(Location(tmp_path), "elsewhere/a.csv", "data/b.csv")
    (tmp_path / "data/link").symlink_to(tmp_path / "elsewhere")
    assert list_paths(Location(tmp_path / "data")) == ["b.csv", "link/a.csv"]
    (tmp_path / "data/broken").symlink_to(tmp_path / "missing")
    with pytest.raises(FileNotFoundError, match="broken"):
        list_paths(Location(tmp_path / "data"))


def test_http_errors_name_their_cause():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(int(self.path[1:4]))
            self.end_headers()

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        assert not Location(f"{url}/404.csv").exists()
        with pytest.raises(StorageIOError, match=r"503.csv: HTTP status 503\.$"):
            Location(f"{url}/503.csv?token=secret").exists()
        with pytest.raises(InputError, match="no Content-Length"):
            Location(f"{url}/200.csv").get_info()
        server.shutdown()


def test_directory_marker_moves_into_zarr_group(root):
    assert claim_directory(root, "store") == 1
    assert claim_directory(root, "store", format_version=2, zarr_group=True) == 1
    write_directory_format(root, "store", 2, zarr_group=True)
    assert list_paths(root) == ["zarr.json"]
    assert zarr.open_group(open_zarr_store(root)).attrs["dsemiboost"]["format"] == 2
    with pytest.raises(StoreError, match="has format 2; expected at most 1"):
        claim_directory(root, "store")
