"""zarr stores: a 2-D array of features, alone or in a group with 1-D arrays of labels and ids."""

import re
from collections.abc import Collection
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import pyarrow as pa
import zarr
from zarr.errors import ChunkNotFoundError

from dsemiboost.config import Source
from dsemiboost.data.columns import find_integer_columns, get_column
from dsemiboost.data.notation import NUMBER
from dsemiboost.data.zarr_arrays import (
    FILL_ATTRIBUTES,
    OFFSET_ATTRIBUTE,
    SCALE_ATTRIBUTE,
    get_decoding_attributes,
)
from dsemiboost.errors import InputError, Setting
from dsemiboost.execution.tasks import make_unique_name
from dsemiboost.files import partitions
from dsemiboost.files.formats import InputFile, wrap_read_errors
from dsemiboost.files.partitions import FileLayout, RowReader, check_column_count
from dsemiboost.storage.zarr_store import open_zarr_store


def inspect_zarr(file: InputFile, source: Source) -> FileLayout:
    """Return the 1-D arrays as columns, partitioned at the same rows as the features."""
    features, vectors = _open_arrays(file, source)
    check_column_count(features.shape[1], file)
    step = _get_block_rows(features)
    schema = pa.schema({name: _convert_to_arrow(array[:0]).type for name, array in vectors.items()})
    columns = {field.name: get_column(field.type) for field in schema}
    readers: list[RowReader] = [
        partial(_read_rows, file, source, slice(start, start + step))
        for start in range(0, features.shape[0], step)
    ]
    memory_bytes = partitions.PARTITION_BYTES  # so that each block of features is one partition
    integer_columns = find_integer_columns(schema)
    return FileLayout(file, columns, readers, memory_bytes, integer_columns=integer_columns)


def read_zarr_features(files: list[InputFile], source: Source) -> da.Array:
    """Concatenate the stores' features lazily, in blocks of whole rows."""
    arrays = [_open_arrays(file, source)[0] for file in files]
    if len(widths := {array.shape[1] for array in arrays}) > 1:
        raise InputError(f"The zarr arrays differ in their number of columns: {sorted(widths)}.")
    markers = [float(marker) for marker in source.missing if NUMBER.fullmatch(marker)]
    return da.concatenate(
        [
            da.map_blocks(
                partial(_read_block, file, array, markers),
                chunks=da.core.normalize_chunks((_get_block_rows(array), -1), array.shape),
                meta=_read_values(file, array, slice(0), markers),
                name=make_unique_name("read-zarr"),
            )
            for file, array in zip(files, arrays, strict=True)
            if array.shape[0]
        ]
    )


def _open_arrays(file: InputFile, source: Source) -> tuple[zarr.Array, dict[str, zarr.Array]]:
    """Return the 2-D array of features, and the 1-D arrays that have a value for each row."""
    try:
        node = zarr.open(open_zarr_store(file.location, read_only=True), mode="r")
        arrays = dict(sorted(node.arrays())) if isinstance(node, zarr.Group) else {"X": node}
    except ValueError as error:
        if "rectilinear" not in str(error).lower():
            raise
        raise InputError(
            f"{file} has chunks of variable size, which zarr reads only as an experimental "
            "feature. Rewrite it with a regular chunk grid."
        ) from error
    config: Any = {"read_missing_chunks": source.fill_missing_chunks}
    arrays = {name: array.with_config(config) for name, array in arrays.items()}
    matrices = {name: array for name, array in arrays.items() if array.ndim == 2}
    features = next(iter(matrices.values())) if len(matrices) == 1 else matrices.get("X")
    if features is None or features.dtype.kind not in "biuf":
        shapes = {name: array.shape for name, array in arrays.items()}
        raise InputError(
            f"{file} holds arrays of shapes {shapes}; expected one numeric 2-D array, "
            "or one named X among several."
        )
    return features, {name: a for name, a in arrays.items() if a.shape == features.shape[:1]}


def _get_block_rows(array: zarr.Array) -> int:
    """Return a multiple of the chunk length, so that no chunk is decoded twice."""
    chunk_rows = max(array.read_chunk_sizes[0], default=1) or 1
    chunk_bytes = chunk_rows * max(1, array.shape[1]) * array.dtype.itemsize
    return chunk_rows * max(1, partitions.PARTITION_BYTES // chunk_bytes)


def _read_block(
    file: InputFile, array: zarr.Array, markers: list[float], block_info: dict | None = None
) -> np.ndarray:
    assert block_info
    with wrap_read_errors(file):
        return _read_values(file, array, slice(*block_info[None]["array-location"][0]), markers)


def _read_values(
    file: InputFile, array: zarr.Array, rows: slice, markers: Collection[float] = ()
) -> np.ndarray:
    """Return the rows, with NaN for `markers`, after applying the array's CF attributes."""
    try:
        values = np.asarray(array[rows])
    except ChunkNotFoundError as error:
        key = re.findall(r"chunk '(.*?)'", str(error))[0]
        raise InputError(
            t"The chunk {f'{array.path}/{key}'.lstrip('/')!r} of {file} is missing. Copy the store "
            t"again, or set {Setting('data.fill_missing_chunks', True)} if the writer omitted "
            t"chunks that equal the fill value, {array.fill_value}."
        ) from error
    if values.dtype.kind not in "iuf":
        return values
    attributes = get_decoding_attributes(array)
    if markers := [*markers, *(attributes[k] for k in FILL_ATTRIBUTES if k in attributes)]:
        values = np.where(np.logical_or.reduce([values == m for m in markers]), np.nan, values)
    if SCALE_ATTRIBUTE in attributes or OFFSET_ATTRIBUTE in attributes:
        scale = float(attributes.get(SCALE_ATTRIBUTE, 1))
        values = values * scale + attributes.get(OFFSET_ATTRIBUTE, 0)
    return values


def _convert_to_arrow(values: object) -> pa.Array:
    array = np.asarray(values)
    if array.dtype.kind in "OSTU":
        return pa.array(array.tolist(), pa.string())
    return pa.array(array, from_pandas=True)


def _read_rows(
    file: InputFile, source: Source, rows: slice, names: list[str], _: Collection[str]
) -> pa.Table:
    vectors = _open_arrays(file, source)[1]
    return pa.table(
        {name: _convert_to_arrow(_read_values(file, vectors[name], rows)) for name in names}
    )
