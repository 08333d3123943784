"""The notations of missing values, numbers and dates in strings."""

import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from decimal import Decimal
from itertools import chain
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from dsemiboost.data.columns import normalize_name
from dsemiboost.errors import InputError, Setting

# What Python writes when it converts a missing value to a string.
NULL_STRINGS = frozenset({"", "nan", "<NA>"})
MISSING_MARKERS = NULL_STRINGS | {
    *("?", "NA", "N/A", "n/a", "#N/A", "NaN", "NaT", "NULL", "null", "\\N"),
    "__HIVE_DEFAULT_PARTITION__",
}
DASHES = frozenset({"-", "--", "–", "—", "."})
# In a column of strings, each of the additional markers is as likely to be a category.
NUMERIC_MISSING_MARKERS = MISSING_MARKERS | {
    *DASHES,
    *("None", "none", "na", "Na", "N/a", "Null", "Nan", "NAN"),
    *("#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"),  # spreadsheet errors
}

NUMBER = re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf(inity)?)", re.I)
ZERO_PADDED = re.compile(r"0[0-9]+")
# Formatted numbers, such as 1,234.5, (12), $3, 40% and 7 kg.
NUMBER_LIKE = re.compile(
    r"""[-+−–(<>'$€£¥\s]*
    (\d{1,3}(,\d\d)*(?P<group>[.,'’\s])\d{3}((?P=group)\d{3})*((?!(?P=group))[.,]\d*)?
    |\d+([.,]\d*)?|[.,]\d+)
    ([eE][-+]?\d+)?(\s?[-%$€£¥)]|\s[A-Za-z]{1,3})?""",
    re.VERBOSE,
)
ISO_8601 = "ISO8601"
# A time of day, or a duration as pandas and Python write it.
TIME = re.compile(
    r"(?:(?P<days>-?[0-9]{1,5}) days?,? \+?)?"
    r"(?P<hours>[0-9]{1,3}):(?P<minutes>[0-5][0-9])"
    # Without seconds, a negative offset would be the end of a range such as 09:00-17:00.
    r"(?::(?P<seconds>[0-5][0-9](?:\.[0-9]+)?)(?:-[01][0-9]:[0-5][0-9])?)?"
    r" ?(?P<period>[AaPp][Mm])?(?:Z|\+[01][0-9]:[0-5][0-9])?"
)
# The brackets and scalar type names in a list, tuple or array that was converted to a string.
VECTOR_SYNTAX = re.compile(r"np\.\w+|Decimal|[][(){},;']")

_SINGLE_SEPARATOR = re.compile(r"[^.,]*([.,])\d[^.,]*")
_POSSIBLE_THOUSANDS = re.compile(r"\D*[1-9]\d{0,2}[.,]\d{3}\D*")
_HUNDREDS = re.compile(r"[1-9]\d\d")
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]*)(\.0+|,00?|(\.[0-9]+)?e\+[0-9]{2})?")
_INTEGER_CODE = re.compile(r"0*([0-9]+)(\.0)?")
_WORD_JOINER = re.compile(r"(?<=[^\W\d])[-_](?=[^\W\d])")
_ACCENT_OR_PERIOD = re.compile(r"(?<=[a-z])[\u0300-\u036f]+|(?<=[a-z]{2})\.$")
_DATE_LIKE = re.compile(
    r"(?:[A-Za-z]{3,9},? )?"  # a weekday
    r"(?:\d+([-/. ])(\d+|[A-Za-z]{3,9})\1\d+|[A-Za-z]{3,9} \d+,? \d{4})"
    r"|\d\d?[A-Za-z]{3}\d{4}|\d{8}T\d{6}|\d{4}年\d"
)
_UNGUESSED_FORMATS = "%Y-%m-%d %H:%M:%S,%f", "%Y年%m月%d日"  # pandas does not guess these
_TWO_DIGIT_YEAR = re.compile(
    r"[0-3]?\d(([-/])([0-3]?\d|[A-Za-z]{3})\2|\.[01]\d\.| [A-Za-z]{3} )\d\d"
    r"( \d+:[\d:.]+( ?[A-Za-z]{2,4})?)?"
)
_INVISIBLE_CHARACTERS = " \t\r\n\0\u200b\u200e\u200f\ufeff"
_FORMULA_START = r"(\s*[=@]|\s*[-+].|[\t\r])"
_SIGNED_NUMBER = r"^[-+][0-9]*\.?[0-9]+$"


