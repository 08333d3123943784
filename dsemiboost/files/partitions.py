"""The layout that every format reports for a file, and the partitions that workers read from it."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby
from string.templatelib import Template
from typing import Any, NamedTuple, Protocol

import pandas as pd
import pyarrow as pa
from dask.delayed import Delayed
from fsspec.implementations.memory import MemoryFileSystem
lazy import duckdb

from dsemiboost.config import Source
from dsemiboost.data.columns import ARROW_TYPES, Column, get_flat_names, match_names
from dsemiboost.data.notation import NumberFormat, infer_number_format
from dsemiboost.data.parsing import ColumnParser
from dsemiboost.data.problems import collect_problem, raise_problems
from dsemiboost.data.sizes import MAX_DENSE_COLUMNS
from dsemiboost.errors import InputError
from dsemiboost.execution.session import Session
from dsemiboost.files.formats import InputFile, wrap_read_errors

PARTITION_BYTES = 32 * 2**20
# A partition inside a compressed stream or a row group has to decode all that precedes it.
SEQUENTIAL_PARTITION_BYTES = 4 * PARTITION_BYTES
MAX_FILES_PER_TASK = 256
_PANDAS_DTYPES = {
    pa.int64(): pd.Int64Dtype(),
    pa.bool_(): pd.BooleanDtype(),
}


class ColumnHints(NamedTuple):
    """What the options and the training schema say about a file before it is inspected."""

    names: Collection[str]  # normalized names of the expected columns
    id_name: str | None  # normalized
    numeric_names: Collection[str] | None  # None without a training schema
    number_formats: Mapping[str, NumberFormat]  # of the training files, by separator
    feature_names: Collection[str]  # of the training schema
    fallback_options: Mapping[str, str]  # for a file that lacks those features without them


class RowReader(Protocol):
    def __call__(self, names: list[str], numeric_names: Collection[str]) -> pa.Table:
        """Read the columns `names` of one row range. It may parse `numeric_names` as floats."""


@dataclass(frozen=True)
class FileLayout:
    """The columns of a file, and a reader for each of its row ranges."""

    file: InputFile
    columns: dict[str, Column | None]  # None where the type must be inferred from the values
    readers: list[RowReader]
    memory_bytes: int  # the approximate size in memory of all ranges together
    number_format: NumberFormat = field(default_factory=NumberFormat)
    separator: str = ""
    unnamed_columns: frozenset[str] = frozenset()
    integer_columns: frozenset[str] = frozenset()
    partition_columns: frozenset[str] = frozenset()  # from directory names, and not in the file

    def match_names(self, names: Iterable[str]) -> dict[str, str]:
        """Map each of `names` that the file has to the file's spelling of it."""
        return match_names(names, self.columns)


@dataclass(frozen=True)
class RawRows:
    """Unparsed columns of one file, or of consecutive files that store them alike."""

    layout: FileLayout
    columns: dict[str, pa.ChunkedArray]
    source: Source

    def parse_frame(self, columns: Mapping[str, Column]) -> pd.DataFrame:
        parsed: dict[str, pa.Array] = {}
        problems: list[InputError] = []
        for name, column in columns.items():
            parser, values = self.create_parser(name), self.columns[name]
            with collect_problem(problems):
                if "width" in column:
                    elements = map(pa.array, parser.parse_vectors(values, column).T)
                    parsed |= zip(get_flat_names(name, column), elements, strict=True)
                else:
                    parsed[name] = parser.parse_values(values, column)
        raise_problems(problems)
        return _convert_to_frame(parsed)

    def parse_series(self, name: str, column: Column) -> pd.Series:
        return self.parse_frame({name: column})[name]

    def parse_ids(self, name: str, column: Column) -> pd.Series:
        is_padded = self.layout.file.format in ("csv", "excel")
        parser = self.create_parser(name)
        ids = parser.parse_ids(self.columns[name], column["kind"], trim=is_padded)
        return _convert_to_frame({name: ids})[name]

    def create_parser(self, name: str) -> ColumnParser:
        return ColumnParser(name, self.source, str(self.layout.file), self.layout.number_format)


