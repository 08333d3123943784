"""Per-column statistics of a table: from a sample of its rows, and exact ones from all."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from dsemiboost.data.categories import (
    MISSING_LEVEL,
    check_level_case,
    count_levels,
    find_placeholders,
    match_values,
)
from dsemiboost.data.encodings import compute_percentiles
from dsemiboost.data.features import check_finite
from dsemiboost.data.frames import (
    MAX_LEVELS,
    MAX_MAGNITUDE,
    NUMBER_COLUMN,
    FeatureColumn,
    check_magnitude,
    format_value,
    get_series,
    infer_feature_types,
    measure_text_length,
    parse_days,
    parse_numbers,
    parse_vector_series,
)
from dsemiboost.data.labels import UNLABELED
from dsemiboost.data.notation import MISSING_MARKERS
from dsemiboost.data.problems import collect_problem
from dsemiboost.errors import InputError
from dsemiboost.rows import Rows

type _ColumnProblems = defaultdict[int, list[InputError]]

MAX_LISTED_COLUMNS = 2_000

QUANTITY_TYPES = ("number", "boolean", "time", "date")
_PERCENTS = [1, 5, 25, 50, 75, 95, 99]
_PERCENTILE_VALUES = 1_000_000
_LISTED_LEVELS = 20
_MAGNITUDE_COLUMNS = 64
_MAGNITUDE_BINS = 512  # the signs and exponents of float32
_MIN_COUNTER_ROWS = 50
_MIN_COUNTER_FILL = 0.9


@dataclass(frozen=True)
class SampleSummary:
    """What a sample of rows shows about the columns, by position."""

    names: list[Any]
    columns: dict[int, FeatureColumn]  # lacks those that are ignored or could not be typed
    details: dict[int, dict[str, Any]]  # percentiles or levels
    distinct_fractions: dict[int, float]  # of the integer columns that could be counters
    problems: list[InputError]
    row_count: int = 0  # from which `distinct_fractions` is computed
    # A number, or a few strings, that fill most of a column's unlabeled rows.
    placeholders: dict[int, Any] = field(default_factory=dict)

    @classmethod
    def from_sample(
        cls, sample: Rows, codes: np.ndarray | None, declared: Mapping[Any, str]
    ) -> Self:
        """Infer the columns' types, except those that are `declared`, and describe their values."""
        if sparse.issparse(sample):
            error = InputError("No column can be used as a feature: X holds only zeros.")
            return cls([], {}, {}, {}, [] if sample.count_nonzero() else [error])
        frame, problems = to_frame(sample), list[InputError]()
        names, by_name = frame.columns.tolist(), infer_feature_types(frame, declared, problems)
        columns = {p: by_name[name] for p, name in enumerate(names) if name in by_name}

        step = 1 + min(frame.size // _PERCENTILE_VALUES, len(frame) // 1_000)
        positions, values = _parse_quantities(frame.iloc[::step], columns, defaultdict(list))
        percentiles = compute_percentiles(values[:, :MAX_LISTED_COLUMNS], _PERCENTS).T
        details: dict[int, dict[str, Any]] = {
            position: {
                "percentiles": dict(zip(map(str, _PERCENTS), to_json_numbers(row), strict=True))
            }
            for position, row in zip(positions, percentiles, strict=False)
        }
        is_unlabeled = np.ones(len(frame), bool) if codes is None else codes == UNLABELED
        quartiles = compute_percentiles(values[is_unlabeled[::step], :MAX_LISTED_COLUMNS], [25, 75])
        placeholders: dict[int, Any] = {
            position: low
            for position, low, high in zip(positions, *quartiles, strict=False)
            if low == high
        }
        for position, (feature_type, column) in columns.items():
            if feature_type == "category":
                details[position] = _describe_levels(
                    count_levels(get_series(frame, position), column)
                )
                if names[position] not in declared:
                    with collect_problem(problems):
                        check_level_case(get_series(frame, position), is_unlabeled)
            elif feature_type == "text":
                length = measure_text_length(get_series(frame, position))
                details[position] = {"mean_length": length}
            if feature_type in ("category", "text"):
                found = find_placeholders(get_series(frame, position)[is_unlabeled])
                placeholders |= {position: found} if found else {}

        is_integer = values == np.floor(values)
        # A counter may have a few missing values.
        is_nearly_full = is_integer.mean(axis=0) >= _MIN_COUNTER_FILL
        integers = np.flatnonzero(is_nearly_full & (is_integer | np.isnan(values)).all(axis=0))
        counts = 1 + np.count_nonzero(np.diff(np.sort(values[:, integers].T)) > 0, axis=1)
        distinct_fractions = {
            positions[index]: count / np.count_nonzero(is_integer[:, index])
            for index, count in zip(integers.tolist(), counts.tolist(), strict=True)
            if count >= _MIN_COUNTER_ROWS and columns[positions[index]].type == "number"
        }
        return cls(names, columns, details, distinct_fractions, problems, len(values), placeholders)


@dataclass(frozen=True)
class ColumnTotals:
    """Exact statistics of some rows. Each array has an entry for every column."""

    missing: np.ndarray  # two rows: among the labeled rows, and among the others
    placeholders: dict[int, np.ndarray]  # by `_count_by_class`, the rows with one or with no value
    minimum: np.ndarray
    maximum: np.ndarray
    increments: np.ndarray  # the rows whose value differs from the previous row's by one
    short_texts: np.ndarray  # the rows of free text with at most two space-separated words
    magnitudes: np.ndarray  # for the leading columns, the result of `_count_magnitudes`
    problems: dict[int, list[InputError]]  # by column

    @classmethod
    def from_block(
        cls, block: Rows, codes: np.ndarray | None, summary: SampleSummary, n_classes: int
    ) -> Self:
        """Parse every value of a block. `codes` are its class codes, if there are labels."""
        width, problems = len(summary.names), defaultdict[int, list[InputError]](list)
        missing, (increments, short_texts) = np.zeros((2, 2, width), np.int64)
        placeholders: dict[int, np.ndarray] = {}
        minimum, maximum = np.full((2, width), np.nan)
        magnitudes = np.zeros((min(width, _MAGNITUDE_COLUMNS), _MAGNITUDE_BINS), np.int64)
        # The arrays are filled below.
        totals = cls(
            missing, placeholders, minimum, maximum, increments, short_texts, magnitudes, problems
        )
        if sparse.issparse(block):
            with collect_problem(problems[0]):
                check_finite(block)
            return totals
        frame, codes = to_frame(block), np.full(len(block), UNLABELED) if codes is None else codes
        is_labeled = codes > UNLABELED

        positions, values = _parse_quantities(frame, summary.columns, problems)
        minimum[positions], maximum[positions] = np.fmin.reduce(values), np.fmax.reduce(values)
        if (is_missing := np.isnan(values)).any():
            missing[:, positions] = _count_by_group(is_missing, is_labeled)
        numbers = np.array([summary.placeholders.get(p, np.nan) for p in positions], values.dtype)
        if (has_number := ~np.isnan(numbers)).any():
            is_empty = (values == numbers) | is_missing
            counts = _count_by_class(is_empty[:, has_number], codes, n_classes)
            placeholders |= zip(compress(positions, has_number), counts.T, strict=True)
        leading = np.flatnonzero(np.less(positions, len(magnitudes)))
        magnitudes[np.take(positions, leading).astype(int)] = _count_magnitudes(values[:, leading])
        for index, position in enumerate(positions):
            if max(-minimum[position], maximum[position]) > MAX_MAGNITUDE:
                with collect_problem(problems[position]):
                    check_magnitude(values[:, index], summary.names[position])
            elif summary.distinct_fractions.get(position, 0) > 0.25:
                increments[position] = np.count_nonzero(abs(np.diff(values[:, index])) == 1)

        for position, (feature_type, column) in summary.columns.items():
            if feature_type not in QUANTITY_TYPES:
                series = get_series(frame, position)
                is_missing = _find_missing(series, column.get("literals", []))
                missing[:, position] = _count_by_group(is_missing, is_labeled)
                if position in summary.placeholders:
                    is_empty = match_values(series, summary.placeholders[position])
                    placeholders[position] = _count_by_class(is_empty, codes, n_classes)
                if feature_type == "vector":
                    with collect_problem(problems[position]):
                        parse_vector_series(series, column["width"])
                elif feature_type == "text":
                    short_texts[position] = _count_short_texts(series[~is_missing])
        return totals

    @classmethod
    def merge_parts(cls, parts: Sequence[Self]) -> Self:
        # A block lacks the columns that it could not parse.
        counted = set(parts[0].placeholders).intersection(*(part.placeholders for part in parts))
        return cls(
            np.sum([part.missing for part in parts], axis=0),
            {p: np.add.reduce([part.placeholders[p] for part in parts]) for p in counted},
            np.fmin.reduce([part.minimum for part in parts]),
            np.fmax.reduce([part.maximum for part in parts]),
            np.sum([part.increments for part in parts], axis=0),
            np.sum([part.short_texts for part in parts], axis=0),
            np.sum([part.magnitudes for part in parts], axis=0),
            {
                key: errors
                for part in parts[::-1]
                for key, errors in part.problems.items()
                if errors
            },
        )


def _count_by_group(flags: np.ndarray, is_labeled: np.ndarray) -> np.ndarray:
    """Count each column's true values in the labeled rows, and in the others."""
    labeled_counts = np.count_nonzero(flags[is_labeled], axis=0)
    return np.array([labeled_counts, np.count_nonzero(flags, axis=0) - labeled_counts])


def _count_by_class(flags: np.ndarray, codes: np.ndarray, n_classes: int) -> np.ndarray:
    """Count each column's true values in the rows of each class, and then in the other rows."""
    labeled = np.flatnonzero(codes > UNLABELED)
    entries = np.ones(len(labeled), np.int32), (codes[labeled], np.arange(len(labeled)))
    counts = sparse.csr_array(entries, (n_classes + 1, len(labeled))) @ flags[labeled]
    counts[-1] = np.count_nonzero(flags, axis=0) - counts.sum(axis=0)
    return counts


def _count_magnitudes(values: np.ndarray) -> np.ndarray:
    """Count each column's values by float32 sign and exponent. Exponent 0 is zero, 255 is NaN."""
    with np.errstate(over="ignore"):
        columns = np.ascontiguousarray(values.T, np.float32)
    counts = [np.bincount(row >> 23, minlength=_MAGNITUDE_BINS) for row in columns.view(np.uint32)]
    return np.reshape(counts, (-1, _MAGNITUDE_BINS))


def _count_short_texts(series: pd.Series) -> int:
    strings = series if series.dtype == "str" else series.astype(object).map(format_value)
    return int((strings.astype("str").str.count(" ") < 2).sum())


def _describe_levels(counts: Counter[str]) -> dict[str, Any]:
    row_count = counts.total()
    del counts[MISSING_LEVEL]
    min_count = 2 if len(counts) > MAX_LEVELS else 1
    frequent = sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:_LISTED_LEVELS]
    levels = {level: count / row_count for level, count in frequent if count >= min_count}
    return {"distinct": len(counts), "levels": levels}


