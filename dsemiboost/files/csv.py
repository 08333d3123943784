"""CSV files: the layout from the first lines, and the rows parsed by Arrow."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import zip_longest

import pyarrow as pa
from pyarrow import csv as arrow_csv

from dsemiboost.config import Source
from dsemiboost.data.columns import Column, match_names, normalize_name
from dsemiboost.data.notation import (
    NUMBER_LIKE,
    NUMERIC_MISSING_MARKERS,
    NumberFormat,
    is_number_like,
    is_plainly_numeric,
    looks_numeric,
)
from dsemiboost.errors import InputError, Setting
from dsemiboost.files import lines
from dsemiboost.files.dialect import (
    Dialect,
    check_header,
    check_separator,
    detect_dialect,
    sniff_numeric_header,
)
from dsemiboost.files.formats import InputFile
from dsemiboost.files.partitions import (
    ColumnHints,
    FileLayout,
    RowReader,
    check_column_count,
    check_unique_names,
    find_number_format,
)

_SHORT_SAMPLE_CHARACTERS = 2**10
_TAIL_CHARACTERS = 2**16
_WIDE_COLUMN_COUNT = 1000
_TOTAL = re.compile(r"((grand )?totals?|sum|average):?", re.I)
_UNNAMED = re.compile(r"(Unnamed: [0-9]+)?")  # pandas renames an empty name to "Unnamed: 0"


def inspect_csv(
    file: InputFile, source: Source, hints: ColumnHints, previous: FileLayout | None = None
) -> FileLayout:
    """Detect a file's dialect and columns from its head, and split it into row ranges.

    A file that starts with the header of the `previous` one has its dialect and columns.
    """
    head = lines.read_head(file, source.encoding)
    reader = previous.readers[0] if previous and previous.readers else None
    if previous and isinstance(reader, _CsvReader) and reader.matches_head(head.text):
        reader = _adapt_reader(reader, head.text, file, hints)
        layout = replace(previous, file=file, number_format=reader.number_format)
    else:
        reader, layout = _inspect_head(head.text, file, source, hints)
    has_rows = reader.remove_header(head.text).strip(f'\n "{reader.dialect.separator}')
    readers: list[RowReader] = [
        replace(reader, start=start, stop=stop)
        for start, stop in lines.split_ranges(file, head, has_quotes='"' in head.text)
        if has_rows or len(head.text) >= lines.HEAD_CHARACTERS
    ]
    return replace(layout, readers=readers, memory_bytes=lines.estimate_text_bytes(file))


@dataclass(frozen=True)
class _CsvReader:
    """The `RowReader` of the bytes from `start` to `stop`."""

    file: InputFile
    source: Source
    dialect: Dialect
    number_format: NumberFormat
    names: list[str]
    header: str  # the lines of the header, with their line feeds
    keeps_empty_rows: bool  # Without ids, a prediction is identified by its position.
    keeps_trailing_rows: bool  # In training, empty rows at the end are a spreadsheet's padding.
    start: int = 0
    stop: int | None = None

    def __call__(self, names: list[str], numeric_names: Collection[str]) -> pa.Table:
        text = self._read_text()
        if not text:
            return pa.table({name: pa.array([], pa.string()) for name in names})
        with suppress(pa.ArrowInvalid):
            return self._parse_text(
                text, names, () if self.number_format.thousands else numeric_names
            )
        return self._parse_text(text, names, ())  # ColumnParser converts or reports the values.

    def matches_head(self, head: str) -> bool:
        """Return whether another file, which starts with `head`, needs no dialect detection."""
        is_plain = not self.dialect.title_lines and not self.dialect.escape and '\\"' not in head
        return is_plain and bool(self.header) and head.startswith(self.header)

    def remove_header(self, text: str) -> str:
        text = self.dialect.remove_padding(self.dialect.remove_title(text)).lstrip("\n")
        return "" if text == self.header[:-1] else text.removeprefix(self.header)

    def _read_text(self) -> str:
        """Return the data rows of this range, each with its line feed."""
        text = lines.read_range(self.file, self.source.encoding, self.start, self.stop)
        text = self.remove_header(text) if self.start == 0 else self.dialect.remove_padding(text)
        if self.header and len(self.names) > 1 and self.header in text:  # concatenated files
            text = re.sub(f"(?m)^\ufeff?{re.escape(self.header)}", "", text)
        kept_width = len(self.names) if self.keeps_empty_rows else None
        text = self.dialect.clear_empty_rows(text, kept_width)
        if self.stop is None:
            body = self._remove_footer(text)
            text = text if self.keeps_trailing_rows and self.source.skip_footer is None else body
        return text if not text or text.endswith("\n") else f"{text}\n"

    def _parse_text(self, text: str, names: list[str], numeric_names: Collection[str]) -> pa.Table:
        has_quotes, data = '"' in text, text.encode()
        if _has_long_line(data):
            raise lines.create_row_length_error(self.file)
        markers = [*NUMERIC_MISSING_MARKERS, *self.source.missing]
        block_size = lines.MAX_ROW_BYTES
        if len(names) > _WIDE_COLUMN_COUNT:
            # For each column, Arrow builds a 20 kB trie of the markers, and an array in each block.
            markers = [marker for marker in markers if marker in text]
            block_size = max(block_size, len(data))
        try:
            rows = arrow_csv.read_csv(
                pa.py_buffer(data),
                arrow_csv.ReadOptions(
                    column_names=self.names,
                    block_size=block_size,
                    use_threads=False,  # Dask already runs a task on each core.
                ),
                arrow_csv.ParseOptions(
                    delimiter=self.dialect.separator,
                    escape_char=self.dialect.escape or False,
                    newlines_in_values=has_quotes or bool(self.dialect.escape),
                    ignore_empty_lines=len(self.names) > 1 or not self.keeps_empty_rows,
                ),
                arrow_csv.ConvertOptions(
                    include_columns=names,
                    column_types={
                        name: pa.float64() if name in numeric_names else pa.string()
                        for name in names
                    },
                    null_values=markers,
                    true_values=[],  # no column is boolean, and each would get two more tries
                    false_values=[],
                    decimal_point=self.number_format.decimal or ".",
                ),
            )
        except pa.ArrowInvalid as error:
            if "straddl" in str(error):
                self._check_quotes(text)
                raise lines.create_row_length_error(self.file) from error
            if "columns, got" not in str(error):
                raise
            self._check_quotes(text)
            raise InputError(
                t"A row of {self.file} has the wrong number of cells: "
                t"{str(error).split(': ', 2)[-1]!r}. Correct or remove that row, or set "
                t"{Setting('data.separator')} or {Setting('data.skip_footer')}."
            ) from error
        if has_quotes and len(rows) < text.count("\n"):
            self._check_quotes(text)
        return rows

    def _check_quotes(self, text: str) -> None:
        """Raise for an unclosed quote, after which Arrow reads the following rows as one cell."""
        boundary = f"{re.escape(self.dialect.separator)}\n"
        unquoted = f'[^"]++|(?<=[^{boundary}])"'
        quoted = f'{self.dialect.quoted_cell_pattern}(?= *[{boundary}])|"[^"\n]*+"(?!")'
        valid = re.match(f"(?:{unquoted}|{quoted})*+", text)
        if valid and (offset := valid.end()) < len(text):
            row = text[text.rfind("\n", 0, offset) + 1 : text.find("\n", offset)]
            raise InputError(
                f"A row of {self.file} opens a quote and does not close it: {row[:200]!r}. "
                "Correct that row, or quote the header if cells span lines."
            )

    def _remove_footer(self, text: str) -> str:
        """Remove `skip_footer` lines. If it is unset, raise for a row of totals or a note."""
        text = self._remove_trailing_rows(text)
        if self.source.skip_footer is not None:
            body = f"\n{text}".rsplit("\n", self.source.skip_footer)[0][1:]
            return self._remove_trailing_rows(body)
        preceding, _, last = text[-_TAIL_CHARACTERS:].rpartition("\n")
        cells = [cell for row in self.dialect.split_rows(last) for cell in row]
        words = [cell for cell in cells if cell and not NUMBER_LIKE.fullmatch(cell)]
        if len(words) != 1:
            return text
        follows_empty_row = preceding.rstrip(f' "{self.dialect.separator}').endswith("\n")
        is_note = follows_empty_row and len(cells) > 2 and not any(cells[1:])
        if is_note or (_TOTAL.fullmatch(words[0]) and text.count(words[0]) == 1):
            raise InputError(
                t"The last row of {self.file} looks like {'a note' if is_note else 'totals'}: "
                t"{last[:80]!r}. Set {Setting('data.skip_footer', 1)} to skip it, or "
                t"{Setting('data.skip_footer', 0)} if it is data."
            )
        return text

    def _remove_trailing_rows(self, text: str) -> str:
        """Remove the rows without values at the end, with which spreadsheets pad a table."""
        last_value_end = len(text.rstrip(f'\n \t"{self.dialect.separator}'))
        if not last_value_end:
            return ""
        line_end = text.find("\n", last_value_end)
        is_inside_quotes = line_end >= 0 and text.count('"', line_end) % 2
        return text.rstrip("\n") if line_end < 0 or is_inside_quotes else text[:line_end]


def _inspect_head(
    head: str, file: InputFile, source: Source, hints: ColumnHints
) -> tuple[_CsvReader, FileLayout]:
    dialect = detect_dialect(head, file, source)
    text = dialect.remove_padding(dialect.remove_title(head)).lstrip("\n")
    if not (rows := dialect.split_rows(dialect.clear_empty_rows(text))):
        raise InputError(
            t"{file} has no rows. Check the file, and {Setting('data.skip_rows')} if it is set."
        )
    check_column_count(len(rows[0]), file)
    if source.separator is None:
        check_separator(rows, dialect.separator, file, hints.names)
    if source.header is None and source.header_rows is None:
        check_header(rows, dialect.separator, file, hints.names)

    header_rows = [] if source.header is False else rows[: source.header_rows or 1]
    # Each column takes its first name in the header, since merged cells leave the others empty.
    written = [next(filter(None, cells), "") for cells in zip_longest(*header_rows, fillvalue="")]
    names = [name or f"column{i}" for i, name in enumerate(written or [""] * len(rows[0]), 1)]
    advice = (
        t", set {Setting('data.header', False)} if the first row is data, or "
        t"{Setting('data.skip_rows', dialect.title_lines + 1)} if the second names the columns"
    )
    check_unique_names(names, file, advice)
    header = _slice_rows(text, len(header_rows))
    keeps_empty_rows = hints.id_name not in set(map(normalize_name, names))
    keeps_rows = keeps_empty_rows, keeps_empty_rows and bool(hints.feature_names) and len(names) > 1
    reader = _CsvReader(file, source, dialect, NumberFormat(), names, header, *keeps_rows)
    body = [row for row in rows[len(header_rows) :] if row not in header_rows]
    samples = _sample_columns(body, names, source, hints)
    number_format = _infer_number_format(reader, samples, hints)
    reader = replace(reader, number_format=number_format)
    if header and source.header_rows != 1:
        _check_next_header(reader, samples, len(header_rows) + 1)
    columns: dict[str, Column | None] = dict.fromkeys(names)
    for name, cells in samples.items():
        if is_plainly_numeric(set(cells), number_format):
            columns[name] = Column(kind="float64")
    # An empty name comes from a saved index or a trailing separator.
    unnamed = frozenset(
        n for n, cell in zip(names, written, strict=False) if _UNNAMED.fullmatch(cell)
    )
    return reader, FileLayout(file, columns, [], 0, number_format, dialect.separator, unnamed)


def _adapt_reader(reader: _CsvReader, head: str, file: InputFile, hints: ColumnHints) -> _CsvReader:
    """Return the reader for another file with the same header, whose number format may differ."""
    end = head.find("\n", len(reader.header) + _SHORT_SAMPLE_CHARACTERS)
    rows = reader.dialect.split_rows(reader.remove_header(head if end < 0 else head[:end]))
    hints = hints._replace(number_formats={reader.dialect.separator: reader.number_format})
    reader, samples = (
        replace(reader, file=file),
        _sample_columns(rows, reader.names, reader.source, hints),
    )
    return replace(reader, number_format=_infer_number_format(reader, samples, hints))


def _sample_columns(
    rows: list[list[str]], names: list[str], source: Source, hints: ColumnHints
) -> dict[str, tuple[str, ...]]:
    """Return the cells of each column that may hold numbers."""
    columns = zip(*(row for row in rows if len(row) == len(names)), strict=True)
    cells = dict(zip(names, columns, strict=False))
    if hints.numeric_names is not None:
        return {name: cells[name] for name in cells if normalize_name(name) in hints.numeric_names}
    others = match_names(
        filter(None, [source.id, source.group, *source.ignore, *source.text]), names
    )
    return {name: cells[name] for name in cells if name not in others.values()}


def _infer_number_format(
    reader: _CsvReader, samples: dict[str, tuple[str, ...]], hints: ColumnHints
) -> NumberFormat:
    columns = map(set, samples.values())
    return find_number_format(columns, reader.dialect.separator, reader.file, reader.source, hints)


def _check_next_header(
    reader: _CsvReader, samples: dict[str, tuple[str, ...]], row_number: int
) -> None:
    """Raise if the first data row has words above most of the columns of numbers."""
    markers = {*NUMERIC_MISSING_MARKERS, *reader.source.missing}
    first = [cells[0] for cells in samples.values() if cells[0] not in markers]
    if all(map(is_number_like, first)):
        return
    rows = [
        ["" if cell in markers else cell.replace(",", ".") for cell in row]
        for row in zip(*samples.values(), strict=True)
    ]
    if (header := sniff_numeric_header(rows)) and not looks_numeric(header):
        row, title_lines = reader.dialect.separator.join(first), reader.dialect.title_lines
        raise InputError(
            t"Row {row_number} of {reader.file}, with {row[:80]!r}, has words above numbers. Set "
            t"{Setting('data.header_rows', row_number)} if it holds units or descriptions, "
            t"{Setting('data.skip_rows', title_lines + row_number - 1)} if it names the columns, "
            t"or {Setting('data.header_rows', 1)} if it is data whose words belong under "
            t"{Setting('data.missing')}."
        )


def _slice_rows(text: str, row_count: int) -> str:
    """Return the lines of the first `row_count` rows. A quoted cell may span lines."""
    match = re.match(rf'(?:(?:(?<!\w)"[^"]*+"|[^\n])*+\n){{{row_count}}}', f"{text}\n")
    return match[0] if match else text


def _has_long_line(data: bytes) -> bool:
    start = 0
    while len(data) - start > lines.MAX_ROW_BYTES:
        if not (start := data.rfind(b"\n", start, start + lines.MAX_ROW_BYTES) + 1):
            return True
    return False
