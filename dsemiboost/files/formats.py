"""An input file: its format and compression, both from its extension, and its read errors."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any
from zipfile import ZipFile

from fsspec import available_compressions
from fsspec.utils import infer_compression

from dsemiboost.config import FileFormat
from dsemiboost.errors import InputError, Setting, StoreError
from dsemiboost.storage import Location, StorageIOError, is_storage_fault
from dsemiboost.storage.faults import describe_fault

READABLE_FORMATS = "The readable formats are CSV, Parquet, Excel, JSON lines, zarr and Delta Lake."
UNSUPPORTED_EXTENSIONS = (
    *(".arff", ".libsvm", ".svm", ".svmlight", ".feather", ".arrow", ".orc", ".avro", ".xml"),
    *(".npy", ".npz", ".pkl", ".pickle", ".h5", ".hdf5", ".mat", ".dta", ".sav", ".sas7bdat"),
    *(".rds", ".rdata", ".sqlite", ".duckdb", ".numbers", ".tar", ".tgz", ".7z"),
)
_FORMATS: dict[str, FileFormat] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt", ".data", ".dat"), "csv"),
    **dict.fromkeys((".parquet", ".parq", ".pq"), "parquet"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "excel"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    ".zarr": "zarr",
}
# fsspec recognizes an extension only if its codec is installed.
_OTHER_COMPRESSIONS = {".gzip": "gzip", ".zst": "zstd", ".lz4": "lz4"}
_MAX_CAUSE_CHARACTERS = 300

# The columns of a predictions file.
PROBABILITY_PREFIX = "probability_"
LABEL_NAMES = ["label", "label_source"]
DETAIL_NAME = re.compile(r"novelty|(feature|contribution)_[1-3]")


@dataclass(frozen=True)
class InputFile:
    """One input file or zarr store."""

    location: Location
    format: FileFormat
    size: int = 0
    partition_values: tuple[tuple[str, str], ...] = ()  # from `name=value` parent directories

    def __str__(self) -> str:
        return format_path(self.location)

    @property
    def compression(self) -> str | None:
        return get_compression(self.location, self.format)

    @contextmanager
    def open_stream(self) -> Iterator[IO[bytes]]:
        """Open the decompressed bytes."""
        if (compression := self.compression) != "zip":
            with self.location.open("rb", compression) as stream:
                yield stream
            return
        # fsspec would open the first member and ignore the others.
        with self.location.open() as stream, ZipFile(stream) as archive:
            members = [
                member
                for member in archive.infolist()
                if not member.is_dir() and not PurePosixPath(member.filename).name.startswith(".")
            ]
            if len(members) != 1:
                raise InputError(f"{self} holds {len(members)} files; expected one. Extract it.")
            with archive.open(members[0]) as member_stream:
                yield member_stream


def open_location(url: str, storage_options: dict[str, Any] | None) -> Location:
    """Return the location of `url`. An unknown protocol is bad input, not a storage fault."""
    try:
        return Location(url, storage_options)
    except StoreError as error:
        raise InputError(*error.args) from None


def format_path(location: Location) -> str:
    """Return the path for a message, with control characters escaped."""
    path = str(location)
    return path if path.isprintable() else repr(path)


def get_extension(location: Location) -> str:
    """Return the extension in lower case, ignoring a final compression extension."""
    name = _get_lowercase_name(location)
    if not _infer_compression(name):
        return name.suffix
    inner = name.with_suffix("").suffix
    return inner if inner[1:].isalpha() else ".csv"  # as in day.01.gz


def infer_format(location: Location) -> FileFormat | None:
    return _FORMATS.get(get_extension(location))


def get_compression(location: Location, format: FileFormat) -> str | None:
    """Return fsspec's name for the codec of a text file. Other formats compress internally."""
    is_text = format in ("csv", "jsonl")
    compression = _infer_compression(_get_lowercase_name(location)) if is_text else None
    if compression and compression not in available_compressions():
        raise InputError(
            f"{format_path(location)} needs a package for {compression}. Install one, or use gzip."
        )
    return compression


def is_predictions_header(names: Collection[str]) -> bool:
    """Return whether a file has only our columns. One that a user added makes it theirs."""
    optional = LABEL_NAMES if "label_source" in names else []
    required = [name for name in names if not (name in optional or DETAIL_NAME.fullmatch(name))]
    probabilities = [name for name in required if name.startswith(PROBABILITY_PREFIX)]
    return bool(probabilities) and ["prediction", *probabilities] in (required, required[1:])


@contextmanager
def wrap_read_errors(file: InputFile) -> Iterator[None]:
    """Raise `StorageIOError` for a storage fault and `InputError` otherwise, naming `file`."""
    try:
        yield
    except InputError, MemoryError:
        raise
    except FileNotFoundError as error:
        raise InputError(
            f"A worker cannot find {file}. Put the data where every worker can read it, "
            "such as a shared directory or S3."
        ) from error
    except Exception as error:  # Each decompressor and parser has its own exception types.
        if is_storage_fault(error):
            raise StorageIOError(f"Cannot read {file}: {describe_fault(error)}.") from error
        cause = str(error).partition("\n")[0][:_MAX_CAUSE_CHARACTERS].rstrip(".")
        raise InputError(
            t"Cannot read {file} as {file.format}: {cause}. "
            t"Check that the file is complete, or set {Setting('data.format')}."
        ) from error


def _get_lowercase_name(location: Location) -> PurePosixPath:
    return PurePosixPath(str(location).rpartition("/")[2].lower())  # str() removes a URL's query


def _infer_compression(name: PurePosixPath) -> str | None:
    return infer_compression(name.name) or _OTHER_COMPRESSIONS.get(name.suffix)
