"""Differences between two tables that indicate a broken export, from their column statistics.

The statistics are those of `dsemiboost.data.validation.validate_data`. Exact counts are additive,
so the difference of two tables' counts describes the rows that were appended.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

type Statistics = Mapping[str, Any]

_MIN_RETAINED_FRACTION = 0.5  # of the rows, and of the labels
_MAX_MISSING_INCREASE = 0.25  # in the whole table
_MAX_APPENDED_INCREASE = 0.5  # of the missing or zero fraction, in the appended rows
_MIN_ROW_COUNT = 10  # Fewer rows than this are outliers, not a change of distribution.
_MIN_SCALE_BINS = 3  # Magnitude bins are powers of two, so this is a factor of about 8.
_MIN_LEVEL_FRACTION = 0.001  # of the rows; the sample may have missed a rarer level before
_MAX_ZERO_BASED_VALUE = 59  # of a calendar field that restarts at zero, such as the minute
_MAX_CALENDAR_VALUE = 366
# Inference can move between these types as a table grows.
_COMPATIBLE_TYPES = ({"boolean", "number"}, {"category", "text"})


def find_table_drift(old: Statistics, new: Statistics) -> list[str]:
    """Return one clause for each suspicious difference. Growth and slow drift give none."""
    problems = [
        f"the {noun} fell from {old[key]:,} to {new[key]:,}"
        for key, noun in (("rows", "rows"), ("labeled_rows", "labels"))
        if new[key] < _MIN_RETAINED_FRACTION * old[key]
    ]
    new_classes = {entry["label"] for entry in new["classes"]}
    problems += [
        f"class {entry['label']!r} had {entry['rows']:,} labels and has none"
        for entry in old["classes"]
        if entry["label"] not in new_classes and entry["rows"] > 1  # A single one may be a typo.
    ]

    new_columns = {column["name"]: column for column in new["columns"]}
    used_columns = [column for column in old["columns"] if not column["excluded"]]
    row_counts = old["rows"], new["rows"]
    zeroed_names = []
    for old_column in used_columns:
        name = old_column["name"]
        new_column = new_columns.get(name)
        if new_column is None:
            problems.append(f"column {name!r} is missing or empty")
        elif problem := next(_compare_columns(old_column, new_column, *row_counts), None):
            problems.append(f"column {name!r} {problem}")
        elif _has_appended_zeros(old_column, new_column, *row_counts):
            zeroed_names.append(name)
    # A flag or a weekday can be zero for all of one day's rows, but most columns cannot.
    if len(zeroed_names) > max(1, len(used_columns) / 3):
        problems += [f"column {name!r} is zero in the new rows" for name in zeroed_names]
    return problems


def _compare_columns(
    old: Statistics, new: Statistics, old_rows: int, new_rows: int
) -> Iterator[str]:
    if new["excluded"] in ("empty", "constant"):
        yield f"is now {new['excluded']}"
    if new["excluded"]:
        return
    if old["type"] != new["type"]:
        if {old["type"], new["type"]} not in _COMPATIBLE_TYPES:
            yield f"changed from {old['type']} to {new['type']}"
        return

    old_missing, new_missing = old["missing"] / old_rows, new["missing"] / new_rows
    if new_missing - old_missing > _MAX_MISSING_INCREASE:
        yield f"is missing in {new_missing:.0%} of the rows, against {old_missing:.0%} before"
    if _is_frequent_in_appended(old["missing"], new["missing"], old_rows, new_rows):
        yield f"is missing in most of the new rows, against {old_missing:.0%} before"

    if old["type"] == "number":
        yield from _compare_magnitudes(old, new)
        yield from _compare_ranges(old, new)
        yield from _compare_signs(old, new, old_rows, new_rows)
        may_wrap = _may_be_calendar_field(old) and old["maximum"] <= _MAX_ZERO_BASED_VALUE
        is_rarely_zero = _count_zeros(old) < 0.01 * old_rows and not may_wrap
        if is_rarely_zero and _has_appended_zeros(old, new, old_rows, new_rows):
            yield "is zero in most of the new rows"
    elif old["type"] == "text" and "short" in old:
        # Truncated or encoded text, or a placeholder such as "[object Object]".
        if _is_frequent_in_appended(old["short"], new["short"], old_rows, new_rows):
            yield "has at most two words in most of the new rows"
    elif old["type"] == "category":
        covered = sum(old["levels"].values())
        retained = sum(new["levels"].get(level, 0) for level in old["levels"])
        if covered > 0.9 * (1 - old_missing) and retained < 0.3 * covered:
            yield f"has its earlier categories in only {retained:.0%} of the rows"
        # One new level may be a batch or a month. Several at once are a new coding.
        added = {level: x for level, x in new["levels"].items() if level not in old["levels"]}
        added_rows = round(sum(added.values()) * new_rows)
        has_all_levels = old["distinct"] == len(old["levels"])
        is_sampled = sum(fraction >= _MIN_LEVEL_FRACTION for fraction in added.values()) > 1
        if (
            has_all_levels
            and is_sampled
            and _is_frequent_in_appended(0, added_rows, old_rows, new_rows)
        ):
            yield f"has new categories, such as {next(iter(added))!r}, in most of the new rows"


def _compare_magnitudes(old: Statistics, new: Statistics) -> Iterator[str]:
    """Detect a change of unit, in the whole table or only in its new rows."""
    old_bins, new_bins = _get_magnitude_bins(old), _get_magnitude_bins(new)
    if min(old_bins.total(), new_bins.total()) < _MIN_ROW_COUNT:
        return
    added, removed = new_bins - old_bins, old_bins - new_bins
    is_appended = added.total() >= max(_MIN_ROW_COUNT, 10 * removed.total())
    # If rows were also removed, the new ones are recognizable only outside of the old range.
    inliers = range(min(old_bins) - _MIN_SCALE_BINS + 1, max(old_bins) + _MIN_SCALE_BINS)
    outliers = Counter({index: n for index, n in new_bins.items() if index not in inliers})
    has_outliers = outliers.total() >= max(_MIN_ROW_COUNT, 0.01 * new_bins.total())
    sample = added if is_appended else new_bins
    low, old_median, high = (_find_quantile(old_bins, q) for q in (0.01, 0.5, 0.99))
    for bins in [sample, outliers] if has_outliers else [sample]:
        median = _find_quantile(bins, 0.5)
        has_wrapped = 0 <= median < old_median and _may_be_calendar_field(old)
        is_shifted = abs(median - old_median) >= _MIN_SCALE_BINS and not low <= median <= high
        if is_shifted and not has_wrapped:
            factor = 2.0 ** min(abs(median - old_median), 64)
            direction = "larger" if median > old_median else "smaller"
            yield f"has {bins.total():,} values that are roughly {factor:,.0f} times {direction}"


def _compare_ranges(old: Statistics, new: Statistics) -> Iterator[str]:
    """Detect an offset, and a change of unit in a wide table's columns that lack magnitudes."""
    low, old_median, high = (old["percentiles"][percent] for percent in ("1", "50", "99"))
    median = new["percentiles"]["50"]
    if None in (low, median) or low == high or _may_be_calendar_field(old):
        return
    if not low - 2 * (high - low) <= median <= high + 2 * (high - low):
        yield f"has the median {median:.6g}, against {old_median:.6g} before"
    new_low, new_high = new["percentiles"]["1"], new["percentiles"]["99"]
    is_dense = old["percentiles"]["25"] < old["percentiles"]["75"]
    if "magnitudes" not in old and is_dense and new_low < new_high:
        ratio = (new_high - new_low) / (high - low)
        if abs(math.log2(ratio)) >= _MIN_SCALE_BINS:
            yield f"has a range that is {ratio:.3g} times the earlier one"


