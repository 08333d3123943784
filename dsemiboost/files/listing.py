"""The input files of paths, directories, globs and Delta tables, and a hash of their content."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal
from urllib.parse import unquote

import pyarrow as pa
import xxhash
lazy import deltalake

from dsemiboost.config import FileFormat, Source
from dsemiboost.errors import InputError, Setting
from dsemiboost.execution.tasks import map_tasks
from dsemiboost.files.formats import (
    READABLE_FORMATS,
    UNSUPPORTED_EXTENSIONS,
    InputFile,
    format_path,
    get_extension,
    infer_format,
    open_location,
    wrap_read_errors,
)
from dsemiboost.files.partitions import batch_by_size, compute_tasks
from dsemiboost.storage import Location
from dsemiboost.storage.markers import MARKER_FILE

type _Container = Literal["zarr", "delta", "hudi", "output"]

# The entries that identify a directory whose files are not separate tables.
_CONTAINER_MARKERS: dict[str, _Container] = {
    **dict.fromkeys(("zarr.json", ".zarray", ".zgroup"), "zarr"),
    "_delta_log": "delta",
    ".hoodie": "hudi",
    MARKER_FILE.format(kind="output"): "output",
    MARKER_FILE.format(kind="store"): "output",
    "_dsemiboost.json": "output",
}
# Documentation and configuration, which are common beside data. Other extensions are errors.
_SIDECAR_EXTENSIONS = {
    *(".md", ".rst", ".pdf", ".docx", ".html", ".png", ".jpg", ".svg", ".names", ".log"),
    *(".toml", ".yaml", ".yml", ".ini", ".py", ".pyc", ".ipynb", ".sh", ".sql", ".crc", ".md5"),
}
_CONCURRENT_REQUESTS = 16
# deltalake has its own S3 client, with other option names than s3fs.
_DELTA_OPTION_NAMES = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "endpoint_url": "aws_endpoint_url",
    "region_name": "aws_region",
    "anon": "aws_skip_signature",
}
_RANGE_BYTES = 32 * 2**20


@dataclass
class Listing:
    """The files to read, and the reason for each other file that the paths matched."""

    files: list[InputFile] = field(default_factory=list)
    excluded: dict[str, str] = field(default_factory=dict)


def list_files(urls: Sequence[str], source: Source, format: FileFormat | None = None) -> Listing:
    """Return the files of `urls` in that order, and those of a directory or glob sorted."""
    listing = Listing()
    for url in urls:
        location, count = open_location(url, source.storage_options), len(listing.files)
        try:
            _add_files(listing, location, source, format)
        except FileNotFoundError as error:
            raise InputError(f"{error.filename!r} is a broken link, or was deleted.") from error
        if len(listing.files) == count:
            cause = "it contains no table" if location.glob() else "no such file or directory"
            raise InputError(f"No data at {format_path(location)}: {cause}.")
    listing.files = list({file.location: file for file in listing.files}.values())
    return listing


def _add_files(
    listing: Listing, location: Location, source: Source, format: FileFormat | None
) -> None:
    root = location  # the longest literal prefix of the path
    while not set(str(root)).isdisjoint("*?[") and not root.exists():
        root = root.parent
    _check_outside_delta_table(root)
    sizes, containers = _scan_path(location, root)
    if list(sizes) == [location] and not containers:
        listing.files.append(_create_file(location, format, sizes[location], root))
        return

    paths = _collapse_containers(sizes, containers, root)
    has_other_tables = any(
        infer_format(path) not in (None, "jsonl") and not _is_hidden(path, root) for path in paths
    )
    for path in sorted(paths, key=_get_sort_key):
        kind, extension = containers.get(path), get_extension(path)
        is_system_file = path != root and path.name.startswith((".", "~$"))  # ~$: Excel's locks
        if kind == "output" or path.name in _CONTAINER_MARKERS or is_system_file:
            continue
        if _is_hidden(path, root):
            if infer_format(path):
                listing.excluded[format_path(path)] = "its path has a hidden or readme name"
        elif kind == "zarr":
            listing.files.append(InputFile(path, "zarr"))
        elif kind == "delta" and (path != root or location == root):
            listing.files += _list_delta_files(path, source.storage_options)
        elif kind:
            raise _create_table_format_error(path, kind)
        elif not sizes[path] and (format or infer_format(path)) not in ("parquet", "excel"):
            listing.excluded[format_path(path)] = "it is empty"
        elif not format and _is_sidecar(path, has_other_tables):
            listing.excluded[format_path(path)] = f"{extension} is not the extension of a table"
        elif not format and not infer_format(path) and location == root:
            raise InputError(
                t"{format_path(path)} has no known extension. {READABLE_FORMATS} Set "
                t"{Setting('data.format')}, move the file, or select the others with a glob."
            )
        else:
            listing.files.append(_create_file(path, format, sizes[path], root))


def _is_sidecar(path: Location, has_other_tables: bool) -> bool:
    """Return whether a file is documentation or configuration, as JSON beside tables often is."""
    if has_other_tables and get_extension(path) == ".json":
        file = InputFile(path, "jsonl")
        with wrap_read_errors(file), file.open_stream() as stream:
            return not re.match(rb"\{.*\}\r?\n\{", stream.read(2**20))  # two JSON lines
    return get_extension(path) in _SIDECAR_EXTENSIONS


def _scan_path(
    location: Location, root: Location
) -> tuple[dict[Location, int], dict[Location, _Container]]:
    """Return the size of each file at or below the matches, and the containers that hold any."""
    matches = set(location.glob())
    # `**` matches a directory and also its descendants.
    top_matches = [match for match in matches if match.parent not in matches or match == root]
    with ThreadPoolExecutor(_CONCURRENT_REQUESTS) as pool:
        infos = list(pool.map(Location.get_info, top_matches))
    sizes = {
        file.location: file.size
        for info in infos
        for file in (info.location.list_files() if info.is_directory else [info])
    }
    entries = {*sizes, *(path.parent for path in sizes)}
    if root != location:  # A pattern does not match the markers beside its matches.
        ancestors = {parent for match in top_matches for parent in _list_ancestors(match, root)}
        entries.update(child for ancestor in ancestors for child in ancestor.list_children())
    containers: dict[Location, _Container] = {}
    for entry in entries:
        kind = _CONTAINER_MARKERS.get(entry.name)
        if kind and containers.get(entry.parent) != "output":
            is_own = entry.name == "zarr.json" and _is_own_zarr_group(entry, root)
            containers[entry.parent] = "output" if is_own else kind
    # An output directory that is specified itself is read, apart from the runs of a job.
    if containers.get(root) == "output":
        containers[root / "runs"] = containers.pop(root)
    return sizes, containers


def _collapse_containers(
    files: Iterable[Location], containers: Collection[Location], root: Location
) -> set[Location]:
    """Replace each file that is inside a container with the outermost one."""
    paths = set()
    for file in files:
        parents = [parent for parent in _list_ancestors(file, root) if parent in containers]
        paths.add(parents[-1] if parents else file)
    return paths


def _create_file(path: Location, format: FileFormat | None, size: int, root: Location) -> InputFile:
    if format == "delta" or (not format and get_extension(path) in UNSUPPORTED_EXTENSIONS):
        expected = "is not a Delta Lake table" if format else "is in an unsupported format"
        raise InputError(f"{format_path(path)} {expected}. {READABLE_FORMATS}")
    # A shell expands d/*/*.parquet to files, so the directories just above `root` count too.
    below = path.get_relative_path(root).split("/")[:-1]
    above = str(path).split("/")[: -len(below) - 1]
    directories = [*takewhile(lambda name: "=" in name, reversed(above))][::-1] + below
    pairs = (name.split("=", 1) for name in directories if "=" in name)
    partition_values = tuple((name, unquote(value)) for name, value in pairs)
    return InputFile(path, format or infer_format(path) or "csv", size, partition_values)


def _check_outside_delta_table(path: Location) -> None:
    """Raise for a partition of a Delta table, or a file of one, as a shell pattern expands to."""
    table = path.parent if path.is_local and infer_format(path) == "parquet" else path
    while "=" in table.name and not (table / "_delta_log").exists():
        table = table.parent
    if table != path and (table / "_delta_log").exists():
        raise _create_table_format_error(table, "delta")


def _create_table_format_error(table: Location, kind: _Container) -> InputError:
    advice = "Specify that directory itself" if kind == "delta" else "Export it to Parquet"
    return InputError(
        f"{format_path(table)} is a {kind.title()} table, whose log determines which of its files "
        f"are current. {advice}."
    )


def _is_own_zarr_group(metadata: Location, root: Location) -> bool:
    """Return whether a zarr.json below `root` describes a store or predictions of this package."""
    attributes = {} if metadata.parent == root else metadata.read_json().get("attributes", {})
    return "dsemiboost" in attributes or "predictions" in attributes


def _list_ancestors(path: Location, root: Location) -> Iterator[Location]:
    while len(path.path) > len(root.path):
        yield (path := path.parent)


def _is_hidden(path: Location, root: Location) -> bool:
    return any(
        name.lower().startswith((".", "readme", "thumbs.db"))
        or (name.startswith("_") and "=" not in name)  # not a partition directory
        for name in path.get_relative_path(root).split("/")
    )


def _get_sort_key(location: Location) -> list[str | int]:
    """Return a key for natural order, in which part.2 precedes part.10."""
    tokens = re.split(r"([0-9]+)", location.path)
    return [int(token) if i % 2 else token for i, token in enumerate(tokens)]


def _list_delta_files(directory: Location, storage_options: dict[str, Any]) -> list[InputFile]:
    """Return the data files of the table's latest version, oldest first."""
    table_file = InputFile(directory, "delta")
    try:
        open_table = deltalake.DeltaTable
    except ImportError:
        raise InputError(
            f"{table_file} is a Delta Lake table. Install dsemiboost[delta] to read it."
        ) from None
    options = storage_options | storage_options.get("client_kwargs", {})
    options = {
        _DELTA_OPTION_NAMES.get(k, k): str(v)
        for k, v in options.items()
        if isinstance(v, str | bool)
    }
    if not directory.is_local:
        options["allow_http"] = "true"  # As in s3fs, the endpoint's scheme decides.
    with wrap_read_errors(table_file):
        table = open_table(str(directory), storage_options=options)
        mapping_mode = table.metadata().configuration.get("delta.columnMapping.mode", "none")
        actions = pa.table(table.get_add_actions())
    names = {"path", "size_bytes", "modification_time", "partition", "deletion_vector"}
    rows = actions.select(sorted(names.intersection(actions.column_names))).to_pylist()
    if mapping_mode != "none" or any(row.get("deletion_vector") for row in rows):
        feature = "column mapping" if mapping_mode != "none" else "deletion vectors"
        raise InputError(
            f"The Delta Lake table {table_file} uses {feature}, which dsemiboost does not apply. "
            "Rewrite the table without that feature, or export it to Parquet."
        )
    return [
        InputFile(
            directory / unquote(row["path"]),
            "parquet",
            row["size_bytes"],
            tuple(
                (name, "" if value is None else str(value))
                for name, value in (row.get("partition") or {}).items()
            ),
        )
        for row in sorted(rows, key=lambda row: (row["modification_time"], row["path"]))
    ]