class ColumnValueError(InputError):
    """A column's values do not determine or do not match its kind.

    `args[0]` is the cause. The other arguments advise on reading options, which only files have.
    """


class NumberFormat(NamedTuple):
    """The decimal and thousands separators of a file. The default decimal separator is a dot."""

    decimal: str | None = None
    thousands: str | None = None


def clean_strings(strings: pa.Array) -> pa.Array:
    """Trim whitespace and invisible characters, normalize to NFC and unescape formulas."""
    strings = pc.utf8_trim(pc.utf8_trim_whitespace(strings), _INVISIBLE_CHARACTERS)
    if pc.all(pc.string_is_ascii(strings)).as_py() is False:
        strings = pc.replace_substring(pc.utf8_normalize(strings, "NFC"), "\u00a0", " ")
    return unescape_formulas(strings) if pc.any(pc.starts_with(strings, "'")).as_py() else strings


def escape_formulas(strings: pa.Array) -> pa.Array:
    """Prefix an apostrophe to each string that a spreadsheet would evaluate as a formula."""
    escaped = pc.replace_substring_regex(strings, f"^{_FORMULA_START}", r"'\1", max_replacements=1)
    return pc.if_else(pc.match_substring_regex(strings, _SIGNED_NUMBER), strings, escaped)


def unescape_formulas(strings: pa.Array) -> pa.Array:
    """Invert `escape_formulas`. A value in single quotes, such as '-1', keeps both."""
    unescaped = pc.replace_substring_regex(
        strings, f"^'{_FORMULA_START}", r"\1", max_replacements=1
    )
    return pc.if_else(pc.match_substring_regex(strings, r"^'[-+][^']*'$"), strings, unescaped)


def normalize_level(value: str) -> str:
    """Return a key that ignores case, width, accents, a final period, and how words are joined."""
    key = _ACCENT_OR_PERIOD.sub("", unicodedata.normalize("NFKD", value).casefold())
    return _WORD_JOINER.sub(" ", normalize_name(key))


def normalize_category(value: str) -> str:
    """Like `normalize_level`, and also ignore the zeros in 007 and 7.0."""
    return match[1] if (match := _INTEGER_CODE.fullmatch(value)) else normalize_level(value)


def index_categories(categories: Sequence[str]) -> dict[str, int]:
    """Map each result of `normalize_category` that only one category has to its index."""
    keys = [normalize_category(category) for category in categories]
    counts = Counter(keys)
    return {key: index for index, key in enumerate(keys) if counts[key] == 1}


def parse_integer(string: str) -> int | None:
    """Parse 3, +3, 3.0 or 3.000e+00. Return None for other strings, such as 003 and 3E0."""
    if not _INTEGER.fullmatch(string):
        return None
    number = Decimal(string.replace(",", "."))
    return int(number) if abs(number) < 10**18 and number == int(number) else None


def is_majority(predicate: Callable[[str], object], values: Collection[str]) -> bool:
    """Return whether `values` is non-empty and at least half of it satisfies `predicate`."""
    return bool(values) and 2 * sum(bool(predicate(value)) for value in values) >= len(values)


def is_number_like(value: str) -> bool:
    return bool(NUMBER.fullmatch(value) or NUMBER_LIKE.fullmatch(value))


def looks_numeric(values: Collection[str]) -> bool:
    """Return whether at least half of `values` are numbers in any notation."""
    return is_majority(is_number_like, values)


def is_plainly_numeric(cells: set[str], number_format: NumberFormat) -> bool:
    """Return whether `cells` holds at least one number, and otherwise only missing markers."""
    decimal = number_format.decimal or "."
    values = [cell.replace(decimal, ".") for cell in cells - NUMERIC_MISSING_MARKERS]
    return bool(values) and all(
        NUMBER.fullmatch(value) and not ZERO_PADDED.fullmatch(value) for value in values
    )


