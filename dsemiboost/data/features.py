"""The columns of X: validation, selection by name or position, and hashing."""

import pickle
import sys
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Self

import narwhals as nw
import numpy as np
import pandas as pd
import xxhash
from pandas.api.types import is_float_dtype, is_numeric_dtype
from scipy import sparse
from sklearn.utils import check_array
lazy import dask.array as da
lazy from dask.array.utils import meta_from_array

from dsemiboost.data.encoder import Encoder
from dsemiboost.data.encodings import PretrainedEncoding
from dsemiboost.data.frames import MAX_LEVELS, MAX_MAGNITUDE, check_magnitude, create_dtype_error
from dsemiboost.data.input_formats import InputFormats
from dsemiboost.data.pretrained import find_model_directory
from dsemiboost.data.sizes import MAX_DENSE_COLUMNS
from dsemiboost.data.zarr_arrays import check_zarr_array
from dsemiboost.errors import InputError, Setting
from dsemiboost.rows import Rows

SPARSE_WIDTH = 256  # the assumed number of stored values in a sparse row, for sizing blocks
_DTYPE_NAMES = {"f": "numbers", "U": "strings", "M": "dates", "m": "durations", "O": "objects"}
_MASK_VALUES = {"f": 0, "M": pd.Timestamp(0), "m": pd.Timedelta(0), "U": "masked", "O": "masked"}


def is_instance(value: Any, module_name: str, *class_names: str) -> bool:
    """Test `isinstance` without an import: a module that is not loaded has no instances."""
    module = sys.modules.get(module_name)
    return any(isinstance(value, getattr(module, name, ())) for name in class_names)


def is_lazy(data: Any) -> bool:
    """Return whether `data` is a Dask array, frame or series, or a zarr array."""
    return (
        is_instance(data, "dask.array", "Array")
        or is_instance(data, "dask.dataframe", "DataFrame", "Series")
        or is_instance(data, "zarr", "Array")
    )


def to_dask(data: Any) -> Any:
    """Convert a lazy collection to a Dask collection whose chunks hold complete rows."""
    if is_instance(data, "zarr", "Array"):
        check_zarr_array(data)
        data = da.from_zarr(data)
    if isinstance(data, da.Array) and data.ndim == 2 and data.numblocks[1] > 1:
        data = data.rechunk({1: -1})
    return data


def to_pandas(data: Any) -> Any:
    """Convert a frame or series of polars, Arrow or the like to pandas. Return other data as is."""
    if isinstance(data, np.ndarray | pd.DataFrame | pd.Series):
        return data
    wrapped = nw.from_native(data, pass_through=True, allow_series=True)
    if isinstance(wrapped, nw.LazyFrame):
        # Two runs, since only a query with a fixed row order pairs with y or with predictions.
        frame, other = (wrapped.collect().to_pandas() for _ in range(2))
        if not frame.equals(other):
            raise InputError(
                f"This {type(data).__name__} gives its rows in another order each time, as a join, "
                "group_by or unique does, so they would not line up with labels or predictions. "
                "Sort it by a unique key, or collect it once and take X and y from the result."
            )
        return frame
    return wrapped.to_pandas() if isinstance(wrapped, nw.DataFrame | nw.Series) else data


def fill_masked(array: Any, fill_value: Any = np.nan) -> Any:
    """Replace the masked entries of a NumPy or Dask array. Return other data as is."""
    is_dask = is_instance(array, "dask.array", "Array")
    if not np.ma.isMaskedArray(meta_from_array(array) if is_dask else array):
        return array
    dtype = object if fill_value is None else np.result_type(array.dtype, np.float32)
    if is_dask:
        return array.map_blocks(fill_masked, fill_value, meta=np.empty((0,) * array.ndim, dtype))
    return np.where(np.ma.getmaskarray(array), fill_value, array.data.astype(dtype))


def validate_table(X: Any, min_rows: int = 1) -> Any:
    """Return X as a two-dimensional array, CSR matrix, data frame or Dask collection."""
    X = fill_masked(to_dask(X) if is_lazy(X) else to_pandas(X))
    if isinstance(X, pd.Series) and X.dtype.kind in "OU":
        raise InputError("X is a series. Pass a data frame, such as X.to_frame().")
    if not is_lazy(X) and not isinstance(X, pd.DataFrame):
        return _validate_array(X, min_rows)
    if X.ndim != 2 or X.shape[1] == 0:
        raise InputError("X must be a table with one row a sample and at least one column.")
    if not hasattr(X, "columns"):
        return X.astype(np.float64) if X.dtype == object else X
    if X.columns.has_duplicates:
        repeated = X.columns[X.columns.duplicated()][0]
        raise InputError(f"X has more than one column named {repeated!r}. Rename or drop one.")
    return X


def _validate_array(X: Any, min_rows: int) -> Any:
    return check_array(
        X, accept_sparse="csr", ensure_all_finite=False, ensure_min_samples=min_rows, input_name="X"
    )


