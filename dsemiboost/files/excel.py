"""Excel workbooks. A worksheet is read as CSV, so titles, headers and totals follow one rule."""

import csv
import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from traceback import clear_frames
from typing import IO, Any
from zipfile import ZipFile, is_zipfile

import pyarrow as pa
lazy import xlsxwriter
lazy from python_calamine import CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from dsemiboost.config import Source
from dsemiboost.data.columns import match_names
from dsemiboost.errors import InputError, Setting
from dsemiboost.files.csv import inspect_csv
from dsemiboost.files.formats import InputFile
from dsemiboost.files.partitions import ColumnHints, FileLayout
from dsemiboost.storage.faults import StorageIOError, describe_fault

MAX_WORKBOOK_BYTES = 2**30  # uncompressed
MAX_CELLS = 20_000_000
MAX_ROWS, MAX_COLUMNS, MAX_CELL_CHARACTERS = 2**20, 2**14, 2**15 - 1  # Excel's limits
_MAX_EXACT_INTEGER = 10**15  # Excel keeps 15 digits
_WORKBOOK_OPTIONS = {
    "constant_memory": True,  # Rows go to a temporary file.
    "remove_timezone": True,
    "nan_inf_to_errors": True,
    "default_date_format": "yyyy-mm-dd hh:mm:ss",
}


def inspect_excel(file: InputFile, source: Source, hints: ColumnHints) -> FileLayout:
    """Return the layout of one worksheet, as a single partition."""
    decimal = source.decimal or ("," if source.thousands == "." else ".")
    sheet = _WorksheetFile(file.location, "excel", 0, file.partition_values, source.sheet, decimal)
    dialect = {"separator": ",", "encoding": "utf-8", "decimal": decimal}
    layout = inspect_csv(sheet, source.model_copy(update=dialect), hints)
    return replace(layout, file=file, memory_bytes=8 * file.size, separator="")


def write_workbook(tables: Iterator[pa.Table], stream: IO[bytes]) -> None:
    """Write tables with the same columns as one worksheet. No string becomes a formula."""
    # In memory, so that a storage fault below can only be one of the temporary directory.
    content, root = io.BytesIO(), tempfile.gettempdir()
    try:
        with tempfile.TemporaryDirectory() as directory:
            workbook = xlsxwriter.Workbook(content, _WORKBOOK_OPTIONS | {"tmpdir": directory})
            _write_worksheet(workbook, _iterate_rows(tables))
            workbook.close()
    except (OSError, xlsxwriter.exceptions.FileCreateError) as error:
        fault = error if isinstance(error, OSError) else error.args[0]
        clear_frames(fault.__traceback__)  # closes XlsxWriter's archive while `content` is open
        raise StorageIOError(
            f"Cannot write a workbook's temporary files in {root}: {describe_fault(fault)}. "
            "Free space there, or set TMPDIR to another directory."
        ) from error
    stream.write(content.getbuffer())


def check_worksheet_size(row_count: int, column_count: int) -> None:
    if row_count >= MAX_ROWS or column_count > MAX_COLUMNS:
        raise InputError(
            f"The output has {row_count:,} rows and {column_count:,} columns; a worksheet holds at "
            f"most {MAX_ROWS - 1:,} and {MAX_COLUMNS:,}. Specify a .csv or .parquet file."
        )


def read_workbook_header(stream: IO[bytes]) -> list[str]:
    """Return the first row of a workbook that has one worksheet, and otherwise no names."""
    with CalamineWorkbook.from_filelike(stream) as workbook:
        if len(workbook.sheet_names) != 1:
            return []
        sheet = workbook.get_sheet_by_index(0, load_merged_cells=False)
        return [str(name) for row in sheet.to_python(nrows=1) for name in row]


@dataclass(frozen=True)
class _WorksheetFile(InputFile):
    """A worksheet whose `open_stream` yields its cells as UTF-8 CSV."""

    sheet_name: str | None = None
    decimal: str = "."

    @contextmanager
    def open_stream(self) -> Iterator[IO[bytes]]:
        sheet = self._load_sheet()
        rows = sheet.to_python(skip_empty_area=False)
        # A cell that is merged across rows applies to each of them.
        for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
            for row in rows[top + 1 : bottom + 1] if left < sheet.total_width + 1 else ():
                row[left] = rows[top][left]
        first_column = sheet.start[1] if sheet.start else 0
        text = io.StringIO()
        csv.writer(text).writerows(map(self._format_cell, row[first_column:]) for row in rows)
        yield io.BytesIO(text.getvalue().encode())

    def _load_sheet(self) -> CalamineSheet:
        stream = io.BytesIO(self.location.read_bytes())
        if is_zipfile(stream):
            size = sum(member.file_size for member in ZipFile(stream).infolist())
            if size > MAX_WORKBOOK_BYTES:
                raise self._create_size_error(f"{MAX_WORKBOOK_BYTES >> 30} GB uncompressed")
        stream.seek(0)
        with CalamineWorkbook.from_filelike(stream) as workbook:
            if self.sheet_name is None:
                visible = SheetVisibleEnum.Visible
                names = [each.name for each in workbook.sheets_metadata if each.visible == visible]
            else:
                names = list(match_names([self.sheet_name], workbook.sheet_names).values())
            is_ods = self.location.name.lower().endswith(".ods")
            sheets = [workbook.get_sheet_by_name(n, load_merged_cells=not is_ods) for n in names]
            filled = [sheet for sheet in sheets if sheet.height] or sheets[:1]
            if len(filled) != 1:
                raise InputError(
                    t"{self} has the worksheets {workbook.sheet_names}. "
                    t"Set {Setting('data.sheet')} to one of them."
                )
        if (filled[0].total_height + 1) * (filled[0].total_width + 1) > MAX_CELLS:
            raise self._create_size_error(f"{MAX_CELLS:,} cells in a worksheet")
        return filled[0]

    def _format_cell(self, value: Any) -> Any:
        if not isinstance(value, float):
            return value
        is_integer = value.is_integer() and abs(value) < 2**63
        return int(value) if is_integer else repr(value).replace(".", self.decimal)

    def _create_size_error(self, limit: str) -> InputError:
        return InputError(f"{self} exceeds the limit of {limit}. Save it as CSV or Parquet.")


def _write_worksheet(workbook: xlsxwriter.Workbook, rows: Iterator[Any]) -> None:
    sheet, text_format = workbook.add_worksheet(), workbook.add_format({"num_format": "@"})
    sheet.freeze_panes(1, 0)
    for row_index, row in enumerate(rows):
        for index, value in enumerate(row):
            is_long_integer = isinstance(value, int) and abs(value) >= _MAX_EXACT_INTEGER
            if isinstance(value, str | bytes | list | dict) or is_long_integer:
                sheet.write_string(row_index, index, _shorten_cell(str(value)), text_format)
            elif value is not None:
                sheet.write(row_index, index, value)


def _iterate_rows(tables: Iterator[pa.Table]) -> Iterator[Any]:
    for index, table in enumerate(tables):
        if index == 0:
            yield table.column_names
        for batch in table.to_batches(4096):
            yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


def _shorten_cell(text: str) -> str:
    return text if len(text) <= MAX_CELL_CHARACTERS else f"{text[: MAX_CELL_CHARACTERS - 1]}…"
