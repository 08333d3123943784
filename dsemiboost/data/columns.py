"""The schema of one column: its kind, its Arrow type, and how its name is matched."""

import unicodedata
from collections.abc import Collection, Iterable
from typing import Literal, NotRequired, TypedDict

import pyarrow as pa

type Kind = Literal["float32", "float64", "integer", "boolean", "date", "time", "text"]

ARROW_TYPES: dict[Kind, pa.DataType] = {
    "float32": pa.float32(),
    "float64": pa.float64(),
    "integer": pa.int64(),
    "boolean": pa.bool_(),
    "date": pa.timestamp("us"),
    "time": pa.duration("us"),  # since midnight, for a time of day
    "text": pa.large_string(),
}
FLOAT_KINDS = ("float32", "float64")


class Column(TypedDict):
    """How a column is parsed. The keys are a stored format, in schema.json and in model files."""

    kind: Kind
    width: NotRequired[int]  # the length of each vector, in a column of vectors
    date_format: NotRequired[str]
    timezone: NotRequired[str]  # of stored timestamps; empty if they have none
    marks: NotRequired[list[str | None]]  # decimal and thousands, of a frame's formatted numbers
    unit: NotRequired[str]  # that precedes or follows every number
    formatted: NotRequired[bool]  # numbers may have a currency, a percent sign or parentheses
    literals: NotRequired[list[str]]  # missing markers that are values in this column
    categories: NotRequired[list[str]]  # the spellings in the training data
    untidied: NotRequired[bool]  # format 1: inner whitespace and leading apostrophes are kept


def get_column(arrow_type: pa.DataType) -> Column | None:
    """Return the schema of a scalar Arrow type, or None if the type is unsupported.

    Numbers get the smaller float that represents them exactly.
    """
    if pa.types.is_dictionary(arrow_type):
        return get_column(arrow_type.value_type)
    if pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type):
        max_bits = 16 if pa.types.is_integer(arrow_type) else 32
        return Column(kind="float32" if arrow_type.bit_width <= max_bits else "float64")
    if pa.types.is_decimal(arrow_type):
        return Column(kind="float64")
    if pa.types.is_timestamp(arrow_type):
        return Column(kind="date", timezone=arrow_type.tz or "")
    if pa.types.is_date(arrow_type):
        return Column(kind="date")
    if pa.types.is_boolean(arrow_type):
        return Column(kind="boolean")
    if pa.types.is_time(arrow_type) or pa.types.is_duration(arrow_type):
        return Column(kind="time")
    return Column(kind="text") if is_string_type(arrow_type) else None


def get_flat_names(name: str, column: Column) -> list[str]:
    """Return `name_0`, `name_1`, ... for a column of vectors, and `[name]` for any other."""
    return [f"{name}_{i}" for i in range(column["width"])] if "width" in column else [name]


def find_integer_columns(schema: pa.Schema) -> frozenset[str]:
    """Return the names of the columns whose type fits in int64."""
    return frozenset(
        field.name
        for field in schema
        if pa.types.is_integer(field.type) and field.type != pa.uint64()
    )


def is_list_type(arrow_type: pa.DataType) -> bool:
    return isinstance(arrow_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_string_type(arrow_type: pa.DataType) -> bool:
    return arrow_type in (pa.string(), pa.large_string(), pa.string_view())


def decode_dictionary(values: pa.ChunkedArray) -> pa.ChunkedArray:
    return values.cast(values.type.value_type) if pa.types.is_dictionary(values.type) else values


def match_names(names: Iterable[str], available: Collection[str]) -> dict[str, str]:
    """Map each name to an available one: exactly if possible, else ignoring case and whitespace.

    Names without a match are omitted.
    """
    names = dict.fromkeys(names)
    if all(name in available for name in names):
        return {name: name for name in names}
    normalized = {normalize_name(other): other for other in available if other not in names}
    matches = {
        name: name if name in available else normalized.get(normalize_name(name)) for name in names
    }
    return {name: match for name, match in matches.items() if match is not None}


def normalize_name(name: str) -> str:
    """Return a key that ignores case, extra whitespace and Unicode composition."""
    return unicodedata.normalize("NFC", " ".join(name.split())).casefold()
