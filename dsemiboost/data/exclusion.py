"""The rules that exclude a column from the features."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from dsemiboost.data.statistics import ColumnTotals, SampleSummary

# A column that is excluded for one of these reasons would mislead, so it is removed. For the
# other reasons it is merely uninformative, and a user's learner still receives it.
DECLARED_IGNORED = "declared as ignored"
ROW_COUNTER = "a row counter"
LABELED_ONLY = "filled only in labeled rows"
UNLABELED_ONLY = "filled only in unlabeled rows"
REMOVAL_REASONS = (DECLARED_IGNORED, ROW_COUNTER, LABELED_ONLY, UNLABELED_ONLY)

_UNIX_TIME_SCALES = (1e9, 1e12, 1e15, 1e18)  # the year 2001 in seconds, ms, µs and ns
_MIN_EXPECTED_TIES = 10  # a measurement with this many would not be distinct in every row
_MIN_ID_FRACTION = 0.8  # of distinct values, since a few rows may be recorded twice
_MAX_CHANCE = 1e-6  # that every labeled row lacks a value, if values are missing at random
_MIN_FILLED_FRACTION = 0.7  # of a class's labels; with more, too few have the placeholder
# A few unlabeled rows may be one batch, which shares an ordinary value such as its weekday.
_MIN_FILLED_FRACTION_FOR_BATCH = 0.97
_ID_NAME = re.compile(
    r"(?i:(.*[ _.-])?(id|idx|key)|.*[ _.-](nr|no|number)|(row|record|sample)?[ _.]?(id|index)"
    r"|row[ _.]?(nr|no|num|number|names?)?|serial|level_0|unnamed: [\d.]+|\.\.\.1"
    r"|__index_level_\d+__|__null_dask_index__)|.*[a-z](Id|ID)"
)
_TIME_NAME = re.compile(r"(.*[ _.-])?(age|year|month|week|day|hour|minute)s?([ _.-].*)?", re.I)


def find_row_counters(summary: SampleSummary, totals: ColumnTotals, row_count: int) -> set[int]:
    """Find integers that mostly step by one, or are distinct and dense or named as ids."""
    named, unnamed = set(), set()
    # By the birthday bound, n draws from a range of r values have about n² / 2r ties.
    max_range = max(row_count, summary.row_count**2 / (2 * _MIN_EXPECTED_TIES))
    for position, fraction in summary.distinct_fractions.items():
        name, minimum = str(summary.names[position]), totals.minimum[position]
        advances = 2 * totals.increments[position] > row_count
        is_dense = fraction == 1 and totals.maximum[position] - minimum < max_range
        is_unix_time = any(1 <= minimum / scale < 2.2 for scale in _UNIX_TIME_SCALES)
        if _ID_NAME.fullmatch(name) and (advances or fraction >= _MIN_ID_FRACTION):
            named.add(position)
        elif (advances or is_dense) and not (is_unix_time or _TIME_NAME.fullmatch(name)):
            unnamed.add(position)
    # Past 2⁵³, float64 merges consecutive integers.
    huge = np.flatnonzero(totals.minimum > 2**53).tolist()
    named.update(position for position in huge if _ID_NAME.fullmatch(str(summary.names[position])))
    # Without any other column, the integers are the data.
    return named if len(unnamed) == len(summary.columns) else named | unnamed


def is_labeled_only(
    position: int, totals: ColumnTotals, row_count: int, class_counts: np.ndarray
) -> bool:
    """Match a column whose values are nearly all in labeled rows, far beyond chance.

    The other rows hold missing values, or placeholders such as 0 or "pending".
    """
    sizes = np.array([class_counts.sum(), row_count - class_counts.sum()])
    if _is_confined_to_labeled(sizes - totals.missing[:, position], sizes):
        return True
    if (empty := totals.placeholders.get(position)) is None:
        return False
    # A sparse feature also matches if rows were labeled for their high values in it. It is kept
    # while the classes have enough labels with the placeholder to be learned from those.
    filled = class_counts - empty[:-1]
    min_fraction = _MIN_FILLED_FRACTION if sizes[1] > sizes[0] else _MIN_FILLED_FRACTION_FOR_BATCH
    leaked_count = filled[filled >= min_fraction * class_counts].sum()
    filled_counts = np.array([filled.sum(), sizes[1] - empty[-1]])
    return leaked_count >= max(10, sizes[0] / 4) and _is_confined_to_labeled(filled_counts, sizes)


def _is_confined_to_labeled(counts: np.ndarray, sizes: np.ndarray) -> bool:
    """`counts` of the `sizes` labeled and unlabeled rows have a value."""
    (in_labeled, in_unlabeled), (labeled_count, unlabeled_count) = counts.tolist(), sizes.tolist()
    expected = in_labeled * unlabeled_count / max(labeled_count, 1)
    return expected >= 20 * max(in_unlabeled, 1) and in_labeled >= 4 * in_unlabeled


def is_unlabeled_only(
    position: int, totals: ColumnTotals, row_count: int, labeled_count: int
) -> bool:
    """Match a column that no labeled row has a value in, beyond chance."""
    in_labeled, in_unlabeled = totals.missing[:, position].tolist()
    missing_fraction = (in_labeled + in_unlabeled) / row_count
    return in_labeled == labeled_count and missing_fraction**labeled_count < _MAX_CHANCE


def explain_uninformative(description: Mapping[str, Any], row_count: int) -> str | None:
    if description["missing"] == row_count:
        return "empty"
    levels = list(description.get("levels", {}).values())
    is_constant = levels == [1] or description.get("minimum", 0) == description.get("maximum", 1)
    if is_constant and not description["missing"]:
        return "constant"
    return "an identifier" if not levels and description.get("distinct") else None