def _parse_quantities(
    frame: pd.DataFrame, columns: Mapping[int, FeatureColumn], problems: _ColumnProblems
) -> tuple[list[int], np.ndarray]:
    """Return the positions and values of the columns of `QUANTITY_TYPES` that can be parsed."""
    dtypes = frame.dtypes.tolist()
    quantities = [p for p in columns if columns[p].type in QUANTITY_TYPES]
    # Columns of NumPy numbers cannot fail, so they are converted together.
    numbers = [p for p in quantities if columns[p] == NUMBER_COLUMN]
    positions = [p for p in numbers if isinstance(dtypes[p], np.dtype) and dtypes[p].kind in "iuf"]
    dtype = np.result_type(np.float32, *{dtypes[position] for position in positions})
    parts = [parse_numbers(frame, positions, {}, dtype.type)]
    for position in sorted(set(quantities).difference(positions)):
        column = columns[position].column
        with collect_problem(problems[position]):
            if column["kind"] == "date":
                parts.append(parse_days(get_series(frame, position), column)[:, None])
            else:
                parts.append(parse_numbers(frame, [position], {position: column}, np.float64))
            positions.append(position)
    return positions, parts[0] if len(parts) == 1 else np.hstack(parts)


def _find_missing(series: pd.Series, literals: Sequence[str]) -> np.ndarray:
    is_missing = series.isna().to_numpy()
    if series.dtype.kind not in "OU" or series.dtype.type is list:
        return is_missing
    if series.dtype == object:
        series = series.map(lambda value: value if isinstance(value, str) else None)
    return is_missing | series.isin(MISSING_MARKERS.difference(literals)).to_numpy(bool)


def to_frame(rows: Rows) -> pd.DataFrame:
    return rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(rows, copy=False)


def to_json_numbers(values: np.ndarray) -> list[float | None]:
    return np.where(np.isfinite(values), values, np.array(None)).tolist()