def _compare_signs(old: Statistics, new: Statistics, old_rows: int, new_rows: int) -> Iterator[str]:
    """Detect new rows of a sign that the column never had, and of at least its usual magnitude."""
    old_bins, new_bins = _get_magnitude_bins(old), _get_magnitude_bins(new)
    if not ("negative" in old and old_bins and (added := new_bins - old_bins)):
        return
    if _find_quantile(added, 0.6) < _find_quantile(old_bins, 0.4):  # a drift across zero
        return
    counts = {
        "negative": (old["negative"], new["negative"]),
        "positive": (old_bins.total() - old["negative"], new_bins.total() - new["negative"]),
    }
    for sign, (old_count, new_count) in counts.items():
        if not old_count and _is_frequent_in_appended(0, new_count, old_rows, new_rows):
            yield f"is {sign} in most of the new rows, and was in none before"


def _has_appended_zeros(old: Statistics, new: Statistics, old_rows: int, new_rows: int) -> bool:
    return _is_frequent_in_appended(_count_zeros(old), _count_zeros(new), old_rows, new_rows)


def _is_frequent_in_appended(old_count: int, new_count: int, old_rows: int, new_rows: int) -> bool:
    """Return whether the counted value is far more frequent in the appended rows than before."""
    appended_rows = new_rows - old_rows
    excess = new_count - old_count - appended_rows * old_count / old_rows
    # If the table was resampled and not appended to, the count varies by about its square root.
    is_significant = excess >= max(_MIN_ROW_COUNT, 5 * math.sqrt(old_count))
    return appended_rows > 0 and is_significant and excess > _MAX_APPENDED_INCREASE * appended_rows


def _may_be_calendar_field(column: Statistics) -> bool:
    """Return whether the values are small integers, like a day of the month that restarts at 1."""
    extremes = column["minimum"], column["maximum"], column["percentiles"]["50"]
    return all(x is not None and 0 <= x <= _MAX_CALENDAR_VALUE and 2 * x % 1 == 0 for x in extremes)


def _count_zeros(column: Statistics) -> int:
    return column.get("magnitudes", {}).get("zero", 0)


def _get_magnitude_bins(column: Statistics) -> Counter[int]:
    magnitudes = column.get("magnitudes", {})
    return Counter({int(index): n for index, n in magnitudes.items() if index != "zero"})


def _find_quantile(bins: Counter[int], fraction: float) -> int:
    remaining = fraction * bins.total()
    for index in sorted(bins):
        remaining -= bins[index]
        if remaining <= 0:
            break
    return index
