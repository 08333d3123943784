"""Arrow tables written atomically as CSV, Parquet, Excel, JSON lines or zarr."""

import csv
import io
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import IO, Any
from urllib.parse import quote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pandas.api.types import is_object_dtype
from pyarrow import csv as arrow_csv
lazy import zarr

from dsemiboost.config import FileFormat
from dsemiboost.data.columns import decode_dictionary, is_string_type
from dsemiboost.data.notation import escape_formulas, format_time, unescape_formulas
from dsemiboost.errors import ClusterError, InputError, Setting
from dsemiboost.execution.preflight import check_worker_access
from dsemiboost.execution.session import Session
from dsemiboost.execution.tasks import create_task, map_tasks
from dsemiboost.files.excel import check_worksheet_size, read_workbook_header, write_workbook
from dsemiboost.files.formats import (
    UNSUPPORTED_EXTENSIONS,
    format_path,
    get_compression,
    get_extension,
    infer_format,
    open_location,
)
from dsemiboost.files.partitions import compute_tasks
from dsemiboost.storage import Location, is_storage_fault
from dsemiboost.storage.staging import check_directory_replaceable, stage_output
lazy from dsemiboost.storage.zarr_store import open_zarr_store

type HeaderCheck = Callable[[list[str]], bool]

_READ_ONLY_EXTENSIONS = (*UNSUPPORTED_EXTENSIONS, ".xls", ".xlsm", ".xlsb", ".ods", ".json")
_TEXT_FORMATS = ("csv", "jsonl")  # whose parts are joined by concatenation
_ZARR_CHUNK_ROWS = 2**18


