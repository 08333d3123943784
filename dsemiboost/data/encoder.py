"""Encoding a data frame as a float32 matrix: dense for the similarity, and richer for a learner."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from scipy import sparse

from dsemiboost.data.categories import CategoryEncoding
from dsemiboost.data.encodings import (
    DateEncoding,
    Encoding,
    NumberEncoding,
    PretrainedEncoding,
    TextEncoding,
    VectorEncoding,
    compute_percentiles,
    deserialize_encoding,
)
from dsemiboost.data.frames import (
    MAX_LEVELS,
    FeatureColumn,
    get_series,
    infer_feature_types,
    parse_texts,
)
from dsemiboost.data.pretrained import embed_probe
from dsemiboost.data.text import LSA_COMPONENTS, TermWeights, fit_lsa
from dsemiboost.errors import InputError
from dsemiboost.rows import Rows, stack_rows

MAX_DENSE_LEVELS = 1024  # additional levels, for a learner that does not accept sparse input
_NUMERIC_TYPES = ("number", "boolean", "time", "vector")
_TABLE_NORM_BESIDE_TEXT = 0.5  # TF-IDF has norm 1, spread over many weak features


@dataclass(frozen=True)
class Encoder:
    """Encodes a frame as the columns of `table`, followed by those of `terms`.

    `fit` gives a dense encoder that does not depend on labels.
    `add_learner_features` derives a learner's.
    """

    table: list[Encoding]
    terms: list[Encoding] = field(default_factory=list)  # text, and in CSR output rare levels
    scaling: np.ndarray | None = None  # CSR output only: rows of centers, scales and weights

    @classmethod
    def fit(
        cls,
        sample: pd.DataFrame,
        columns: Mapping[Any, FeatureColumn] | None = None,
        text_model: str | None = None,
        text_sample: pd.DataFrame | None = None,
        component_count: int = LSA_COMPONENTS,
    ) -> Self:
        """Fit each column's encoding.

        Parameters
        ----------
        sample : DataFrame
            A sample of the table's rows.
        columns : mapping, default=None
            The type of each column to encode, by name. By default, all are inferred from `sample`.
        text_model : str, default=None
            The sentence-transformers model for free text. By default, text is embedded by LSA.
        text_sample : DataFrame, default=None
            A larger sample from which to choose the terms of free text.
        component_count : int, default=128
            The LSA components of each column of free text.
        """
        columns = infer_feature_types(sample) if columns is None else columns
        features = {p: columns[name] for p, name in enumerate(sample.columns) if name in columns}
        table = _fit_numbers(sample, features)
        for position, (feature_type, column) in features.items():
            if feature_type == "date":
                table.append(DateEncoding.fit(sample, position, column))
            elif feature_type == "category":
                table.append(CategoryEncoding.fit(sample, position, column))
        positions = [position for position in features if features[position].type == "text"]
        text_sample = sample if text_sample is None else text_sample
        encoder = cls(table, _fit_texts(text_sample, positions, text_model, component_count))
        if not encoder.width:
            raise InputError(
                f"No two rows share a value or a word in the columns {sample.columns.tolist()}, "
                "so no column can be used as a feature."
            )
        return encoder

    def add_learner_features(
        self, sample: pd.DataFrame, labeled: pd.DataFrame, accepts_sparse: bool
    ) -> Self:
        """Return the encoder for a learner, or `self` if there is nothing to add.

        It adds date cycles, missing-value indicators, and every level that occurs in `labeled` or
        twice in `sample`. Distances would count these as noise, but a learner can select among
        them. If `accepts_sparse`, text becomes TF-IDF, and text or many levels give CSR output.
        """
        rows = stack_rows([sample, labeled])
        table = [_add_indicators(encoding, rows) for encoding in self.table]
        categories = [encoding for encoding in table if isinstance(encoding, CategoryEncoding)]
        rare = [encoding.fit_rare_levels(sample, labeled) for encoding in categories]
        rare = [encoding for encoding in rare if encoding.levels]
        has_lsa = any(isinstance(encoding, TextEncoding) for encoding in self.terms)
        if accepts_sparse and (has_lsa or sum(len(e.levels) for e in rare) > MAX_LEVELS):
            terms = [
                replace(encoding, components=None)
                if isinstance(encoding, TextEncoding)
                else encoding
                for encoding in self.terms
            ]
            scaling = _fit_scaling(type(self)(table), sample, is_beside_text=bool(terms))
            return type(self)(table, [*rare, *terms], scaling)
        table += [replace(e, levels=e.levels[: MAX_DENSE_LEVELS // len(rare)]) for e in rare]
        extended = type(self)(table, self.terms)
        return extended if extended.width > self.width else self

    @cached_property
    def table_width(self) -> int:
        """The number of leading columns, which hold no text and no rare level of CSR output."""
        return sum(len(encoding.sources) for encoding in self.table)

    @cached_property
    def width(self) -> int:
        """The number of columns of the matrix."""
        return self.table_width + sum(len(encoding.sources) for encoding in self.terms)

    @property
    def is_sparse(self) -> bool:
        """Whether the matrix is CSR. It is then scaled for a linear model, and has no NaN."""
        return self.scaling is not None

    @property
    def has_text(self) -> bool:
        return bool(self.text_positions)

    @property
    def text_positions(self) -> list[int]:
        """The positions in the frame of the columns of free text."""
        return [e.position for e in self.terms if isinstance(e, TextEncoding | PretrainedEncoding)]

    @property
    def pretrained(self) -> list[PretrainedEncoding]:
        return [encoding for encoding in self.terms if isinstance(encoding, PretrainedEncoding)]

    def transform(self, frame: pd.DataFrame, *embeddings: np.ndarray) -> Rows:
        """Encode a frame with the sample's columns, as a C-contiguous array or a CSR matrix.

        `embeddings`, if given, are the results of each `pretrained` encoding's `embed_series`.
        """
        parts: list[Any] = [encoding.transform(frame) for encoding in self.table]
        if self.scaling is not None:
            parts = [_scale_columns(_join_dense(parts), self.scaling)] if parts else []
        computed = iter(embeddings)
        for encoding in self.terms:
            if embeddings and isinstance(encoding, PretrainedEncoding):
                parts.append(next(computed) * np.float32(encoding.norm))
            elif self.is_sparse and isinstance(encoding, CategoryEncoding | TextEncoding):
                parts.append(encoding.transform_sparse(frame))
            else:
                parts.append(encoding.transform(frame))
        if not self.is_sparse:
            return _join_dense(parts)
        parts = [sparse.csr_array(part) for part in parts]
        return parts[0] if len(parts) == 1 else sparse.hstack(parts, "csr", np.float32)

    def transform_with_terms(self, frame: pd.DataFrame, extended: sparse.csr_array) -> np.ndarray:
        """Like `transform`, but take TF-IDF from `extended`, the learner's CSR matrix."""
        texts: list[np.ndarray] = []
        stop = extended.shape[1]
        for encoding in reversed(self.terms):
            assert isinstance(encoding, TextEncoding)
            start = stop - encoding.weights.width
            texts.insert(0, encoding.project_terms(extended[:, start:stop]))
            stop = start
        return _join_dense([encoding.transform(frame) for encoding in self.table] + texts)

    def to_dict(self) -> dict[str, Any]:
        """Serialize to built-in types and numeric arrays."""
        return {
            "table": [encoding.to_dict() for encoding in self.table],
            "terms": [encoding.to_dict() for encoding in self.terms],
            "scaling": self.scaling,
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Invert `to_dict`."""
        table, terms = (list(map(deserialize_encoding, data[key])) for key in ("table", "terms"))
        return cls(table, terms, data["scaling"])

    @classmethod
    def from_format_1(cls, data: Mapping[str, Any]) -> Self:
        """Read the encoder of model format 1."""
        table: list[Encoding] = [NumberEncoding(list(data["numbers"]), {}, data["origins"], [])]
        for position, kind, parameter in data["others"]:
            if kind == "days":
                table.append(DateEncoding(position, None, float(parameter), []))
            elif kind == "category":
                table.append(CategoryEncoding(position, None, list(parameter)))
            else:
                table.append(VectorEncoding(position, parameter))
        return cls(table)


def _fit_numbers(sample: pd.DataFrame, features: dict[int, FeatureColumn]) -> list[Encoding]:
    """Keep vectors in their order among the numbers, as a file's reader does."""
    encodings: list[Encoding] = []
    positions = [position for position in features if features[position].type in _NUMERIC_TYPES]
    for is_vector, group in groupby(positions, lambda p: features[p].type == "vector"):
        columns = {position: features[position].column for position in group}
        if is_vector:
            encodings += [VectorEncoding(p, column["width"]) for p, column in columns.items()]
        else:
            encodings.append(NumberEncoding.fit(sample, columns))
    return encodings


def _fit_texts(
    sample: pd.DataFrame, positions: list[int], text_model: str | None, component_count: int
) -> list[Encoding]:
    """Fit the text columns. Together they have norm 1, of which longer texts get more."""
    columns = {position: parse_texts(get_series(sample, position)) for position in positions}
    shares = np.sqrt([pc.sum(pc.binary_length(texts)).as_py() or 1 for texts in columns.values()])
    encodings: list[Encoding] = []
    for (position, texts), share in zip(columns.items(), shares, strict=True):
        norm = float(np.sqrt(share / shares.sum()))
        if text_model is not None:
            probe = embed_probe(text_model)
            encodings.append(PretrainedEncoding(position, text_model, probe, norm))
        elif (weights := TermWeights.fit(texts)).width:
            components = fit_lsa(weights, texts, component_count)
            encodings.append(TextEncoding(position, weights, components, norm))
    return encodings


def _add_indicators(encoding: Encoding, rows: pd.DataFrame) -> Encoding:
    if isinstance(encoding, DateEncoding):
        return replace(encoding, parts=encoding.find_parts(rows))
    if not isinstance(encoding, NumberEncoding):
        return encoding
    is_missing = np.isnan(encoding.transform(rows))
    varies = is_missing.any(axis=0) & ~is_missing.all(axis=0)
    return replace(encoding, indicators=np.flatnonzero(varies).tolist())


def _fit_scaling(encoder: Encoder, sample: pd.DataFrame, is_beside_text: bool) -> np.ndarray:
    """Standardize by percentiles, which outliers do not move. Binary columns stay sparse."""
    if not encoder.width:
        return np.empty((3, 0), np.float32)
    values = encoder.transform(sample)
    minimum, low, median, high, maximum = compute_percentiles(values, [0, 16, 50, 84, 100])
    scales = np.where(high > low, (high - low) / 2, maximum - minimum)
    is_binary = ((values == 0) | (values == 1) | np.isnan(values)).all(axis=0)
    centers = np.where(is_binary, 0, median)
    scales = np.where(is_binary | ~(scales > 0), 1, scales)
    column_count = len({position for encoding in encoder.table for position in encoding.sources})
    weight = _TABLE_NORM_BESIDE_TEXT / np.sqrt(column_count) if is_beside_text else 1
    return np.array([centers, scales, np.full(len(scales), weight)], np.float32)


def _scale_columns(values: np.ndarray, scaling: np.ndarray) -> np.ndarray:
    """Standardize, compress the tails monotonically, and impute the center."""
    centers, scales, weights = scaling
    with np.errstate(over="ignore"):
        standardized = np.nan_to_num((values - centers) / scales, copy=False)
    return np.arcsinh(standardized, out=standardized) * weights


def _join_dense(parts: list[np.ndarray]) -> np.ndarray:
    matrix = parts[0] if len(parts) == 1 else np.hstack(parts, dtype=np.float32)
    return np.ascontiguousarray(matrix, np.float32)
