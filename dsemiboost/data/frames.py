"""The schema applied to data frames: a series is typed and parsed as a file's column is."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import infer_dtype, is_hashable

from dsemiboost.data.columns import (
    FLOAT_KINDS,
    Column,
    Kind,
    get_column,
    is_list_type,
    is_string_type,
)
from dsemiboost.data.inference import infer_feature_column
from dsemiboost.data.notation import ColumnValueError
from dsemiboost.data.parsing import ColumnParser, make_parser_options
from dsemiboost.data.problems import collect_problem
from dsemiboost.data.sizes import MAX_DENSE_COLUMNS
from dsemiboost.data.text import find_words
from dsemiboost.errors import InputError, Setting

type FeatureType = Literal["number", "boolean", "date", "time", "vector", "category", "text"]

MAX_LEVELS = 64  # the levels of a category that get a dense column each
MAX_MAGNITUDE = float(np.finfo(np.float32).max)
_MAX_DISTINCT_VALUES = 2_000  # that inference examines
_MIN_TEXT_VALUES = 10
_MICROSECONDS_PER_DAY = 86_400 * 10**6
_FEATURE_TYPES: dict[Kind, FeatureType] = {"boolean": "boolean", "date": "date", "time": "time"}


class FeatureColumn(NamedTuple):
    """How a column is used, and how its values are parsed."""

    type: FeatureType
    column: Column


NUMBER_COLUMN = FeatureColumn("number", Column(kind="float64"))


def infer_feature_types(
    sample: pd.DataFrame,
    declared: Mapping[Any, str] | None = None,
    problems: list[InputError] | None = None,
) -> dict[Any, FeatureColumn]:
    """Infer the type of each column that is not `declared`, and omit those declared "ignore".

    If `problems` is given, errors are appended to it, and their columns are omitted.
    """
    columns = {}
    for name, dtype in sample.dtypes.items():
        column_type = (declared or {}).get(name)
        if dtype.kind in "iuf" and column_type in (None, "number"):
            columns[name] = NUMBER_COLUMN
        elif column_type != "ignore":
            with nullcontext() if problems is None else collect_problem(problems):
                columns[name] = _infer_feature_type(sample[name], column_type)
    return columns


def _infer_feature_type(series: pd.Series, declared: Any) -> FeatureColumn:
    """Infer how to use a column from a sample of it, unless its type is `declared`."""
    if declared in ("category", "text"):
        return FeatureColumn(declared, Column(kind="text", literals=["NA"]))
    try:
        column = _infer_column(series)
    except InputError:
        if declared is None:
            raise
        column = Column(kind="float64")
    if column.get("width", 0) > MAX_DENSE_COLUMNS:
        raise InputError(
            f"Column {series.name!r} holds vectors of {column['width']:,} elements; the limit is "
            f"{MAX_DENSE_COLUMNS:,}."
        )
    inferred = "vector" if "width" in column else _FEATURE_TYPES.get(column["kind"], "number")
    if column["kind"] == "text":
        column.pop("categories", None)  # the encoding matches spellings itself
        inferred = "text" if _is_free_text(series) else "category"
    if declared == "number" and "unit" not in column and inferred != "time":
        return FeatureColumn("number", _infer_number_marks(series))
    if declared in (None, inferred) or (declared, inferred) == ("number", "time"):
        return FeatureColumn(inferred, column)
    return FeatureColumn(declared, Column(kind=declared))


def make_type_setting(name: Any, column_type: str) -> Setting:
    """Return the setting that declares the type of one column, for an error message."""
    return Setting("model.column_types", {name: column_type})


def _infer_column(series: pd.Series) -> Column:
    if isinstance(series.dtype, pd.CategoricalDtype):
        return Column(kind="text", literals=["NA"])
    values, name = to_arrow(series), str(series.name)
    if is_list_type(values.type):
        element = get_column(values.type.value_type)
        width = pc.max(pc.list_value_length(values)).as_py()
        if width and element and element["kind"] in (*FLOAT_KINDS, "boolean"):
            return Column(kind="float32", width=width)
    elif is_string_type(values.type) and values.null_count < len(values):
        with _replace_file_advice(series.name):
            distinct = ColumnParser(name).find_distinct(values, _MAX_DISTINCT_VALUES)
            return infer_feature_column(name, distinct)
    elif column := get_column(values.type):
        return column
    if all(map(is_hashable, series.dropna().iloc[:100])):
        return Column(kind="text")
    raise InputError(
        t"Column {series.name!r} holds nested values. Flatten it, or set "
        t"{make_type_setting(series.name, 'ignore')}."
    )


def _infer_number_marks(series: pd.Series) -> Column:
    """Return the schema of formatted numbers, with the only marks under which they all parse."""
    plain = Column(kind="float64", formatted=True)
    matches = []
    for marks in ([], [".", ","], [",", "."]):
        with suppress(InputError):
            column = plain | {"marks": list[str | None](marks)} if marks else plain
            parse_series(series, column)
            matches.append(column)
    if len(matches) == 2 and plain not in matches:
        raise InputError(
            f"The comma in column {series.name!r} could mark decimals or thousands. Convert the "
            "column to numbers."
        )
    return matches[0] if matches else plain


def _is_free_text(series: pd.Series) -> bool:
    """Return whether a column's words generalize better than its whole values."""
    values = series.dropna()
    distinct = values.drop_duplicates()
    if len(distinct) < _MIN_TEXT_VALUES:
        return False
    examples = distinct.iloc[:: 1 + len(distinct) // 200]
    phrases = [find_words(str(value)[:500]) for value in examples]
    if len(set(phrases)) == 1:  # only numbers vary, as in "Order 1041"
        return False
    word_count = np.mean([len(words) for words in phrases])
    if 2 * len(distinct) > len(values):
        return bool(word_count >= (0.9 if len(distinct) > MAX_LEVELS else 2))
    return bool(len(distinct) > MAX_LEVELS and word_count >= 2.5)


def parse_series(
    series: pd.Series, column: Column, options: Mapping[str, Any] | None = None
) -> pa.Array:
    """Convert a series to the Arrow type of `column`, or raise an error that names it."""
    values = to_arrow(series)
    if pa.types.is_nested(values.type) and column["kind"] == "text":
        values = _format_values(series)
    with _replace_file_advice(series.name):
        parser = ColumnParser(str(series.name), make_parser_options(options))
        parsed = parser.parse_values(values, column)
    return parsed.combine_chunks() if isinstance(parsed, pa.ChunkedArray) else parsed


def parse_vector_series(series: pd.Series, width: int) -> np.ndarray:
    """Convert a series of vectors to a float32 matrix of `width` columns."""
    with _replace_file_advice(series.name):
        column = Column(kind="float32", width=width)
        vectors = ColumnParser(str(series.name)).parse_vectors(to_arrow(series), column)
    return check_magnitude(vectors, series.name)


def get_series(frame: pd.DataFrame, position: int) -> pd.Series:
    """Return a column by position, several times faster than `iloc`. Names must be unique."""
    return frame[frame.columns[position]]


def parse_numbers(
    frame: pd.DataFrame, positions: list[int], columns: Mapping[int, Column], dtype: type
) -> np.ndarray:
    """Return the columns at `positions` as a matrix. Strings are parsed, and times are seconds."""
    if len(positions) < frame.shape[1]:
        frame = frame.take(positions, axis=1)
    times = {p for p in positions if p in columns and columns[p]["kind"] == "time"}
    if not times and all(
        isinstance(own, np.dtype) and own.kind in "biuf" for own in set(frame.dtypes)
    ):
        with np.errstate(over="ignore"):  # `check_finite` reports the column
            return frame.to_numpy(dtype)
    values = np.empty(frame.shape, dtype, order="F")
    for index, (name, series) in enumerate(frame.items()):
        if positions[index] in times:
            series = parse_series(series, Column(kind="time")).to_pandas().dt.total_seconds()
        elif series.dtype.kind == "m":
            raise create_dtype_error(series, "numbers")
        elif series.dtype.kind not in "biuf":
            column = columns.get(positions[index], Column(kind="float64"))
            series = parse_series(series, column).to_pandas()
        values[:, index] = check_magnitude(series.to_numpy(np.float64, na_value=np.nan), name)
    return values


def parse_days(series: pd.Series, column: Column | None) -> np.ndarray:
    """Convert dates to days since 1970 in UTC, with NaN for missing values."""
    if column is None and infer_dtype(series).startswith("timedelta"):
        return (pd.to_timedelta(series) / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan)
    microseconds = parse_series(series, column or Column(kind="date")).cast(pa.int64())
    return microseconds.to_numpy(zero_copy_only=False) / _MICROSECONDS_PER_DAY


def parse_texts(series: pd.Series) -> pa.Array:
    """Convert a column of free text to Arrow strings, with nulls for missing markers."""
    check_string_dtype(series, "text")
    return parse_series(series, Column(kind="text"))


def measure_text_length(series: pd.Series) -> float:
    """Return the mean number of characters in a row of a column of free text."""
    lengths = pc.utf8_length(parse_series(series, Column(kind="text")))
    return pc.sum(lengths, min_count=0).as_py() / len(series)


def check_magnitude(values: np.ndarray, name: Any) -> np.ndarray:
    """Return the `values` of column `name`, or raise if float32 cannot represent one."""
    if (is_invalid := np.abs(values) > np.float64(MAX_MAGNITUDE)).any():
        value = values[is_invalid].flat[0]
        found = "an infinite value" if np.isinf(value) else f"the value {value:g}"
        raise InputError(
            f"Column {name!r} of X holds {found}; the limit is ±{MAX_MAGNITUDE:.1e}. Replace it "
            "with a smaller number, or with a missing value."
        )
    return values


def check_string_dtype(series: pd.Series, trained_as: str) -> None:
    """Raise if a column that held strings in training holds numbers, booleans or dates."""
    values = series.cat.categories if series.dtype == "category" else series.infer_objects()
    if values.dtype.kind in "biufmM" and series.notna().any():
        raise create_dtype_error(series, trained_as)


def create_dtype_error(series: pd.Series, trained_as: str) -> InputError:
    return InputError(
        f"Column {series.name!r} holds {series.dtype} values, where it held {trained_as} in "
        "training. Convert it."
    )


def to_arrow(series: pd.Series) -> pa.ChunkedArray:
    """Convert a series to Arrow. Mixed types, and types that the schema lacks, become strings."""
    try:
        values = pa.array(series, from_pandas=True)
    except pa.ArrowException, OverflowError, TypeError, UnicodeError:
        return _format_values(series)
    if isinstance(getattr(values.type, "value_type", values.type), pa.BaseExtensionType):
        return _format_values(series)
    return values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values])


def _format_values(series: pd.Series) -> pa.ChunkedArray:
    strings = series.astype(object).map(format_value, na_action="ignore")
    return pa.chunked_array([pa.array(strings.astype(object), pa.large_string(), from_pandas=True)])


def format_value(value: object) -> str:
    """Return a string for `value` that is the same for 7 and 7.0, without lone surrogates."""
    string = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    return string if string.isascii() else string.encode(errors="replace").decode()


@contextmanager
def _replace_file_advice(name: Any) -> Iterator[None]:
    try:
        yield
    except ColumnValueError as error:
        advice = t""
        if Setting("data.numbers") in error.args:
            setting = make_type_setting(name, "number")
            advice = t" For commas, a currency or percent sign, or parentheses, set {setting}."
        raise InputError(
            t"{error.args[0]} Correct the values or the dtype.{advice} If the values are codes, "
            t"set {make_type_setting(name, 'category')} when fitting."
        ) from None