def write_rows(
    frame: pd.DataFrame,
    out: str | os.PathLike[str],
    *,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Write a small frame, without its index, to one file.

    Parameters
    ----------
    frame : pandas.DataFrame
    out : str or path-like
        A CSV, Excel, JSON lines or Parquet file. An existing one is replaced only if it has the
        same columns, so a file to which labels were added is safe.
    storage_options : dict, optional
        Arguments of the fsspec file system of `out`.
    """
    target = open_location(os.fspath(out), storage_options)
    format = infer_format(target) or "parquet"
    _check_writable(target, _is_single_file(target))
    if format != "parquet":
        frame = frame.copy(deep=False)
        for name in frame.select_dtypes("timedelta"):
            frame[name] = frame[name].map(format_time, na_action="ignore")
        for name in frame.columns[frame.dtypes.map(is_object_dtype)]:
            frame[name] = frame[name].map(_format_vector)
    rows = pa.Table.from_pandas(frame, preserve_index=False)
    _check_file_replaceable(target, lambda names: names == rows.column_names)
    compression = get_compression(target, format)
    with stage_output(target) as area, area.draft.open("wb", compression) as stream:
        _write_table(rows, stream, format, _get_separator(target))


def write_blocks(
    target: Location,
    format: FileFormat | None,
    is_replaceable: HeaderCheck,
    create_table: Callable[..., pa.Table],
    *arguments: Sequence[Any],
) -> int:
    """Write `map(create_table, *arguments)` on the workers, and return the number of rows.

    `format` applies if `target` has no known extension. An existing file is replaced only if
    `is_replaceable` accepts its column names.
    """
    is_file = _is_single_file(target)
    format = infer_format(target) or format or "parquet"
    _check_writable(target, is_file or format not in ("delta", "excel"))
    if is_file:
        _check_file_replaceable(target, is_replaceable)
    else:
        check_directory_replaceable(target)

    part_format = format if format in _TEXT_FORMATS else "parquet"
    indices = range(len(arguments[0]))
    with stage_output(target) as area:
        check_worker_access(
            Session.from_context(lazy_input=True), area.sentinel_file, Setting("out")
        )
        joined = area.draft if is_file or format == "zarr" else None
        if joined is None and not area.supports_atomic_directory:
            joined = area.draft / f"part-000000.{part_format}"
        directory = area.draft if joined is None else area.directory
        parts = [directory / f"part-{index:06}.{part_format}" for index in indices]
        headers = [joined is None or index == 0 for index in indices]
        write = partial(_write_part, part_format, _get_separator(target), create_table)
        row_count = sum(compute_tasks(map_tasks("write-part", write, parts, headers, *arguments)))
        if missing := set(parts).difference(directory.list_children()):
            raise ClusterError(
                f"{len(missing)} parts of {format_path(target)} were written by a worker that "
                "joined later and does not share its directory."
            )
        if joined is not None:
            compression = get_compression(target, format) if is_file else None
            compute_tasks(
                [create_task("join-parts", _join_parts, parts, joined, format, compression)]
            )
    return row_count


def _write_part(
    format: FileFormat,
    separator: str,
    create_table: Callable[..., pa.Table],
    part: Location,
    header: bool,
    *arguments: Any,
) -> int:
    rows = create_table(*arguments)
    with part.open("wb") as stream:
        _write_table(rows, stream, format, separator, header)
    return len(rows)


def _format_vector(value: Any) -> Any:
    return str(value.tolist()) if isinstance(value, np.ndarray) else value


def _write_table(
    rows: pa.Table, stream: IO[bytes], format: FileFormat, separator: str, header: bool = True
) -> None:
    match format:
        case "csv":
            _write_csv(rows, stream, separator, header)
        case "jsonl":
            _write_jsonl(rows, stream)
        case "excel":
            check_worksheet_size(*rows.shape)
            write_workbook(iter([rows]), stream)
        case _:
            pq.write_table(rows, stream)


def _write_csv(rows: pa.Table, stream: IO[bytes], separator: str, header: bool) -> None:
    """Strings are always quoted, which distinguishes the id "007" from the number 7."""
    names = escape_formulas(pa.array(rows.column_names)).to_pylist()
    columns = [
        escape_formulas(column) if is_string_type(column.type) else column
        for column in map(decode_dictionary, rows.columns)
    ]
    options = arrow_csv.WriteOptions(include_header=header, delimiter=separator)
    arrow_csv.write_csv(pa.table(columns, names=names), stream, options)


def _write_jsonl(rows: pa.Table, stream: IO[bytes]) -> None:
    if len(rows):
        frame = rows.to_pandas(integer_object_nulls=True, ignore_metadata=True)
        options = {"date_format": "iso", "double_precision": 15, "force_ascii": False}
        stream.write(frame.to_json(orient="records", lines=True, **options).encode())


def _join_parts(
    parts: list[Location], joined: Location, format: FileFormat, compression: str | None
) -> None:
    if format == "zarr":
        _write_zarr(parts, joined)
        return
    with joined.open("wb", compression) as stream:
        if format in _TEXT_FORMATS:
            for part in parts:
                with part.open() as part_stream:
                    shutil.copyfileobj(part_stream, stream, 2**22)
            return
        footers = [_read_footer(part) for part in parts]
        if format == "excel":
            check_worksheet_size(sum(f.num_rows for f in footers), footers[0].num_columns)
            write_workbook(_read_parts(parts), stream)
            return
        schema = footers[0].schema.to_arrow_schema()
        with pq.ParquetWriter(stream, schema) as writer:
            for rows in _read_parts(parts):
                writer.write_table(rows)


def _write_zarr(parts: list[Location], joined: Location) -> None:
    """Write an array for each column. This is one task, so no chunk has two writers."""
    footers = [_read_footer(part) for part in parts]
    schema, row_count = footers[0].schema.to_arrow_schema(), sum(f.num_rows for f in footers)
    # zarr has no null, so a column that has one is stored as strings, with "" for it.
    string_names = {field.name for field in schema if is_string_type(field.type)}
    for rows in _read_parts(parts):
        string_names.update(name for name in schema.names if rows[name].null_count)
    keys = [name.replace("/", "_").replace("\\", "_") for name in schema.names]
    if len(set(keys)) < len(keys):
        keys = [quote(name, safe=" ") for name in schema.names]
    group = zarr.create_group(open_zarr_store(joined))
    arrays = {
        field.name: group.create_array(
            key,
            shape=(0,),
            chunks=(min(_ZARR_CHUNK_ROWS, row_count) or 1,),
            dtype=str if field.name in string_names else field.type.to_pandas_dtype(),
            config={"write_empty_chunks": True},
        )
        for key, field in zip(keys, schema, strict=True)
    }
    for rows in _read_parts(parts):
        for name, array in arrays.items():
            column = (
                rows[name].cast(pa.string()).fill_null("") if name in string_names else rows[name]
            )
            array.append(column.to_numpy())


def _read_footer(part: Location) -> pq.FileMetaData:
    with part.open() as stream:
        return pq.read_metadata(stream)


def _read_parts(parts: list[Location]) -> Iterator[pa.Table]:
    for part in parts:
        with part.open() as stream:
            yield pq.ParquetFile(stream).read(use_threads=False)


def _check_file_replaceable(file: Location, is_replaceable: HeaderCheck) -> None:
    if not file.exists() or not file.get_info().size:
        return
    try:
        names = _read_column_names(file)
    except Exception as error:  # Each decompressor and parser has its own exception types.
        if is_storage_fault(error):
            raise
        names = []
    if not is_replaceable(names):
        raise InputError(
            f"{format_path(file)} exists and has other columns than this output. "
            "Specify another file, or delete it."
        )


def _read_column_names(file: Location) -> list[str]:
    format = infer_format(file) or "parquet"
    with file.open("rb", get_compression(file, format)) as stream:
        if format == "parquet":
            return pq.read_schema(stream).names
        if format == "excel":
            return read_workbook_header(stream)
        lines = io.TextIOWrapper(stream, "utf-8-sig", newline="")
        if format == "jsonl":  # A key may have been added to any row.
            return list({key: None for line in lines if line.strip() for key in json.loads(line)})
        header = next(csv.reader(lines, delimiter=_get_separator(file)), [])
    return unescape_formulas(pa.array(header, pa.string())).to_pylist()


def _is_single_file(target: Location) -> bool:
    return infer_format(target) not in (None, "zarr") and not target.is_directory()


def _check_writable(target: Location, is_supported: bool) -> None:
    if not is_supported or get_extension(target) in _READ_ONLY_EXTENSIONS:
        raise InputError(
            f"Cannot write the format of {format_path(target)}. "
            "Specify a .csv, .xlsx, .jsonl or .parquet file."
        )


def _get_separator(file: Location) -> str:
    return "\t" if get_extension(file) in (".tsv", ".tab") else ","