def infer_number_format(
    columns: Iterable[set[str]],
    given: NumberFormat,
    trained: NumberFormat,
    separator: str,
    file: str,
) -> NumberFormat:
    """Determine the number format of a file.

    Parameters
    ----------
    columns : iterable of set of str
        A sample of each column's distinct cells.
    given : NumberFormat
        The user's options, which take precedence.
    trained : NumberFormat
        The format of the training files with this field separator, used if no cell decides.
    separator : str
        The field separator.
    file : str
        The file's name, for error messages.
    """
    decimal = given.decimal or {".": ",", ",": "."}.get(given.thousands or "")
    if not decimal and (separator != "," or trained.decimal == ","):
        columns = [cells for cells in columns if looks_numeric(cells - NUMERIC_MISSING_MARKERS)]
        separators = _find_single_separators(columns)
        decimals = {
            character
            for cell, character in separators.items()
            if not _POSSIBLE_THOUSANDS.fullmatch(cell)
        }
        decimal = "." if "." in decimals else "," if decimals else trained.decimal
        # Locales that separate fields with semicolons group thousands with dots. And a writer that
        # gives every fraction three digits would not write 993 beside 1.028.
        mixed = (cells for cells in columns if not cells.isdisjoint(separators))
        is_grouped = separator == ";" or any(map(_HUNDREDS.fullmatch, chain.from_iterable(mixed)))
        if separators and not decimal and is_grouped:
            raise InputError(
                t"{min(separators)!r} in {file} could be a decimal or a number in the thousands. "
                t"Set {Setting('data.decimal')} or {Setting('data.thousands')}."
            )
    trained_thousands = trained.thousands if trained.thousands != decimal else None
    return NumberFormat(decimal, given.thousands or trained_thousands)


def _find_single_separators(columns: Iterable[set[str]]) -> dict[str, str]:
    """Map each number with exactly one dot or comma to that character."""
    return {
        cell: match[1]
        for cells in columns
        for cell in cells
        if (match := _SINGLE_SEPARATOR.fullmatch(cell)) and NUMBER_LIKE.fullmatch(cell)
    }


def format_time(value: pd.Timedelta) -> str:
    """Return a string that matches `TIME`, such as 09:30:00 or 2 days 09:30:00."""
    return str(value).removeprefix("0 days ")


def parse_dates(strings: Sequence[str | None] | pd.Series, date_format: str) -> pd.Series:
    """Parse to UTC timestamps, with NaT for each string that does not match `date_format`."""
    try:
        dates = pd.to_datetime(pd.Series(strings), format=date_format, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise InputError(
            t"{Setting('data.date_format')} is not a strptime format: {error}"
        ) from error
    return dates.dt.as_unit("us")


def infer_date_format(values: list[str], name: str, given: str | None) -> str | None:
    """Return the format that parses the most of column `name`'s distinct values, if at least half.

    Raises `ColumnValueError` if two formats parse equally many values to different dates.
    """
    if given and 2 * parse_dates(values, given).count() >= len(values) > 0:
        return given
    setting, as_text = Setting("data.date_format"), t"list the column under {Setting('data.text')}"
    if is_majority(_TWO_DIGIT_YEAR.fullmatch, values):
        raise ColumnValueError(
            f"Dates such as {values[0]!r} in column {name!r} are ambiguous: the year has 2 digits.",
            t" Set {setting}, such as '%d/%m/%y', or {as_text}.",
        )
    if not is_majority(_DATE_LIKE.match, values):
        return None
    candidates = [ISO_8601, *_guess_date_formats(values), *_UNGUESSED_FORMATS]
    parsed = {candidate: parse_dates(values, candidate) for candidate in candidates}
    best = max(parsed, key=lambda candidate: parsed[candidate].count())
    if 2 * parsed[best].count() < len(values):
        return None
    for candidate, dates in parsed.items():
        if dates.count() == parsed[best].count() and not dates.equals(parsed[best]):
            raise ColumnValueError(
                f"Dates such as {values[0]!r} in column {name!r} are ambiguous: they match both "
                f"{best!r} and {candidate!r}.",
                t" Set {setting} to one of them, or {as_text}.",
            )
    return best


def _guess_date_formats(values: list[str]) -> list[str]:
    with warnings.catch_warnings(action="ignore"):
        guesses = [
            guess_datetime_format(value, dayfirst=dayfirst)
            for value in (values[0], values[len(values) // 2], values[-1])
            for dayfirst in (False, True)
        ]
    # No locale uses the order year, day, month.
    return sorted({guess for guess in guesses if guess and not re.match("%Y.%d", guess)})