@dataclass(frozen=True)
class Partition:
    """What one task reads: a row range of a large file, or several small files."""

    ranges: list[tuple[FileLayout, RowReader]]
    source: Source

    def map_rows[T](
        self,
        function: Callable[[RawRows], T],
        names: Collection[str],
        numeric_names: Collection[str] = (),
    ) -> list[T]:
        """Read the columns `names`, and apply `function` to each run of rows that are stored alike.

        A column that a file lacks is all missing.
        """
        tables = [
            (layout, _read_range(layout, reader, names, numeric_names))
            for layout, reader in self.ranges
        ]
        try:
            runs = groupby(tables, lambda x: (x[0].file.format, x[0].number_format, x[1].schema))
            return [function(self._concatenate_tables(list(run))) for _, run in runs]
        except InputError:
            if len(tables) == 1:
                raise
        # One file at a time, so that the error names the right one.
        return [function(self._concatenate_tables([pair])) for pair in tables]

    def _concatenate_tables(self, run: list[tuple[FileLayout, pa.Table]]) -> RawRows:
        table = pa.concat_tables(table for _, table in run)
        table = table.combine_chunks() if len(run) > 1 else table
        columns = dict(zip(table.column_names, table.columns, strict=True))
        return RawRows(run[0][0], columns, self.source)


def create_partitions(layouts: Iterable[FileLayout], source: Source) -> list[Partition]:
    ranges = [
        ((replace(layout, readers=[]), reader), layout.memory_bytes)
        for layout in layouts
        for reader in layout.readers
    ]
    return [Partition(batch, source) for batch in batch_by_size(ranges)]


def batch_by_size[T](sized_items: Iterable[tuple[T, int]]) -> Iterator[list[T]]:
    """Group consecutive (item, size in bytes) pairs into the work of one task."""
    batch: list[T] = []
    total = 0
    for item, size in sized_items:
        if batch and (total + size > PARTITION_BYTES or len(batch) == MAX_FILES_PER_TASK):
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch


def concatenate_rows[T: (pd.DataFrame, pd.Series)](parts: list[T]) -> T:
    return parts[0] if len(parts) == 1 else pd.concat(parts, ignore_index=True)


def create_empty_frame(columns: Mapping[str, Column]) -> pd.DataFrame:
    """Return a frame with the names and dtypes that `RawRows.parse_frame` gives."""
    return _convert_to_frame(
        {
            flat_name: pa.array([], ARROW_TYPES[column["kind"]])
            for name, column in columns.items()
            for flat_name in get_flat_names(name, column)
        }
    )


def find_number_format(
    samples: Iterable[set[str]], separator: str, file: InputFile, source: Source, hints: ColumnHints
) -> NumberFormat:
    """Return the format that the options give, the `samples` of columns prove, or training had."""
    given = NumberFormat(source.decimal, source.thousands)
    trained = hints.number_formats.get(separator, NumberFormat())
    return infer_number_format(samples, given, trained, separator, str(file))


def check_unique_names(names: Iterable[str], file: InputFile, advice: Template = t"") -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            t"{file} has more than one column named {repeated[0]!r}. Rename one{advice}."
        )


def check_column_count(count: int, file: InputFile) -> None:
    if count > MAX_DENSE_COLUMNS:
        raise InputError(
            f"{file} has {count:,} columns, counting each element of a vector; "
            f"the limit is {MAX_DENSE_COLUMNS:,}."
        )


def connect_duckdb() -> duckdb.DuckDBPyConnection:
    """Return a new connection to this process's in-memory database, which reads memory:// URLs."""
    return _open_database().cursor()


def compute_tasks(tasks: Iterable[Delayed]) -> list[Any]:
    """Return the tasks' results, computed on the active cluster if there is one."""
    session = Session.from_context(lazy_input=True)
    with session.supervise_tasks():
        return session.compute(list(tasks))


@cache
def _open_database() -> duckdb.DuckDBPyConnection:
    database = duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})
    database.register_filesystem(MemoryFileSystem())
    return database


def _read_range(
    layout: FileLayout, reader: RowReader, names: Collection[str], numeric_names: Collection[str]
) -> pa.Table:
    """Return the columns `names` of one row range, under those names."""
    file_names, constants = layout.match_names(names), dict(layout.file.partition_values)
    stored_names = [name for name in file_names.values() if name not in constants]
    with wrap_read_errors(layout.file):
        table = reader(
            stored_names or list(layout.columns)[:1],  # any column gives the row count
            {file_names[name] for name in numeric_names if name in file_names},
        )
    stored = dict(zip(table.column_names, table.columns, strict=True))

    def get_values(file_name: str | None) -> pa.ChunkedArray | pa.Array:
        if file_name in stored and file_name not in constants:
            return stored[file_name]
        value = None if file_name is None else constants[file_name]
        return pa.repeat(pa.scalar(value, pa.string()), len(table))

    return pa.table({name: get_values(file_names.get(name)) for name in names})


def _convert_to_frame(arrays: Mapping[str, pa.Array]) -> pd.DataFrame:
    return pa.table(arrays).to_pandas(types_mapper=_PANDAS_DTYPES.get, use_threads=False)
