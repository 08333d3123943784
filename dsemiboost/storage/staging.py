"""Atomic replacement of an output file or directory.

The output is written to a hidden staging directory beside the target, and then committed in one
step. A directory is replaced only if its inventory lists every file in it.
"""

import ctypes
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from dsemiboost.errors import InputError, StoreError
from dsemiboost.progress import logger
from dsemiboost.storage.faults import StorageIOError, describe_fault, is_storage_fault
from dsemiboost.storage.location import Location
from dsemiboost.storage.lock import LOCK_DIRECTORY, check_lock_held, hold_lock

# zarr warns about unknown files, and Parquet readers skip names that start with an underscore.
_ZARR_INVENTORY, _INVENTORY = "zarr.json", "_dsemiboost.json"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # From Linux's fcntl.h and fs.h; macOS's RENAME_SWAP is 2.


@dataclass(frozen=True)
class StagingArea:
    """The temporary files of one output.

    Attributes
    ----------
    target : Location
        The final location of the output.
    directory : Location
        A directory for `draft` and any intermediate files. It is deleted on exit.
    sentinel_file : Location
        A file that exists for as long as this staging area is in use.
    supports_atomic_directory : bool
        Whether a directory of several files can be committed atomically. If not, as on S3 and
        NFS, each file is replaced atomically, so a directory should contain one data file.
    """

    target: Location
    directory: Location
    sentinel_file: Location
    supports_atomic_directory: bool

    @property
    def draft(self) -> Location:
        """The file or directory that becomes `target`."""
        return self.directory / "draft"


@contextmanager
def stage_output(target: Location) -> Iterator[StagingArea]:
    """Yield a staging area, and move its draft to `target` unless the block raises."""
    # Replace what a symbolic link points to, not the link.
    resolved = Location(os.path.realpath(target.path)) if target.is_local else target
    root = resolved.parent / f".{resolved.name}.partial"
    try:
        with hold_lock(target, root / LOCK_DIRECTORY) as lock_file:
            try:
                _remove_drafts(root)  # of killed processes
                directory = root / uuid4().hex
                area = StagingArea(target, directory, lock_file, _can_exchange(directory))
                yield area
                check_lock_held(lock_file)
                with _defer_signals():
                    _commit_draft(area, resolved)
            finally:
                with suppress(StoreError):
                    check_lock_held(lock_file)
                    _remove_drafts(root)
    except Exception as error:
        if isinstance(error, InputError) or not is_storage_fault(error):
            raise
        raise StorageIOError(f"Cannot write {target}: {describe_fault(error)}.") from error
    finally:
        (root / LOCK_DIRECTORY).remove_if_empty()
        root.remove_if_empty()


def check_directory_replaceable(directory: Location) -> None:
    """Raise `InputError` unless `directory` is missing, is empty, or is an earlier output."""
    if directory.exists() and not directory.is_directory():
        raise InputError(f"{directory} is a file. Specify a new or empty directory.")
    inventory = _read_inventory(directory)[1].get("attributes", {}).get("predictions", ())
    if unknown := sorted(_list_relative_paths(directory) - set(inventory)):
        raise InputError(
            f"{directory} contains files that are not earlier predictions, such as "
            f"{unknown[0]!r}. Specify a new or empty directory."
        )


def _commit_draft(area: StagingArea, target: Location) -> None:
    if not area.draft.is_directory():
        area.draft.move_file(target)
        return
    name, metadata = _read_inventory(area.draft)
    new_files = _list_relative_paths(area.draft) - {name}

    def write_inventory(directory: Location, files: set[str]) -> None:
        attributes = {"predictions": sorted({name, *files})}
        (directory / name).write_json(metadata | {"attributes": attributes})

    check_directory_replaceable(target)  # Again, because writing the draft can take hours.
    if area.supports_atomic_directory:
        write_inventory(area.draft, new_files)
        target.make_directory()
        if _exchange_paths(area.draft, target):
            return
    old_files = _list_relative_paths(target) - {name}
    write_inventory(target, old_files | new_files)  # An interrupted commit stays replaceable.
    for path in sorted(new_files):
        (area.draft / path).move_file(target / path)
    for path in sorted(old_files - new_files):
        (target / path).remove_path()
    for child in target.list_children():
        if not child.list_files() and child.is_directory():
            child.remove_path()
    write_inventory(target, new_files)


@contextmanager
def _defer_signals() -> Iterator[None]:
    """Deliver SIGINT and SIGTERM only after the block. Other threads never receive them."""
    received: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    handlers = {n: signal.signal(n, lambda number, _: received.append(number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


def _can_exchange(directory: Location) -> bool:
    if not directory.is_local:
        return False
    first, second = directory / "probe-1", directory / "probe-2"
    first.make_directory()
    second.make_directory()
    return _exchange_paths(first, second)


def _exchange_paths(first: Location, second: Location) -> bool:
    """Swap two local paths atomically, and return whether that succeeded."""
    libc = ctypes.CDLL(None) if os.name == "posix" else None
    old, new = os.fsencode(first.path), os.fsencode(second.path)
    if rename := getattr(libc, "renameat2", None):
        return rename(_AT_FDCWD, old, _AT_FDCWD, new, _RENAME_EXCHANGE) == 0
    if rename := getattr(libc, "renamex_np", None):
        return rename(old, new, _RENAME_EXCHANGE) == 0
    return False


def _remove_drafts(root: Location) -> None:
    try:
        for child in root.list_children():
            if child.name != LOCK_DIRECTORY:
                child.remove_path()
    except StorageIOError as error:
        logger.warning("Temporary files were not deleted. %s", error)


def _read_inventory(directory: Location) -> tuple[str, dict[str, Any]]:
    """Return the name and content of the file whose attributes list the directory's files."""
    for name in (_ZARR_INVENTORY, _INVENTORY):
        with suppress(FileNotFoundError):
            return name, (directory / name).read_json()
    return _INVENTORY, {}


def _list_relative_paths(directory: Location) -> set[str]:
    return {file.location.get_relative_path(directory) for file in directory.list_files()}