def fingerprint(source: Source) -> str:
    """Hash every byte of the files, and the reading options.

    Parameters
    ----------
    source : Source

    Returns
    -------
    str
        A hexadecimal digest. It does not depend on paths, modification times or credentials.
    """
    files = list_files(source.path, source, source.format).files
    files += list_files(source.labels, source).files
    members = [member for file in files for member in _list_members(file)]
    ranges = [(file, start) for _, file in members for start in range(0, file.size, _RANGE_BYTES)]
    batches = batch_by_size(((file, start), file.size - start) for file, start in ranges)
    digests = compute_tasks(map_tasks("hash-files", _hash_ranges, batches))
    options = source.model_dump_json(
        exclude={"path", "labels", "storage_options"}, exclude_defaults=True
    )
    listing = [(name, file.size, file.partition_values) for name, file in members]
    return xxhash.xxh3_128_hexdigest(repr((options, listing, digests)).encode())


def _list_members(file: InputFile) -> Iterator[tuple[str, InputFile]]:
    """Yield the file itself, or the files of a zarr store with their keys."""
    if file.format != "zarr":
        yield "", file
        return
    for location, _, size in sorted(file.location.list_files(), key=lambda e: e.location.path):
        yield f"/{location.get_relative_path(file.location)}", InputFile(location, "zarr", size)


def _hash_ranges(ranges: list[tuple[InputFile, int]]) -> str:
    digest = xxhash.xxh3_128()
    for file, start in ranges:
        with wrap_read_errors(file):
            digest.update(file.location.read_bytes(start, min(start + _RANGE_BYTES, file.size)))
    return digest.hexdigest()
