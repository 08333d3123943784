"""JSON lines, parsed by DuckDB. Nested objects become columns with dotted names."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dsemiboost.config import Source
from dsemiboost.data.columns import Column
from dsemiboost.errors import InputError
from dsemiboost.files import lines
from dsemiboost.files.formats import InputFile
from dsemiboost.files.partitions import (
    FileLayout,
    RowReader,
    check_column_count,
    check_unique_names,
    connect_duckdb,
)

MAX_DEPTH = 32
_NUMERIC_TYPES = {"BIGINT", "UBIGINT", "DOUBLE"}


def inspect_jsonl(file: InputFile, source: Source) -> FileLayout:
    """Scan every row for its keys, since a key such as the label may first occur in the last."""
    head = lines.read_head(file, source.encoding)
    ranges = lines.split_ranges(file, head, has_quotes=False)
    types: dict[tuple[str, ...], set[str]] = {}
    has_rows = False
    for span in ranges:
        if rows := _read_lines(file, source.encoding, *span):
            has_rows = True
            for path, type_name in _list_fields(_infer_structure(rows, file), file):
                types.setdefault(path, set()).add(type_name)
    check_column_count(len(types), file)
    # An object that is null in a whole range is reported there as a value.
    parents = {path[:length] for path in types for length in range(len(path))}
    paths = [path for path in types if path not in parents]
    check_unique_names(map(".".join, paths), file)
    column_types = {".".join(path): types[path] - {"NULL"} for path in paths}
    columns = {
        name: Column(kind="float64") if names and names <= _NUMERIC_TYPES else None
        for name, names in column_types.items()
    }
    pointers = {".".join(path): _format_pointer(path) for path in paths}
    readers: list[RowReader] = [
        partial(_read_rows, file, source.encoding, pointers, *span) for span in ranges if has_rows
    ]
    return FileLayout(file, columns, readers, lines.estimate_text_bytes(file))


def _read_lines(file: InputFile, encoding: str, start: int, stop: int | None) -> pa.Array:
    text = pa.array([lines.read_range(file, encoding, start, stop)], pa.large_string())
    rows = pc.utf8_trim(pc.split_pattern(text, "\n").flatten(), " \t\ufeff")
    lengths = pc.binary_length(rows)
    if pc.max(lengths).as_py() > lines.MAX_ROW_BYTES:
        raise lines.create_row_length_error(file)
    return rows.filter(pc.greater(lengths, 0))


def _run_query(query: str, rows: pa.Array, *parameters: Any) -> pa.ChunkedArray:
    with connect_duckdb() as database:
        database.register("lines", pa.table({"line": rows}))
        return database.sql(query, params=parameters).to_arrow_table().column(0)


def _infer_structure(rows: pa.Array, file: InputFile) -> Any:
    """Return the rows' keys as nested dictionaries, with DuckDB's type name at each leaf."""
    query = "select line from lines where not (line like '{%' and json_valid(line)) limit 1"
    if invalid := _run_query(query, rows).to_pylist():
        raise InputError(
            f"A line of {file} is not a JSON object: {invalid[0][:80]!r}. JSON lines have one "
            "object on each line, as pandas writes with orient='records', lines=True."
        )
    structure = _run_query("select json_group_structure(line::json) from lines", rows)[0].as_py()
    try:
        return json.loads(structure)
    except RecursionError:
        raise _create_depth_error(file) from None


def _list_fields(
    structure: Any, file: InputFile, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], str]]:
    if len(path) > MAX_DEPTH:
        raise _create_depth_error(file)
    if isinstance(structure, dict):
        for key, value in structure.items():
            yield from _list_fields(value, file, (*path, key))
    elif path:
        yield path, "ARRAY" if isinstance(structure, list) else structure


def _create_depth_error(file: InputFile) -> InputError:
    return InputError(f"Objects in {file} are nested deeper than the limit of {MAX_DEPTH} levels.")


def _format_pointer(path: tuple[str, ...]) -> str:
    """Return the JSON Pointer (RFC 6901) of a sequence of keys."""
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in path)


def _read_rows(
    file: InputFile,
    encoding: str,
    pointers: dict[str, str],
    start: int,
    stop: int | None,
    names: list[str],
    numeric_names: Collection[str],
) -> pa.Table:
    """Read values as strings, so that a column of mixed types is parsed as in a CSV file."""
    rows = _read_lines(file, encoding, start, stop)
    query = "select json_extract_string(line, ?) from lines"
    values = _run_query(query, rows, [pointers[name] for name in names])
    columns = {name: pc.list_element(values, index) for index, name in enumerate(names)}
    for name in columns.keys() & numeric_names:
        with suppress(pa.ArrowInvalid):  # ColumnParser converts or reports the values.
            columns[name] = columns[name].cast(pa.float64())
    return pa.table(columns)
