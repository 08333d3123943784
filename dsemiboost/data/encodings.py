"""The encoding of each type of column. The keys that `to_dict` writes are a stored format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.preprocessing import normalize

from dsemiboost.data.categories import CategoryEncoding
from dsemiboost.data.columns import Column
from dsemiboost.data.frames import (
    get_series,
    parse_days,
    parse_numbers,
    parse_texts,
    parse_vector_series,
)
from dsemiboost.data.pretrained import check_text_model, embed_texts
from dsemiboost.data.text import TermWeights
from dsemiboost.errors import InputError
from dsemiboost.rows import make_spans

_BATCH_COLUMNS = 256  # bounds the temporary memory of sorting a wide sample
_CYCLE_DAYS = {"hour": 1, "weekday": 7, "month": 365}


@dataclass(frozen=True)
class NumberEncoding:
    """Numbers, booleans and times of day, with NaN for missing values."""

    positions: list[int]
    columns: dict[int, Column]  # by position, for those that are not plain numbers
    origins: np.ndarray  # subtracted before the conversion to float32
    indicators: list[int]  # indices into `positions`; each adds a column that is 1 if missing

    @classmethod
    def fit(cls, sample: pd.DataFrame, columns: Mapping[int, Column]) -> Self:
        special = {p: column for p, column in columns.items() if column != {"kind": "float64"}}
        positions, origins = list(columns), np.zeros(len(columns))
        for span in make_spans(len(positions), _BATCH_COLUMNS):
            values = parse_numbers(sample, positions[span], special, np.float64)
            [low], [high] = compute_percentiles(values, [1]), -compute_percentiles(-values, [1])
            # float32 would round away the variation of a column far from zero, such as timestamps.
            origins[span] = np.where(np.abs(low) > 100 * (high - low), low, 0)
        return cls(positions, special, origins, [])

    @property
    def sources(self) -> list[int]:
        return [*self.positions, *(self.positions[index] for index in self.indicators)]

    def transform(self, frame: pd.DataFrame) -> np.ndarray:
        if self.origins.any():
            values = parse_numbers(frame, self.positions, self.columns, np.float64) - self.origins
        else:
            values = parse_numbers(frame, self.positions, self.columns, np.float32)
        if not self.indicators:
            return values
        return np.hstack([values, np.isnan(values[:, self.indicators])])

    def to_dict(self) -> dict[str, Any]:
        return {
            "type": "number",
            "positions": self.positions,
            "columns": [[position, column] for position, column in self.columns.items()],
            "origins": self.origins,
            "indicators": self.indicators,
        }


@dataclass(frozen=True)
class VectorEncoding:
    """A column of vectors of equal length."""

    position: int
    length: int

    @property
    def sources(self) -> list[int]:
        return [self.position] * self.length

    def transform(self, frame: pd.DataFrame) -> np.ndarray:
        return parse_vector_series(get_series(frame, self.position), self.length)

    def to_dict(self) -> dict[str, Any]:
        return {"type": "vector", "position": self.position, "length": self.length}


@dataclass(frozen=True)
class DateEncoding:
    """A column of dates: days since `origin`, then each of `parts`."""

    position: int
    column: Column | None  # None in format 1, which also encoded durations as days
    origin: float
    parts: list[str]  # of "hour", "weekday", "month" and "missing"

    @classmethod
    def fit(cls, sample: pd.DataFrame, position: int, column: Column) -> Self:
        days = parse_days(get_series(sample, position), column)
        days = days[~np.isnan(days)]
        return cls(position, column, float(np.median(days)) if len(days) else 0.0, [])

    def find_parts(self, sample: pd.DataFrame) -> list[str]:
        """Return the cycles that vary and recur in `sample`, and "missing" if a date is."""
        days = parse_days(get_series(sample, self.position), self.column)
        known = days[~np.isnan(days)]
        cycles = [
            cycle
            for cycle, period in _CYCLE_DAYS.items()
            if len(known) and np.ptp(known) > period and np.ptp(_extract_part(known, cycle)) > 0
        ]
        return cycles + ["missing"] * (len(known) < len(days))

    @property
    def sources(self) -> list[int]:
        return [self.position] * (1 + len(self.parts))

    def transform(self, frame: pd.DataFrame) -> np.ndarray:
        days = parse_days(get_series(frame, self.position), self.column)
        parts = [_extract_part(days, part) for part in self.parts]
        return np.column_stack([days - self.origin, *parts])

    def to_dict(self) -> dict[str, Any]:
        return {
            "type": "date",
            "position": self.position,
            "column": self.column,
            "origin": self.origin,
            "parts": self.parts,
        }


@dataclass(frozen=True)
class TextEncoding:
    """Free text: sparse TF-IDF, or with `components` its dense LSA embedding of norm `norm`."""

    position: int
    weights: TermWeights
    components: np.ndarray | None
    norm: float

    @property
    def sources(self) -> list[int]:
        width = self.weights.width if self.components is None else self.components.shape[1]
        return [self.position] * width

    def transform(self, frame: pd.DataFrame) -> np.ndarray:
        batches = self.weights.transform_batches(parse_texts(get_series(frame, self.position)))
        return np.vstack([self.project_terms(batch * np.float32(self.norm)) for batch in batches])

    def transform_sparse(self, frame: pd.DataFrame) -> sparse.csr_array:
        matrix = self.weights.transform(parse_texts(get_series(frame, self.position)))
        matrix.data *= np.float32(self.norm)
        return matrix

    def project_terms(self, terms: sparse.csr_array) -> np.ndarray:
        """Convert a result of `transform_sparse` to that of `transform`."""
        points = terms @ self.components
        return normalize(points, copy=False) * np.float32(self.norm) if len(points) else points

    def to_dict(self) -> dict[str, Any]:
        return {
            "type": "text",
            "position": self.position,
            "weights": self.weights.to_dict(),
            "components": self.components,
            "norm": self.norm,
        }


@dataclass(frozen=True)
class PretrainedEncoding:
    """Free text as its embedding by a sentence-transformers model, of norm `norm`."""

    position: int
    model_name: str
    probe: np.ndarray  # the result of `embed_probe` in training
    norm: float

    @property
    def sources(self) -> list[int]:
        return [self.position] * len(self.probe)

    def transform(self, frame: pd.DataFrame) -> np.ndarray:
        return self.embed_series(get_series(frame, self.position)) * np.float32(self.norm)

    def embed_series(self, series: pd.Series) -> np.ndarray:
        """Return the embeddings with unit norm."""
        texts = parse_texts(series)
        check_text_model(self.model_name, self.probe)
        return embed_texts(self.model_name, texts)

    def to_dict(self) -> dict[str, Any]:
        return {
            "type": "pretrained",
            "position": self.position,
            "model_name": self.model_name,
            "probe": self.probe,
            "norm": self.norm,
        }


# `sources` gives the position in the frame of each column that `transform` returns.
type Encoding = (
    NumberEncoding
    | VectorEncoding
    | DateEncoding
    | CategoryEncoding
    | TextEncoding
    | PretrainedEncoding
)


def deserialize_encoding(data: Mapping[str, Any]) -> Encoding:
    """Invert the `to_dict` method of any encoding."""
    match data["type"]:
        case "number":
            columns = dict(data["columns"])
            return NumberEncoding(data["positions"], columns, data["origins"], data["indicators"])
        case "vector":
            return VectorEncoding(data["position"], data["length"])
        case "date":
            return DateEncoding(data["position"], data["column"], data["origin"], data["parts"])
        case "category":
            return CategoryEncoding(data["position"], data["column"], data["levels"])
        case "text":
            weights = TermWeights.from_dict(data["weights"])
            return TextEncoding(data["position"], weights, data["components"], data["norm"])
        case "pretrained":
            name, probe = data["model_name"], data["probe"]
            return PretrainedEncoding(data["position"], name, probe, data["norm"])
    raise InputError(f"The model has an encoding of unknown type {data['type']!r}.")


def compute_percentiles(values: np.ndarray, percents: list[int]) -> np.ndarray:
    """Return a row of the columns' lower percentiles for each of `percents`, ignoring NaN."""
    if not len(values):
        return np.full((len(percents), values.shape[1]), np.nan)
    ordered = np.array(values.T, order="C")  # np.nanpercentile loops over columns
    ordered.sort()
    last = np.maximum((~np.isnan(ordered)).sum(axis=1) - 1, 0)
    return ordered[np.arange(len(ordered)), np.outer(percents, last) // 100]


def _extract_part(days: np.ndarray, part: str) -> np.ndarray:
    if part == "missing":
        return np.isnan(days)
    if part == "hour":
        return np.round(days % 1 * 86_400) / 3600
    if part == "weekday":
        return (np.floor(days) + 3) % 7  # 1970-01-01 was a Thursday, and Monday is 0
    dates = np.floor(np.nan_to_num(days)).astype(np.int64).view("datetime64[D]")
    return np.where(np.isnan(days), np.nan, dates.astype("datetime64[M]").view(np.int64) % 12)
