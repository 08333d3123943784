import itertools
import multiprocessing
import os
import signal
import sys

import pytest

from dsemiboost.errors import InputError, StoreError
from dsemiboost.storage import Location, StorageIOError, staging
from dsemiboost.storage.staging import stage_output

OLD = {"part-0": b"old", "part-1": b"old", "part-2": b"old"}
NEW = {"part-0": b"new", "part-1": b"new"}


def write_directory(target, files):
    with stage_output(target) as area:
        for name, data in files.items():
            (area.draft / name).write_bytes(data)


def read_directory(target):
    files = (file.location for file in target.list_files())
    return {file.name: file.read_bytes() for file in files if file.name != "_dsemiboost.json"}


def test_directory_is_replaced_and_no_temporary_file_remains(root):
    (root / "out1/keep.txt").write_bytes(b"keep")
    for files in (OLD, NEW):
        write_directory(root / "out[1]", files)
        assert read_directory(root / "out[1]") == files
    assert [child.name for child in root.list_children()] == ["out1", "out[1]"]


def test_directory_with_unknown_file_is_not_replaced(root):
    write_directory(root / "out", OLD)
    (root / "out/notes.txt").write_bytes(b"notes")
    with pytest.raises(InputError, match=r"notes\.txt"):
        write_directory(root / "out", NEW)
    assert read_directory(root / "out") == OLD | {"notes.txt": b"notes"}


def test_concurrent_writer_is_refused(tmp_path):
    target = Location(tmp_path / "out")
    with stage_output(target) as area:
        area.draft.write_bytes(b"first")
        with pytest.raises(StoreError, match="in use"):
            write_directory(target, NEW)
    assert target.read_bytes() == b"first"


def test_symbolic_link_stays_a_link(tmp_path):
    write_directory(Location(tmp_path / "real"), OLD)
    (tmp_path / "link").symlink_to(tmp_path / "real")
    write_directory(Location(tmp_path / "link"), NEW)
    assert read_directory(Location(tmp_path / "real")) == NEW


def test_denied_write_is_a_storage_fault(s3, bucket):
    target = Location(f"s3://{bucket}/out")
    with (
        s3.inject_fault("AccessDenied", lambda r: r.method == "PUT" and "draft" in r.path),
        pytest.raises(StorageIOError, match=f"Cannot write {target}: Injected AccessDenied"),
        stage_output(target) as area,
        area.draft.open("wb") as stream,
    ):
        stream.write(b"new")
    assert s3.list_keys(bucket) == []


def write_until_signal(target, files, signal_number, operation_index):
    """Send this process a signal before its `operation_index`th change to the file system."""
    counter = itertools.count()

    def send_signal(event, _):
        is_change = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "ctypes.dlopen")
        if is_change and next(counter) == operation_index:
            os.kill(os.getpid(), signal_number)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as the command line does
    sys.addaudithook(send_signal)
    try:
        write_directory(target, files)
    finally:
        os._exit(int(next(counter) > operation_index))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")  # The child takes no locks.
@pytest.mark.parametrize(
    ("signal_number", "can_exchange", "old", "new"),
    [
        (signal.SIGKILL, True, OLD, NEW),
        (signal.SIGTERM, True, OLD, NEW),
        (signal.SIGTERM, False, OLD, NEW),
        (signal.SIGKILL, False, {"part-0": b"old"}, {"part-0": b"new"}),
    ],
)
def test_signal_at_every_step_leaves_old_or_new_output(
    tmp_path, monkeypatch, signal_number, can_exchange, old, new
):
    if not can_exchange:  # as on NFS and S3
        monkeypatch.setattr(staging, "_exchange_paths", lambda *_: False)
    target, results = Location(tmp_path / "out"), []
    for operation_index in itertools.count():
        write_directory(target, old)
        assert [path.name for path in tmp_path.iterdir()] == ["out"]
        arguments = (target, new, signal_number, operation_index)
        process = multiprocessing.get_context("fork").Process(
            None, write_until_signal, args=arguments
        )
        process.start()
        process.join()
        results.append([old, new].index(read_directory(target)))
        if process.exitcode == 0:
            break
    assert results[0] == 0
    assert results[-2] == 1
