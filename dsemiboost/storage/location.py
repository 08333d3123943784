"""The file-system layer: a file or directory on a local disk or at an fsspec URL.

`Location` adds four guarantees to fsspec. Paths are literal, and only `glob` expands patterns.
A failed request raises `StorageIOError`, and is never reported as a missing path. Listings are
not cached. No bucket is created.
"""

import errno
import json
import os
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from copy import copy
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple
from uuid import uuid4

import fsspec
from fsspec.implementations.local import LocalFileSystem

from dsemiboost.errors import InputError, StoreError
from dsemiboost.progress import escape_control_characters
from dsemiboost.storage.faults import (
    StorageIOError,
    describe_fault,
    is_missing_path,
    is_storage_fault,
)

# A password may hold a slash, as AWS's secret keys do, but a port number is no password.
LOGIN_PATTERN = re.compile(r"(?<=://)(?:[^/\s:]+:(?!\d+/)[^@\s]*/)?[^/\s]+(?=@)")
_TEMPORARY_SUFFIX = ".dsemiboost-tmp"
_CONCURRENT_DELETES = 16


class FileInfo(NamedTuple):
    """A directory entry. A symbolic link has the type and size of its target."""

    location: Location
    is_directory: bool
    size: int


class Location:
    """A literal path with its file system. It is picklable, and prints without credentials.

    Methods that read raise `FileNotFoundError` for a missing path. Every other failure raises
    `StorageIOError`.

    Parameters
    ----------
    url : str or path-like
        A local path or an fsspec URL.
    storage_options : mapping, optional
        Arguments of the fsspec file system, such as an S3 endpoint.
    """

    def __init__(
        self, url: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
    ) -> None:
        url, options = os.fspath(url), dict(storage_options or {})
        try:
            self.fs, path = fsspec.url_to_fs(url, **options)
            if self.is_object_store:
                self.fs, path = fsspec.url_to_fs(url, **options | {"use_listings_cache": False})
        except (ImportError, ValueError) as error:
            raise StoreError(f"Cannot open {_strip_credentials(url)}: {error}") from error
        self.path: str = path.rstrip("/") or "/"

    def __truediv__(self, name: str) -> Location:
        return self._replace_path(f"{self.path.rstrip('/')}/{name}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __str__(self) -> str:
        url = (
            self.path if self.is_local else _strip_credentials(self.fs.unstrip_protocol(self.path))
        )
        return escape_control_characters(url)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def is_object_store(self) -> bool:
        """Whether directories are only key prefixes, as in fsspec's asynchronous file systems."""
        return bool(self.fs.async_impl)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Location:
        return self._replace_path(self.path.rpartition("/")[0] or self.fs.root_marker)

    def get_relative_path(self, ancestor: Location) -> str:
        return self.path.removeprefix(ancestor.path).lstrip("/")

    # Metadata and listings

    def exists(self) -> bool:
        return self._find_info() is not None

    def is_directory(self) -> bool:
        return (self._find_info() or {}).get("type") == "directory"

    def get_info(self) -> FileInfo:
        """Return the type and size of this path."""
        with self._translate_errors("access"):
            info = self.fs.info(self.path)
        if info["type"] != "directory" and info["size"] is None:
            raise InputError(
                f"The server sends no Content-Length for {self}, so the file cannot be read in "
                "blocks. Download it, and pass the local path."
            )
        return FileInfo(self, info["type"] == "directory", info["size"] or 0)

    def list_children(self) -> list[Location]:
        """Return the directory's entries in name order, or none if there is no such directory."""
        return [self / name for name in self._list_directory()]

    def list_entries(self) -> list[FileInfo]:
        """Return `list_children` with types and sizes. A broken link raises `FileNotFoundError`."""
        return [
            (self / name).get_info()
            if info.get("islink") or (info["type"] != "directory" and info["size"] is None)
            else FileInfo(self / name, info["type"] == "directory", info["size"] or 0)
            for name, info in self._list_directory().items()
        ]

    def list_files(self) -> list[FileInfo]:
        """Return the files at any depth below this directory, following symbolic links."""
        if self.is_object_store:
            return [
                FileInfo(self._replace_path(key), False, info["size"] or 0)
                for key, info in sorted(self._find_objects().items())
                if key != self.path and not key.endswith("/")
            ]
        files = []
        for entry in self.list_entries():
            files += entry.location.list_files() if entry.is_directory else [entry]
        return files

    def glob(self) -> list[Location]:
        """Return the files and directories that match this path as a pattern.

        A leading part of the path that exists is literal, so `p[1]/*.csv` searches `p[1]`.
        """
        if self.exists():
            return [self]
        if set(str(self)).isdisjoint("*?["):
            return []
        parents = self.parent.glob()
        if self.name == "**":
            return [match for parent in parents for match in parent._list_subtree()]
        children = (child for parent in parents for child in parent.list_children())
        return [c for c in children if c.name == self.name or fnmatchcase(c.name, self.name)]

    # Reading and writing

    def open(self, mode: Literal["rb", "wb"] = "rb", compression: str | None = None) -> IO[bytes]:
        """Open the file. Writing creates its parent directories, and is not atomic.

        The stream raises the file system's own errors: classify them with `is_storage_fault`.
        """
        if mode == "wb":
            self.parent.make_directory()
        with self._translate_errors("read" if mode == "rb" else "write"):
            return self.fs.open(self.path, mode, compression=compression)

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        with self._translate_errors("read"):
            return self.fs.cat_file(self.path, start=start, end=end)

    def write_bytes(self, data: bytes) -> None:
        """Replace the file atomically, and create its parent directories."""
        self.parent.make_directory()
        with self._translate_errors("write"):
            if self.is_local:
                _write_local_file(Path(self.path), data)
            else:
                self.fs.pipe_file(self.path, data)  # An upload is visible only once complete.

    def read_json(self) -> Any:
        data = self.read_bytes()
        try:
            return json.loads(data)
        except ValueError as error:
            raise StoreError(f"{self} is damaged: {error}. Restore or delete it.") from error

    def write_json(self, value: Any) -> None:
        self.write_bytes(json.dumps(value, indent=2).encode())

    def compare_and_swap(self, expected: bytes | None, data: bytes) -> bool:
        """Write `data` only if the file contains `expected`, or is missing if that is None.

        On S3 this is one conditional write. Elsewhere the comparison precedes the write.
        Return whether the file now contains `data`.
        """
        info = self._find_info()  # Before the content, so that the ETag is never the newer one.
        if (None if info is None else self.read_bytes()) != expected:
            return False
        if "s3" not in self.fs.protocol:
            self.write_bytes(data)
            return True
        condition = {"mode": "create"} if info is None else {"IfMatch": info["ETag"]}
        with self._translate_errors("write"):
            try:
                self.fs.pipe_file(self.path, data, **condition)
            except OSError as error:
                if error.errno == errno.ENOSYS:  # The server has no conditional writes.
                    self.write_bytes(data)
                elif (actual := self.read_bytes() if self.exists() else None) == expected:
                    raise
                else:  # Another writer came first, or a retry conflicted with its first attempt.
                    return actual == data
        return True

    def make_directory(self) -> None:
        """Create the directory and its parents. On an object store there is nothing to create."""
        if not self.is_object_store:
            with self._translate_errors("create"):
                self.fs.makedirs(self.path, exist_ok=True)

    def move_file(self, target: Location) -> None:
        """Move this file to `target` on the same file system, replacing that atomically."""
        target.parent.make_directory()
        with target._translate_errors("write"):
            if self.is_local:
                Path(self.path).replace(target.path)
            elif self.is_object_store:
                self.fs.cp_file(self.path, target.path)
            else:
                target.write_bytes(self.read_bytes())
        with suppress(StorageIOError):  # The caller's cleanup reports a denied delete.
            self.remove_path()

    def remove_path(self) -> None:
        """Delete the file or the directory tree, if it exists."""
        with suppress(FileNotFoundError), self._translate_errors("delete"):
            if self.is_local:
                self.fs.rm(self.path, recursive=True)
            elif self.is_object_store:
                # fsspec's `rm` expands patterns, and ignores the keys that a bulk delete denies.
                with ThreadPoolExecutor(_CONCURRENT_DELETES) as pool:
                    list(pool.map(self.fs.rm_file, self._find_objects()))
            elif self.is_directory():
                for child in self.list_children():
                    child.remove_path()
                self.fs.rmdir(self.path)
            elif self.exists():
                self.fs.rm_file(self.path)

    def remove_if_empty(self) -> None:
        """Delete the directory if it has no entries. Safe while others create files in it."""
        if not self.is_object_store:
            with suppress(OSError):
                self.fs.rmdir(self.path)

    def remove_temporary_files(self) -> None:
        """Delete what interrupted calls of `write_bytes` left in this directory."""
        if self.is_local:
            with self._translate_errors("clean"):
                for file in Path(self.path).glob(f".*{_TEMPORARY_SUFFIX}"):
                    file.unlink(missing_ok=True)

    @property
    def _identity(self) -> tuple[type, str]:
        return type(self.fs), self.path

    def _replace_path(self, path: str) -> Location:
        location = copy(self)
        location.path = path
        return location

    def _find_info(self) -> dict[str, Any] | None:
        # fsspec's `exists`, `isdir` and `isfile` return False on any error.
        with suppress(FileNotFoundError), self._translate_errors("access"):
            return self.fs.info(self.path)
        return None

    def _find_objects(self) -> dict[str, dict[str, Any]]:
        with suppress(FileNotFoundError), self._translate_errors("list"):
            return self.fs.find(self.path, detail=True)
        return {}

    def _list_directory(self) -> dict[str, dict[str, Any]]:
        entries = {}
        with suppress(FileNotFoundError), self._translate_errors("list"):
            for info in self.fs.ls(self.path, detail=True):
                path = info["name"].rstrip("/")
                # A file lists itself, and so does the placeholder object of an S3 directory.
                if path != self.path and not path.endswith(_TEMPORARY_SUFFIX):
                    entries[path.rpartition("/")[2]] = info
        return dict(sorted(entries.items()))

    def _list_subtree(self) -> list[Location]:
        subtree = [self]
        for entry in self.list_entries():
            subtree += entry.location._list_subtree() if entry.is_directory else [entry.location]
        return subtree

    @contextmanager
    def _translate_errors(self, operation: str) -> Iterator[None]:
        self.fs.invalidate_cache()
        try:
            yield
        except StoreError:
            raise
        except Exception as error:
            if is_missing_path(error) and operation not in ("write", "create"):
                raise FileNotFoundError(errno.ENOENT, describe_fault(error), str(self)) from error
            if isinstance(error, OSError) or is_storage_fault(error):
                message = f"Cannot {operation} {self}: {describe_fault(error)}."
                raise StorageIOError(message) from error
            raise


def _strip_credentials(url: str) -> str:
    """Return the URL without its login and query. Outside HTTP, `?` can also be a wildcard."""
    query = r"\?.*" if url.startswith(("http://", "https://")) else r"\?[^/]*=.*"
    return re.sub(f"{LOGIN_PATTERN.pattern}@|{query}", "", url)


def _write_local_file(target: Path, data: bytes) -> None:
    temporary = target.with_name(f".{uuid4().hex}{_TEMPORARY_SUFFIX}")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
