"""Text files as byte ranges of whole rows, for CSV and JSON lines."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

from dsemiboost.errors import InputError, Setting
from dsemiboost.files import partitions
from dsemiboost.files.formats import InputFile

MAX_ROW_BYTES = 4 * 2**20
MAX_RANGE_BYTES = 256 * 2**20  # reached only by a file that cannot be split
HEAD_CHARACTERS = 2**19


class Head(NamedTuple):
    """The first lines of a file, and whether the byte 0x0A ends each of its lines."""

    text: str
    is_splittable: bool


def read_head(file: InputFile, encoding: str) -> Head:
    with file.open_stream() as stream, _decode_stream(stream, file, encoding) as lines:
        text = lines.read(HEAD_CHARACTERS)
        line_end = lines.readline(MAX_ROW_BYTES)
        has_line_feeds = lines.newlines != "\r"
    if len(line_end) >= MAX_ROW_BYTES:
        raise create_row_length_error(file)
    is_ascii_compatible = "\n".encode(encoding)[-2:] in (b"\n", b"\xbf\n")  # UTF-16 is not
    return Head((text + line_end).removeprefix("\ufeff"), has_line_feeds and is_ascii_compatible)


def split_ranges(file: InputFile, head: Head, has_quotes: bool) -> list[tuple[int, int | None]]:
    """Return the (start, stop) offsets of each partition. Each starts at a row."""
    is_compressed = file.compression is not None
    step = partitions.SEQUENTIAL_PARTITION_BYTES if is_compressed else partitions.PARTITION_BYTES
    if not head.is_splittable or (file.size <= step and not is_compressed):
        return [(0, None)]
    offsets = []
    with file.open_stream() as stream:
        if is_compressed or has_quotes:
            while chunk := stream.read(step):
                _skip_to_row_end(stream, file, chunk.count(b'"') if has_quotes else None)
                offsets.append(stream.tell())
        else:
            while stream.seek(stream.tell() + step) < file.size:
                _skip_to_row_end(stream, file, None)
                offsets.append(stream.tell())
        size = stream.tell() if is_compressed else file.size
    # The last partition must be long enough to hold the whole footer.
    offsets = [offset for offset in offsets if size - offset > step // 4]
    return list(zip([0, *offsets], [*offsets, None], strict=True))


def read_range(file: InputFile, encoding: str, start: int, stop: int | None) -> str:
    """Return the text between two byte offsets, with every line end as a line feed."""
    chunks, remaining = [], MAX_RANGE_BYTES if stop is None else stop - start
    with file.open_stream() as stream:
        stream.seek(start)
        while remaining and (chunk := stream.read(min(remaining, partitions.PARTITION_BYTES))):
            chunks.append(chunk)
            remaining -= len(chunk)
    if stop is None and not remaining:
        raise InputError(
            f"{file} cannot be split into partitions, and exceeds {MAX_RANGE_BYTES >> 20} MB. "
            "Save it as UTF-8 with line feeds, or as Parquet."
        )
    with _decode_stream(io.BytesIO(b"".join(chunks)), file, encoding) as lines:
        return lines.read().removeprefix("\ufeff")


def estimate_text_bytes(file: InputFile) -> int:
    """Return the approximate size of the decompressed text."""
    return file.size * (8 if file.compression else 1)


def create_row_length_error(file: InputFile) -> InputError:
    return InputError(
        f"A row of {file} exceeds the limit of {MAX_ROW_BYTES >> 20} MB. Shorten or remove it."
    )


def _skip_to_row_end(stream: IO[bytes], file: InputFile, quote_count: int | None) -> None:
    """Advance to a newline outside quotes. A quote that no row closes is a literal character."""
    length = 0
    while line := stream.readline(MAX_ROW_BYTES):
        if len(line) == MAX_ROW_BYTES:
            raise create_row_length_error(file)
        if quote_count is None:
            return
        quote_count, length = quote_count + line.count(b'"'), length + len(line)
        if quote_count % 2 == 0 or length > MAX_ROW_BYTES:
            return


@contextmanager
def _decode_stream(stream: IO[bytes], file: InputFile, encoding: str) -> Iterator[io.TextIOWrapper]:
    try:
        with io.TextIOWrapper(stream, encoding) as text:
            yield text
    except UnicodeError as error:
        raise InputError(
            t"{file} is not valid {encoding} ({error}). Set {Setting('data.encoding')}, such as "
            t"cp1252 or utf-16, or save the table as UTF-8."
        ) from error
