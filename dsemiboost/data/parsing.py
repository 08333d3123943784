"""Converting a column of Arrow values to its kind, for files and data frames alike."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from string.templatelib import Template
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsemiboost.data.columns import (
    ARROW_TYPES,
    FLOAT_KINDS,
    Column,
    Kind,
    decode_dictionary,
    get_column,
    is_list_type,
    is_string_type,
    normalize_name,
)
from dsemiboost.data.notation import (
    ISO_8601,
    MISSING_MARKERS,
    NUMBER,
    NUMERIC_MISSING_MARKERS,
    TIME,
    VECTOR_SYNTAX,
    ColumnValueError,
    NumberFormat,
    clean_strings,
    index_categories,
    infer_date_format,
    normalize_category,
    parse_dates,
    parse_integer,
)
from dsemiboost.errors import InputError, Setting
lazy from dsemiboost.config import Source

_STRING = ARROW_TYPES["text"]
_BOOLEAN_STRINGS = ["false", "0", "true", "1"]
_THOUSANDS_PATTERNS = {" ": "[ \u202f]", "'": "['’]", ".": r"\.", ",": ","}
_DEFAULT_OPTIONS = {
    "text": (),
    "numbers": (),
    "missing": (),
    "lowercase": False,
    "date_format": None,
}
_UTC_NAMES = "UTC", "Etc/UTC", "+00:00"
_IGNORE = Setting("data.ignore")


def make_parser_options(stored: Mapping[str, Any] | None = None) -> Any:
    """Return the `options` of a `ColumnParser` without a `Source`, which imports pydantic."""
    return SimpleNamespace(_DEFAULT_OPTIONS, **(stored or {}))


@dataclass(frozen=True)
class ColumnParser:
    """Parses one column of one file or data frame.

    Parameters
    ----------
    name : str
        The column's name, as `options` spells it.
    options : Source, optional
        Its `text`, `numbers`, `missing`, `lowercase` and `date_format` apply.
    file : str, default=""
        The file's name, for error messages.
    number_format : NumberFormat, optional
    """

    name: str
    options: Source = field(default_factory=make_parser_options)
    file: str = ""
    number_format: NumberFormat = NumberFormat()  # noqa: RUF009 (a tuple)

    def parse_values(self, values: pa.ChunkedArray, column: Column) -> pa.ChunkedArray | pa.Array:
        """Convert `values` to the Arrow type of `column`, with nulls for missing markers."""
        kind, values = column["kind"], decode_dictionary(values)
        if pa.types.is_duration(values.type) and kind in FLOAT_KINDS:  # as format 1 stored them
            values = pa.chunked_array([values.to_pandas().dt.total_seconds()])
        if pa.types.is_time(values.type) and kind == "time":
            values = (
                values.cast(pa.time64("us"), safe=False).cast(pa.int64()).cast(ARROW_TYPES[kind])
            )
        if pa.types.is_timestamp(values.type) and "timezone" in column:
            self._check_timezone(values.type.tz or "", column["timezone"])
        if _is_exact_cast(values.type, kind):
            return self._mask_markers(self._cast_values(values, kind))
        # Each distinct string is parsed once.
        encoded = self._to_strings(values).combine_chunks().dictionary_encode()
        parsed = self._parse_strings(self._clean_strings(encoded.dictionary, column), column)
        return self._mask_markers(self._cast_values(parsed, kind)).take(encoded.indices)

    def parse_vectors(self, values: pa.ChunkedArray, column: Column) -> np.ndarray:
        """Convert lists to a matrix of `column["width"]` columns. A null or empty list is NaN."""
        width, values = column["width"], decode_dictionary(values)
        if is_string_type(values.type):
            values = self._split_vectors(values, column)
        if values.null_count == len(values):
            return np.full((len(values), width), np.nan, column["kind"])
        is_list = is_list_type(values.type)
        lengths = pc.list_value_length(values).fill_null(0).to_numpy() if is_list else None
        if lengths is None or not np.isin(lengths, (0, width)).all():
            raise ColumnValueError(
                f"{self._subject} must hold vectors of {width} numbers in every row.",
                t" Correct it, or exclude it with {_IGNORE} when fitting.",
            )
        vectors = (
            self._cast_values(pc.list_flatten(values), column["kind"]).to_numpy().reshape(-1, width)
        )
        if lengths.all():
            return vectors
        matrix = np.full((len(values), width), np.nan, column["kind"])
        matrix[lengths > 0] = vectors
        return matrix

    def parse_ids(self, values: pa.ChunkedArray, kind: Kind, trim: bool) -> pa.ChunkedArray:
        """Convert ids verbatim, apart from `trim`ming whitespace. Only an empty id is missing."""
        if kind == "integer":
            return self._cast_values(values, kind)
        strings = self._to_strings(decode_dictionary(values))
        if trim:
            strings = pc.utf8_trim_whitespace(strings)
        return pc.if_else(pc.equal(strings, ""), None, strings)

    def find_distinct(self, values: pa.ChunkedArray, max_count: int) -> set[str]:
        """Return the first `max_count` distinct values as cleaned strings, for inference.

        A null is the empty string. Missing markers are kept, except those in `options.missing`.
        """
        strings = pc.unique(self._to_strings(decode_dictionary(values)))[:max_count].fill_null("")
        column = Column(kind="text", literals=list(MISSING_MARKERS))
        return set(self._clean_strings(strings, column).drop_null().to_pylist())

    @property
    def _subject(self) -> str:
        return f"Column {self.name!r}" + (f" of {self.file}" if self.file else "")

    def _check_timezone(self, actual: str, trained: str) -> None:
        """Raise if only one is empty. Times without a zone are read as UTC, which would shift."""
        if bool(actual) != bool(trained) and (actual or trained) not in _UTC_NAMES:
            raise InputError(
                f"{self._subject} has the time zone {actual or None}, and had {trained or None} in "
                "training. Add or remove the zone, such as with `tz_localize`."
            )

    def _to_strings(self, values: pa.ChunkedArray) -> pa.ChunkedArray:
        if values.type == pa.uuid():
            return pa.chunked_array([[id and str(id) for id in values.to_pylist()]], _STRING)
        strings = self._cast_values(values, "text")
        if not pa.types.is_floating(values.type):
            return strings
        # pandas stores integers with missing values as floats, which Arrow formats as 1.2e+13.
        floats = values.cast(pa.float64())
        is_integer = pc.and_(pc.equal(floats, pc.floor(floats)), pc.less(pc.abs(floats), 1e18))
        integers = pc.if_else(is_integer, floats, None).cast(pa.int64()).cast(_STRING)
        return pc.if_else(pc.is_nan(floats), None, pc.coalesce(integers, strings))

    def _clean_strings(self, strings: pa.Array, column: Column) -> pa.Array:
        """Normalize whitespace and case, and replace missing markers with nulls."""
        is_text, is_verbatim = column["kind"] == "text", self.name in self.options.text
        if column.get("untidied"):
            strings = pc.utf8_normalize(pc.utf8_trim_whitespace(strings), "NFC")
        elif is_verbatim:
            strings = clean_strings(strings)
        else:
            strings = pc.replace_substring_regex(clean_strings(strings), "  +", " ")
        markers = MISSING_MARKERS if is_text else NUMERIC_MISSING_MARKERS
        markers = frozenset([""]) if is_verbatim else markers.difference(column.get("literals", ()))
        is_missing = pc.is_in(strings, pa.array([*self.options.missing, *markers], _STRING))
        if self.options.lowercase:
            lowercase = pc.utf8_lower(strings)
            user_markers = pc.utf8_lower(pa.array(self.options.missing, _STRING))
            is_missing = pc.or_(is_missing, pc.is_in(lowercase, user_markers))
            is_marker = pc.is_in(strings, pa.array(MISSING_MARKERS, _STRING))
            strings = pc.if_else(is_marker, strings, lowercase) if is_text else strings
        return pc.if_else(is_missing, None, strings)

    def _parse_strings(self, strings: pa.Array, column: Column) -> pa.Array:
        match column["kind"]:
            case "text":
                return _match_categories(strings, column.get("categories", []))
            case "date":
                return self._parse_dates(strings, column.get("date_format", ISO_8601))
            case "time":
                return self._check_parsed(strings, _parse_times(strings), "a time")
            case "boolean":
                indices = pc.index_in(pc.utf8_lower(strings), pa.array(_BOOLEAN_STRINGS, _STRING))
                return self._check_parsed(strings, pc.greater_equal(indices, 2), "true or false")
            case "integer":
                cells = self._normalize_numbers(strings, column).to_pylist()
                integers = pa.array([cell and parse_integer(cell) for cell in cells], pa.int64())
                return self._check_parsed(strings, integers, "an integer")
        return self._parse_numbers(strings, column)

    def _parse_numbers(self, strings: pa.Array, column: Column) -> pa.Array:
        numbers = self._normalize_numbers(strings, column)
        is_number = pc.match_substring_regex(numbers, f"^({NUMBER.pattern})$", ignore_case=True)
        advice = (
            t"If it is a formatted number, list the column under {Setting('data.numbers')}, or "
            t"set {Setting('data.decimal')} or {Setting('data.thousands')}. "
        )
        return self._check_parsed(strings, pc.if_else(is_number, numbers, None), "a number", advice)

    def _normalize_numbers(self, strings: pa.Array, column: Column) -> pa.Array:
        """Rewrite numbers in the notation of `NUMBER`. Other strings remain non-numeric."""
        strings = pc.replace_substring(strings, "−", "-")
        if unit := re.escape(column.get("unit", "")):
            strings = pc.replace_substring_regex(strings, f"^{unit} ?| ?{unit}$", "")
        if self.name in self.options.numbers or column.get("formatted"):
            strings = pc.replace_substring_regex(strings, "[ \u202f]?[$€£¥%] ?", "")
            strings = pc.replace_substring_regex(strings, r"^\((.+)\)$|^(.+)-$", r"-\1\2")
        marks = self._resolve_marks(column)
        if thousands := _THOUSANDS_PATTERNS.get(marks.thousands or ""):
            # In India, the groups before the last have two digits.
            grouped = rf"^[-+]?[1-9]\d{{0,2}}({thousands}\d\d)*({thousands}\d{{3}})+(\D\d+)?$"
            ungrouped = pc.replace_substring_regex(strings, thousands, "")
            strings = pc.if_else(pc.match_substring_regex(strings, grouped), ungrouped, strings)
        if marks.decimal == ",":
            strings = pc.replace_substring(pc.replace_substring(strings, ".", "·"), ",", ".")
        return strings

    def _resolve_marks(self, column: Column) -> NumberFormat:
        """Return the column's own marks, unless the file's contradict them."""
        own = NumberFormat(*column.get("marks", ()))
        agrees = all(
            mark in (None, other) for mark, other in zip(self.number_format, own, strict=True)
        )
        return own if agrees else self.number_format

    def _split_vectors(self, strings: pa.ChunkedArray, column: Column) -> pa.ChunkedArray:
        """Parse strings such as "[0.1, 0.2]" to lists of numbers."""
        cleaned = self._clean_strings(strings.cast(_STRING).combine_chunks(), column)
        spaced = pc.replace_substring_regex(cleaned, VECTOR_SYNTAX.pattern, " ")
        spaced = pc.utf8_trim_whitespace(spaced)
        lists = pc.utf8_split_whitespace(pc.if_else(pc.equal(spaced, ""), None, spaced))
        elements = self.parse_values(
            pa.chunked_array([lists.flatten()]), Column(kind=column["kind"])
        )
        return pa.chunked_array([pa.ListArray.from_arrays(lists.offsets, elements)])

    def _parse_dates(self, strings: pa.Array, trained_format: str) -> pa.Array:
        """Accept ISO 8601 and one other format, since two others could swap day and month."""
        series = strings.to_pandas()
        for date_format in filter(None, (self.options.date_format, trained_format)):
            if (dates := parse_dates(series, date_format)).count():
                break
        dates = dates.fillna(parse_dates(series.where(dates.isna()), ISO_8601))
        if not dates.count():
            inferred_format = infer_date_format(sorted(set(series.dropna())), self.name, None)
            dates = parse_dates(series, inferred_format or ISO_8601)
        advice = t"Set {Setting('data.date_format')} if it is a date. "
        return self._check_parsed(strings, pa.array(dates), "a date", advice)

    def _mask_markers(self, values: pa.ChunkedArray) -> pa.ChunkedArray:
        """Compare numbers and ISO dates by value, so that the marker -999 also matches -999.0."""
        if pa.types.is_timestamp(values.type) and self.options.missing:
            markers = parse_dates(self.options.missing, ISO_8601).dropna()
            is_marker = pc.is_in(values, pa.array(markers).cast(values.type))
            values = pc.if_else(is_marker, None, values)
        if pa.types.is_floating(values.type) or pa.types.is_integer(values.type):
            float_type = values.type if pa.types.is_floating(values.type) else pa.float64()
            for marker in filter(NUMBER.fullmatch, self.options.missing):
                is_marker = pc.equal(
                    values.cast(float_type, safe=False), pa.scalar(float(marker), float_type)
                )
                values = pc.if_else(is_marker, None, values)
        return values

    def _cast_values(self, values: pa.ChunkedArray, kind: Kind) -> pa.ChunkedArray:
        if values.type == ARROW_TYPES[kind]:
            return values
        try:
            return values.cast(ARROW_TYPES[kind], safe=kind == "text")
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise ColumnValueError(
                f"{self._subject} holds {values.type}, which cannot be read as {kind}.",
                t" Convert the column, or exclude it with {_IGNORE}.",
            ) from error

    def _check_parsed(
        self, strings: pa.Array, parsed: pa.Array, expected: str, advice: Template = t""
    ) -> pa.Array:
        """Return `parsed`, or raise if a non-null string was parsed to null."""
        if invalid := strings.filter(pc.is_null(parsed)).drop_null()[:1].to_pylist():
            if normalize_name(invalid[0]) == normalize_name(self.name):
                raise InputError(
                    f"{self._subject} holds its own name, {invalid[0]!r}, in a row that repeats "
                    "the header. Remove that row."
                )
            raise ColumnValueError(
                f"{self._subject} holds {invalid[0][:60]!r} where {expected} is expected.",
                t" {advice}Add it to {Setting('data.missing')} if it marks a missing value, or "
                t"list the column under {Setting('data.text')} or {_IGNORE} when fitting.",
            )
        return parsed


def _is_exact_cast(arrow_type: pa.DataType, kind: Kind) -> bool:
    """Exclude casts that change the meaning, such as 45322 to a date in 1970 or 0.5 to true."""
    stored = get_column(arrow_type)
    if stored is None or stored["kind"] == "text":
        return False
    is_numeric = stored["kind"] in (*FLOAT_KINDS, "boolean")
    return stored["kind"] == kind or (kind in FLOAT_KINDS and is_numeric)


def _parse_times(strings: pa.Array) -> pa.Array:
    """Parse times of day and durations, with a null for any other string."""
    match = pc.extract_regex(strings, f"^{TIME.pattern}$")
    *fields, period = match.flatten()
    days, hours, minutes, seconds = (
        pc.utf8_lpad(field, 1, "0").cast(pa.float64()).to_numpy(False) for field in fields
    )
    period = pc.utf8_lower(period).to_numpy(False)
    hours = np.select([period == "am", period == "pm"], [hours % 12, hours % 12 + 12], hours)
    total_seconds = 3600 * (24 * days + hours) + 60 * minutes + seconds
    return pa.array(np.rint(1e6 * total_seconds), from_pandas=True).cast(pa.int64())


def _match_categories(strings: pa.Array, categories: list[str]) -> pa.Array:
    """Replace each unknown string with the one category that has its normalized spelling."""
    is_unknown = pc.invert(pc.is_in(strings, pa.array(categories, _STRING)))
    if not categories or not (unknown := strings.filter(is_unknown).drop_null().to_pylist()):
        return strings
    known = {key: categories[index] for key, index in index_categories(categories).items()}
    matches = pa.array([known.get(normalize_category(value), value) for value in unknown], _STRING)
    return pc.replace_with_mask(strings, pc.and_(is_unknown, pc.is_valid(strings)), matches)
