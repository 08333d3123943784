"""Parquet files, partitioned along their row groups."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dsemiboost.data.columns import (
    FLOAT_KINDS,
    Column,
    decode_dictionary,
    find_integer_columns,
    get_column,
    is_list_type,
    is_string_type,
)
from dsemiboost.errors import InputError
from dsemiboost.files import partitions
from dsemiboost.files.formats import InputFile
from dsemiboost.files.partitions import (
    FileLayout,
    RowReader,
    check_column_count,
    check_unique_names,
)

MAX_EXPANSION = 200  # of strings, relative to the file's size
_EXPANSION_FLOOR_BYTES = 256 * 2**20  # below which any expansion is harmless
_BATCH_ROWS = 4096
_SAVED_INDEX = re.compile(r"__index_level_[0-9]+__|__null_dask_index__")


def inspect_parquet(file: InputFile) -> FileLayout:
    """Read a file's columns and row ranges from its footer."""
    with file.open_stream() as stream:
        parquet = pq.ParquetFile(stream)
        schema, metadata = parquet.schema_arrow, parquet.metadata
        check_column_count(len(schema), file)
        check_unique_names(schema.names, file)
        columns = {field.name: _get_column(parquet, field) for field in schema}
    known = [column for column in columns.values() if column]
    check_column_count(sum(column.get("width", 1) for column in known), file)
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    stored_bytes = sum(group.total_byte_size for group in groups)
    _check_expansion(stored_bytes, file)
    fixed_bytes = sum((4 if c["kind"] == "float32" else 8) * c.get("width", 1) for c in known)
    row_bytes = max(fixed_bytes, stored_bytes // max(metadata.num_rows, 1), 8)
    dictionary_names = _list_dictionary_strings(schema, groups)
    readers: list[RowReader] = [
        partial(_read_rows, file, dictionary_names, *row_range)
        for row_range in _split_row_groups([group.num_rows for group in groups], row_bytes)
    ]
    return FileLayout(
        file,
        columns,
        readers,
        row_bytes * metadata.num_rows,
        unnamed_columns=frozenset(filter(_SAVED_INDEX.fullmatch, columns)),
        integer_columns=find_integer_columns(schema),
    )


def _get_column(parquet: pq.ParquetFile, field: pa.Field) -> Column | None:
    if not is_list_type(field.type):
        return get_column(field.type)
    if (item := get_column(field.type.value_type)) and item["kind"] in FLOAT_KINDS:
        for batch in parquet.iter_batches(64, columns=[field.name]):
            if width := pc.max(pc.list_value_length(batch[0])).as_py():
                return Column(kind=item["kind"], width=width)
    return None


def _list_dictionary_strings(schema: pa.Schema, groups: list[pq.RowGroupMetaData]) -> list[str]:
    """Return the dictionary-encoded string columns that could decode to an excessive size."""
    names = {field.name for field in schema if is_string_type(field.type)}
    max_bytes = Counter[str]()
    for group in groups if names else ():
        for chunk in map(group.column, range(group.num_columns)):
            if chunk.has_dictionary_page and chunk.path_in_schema in names:
                max_bytes[chunk.path_in_schema] += group.num_rows * chunk.total_uncompressed_size
    return [name for name, size in max_bytes.items() if size > _EXPANSION_FLOOR_BYTES]


def _check_expansion(decoded_bytes: int, file: InputFile) -> None:
    if decoded_bytes > max(_EXPANSION_FLOOR_BYTES, MAX_EXPANSION * file.size):
        raise InputError(
            f"{file} decodes to at least {decoded_bytes >> 20:,} MB; the limit is {MAX_EXPANSION} "
            "times the size of the file. Replace its long repeated strings with short ones."
        )


def _split_row_groups(sizes: list[int], row_bytes: int) -> Iterator[tuple[list[int], int, int]]:
    """Yield (row groups, start row, stop row). Small groups are joined and large ones sliced."""
    max_rows = max(1, partitions.SEQUENTIAL_PARTITION_BYTES // row_bytes)
    groups, row_count = [], 0
    for group, size in enumerate(sizes):
        groups.append(group)
        row_count += size
        if row_count * row_bytes >= partitions.PARTITION_BYTES or group == len(sizes) - 1:
            slice_count = -(-row_count // max_rows)
            for i in range(slice_count):
                yield groups, row_count * i // slice_count, row_count * (i + 1) // slice_count
            groups, row_count = [], 0


def _read_rows(
    file: InputFile,
    dictionary_names: list[str],
    groups: list[int],
    start: int,
    stop: int,
    names: list[str],
    _: Collection[str],
) -> pa.Table:
    with file.open_stream() as stream:
        parquet = pq.ParquetFile(
            stream, read_dictionary=dictionary_names, buffer_size=2**20, pre_buffer=False
        )
        table = _read_slice(parquet, groups, start, stop, names)
    table.validate(full=True)  # Parquet has no checksum by default, so strings may not be UTF-8.
    if not any(map(pa.types.is_dictionary, table.schema.types)):
        return table
    _check_expansion(sum(map(_measure_decoded_strings, table.columns)), file)
    return pa.table([decode_dictionary(column) for column in table.columns], table.column_names)


def _read_slice(
    parquet: pq.ParquetFile, groups: list[int], start: int, stop: int, names: list[str]
) -> pa.Table:
    if stop - start == sum(parquet.metadata.row_group(i).num_rows for i in groups):
        return parquet.read_row_groups(groups, names, use_threads=False)
    batches, offset = [], 0
    for batch in parquet.iter_batches(_BATCH_ROWS, groups, names, use_threads=False):
        if offset + len(batch) > start:
            batches.append(batch[max(0, start - offset) : stop - offset])
        if (offset := offset + len(batch)) >= stop:
            break
    return pa.Table.from_batches(batches)


def _measure_decoded_strings(column: pa.ChunkedArray) -> int:
    if not (pa.types.is_dictionary(column.type) and is_string_type(column.type.value_type)):
        return 0
    lengths = (pc.binary_length(chunk.dictionary).take(chunk.indices) for chunk in column.chunks)
    return sum(pc.sum(each).as_py() or 0 for each in lengths)
