"""The dialect and header of a CSV file, from its first lines. DuckDB's sniffer detects them."""

import csv
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, count, dropwhile
from typing import Any
from uuid import uuid4

from fsspec.implementations.memory import MemoryFileSystem
lazy import duckdb

from dsemiboost.config import Source
from dsemiboost.data.columns import normalize_name
from dsemiboost.data.notation import NUMBER_LIKE
from dsemiboost.errors import InputError, Setting
from dsemiboost.files.formats import READABLE_FORMATS, InputFile
from dsemiboost.files.partitions import connect_duckdb

_SNIFFED_LINES = 200
_MAX_SNIFFED_COLUMNS = 1000  # The sniffer allocates about 50 kB for each column.
_SNIFF_QUERY = """
    select Delimiter, Escape, SkipRows, HasHeader, [each.type for each in Columns]
    from sniff_csv(?, comment='', max_line_size=20_000_000, buffer_size=20_000_000, {})
"""


@dataclass(frozen=True)
class Dialect:
    separator: str
    escape: str | None = None
    title_lines: int = 0

    @property
    def quoted_cell_pattern(self) -> str:
        return r'"(?:[^"\\]++|\\[\s\S]|"")*+"' if self.escape else r'"(?:[^"]++|"")*+"'

    def remove_title(self, text: str) -> str:
        return text.split("\n", self.title_lines)[-1]

    def remove_padding(self, text: str) -> str:
        """Remove the spaces that align columns."""
        if self.separator == " ":
            return "\n".join(" ".join(line.split()) for line in text.split("\n"))
        if '"' in text and re.search('"(?<= ")', text):
            # Every quoted cell is matched whole, so that the spaces inside it are preserved.
            boundary = f"^|[{re.escape(self.separator)}\n]"
            return re.sub(f"({boundary}) *({self.quoted_cell_pattern})", r"\1\2", text)
        return text

    def clear_empty_rows(self, text: str, kept_width: int | None = None) -> str:
        """Turn rows without values into empty lines, except those of `kept_width` cells."""
        separator = re.escape(self.separator)
        row = f'(?:[ \t{separator}]++|""(?:{separator}"")++)(?![^\n])'
        if kept_width:
            row = f'(?=[ \t"{separator}])(?!(?:[ "]*+{separator}){{{kept_width - 1}}}[ "]*+\n){row}'
        if first := re.match(row, text):
            text = text[first.end() :]
        return re.sub(f"\n{row}", "\n", text)

    def split_rows(self, text: str) -> list[list[str]]:
        """Return the non-empty rows of `text`, up to any cell too long for the csv module."""
        lines = (f"{line}\n" for line in text.split("\n"))
        rows = []
        with suppress(csv.Error):
            for row in csv.reader(lines, delimiter=self.separator, escapechar=self.escape):
                if row:
                    rows.append([cell.strip() for cell in row])
        return rows


def detect_dialect(head: str, file: InputFile, source: Source) -> Dialect:
    lines = head.split("\n")
    sample = lines[source.skip_rows or 0 :][:_SNIFFED_LINES]
    if file.format == "excel":
        dialect = Dialect(",")
        column_count = max(map(len, dialect.split_rows("\n".join(sample))), default=1)
    else:
        dialect, column_count = _sniff_dialect(sample)
    if source.separator not in (None, dialect.separator):
        dialect = replace(dialect, separator=source.separator, title_lines=0)
    has_header = source.header is not False
    if source.skip_rows is not None and not has_header:
        return replace(dialect, title_lines=source.skip_rows)

    # Spreadsheets pad a title with separators, so the sniffer takes it for a row.
    max_title_cells = int(column_count > 2 and source.skip_rows is None)

    def is_title(index: int) -> bool:
        if index >= len(lines) or lines[index].count('"') % 2 or len(lines[index]) > 2**16:
            return False
        cells = (cell for row in dialect.split_rows(lines[index]) for cell in row)
        return sum(map(bool, cells)) <= max_title_cells

    first = dialect.title_lines if source.skip_rows is None else source.skip_rows
    title_lines = next(dropwhile(is_title, count(first)))
    if not has_header and any(line.strip(f" {dialect.separator}") for line in lines[:title_lines]):
        raise InputError(
            t"The first {title_lines} lines of {file} are unlike the rest. Set "
            t"{Setting('data.skip_rows', title_lines)} if they are a title, or "
            t"{Setting('data.skip_rows', 0)} if they are data."
        )
    return replace(dialect, title_lines=title_lines if has_header else 0)