def is_sparse(X: Any) -> bool:
    """Return whether X is a sparse matrix, or a Dask array of sparse chunks."""
    chunk = meta_from_array(X) if is_instance(X, "dask.array", "Array") else X
    return hasattr(type(chunk), "tocsr")


def estimate_feature_count(X: Any, used: Sequence[int] | None = None) -> int:
    """Estimate the number of values in an encoded row. Raise if X exceeds the column limit."""
    used = range(X.shape[1]) if used is None else used
    if is_sparse(X):
        return min(len(used), SPARSE_WIDTH)
    if len(used) > MAX_DENSE_COLUMNS:
        raise InputError(
            f"X has {len(used):,} columns, and the limit for dense data is {MAX_DENSE_COLUMNS:,}. "
            "Pass a sparse matrix, or check that X is not transposed."
        )
    dtypes = list(getattr(X, "dtypes", ()))
    others = [position for position in used if dtypes and not is_numeric_dtype(dtypes[position])]
    return len(used) + sum(_estimate_encoded_width(X[X.columns[position]]) for position in others)


def _estimate_encoded_width(column: Any) -> int:
    """Return the length of a column's vectors if it is known without computing, else a default."""
    if length := getattr(getattr(column.dtype, "pyarrow_dtype", None), "list_size", None):
        return length
    values = column.iloc[:1_000].dropna() if isinstance(column, pd.Series) else []
    first = next(iter(values), None)
    return len(first) if isinstance(first, np.ndarray | list | tuple) else MAX_LEVELS // 2


