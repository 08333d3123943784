"""Inferring the kind of a column of strings from a sample of its distinct values.

Files and data frames share these rules. A value outside the sample that does not match the
inferred kind raises an error when it is parsed.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable

from dsemiboost.data.columns import Column
from dsemiboost.data.notation import (
    DASHES,
    MISSING_MARKERS,
    NUMBER,
    NUMERIC_MISSING_MARKERS,
    TIME,
    VECTOR_SYNTAX,
    ZERO_PADDED,
    ColumnValueError,
    infer_date_format,
    is_majority,
    is_number_like,
    looks_numeric,
    parse_integer,
)
from dsemiboost.errors import InputError, Setting

_MAX_CATEGORY_CHARACTERS = 10_000  # the categories are serialized with every task
_MAX_ORDINAL_LEVELS = 20  # a one-hot encoding of this many numbers loses little
_MAX_INVALID_VALUES = 10  # with more non-numbers than this, a column holds codes
_NUMBER_WITH_UNIT = re.compile(
    r"-?[0-9][0-9.,]* ?(?P<suffix>[^\s0-9.,$€£¥%+)-][^\s0-9]{0,11}[23]?)"
    r"|(?P<prefix>(?:[A-Z]{3}|Rs\.?|kr\.?|Rp)(?= )|[A-Z]{1,2}\$|[₠-₫₭-₿฿]) ?-?[0-9.,]+"
)
_MULTIPLIERS = frozenset({"k", "K", "m", "M", "B", "bn"})  # as in 1.2k beside 950
_BRACKETED = re.compile(r"\[.*\]|\(.*,.*\)", re.DOTALL)
# Without brackets, two decimal points distinguish a vector from a number such as 1,234.5.
_DELIMITED = re.compile(rf"(?=.*\..*\.)\{{?(?>{NUMBER.pattern})([,; ]+(?>{NUMBER.pattern}))++\}}?")
_COMPARISON = re.compile(r"[<>≤≥].*")
_MARKER_WORDS = ("N/A", "n/a", "NULL", "null", "nan")
_ABBREVIATION = re.compile(r"[A-Z]{2,5}")


def infer_feature_column(name: str, distinct: set[str], date_format: str | None = None) -> Column:
    """Infer the schema of a feature column.

    Parameters
    ----------
    name : str
        The column's name, for messages.
    distinct : set of str
        The result of `ColumnParser.find_distinct`.
    date_format : str, default=None
        A strptime format to try first.
    """
    values = sorted(distinct - NUMERIC_MISSING_MARKERS)
    if distinct <= MISSING_MARKERS:
        return Column(kind="float64")
    if _are_booleans(values):
        return Column(kind="boolean")
    if inferred_format := infer_date_format(values, name, date_format):
        return Column(kind="date", date_format=inferred_format)
    if values and all(map(TIME.fullmatch, values)):
        return Column(kind="time")
    if width := _infer_vector_width(values):
        return Column(kind="float32", width=width)
    if unit := _infer_unit(name, values):
        return Column(kind="float64", unit=unit)
    if _are_quantities(values):
        return Column(kind="float64")
    # A writer uses one spelling for missing values, so NA beside empty cells is a value.
    return _make_text_column(distinct, has_na_value="" in distinct or _are_abbreviations(values))


def infer_label_column(name: str, distinct: set[str]) -> Column:
    """Infer the schema of a label column: integer, boolean or text. 007 is text."""
    values = sorted(distinct - NUMERIC_MISSING_MARKERS)
    is_integer = bool(values) and all(parse_integer(value) is not None for value in values)
    has_empty, are_abbreviations = "" in distinct, _are_abbreviations(values)
    # A writer uses one spelling for missing values, so a second one may be a class.
    if is_integer or _are_booleans(values):
        ambiguous = distinct & {"None", "none"} if has_empty or not is_integer else set()
        if not ambiguous:
            return Column(kind="integer" if is_integer else "boolean")
    else:
        ambiguous = distinct & ({"None"} if "+" in distinct else {"None", *DASHES})
        ambiguous |= distinct.intersection(_MARKER_WORDS if has_empty else ())
        # NA is a class if both signs of that are present, and missing if neither is.
        if "NA" in distinct and has_empty != are_abbreviations:
            ambiguous.add("NA")
    if ambiguous:
        raise InputError(
            t"The label {min(ambiguous)!r} in column {name!r} is ambiguous. Add it to "
            t"{Setting('data.missing')} if it marks unlabeled rows, or list the column under "
            t"{Setting('data.text')} if it is a class."
        )
    if pair := find_colliding_values(values, str.lower):
        raise InputError(
            t"The labels {pair[0]!r} and {pair[1]!r} differ only in case. Set "
            t"{Setting('data.lowercase')} if they are one class, or list {name!r} under "
            t"{Setting('data.text')} if they are two."
        )
    return _make_text_column(distinct, has_na_value=has_empty and are_abbreviations)


def find_colliding_values(values: list[str], key: Callable[[str], str]) -> tuple[str, str] | None:
    """Return the first two different values that have the same key."""
    last = {key(value): value for value in values}
    return next(((value, last[key(value)]) for value in values if last[key(value)] != value), None)


def _make_text_column(distinct: set[str], has_na_value: bool) -> Column:
    column, categories = Column(kind="text"), distinct - MISSING_MARKERS
    if has_na_value and "NA" in distinct:
        column["literals"] = ["NA"]
        categories.add("NA")
    if 0 < sum(map(len, categories)) <= _MAX_CATEGORY_CHARACTERS:
        column["categories"] = sorted(categories)
    return column


def _are_booleans(values: list[str]) -> bool:
    return bool(values) and {value.lower() for value in values} <= {"true", "false"}


def _are_abbreviations(values: list[str]) -> bool:
    return len(values) > 1 and all(map(_ABBREVIATION.fullmatch, values))


def _are_quantities(values: list[str]) -> bool:
    """Return whether `values` are numbers, possibly with a few that parsing will reject."""
    if not looks_numeric(values) or any(map(ZERO_PADDED.fullmatch, values)):
        return False
    invalid = [v for v in values if not is_number_like(v) or _COMPARISON.fullmatch(v)]
    if invalid and len(values) <= _MAX_ORDINAL_LEVELS:  # such as 1, 2, 3+ or < 0, >= 200
        return 2 * len(invalid) <= len(values) and _has_fraction(set(values).difference(invalid))
    is_coded = len(invalid) > max(_MAX_INVALID_VALUES, len(values) // 20)
    return not is_coded or _has_fraction(filter(NUMBER.fullmatch, values))


def _has_fraction(numbers: Iterable[str]) -> bool:
    return any(re.search(r"[.,][0-9]*[1-9]", number) for number in numbers)


def _infer_unit(name: str, values: list[str]) -> str | None:
    """Return the unit of measurements such as 15.02kg. Codes such as 12A have none."""
    matches = list(filter(None, map(_NUMBER_WITH_UNIT.fullmatch, values)))
    bare = [value for value in values if NUMBER.fullmatch(value) and float(value)]
    if len(matches) <= _MAX_INVALID_VALUES or 2 * (len(matches) + len(bare)) < len(values):
        return None
    examples = {match["suffix"] or match["prefix"]: match[0] for match in matches}
    if bare and not _MULTIPLIERS.isdisjoint(examples):
        examples[""] = bare[0]
    if len(examples) == 1:
        return next(iter(examples))
    if _has_fraction(values) and len(values) >= 5 * len(examples):
        first, second, *_ = examples.values()
        raise ColumnValueError(
            f"Column {name!r} holds numbers in several units, such as {first!r} and {second!r}.",
            t" Convert them to one unit, or list the column under {Setting('data.text')}.",
        )
    return None


def _infer_vector_width(values: list[str]) -> int | None:
    """Return the most frequent length of lists such as [0.1, 0.2], if `values` are such lists."""
    is_bracketed = bool(values) and all(map(_BRACKETED.fullmatch, values))
    if not (is_bracketed or is_majority(_DELIMITED.fullmatch, values)):
        return None
    vectors = [VECTOR_SYNTAX.sub(" ", value).split() for value in values[:100]]
    if not looks_numeric([element for vector in vectors for element in vector[:3]]):
        return None
    return Counter(filter(None, map(len, vectors))).most_common(1)[0][0]
