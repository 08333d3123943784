"""The levels of a categorical column, and their one-hot encoding."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from dsemiboost.data.columns import Column
from dsemiboost.data.frames import (
    MAX_LEVELS,
    check_string_dtype,
    format_value,
    get_series,
    make_type_setting,
    parse_series,
)
from dsemiboost.data.notation import NUMBER, index_categories, normalize_category, normalize_level
from dsemiboost.errors import InputError, Setting

MISSING_LEVEL = ""
_MAX_PLACEHOLDERS, _MAX_OTHER_FRACTION = 3, 0.05
_CASELESS_CODES = ({"m", "f"}, {"y", "n"}, {"t", "f"}, {"no"})


@dataclass(frozen=True)
class CategoryEncoding:
    """A one-hot encoding. A value outside `levels` is all zeros."""

    position: int
    column: Column | None  # None in format 1, which compared values verbatim
    levels: list[str]

    @classmethod
    def fit(cls, sample: pd.DataFrame, position: int, column: Column) -> Self:
        """Encode the `MAX_LEVELS` most frequent levels."""
        counts = count_levels(get_series(sample, position), column)
        del counts[MISSING_LEVEL]
        min_count = 2 if len(counts) > MAX_LEVELS else 1  # a value of one row cannot generalize
        levels = [level for level in counts if counts[level] >= min_count]
        levels.sort(key=lambda level: (-counts[level], level))
        return cls(position, column, sorted(levels[:MAX_LEVELS]))

    def fit_rare_levels(self, sample: pd.DataFrame, labeled: pd.DataFrame) -> Self:
        """Encode the other levels that occur in `labeled`, or twice in `sample`, in that order."""
        assert self.column is not None
        counts, labeled_counts = (
            count_levels(get_series(rows, self.position), self.column) for rows in (sample, labeled)
        )
        if not self.levels and len(counts) > MAX_LEVELS:
            return self  # an identifier
        candidates = {*labeled_counts, *(level for level in counts if counts[level] > 1)}
        ranked = sorted(
            candidates, key=lambda level: (-labeled_counts[level], -counts[level], level)
        )
        get_key = str if _is_case_sensitive({*counts, *labeled_counts}) else normalize_level
        levels = {get_key(level): level for level in self.levels}
        for level in ranked:
            levels.setdefault(get_key(level), level)
        new_levels = list(levels.values())[len(self.levels) :]
        return replace(self, levels=new_levels if len(levels) > 1 else [])

    @property
    def sources(self) -> list[int]:
        return [self.position] * len(self.levels)

    def transform(self, frame: pd.DataFrame) -> np.ndarray:
        return self._find_indices(frame)[:, None] == np.arange(len(self.levels))

    def transform_sparse(self, frame: pd.DataFrame) -> sparse.csr_array:
        indices = self._find_indices(frame)
        indptr = np.cumulative_sum(indices >= 0, dtype=np.int32, include_initial=True)
        arrays = np.ones(indptr[-1], np.float32), indices[indices >= 0], indptr
        return sparse.csr_array(arrays, (len(frame), len(self.levels)))

    def to_dict(self) -> dict[str, Any]:
        return {
            "type": "category",
            "position": self.position,
            "column": self.column,
            "levels": self.levels,
        }

    @cached_property
    def _exact_indices(self) -> dict[str, int]:
        return {level: index for index, level in enumerate(self.levels)}

    @cached_property
    def _normalized_indices(self) -> dict[str, int]:
        return index_categories(self.levels)

    def _find_indices(self, frame: pd.DataFrame) -> np.ndarray:
        """Return each row's index in `levels`, or -1."""
        series, exact = get_series(frame, self.position), self._exact_indices
        codes, names = _factorize_values(series)
        indices = np.array([exact.get(name, -1) for name in names], np.int32)
        if self.column is None:
            return np.append(indices, np.int32(-1))[codes]
        if len(unknown := np.flatnonzero(indices < 0)) and self.levels:
            indices[unknown] = [
                exact.get(name, self._normalized_indices.get(normalize_category(name), -1))
                for name in _clean_levels([names[index] for index in unknown], self.column)
            ]
            if indices.max() < 0 and not self._has_numeric_level():
                check_string_dtype(series, "categories")
                self._check_not_numbers(series.name, names)
        return np.append(indices, np.int32(exact.get(MISSING_LEVEL, -1)))[codes]

    def _has_numeric_level(self) -> bool:
        return any(not level or NUMBER.fullmatch(level) for level in self.levels)

    def _check_not_numbers(self, column_name: Any, names: list[str]) -> None:
        """Raise for codes in place of the levels. A single number may be a new level."""
        if len(names) > 1 and all(map(NUMBER.fullmatch, names)):
            raise InputError(
                f"Column {column_name!r} holds numbers such as {names[0]}, where it held "
                f"categories such as {self.levels[0]!r} in training. Convert it."
            )


