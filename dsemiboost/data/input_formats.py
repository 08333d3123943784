"""How the training table spelled its values, so that a model reads files and frames alike."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import pandas as pd

from dsemiboost.data.columns import FLOAT_KINDS, Column, get_flat_names
from dsemiboost.data.encoder import Encoder
from dsemiboost.data.encodings import DateEncoding, NumberEncoding, VectorEncoding
from dsemiboost.data.frames import parse_series, parse_vector_series

_FORMAT_KEYS = {"date_format", "formatted", "marks", "unit", "width"}


@dataclass(frozen=True)
class InputFormats:
    """The columns that cannot be read from their values alone.

    Attributes
    ----------
    columns : mapping
        Their schemas, by name.
    options : mapping or None
        The reading options of a job's files. It is None for a model that was fitted on a frame,
        whose encoder parses strings itself.
    """

    columns: Mapping[Any, Column] = field(default_factory=dict)
    options: Mapping[str, Any] | None = None

    @classmethod
    def from_columns(
        cls, columns: Mapping[Any, Column], options: Mapping[str, Any] | None = None
    ) -> Self:
        """Keep the columns that have a format, or all if any may hold a missing marker."""
        has_markers = bool(options and options.get("missing"))
        kept = {n: c for n, c in columns.items() if has_markers or _FORMAT_KEYS & c.keys()}
        return cls(kept, options)

    @classmethod
    def from_encoder(cls, encoder: Encoder, names: Sequence[Any]) -> Self:
        """Collect the formats that a fit inferred for the columns `names` of a frame."""
        columns: dict[int, Column] = {}
        for encoding in encoder.table:
            if isinstance(encoding, NumberEncoding):
                columns |= encoding.columns
            elif isinstance(encoding, DateEncoding) and encoding.column:
                columns[encoding.position] = encoding.column
            elif isinstance(encoding, VectorEncoding):
                columns[encoding.position] = Column(kind="float32", width=encoding.length)
        return cls.from_columns({names[position]: each for position, each in columns.items()})

    @property
    def missing_markers(self) -> Sequence[str]:
        return (self.options or {}).get("missing", ())

    def list_converted_names(self, names: Collection[Any]) -> list[Any]:
        """Return the columns that `convert_frame` adds to a frame with the columns `names`."""
        added: list[Any] = []
        for name, flat_names in self._find_vectors(names).items():
            added += flat_names if name in names else [name]
        return added

    def convert_frame(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return raw values in the form in which the model received them in training."""
        if not self.columns:
            return frame
        frame = frame.copy(deep=False)
        for name, dtype in frame.dtypes.items():
            if self._needs_parsing(name, dtype):
                values = parse_series(frame[name], self.columns[name], self.options)
                series = values.to_pandas().set_axis(frame.index)
                is_category = dtype == "category" and self.columns[name]["kind"] == "text"
                frame[name] = series.astype("category") if is_category else series
        for name, flat_names in self._find_vectors(frame.columns).items():
            if name in frame:
                vectors = parse_vector_series(frame.pop(name), len(flat_names))
                frame = pd.concat([frame, pd.DataFrame(vectors, frame.index, flat_names)], axis=1)
            else:
                frame[name] = pd.Series(list(frame[flat_names].to_numpy()), frame.index, object)
        return frame

    def to_dict(self) -> dict[str, Any]:
        """Serialize to built-in types. The keys are a stored format."""
        return {"columns": list(map(list, self.columns.items())), "options": self.options}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Invert `to_dict`."""
        return cls(dict(data["columns"]), data["options"])

    def _needs_parsing(self, name: Any, dtype: Any) -> bool:
        if self.options is None or (column := self.columns.get(name)) is None or "width" in column:
            return False
        may_hold_marker = bool(self.missing_markers) and column["kind"] in (*FLOAT_KINDS, "date")
        return dtype.kind in "OU" or may_hold_marker

    def _find_vectors(self, names: Collection[Any]) -> dict[Any, list[str]]:
        """Find the vectors to convert. A file's reader makes a column of each element."""
        vectors = {}
        for name, column in self.columns.items():
            if "width" in column and (name in names) == (self.options is not None):
                flat_names = get_flat_names(name, column)
                if name in names or all(flat in names for flat in flat_names):
                    vectors[name] = flat_names
        return vectors