@dataclass(frozen=True)
class Features:
    """A selection of the training table's columns, and optionally their encoder."""

    n_columns: int
    names: list[Any] | None  # of all the columns, if X was a data frame
    used: list[int] | None = None  # positions; None means all
    encoder: Encoder | None = None
    dtype_codes: str = ""  # a key of _DTYPE_NAMES for each column of a frame
    masked: list[int] = field(default_factory=list)  # positions whose values become a constant
    formats: InputFormats = field(default_factory=InputFormats)  # a model stores them separately

    @classmethod
    def from_table(cls, X: Any, columns: Sequence[Any] | None = None, option: str = "") -> Self:
        """Select `columns` of X by name, position or mask. Errors name the parameter `option`."""
        names = X.columns.tolist() if hasattr(X, "columns") else None
        dtype_codes = "".join(map(_get_dtype_code, X.dtypes)) if names else ""
        if columns is None:
            return cls(X.shape[1], names, dtype_codes=dtype_codes)
        setting = Setting(f"model.{option}")
        if len(columns) == X.shape[1] and all(isinstance(c, bool | np.bool_) for c in columns):
            used = np.flatnonzero(columns).tolist()
        else:
            used = [_find_position(column, names or [], X.shape[1], setting) for column in columns]
        if not used or len(set(used)) < len(used):
            raise InputError(t"{setting} must name at least one column, and none twice.")
        return cls(X.shape[1], names, used, dtype_codes=dtype_codes)

    def exclude_columns(self, positions: Collection[int]) -> Self:
        """Return the selection without the columns at `positions`."""
        kept = [position for position in self.positions if position not in positions]
        return self if len(kept) == len(self.positions) else replace(self, used=kept)

    def mask_columns(self, positions: Collection[int]) -> Self:
        """Return the same selection, with a constant in the columns at `positions`."""
        return replace(self, masked=[each for each in self.positions if each in positions])

    @property
    def positions(self) -> Sequence[int]:
        """The positions of the used columns."""
        return range(self.n_columns) if self.used is None else self.used

    @property
    def used_names(self) -> list[Any] | None:
        if self.names is None or self.used is None:
            return self.names
        return [self.names[position] for position in self.used]

    def check_columns(self, X: Any) -> None:
        """Raise if X lacks a used column: by name if both tables have names, else by count."""
        if self.used_names is not None and hasattr(X, "columns"):
            available = {*X.columns, *self.formats.list_converted_names(X.columns)}
            if missing := [name for name in self.used_names if name not in available]:
                raise InputError(
                    f"X lacks {len(missing)} of the columns that the model was fitted on: "
                    f"{', '.join(map(repr, missing[:10]))}."
                )
        elif X.shape[1] != self.n_columns:
            raise InputError(
                f"X has {X.shape[1]} features, but SemiBoostClassifier is expecting "
                f"{self.n_columns} features as input."
            )
        elif self.names and all(isinstance(name, str) for name in self.names):
            warnings.warn(
                "X does not have valid feature names, but SemiBoostClassifier was fitted with "
                "feature names",
                stacklevel=2,
            )
        elif self.names is None and isinstance(next(iter(getattr(X, "columns", [0]))), str):
            warnings.warn(
                "X has feature names, but SemiBoostClassifier was fitted without feature names",
                stacklevel=2,
            )

    def select_columns(self, block: Rows) -> Rows:
        """Return the used columns, in the container type that they had in training."""
        if self.names is None:
            if not isinstance(block, np.ndarray):
                block = _validate_array(block, min_rows=0)
            block = block if self.used is None else block[:, self.used]
            return (
                np.where(np.isin(self.positions, self.masked), 0, block) if self.masked else block
            )
        if not isinstance(block, pd.DataFrame):
            dense = block.toarray() if sparse.issparse(block) else block
            block = pd.DataFrame(dense, columns=self.names, copy=False)
        block = self.formats.convert_frame(block)
        if block.columns.tolist() != self.used_names:
            block = block[self.used_names]
        if self.masked:
            block = block.copy(deep=False)
            for position in self.masked:
                block[self.names[position]] = _MASK_VALUES[self.dtype_codes[position]]
        return block

    def __call__(self, block: Rows) -> Rows:
        block = self.select_columns(block)
        if self.encoder:
            return self.encoder.transform(block)
        if self.dtype_codes:
            self._check_dtypes(block)
        return block

    def _check_dtypes(self, frame: pd.DataFrame) -> None:
        """Raise if a learner that takes the frame as it is would get another type of value."""
        for position, (name, dtype) in zip(self.positions, frame.dtypes.items(), strict=True):
            codes = {self.dtype_codes[position], _get_dtype_code(dtype)}
            if len(codes) > 1 and "O" not in codes and frame[name].notna().any():
                raise create_dtype_error(frame[name], _DTYPE_NAMES[self.dtype_codes[position]])

    def relocate_text_model(self, text_model: Any) -> Self:
        """If `text_model` is a directory, load the pretrained model of training from there."""
        if not (self.encoder and text_model and (directory := find_model_directory(text_model))):
            return self
        terms = [
            replace(term, model_name=directory) if isinstance(term, PretrainedEncoding) else term
            for term in self.encoder.terms
        ]
        return replace(self, encoder=replace(self.encoder, terms=terms))

    def to_dict(self) -> dict[str, Any]:
        """Serialize to built-in types and numeric arrays. The keys are a stored format."""
        return {
            "n_columns": self.n_columns,
            "names": self.names,
            "used": self.used,
            "encoder": self.encoder and self.encoder.to_dict(),
            "dtype_codes": self.dtype_codes,
            "masked": self.masked,
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Invert `to_dict`."""
        encoder = data["encoder"] and Encoder.from_dict(data["encoder"])
        columns = data["n_columns"], data["names"], data["used"]
        return cls(*columns, encoder, data["dtype_codes"], data.get("masked", []))

    @classmethod
    def from_format_1(cls, data: Mapping[str, Any]) -> Self:
        """Read the "features" entry of model format 1."""
        encoder = data["encoder"] and Encoder.from_format_1(data["encoder"])
        return cls(data["n_columns"], data["names"], data["used"], encoder)


def _get_dtype_code(dtype: Any) -> str:
    if dtype.kind in "biuf":
        return "f"
    return "U" if dtype.type is str else dtype.kind if dtype.kind in "Mm" else "O"


def _find_position(column: Any, names: list[Any], n_columns: int, setting: Setting) -> int:
    if not isinstance(column, bool | np.bool_):
        if column in names:
            return names.index(column)
        if isinstance(column, Integral) and 0 <= int(column) < n_columns:
            return int(column)
    raise InputError(t"{setting} names {column!r}, which is not a column of X.")


def check_finite(block: Rows) -> None:
    """Raise an error that names the first column with a value that float32 cannot represent."""
    if sparse.issparse(block):
        for index in np.flatnonzero(np.abs(block.data) > np.float64(MAX_MAGNITUDE))[:1]:
            check_magnitude(block.data[[index]], int(block.indices[index]))
        return
    names: Sequence[Any] = range(block.shape[1])
    if isinstance(block, pd.DataFrame):
        floats = block.loc[:, [is_float_dtype(dtype) for dtype in block.dtypes]]
        names, block = floats.columns.tolist(), floats.to_numpy(float, na_value=np.nan)
    for index in np.flatnonzero((np.abs(block) > np.float64(MAX_MAGNITUDE)).any(axis=0)).tolist():
        check_magnitude(block[:, index], names[index])


def hash_blocks(*blocks: Rows) -> str:
    """Hash the blocks' values, dtypes and column names. Stores are keyed by the result."""
    state = xxhash.xxh3_128()
    for block in blocks:
        if isinstance(block, pd.DataFrame):
            state.update(hash_blocks(*(column for _, column in block.items())).encode())
            state.update(repr(block.columns.tolist()).encode())
        elif isinstance(block, tuple):
            state.update(hash_blocks(*block).encode())
        elif sparse.issparse(block):
            state.update(
                hash_blocks(np.array(block.shape), block.indptr, block.indices, block.data).encode()
            )
        elif block is None or block.dtype == object or block.dtype.type is list:
            state.update(pickle.dumps(block if block is None else block.tolist()))
        else:
            state.update(f"{block.dtype}{block.shape}".encode())
            if not isinstance(block.dtype, np.dtype):
                block = pd.util.hash_pandas_object(block, index=False)
            state.update(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)
    return state.hexdigest()