def find_placeholders(series: pd.Series) -> list[str] | None:
    """Return the fewest values that fill nearly all rows beside the missing ones, if a few do."""
    codes, names = _factorize_values(series)
    counts = np.bincount(codes[codes >= 0], minlength=len(names))
    frequent = np.argsort(-counts, kind="stable")[:_MAX_PLACEHOLDERS]
    other_counts = counts.sum() - np.cumulative_sum(counts[frequent], include_initial=True)
    sizes = np.flatnonzero(other_counts <= _MAX_OTHER_FRACTION * len(series))
    return [names[index] for index in frequent[: sizes[0]]] if len(sizes) else None


def match_values(series: pd.Series, values: list[str]) -> np.ndarray:
    """Return whether each row is missing, or holds one of the results of `find_placeholders`."""
    codes, names = _factorize_values(series)
    return np.array([*(name in values for name in names), True])[codes]


def check_level_case(series: pd.Series, is_unlabeled: np.ndarray) -> None:
    """Raise if case would distinguish levels, but only between labeled and unlabeled rows."""
    parts = [set(_factorize_values(series[mask])[1]) for mask in (~is_unlabeled, is_unlabeled)]
    if _is_case_sensitive(set.union(*parts)) and not any(map(_is_case_sensitive, parts)):
        raise InputError(
            t"Column {series.name!r} spells its levels in one case in the labeled rows, and in "
            t"another in the rest. Convert them, such as with {Setting('data.lowercase')} for a "
            t"file, or if they are distinct, set {make_type_setting(series.name, 'category')}."
        )


def count_levels(series: pd.Series, column: Column) -> Counter[str]:
    """Count the levels of a category, with spellings that differ in case under the commonest."""
    codes, names = _factorize_values(series)
    missing_count, *counts = np.bincount(codes + 1, minlength=len(names) + 1).tolist()
    spellings = defaultdict[str, Counter[str]](Counter)
    spellings[MISSING_LEVEL][MISSING_LEVEL] = missing_count
    for name, count in zip(_clean_levels(names, column), counts, strict=True):
        spellings[normalize_level(name)][name] += count
    if _is_case_sensitive(name for group in spellings.values() for name in group):
        return +Counter({name: group[name] for group in spellings.values() for name in group})
    return +Counter({max(sorted(g), key=g.__getitem__): g.total() for g in spellings.values()})


def _is_case_sensitive(levels: Iterable[str]) -> bool:
    """Return whether case distinguishes short codes, as in a and A, or the genotypes AA and Aa."""
    levels = set(levels)
    counts = Counter(map(str.casefold, levels))
    if any(len(key) > 2 and count > 1 for key, count in counts.items()):
        return False
    if len(counts) <= 5 and any(codes <= counts.keys() for codes in _CASELESS_CODES):
        return False
    return any(level.istitle() and counts[level.casefold()] > 1 for level in levels)


def _factorize_values(series: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return each row's code, -1 if missing, and each code's string, the same for any dtype."""
    try:
        codes, values = series.array.factorize()
    except TypeError:  # unhashable values
        codes, values = series.map(format_value, na_action="ignore").array.factorize()
    return codes, [format_value(value) for value in values.tolist()]


def _clean_levels(names: list[str], column: Column) -> list[str]:
    return parse_series(pd.Series(names, dtype="str"), column).fill_null(MISSING_LEVEL).to_pylist()