def check_separator(
    rows: list[list[str]], separator: str, file: InputFile, expected_names: Collection[str]
) -> None:
    """Raise if the rows suggest another separator than the detected one."""
    first = separator.join(rows[0])
    has_spaces = len(rows[0]) == 1 and len(first.split()) > 1
    has_other = separator == "," and any(all(c in "".join(row) for row in rows) for c in ";|\t")
    if has_other or (has_spaces and normalize_name(first) not in expected_names):
        raise InputError(
            t"The separator of {file} is ambiguous: it starts with {first[:80]!r}. If it is CSV, "
            t"set {Setting('data.separator')} to a character, 'tab' or 'space'. {READABLE_FORMATS}"
        )


def check_header(
    rows: list[list[str]], separator: str, file: InputFile, expected_names: Collection[str]
) -> None:
    """Raise if the first row could be data, unless it holds `expected_names`."""
    first = rows[0]
    numbers = {cell for cell in first if NUMBER_LIKE.fullmatch(cell)}
    others = [row for row in rows[1:50] if row != first or len(first) == 1]
    recurring = {a for row in others for a, b in zip(first, row, strict=False) if a == b}
    values = (numbers | recurring) - {""}
    if not values or any(normalize_name(cell) in expected_names for cell in set(first) - values):
        return
    # pandas writes the header 0,1,2 for columns that have no name.
    is_expected = all(normalize_name(cell) in expected_names for cell in first if cell)
    if is_expected and len(set(first)) == len(first) > 1:
        return
    raise InputError(
        t"The first row of {file} looks like data: {separator.join(first)[:80]!r}. If it is, set "
        t"{Setting('data.header', False)}, and the columns are named column1 to "
        t"column{len(first)}. If it names the columns, set {Setting('data.header', True)}. "
        t"If it is a title, set {Setting('data.skip_rows')}."
    )


def sniff_numeric_header(rows: list[list[str]]) -> list[str]:
    """If DuckDB takes the first row for a header, return its cells above columns of numbers."""
    lines = (
        "\t".join(" ".join(cell.split()) for cell in row[:_MAX_SNIFFED_COLUMNS]) for row in rows
    )
    options = "delim='\t', quote='', skip=0, auto_type_candidates=['DOUBLE']"
    *_, has_header, types = _sniff_text("\n".join(lines), options)
    pairs = zip(rows[0], types, strict=False)
    return [cell for cell, type_name in pairs if has_header and cell and type_name == "DOUBLE"]


def _sniff_dialect(lines: list[str]) -> tuple[Dialect, int]:
    """Return the dialect and the column count that DuckDB detects."""
    quote_counts = accumulate(line.count('"') for line in lines)
    row_end = max((i for i, n in enumerate(quote_counts, 1) if n % 2 == 0), default=None)
    text = "\n".join(lines[:row_end])
    unquoted_rows = "".join(text.split('"')[::2]).strip("\n").split("\n")
    wide_rows = [r for r in unquoted_rows if sum(map(r.count, ",;|\t")) > _MAX_SNIFFED_COLUMNS]
    if 2 * len(wide_rows) >= len(unquoted_rows):
        text = wide_rows[0][: 2 * _MAX_SNIFFED_COLUMNS]
    # One malformed row makes the strict sniffer fail. Arrow reports that row later.
    for ignore_errors in (False, True):
        options = f"""quote='"', auto_type_candidates=['VARCHAR'], ignore_errors={ignore_errors}"""
        with suppress(duckdb.InvalidInputException):
            separator, escape, title_lines, _, types = _sniff_text(text, options)
            if len(types) > 1:
                escape = escape if escape == "\\" else None
                return Dialect(separator, escape, title_lines), len(types)
    return Dialect(","), 1


def _sniff_text(text: str, options: str) -> tuple[Any, ...]:
    memory, path = MemoryFileSystem(), f"memory://{uuid4().hex}.csv"
    memory.pipe_file(path, text.encode())
    try:
        with connect_duckdb() as database:
            return database.execute(_SNIFF_QUERY.format(options), [path]).fetchall()[0]
    finally:
        memory.rm_file(path)
