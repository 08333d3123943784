"""The rows of X as blocks on the workers, and samples of them gathered to one worker."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import dask.array as da
import numpy as np
import pandas as pd
from dask.delayed import Delayed
from scipy import sparse

from dsemiboost.data.encoder import Encoder
from dsemiboost.data.encodings import PretrainedEncoding
from dsemiboost.data.features import Features, hash_blocks
from dsemiboost.data.frames import FeatureColumn, get_series
from dsemiboost.data.sizes import RAW_SAMPLE_VALUES, SAMPLE_VALUES
from dsemiboost.data.text import choose_component_count, estimate_term_count
from dsemiboost.execution.session import Session
from dsemiboost.execution.tasks import (
    Blocks,
    create_task,
    make_meta,
    map_blocks,
    map_tasks,
    reduce_tree,
)
from dsemiboost.rows import Rows, chunks_to_spans, stack_rows, take_rows
from dsemiboost.sampling import make_sample_mask
from dsemiboost.storage.blocks import ArrayGroup, DamagedBlockError
from dsemiboost.storage.store import Store, hash_settings

STATISTICS_ROWS = 10_000  # the sample from which the columns' scales and levels are estimated
TEXT_SAMPLE_ROWS = 50_000  # the sample from which the terms of free text are chosen


@dataclass(frozen=True)
class EncodingOptions:
    """How the columns of a data frame are encoded, as the validation stage decided."""

    columns: Mapping[Any, FeatureColumn] | None = None  # by name; None infers them
    declared_types: Mapping[Any, str] = field(default_factory=dict)
    text_model: str | None = None
    text_model_key: Any = None  # identifies the model's weights in the store
    store: Store | None = None
    text_length: int = 0  # the mean number of characters of free text in a row


@dataclass(frozen=True)
class BlockTable:
    """Some columns of X as a dask array, whose chunks are arrays, CSR matrices or data frames."""

    session: Session
    blocks: da.Array
    n_features: int  # the stored values in an encoded row; an estimate for frames and CSR
    features: Features  # selects and encodes the same columns of another table
    options: EncodingOptions = field(default_factory=EncodingOptions)
    # The learner's CSR blocks, if they hold TF-IDF, so that `numeric` need not tokenize again.
    _term_blocks: list[da.Array] = field(default_factory=list, init=False, compare=False)

    @property
    def n_rows(self) -> int:
        return self.blocks.shape[0]

    @property
    def spans(self) -> list[slice]:
        return chunks_to_spans(self.blocks.chunks[0])

    @property
    def numeric(self) -> BlockTable:
        """The same table, with data frames encoded as dense matrices, regardless of labels."""
        return self._encoded if self.is_frame else self

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the values, and of the settings that change how they are encoded."""
        fingerprint, options = compute_fingerprint(self.session, self.blocks), self.options
        if not self.is_frame or not options.columns:
            return fingerprint
        # Only types that store format 1 did not derive from the dtype, so its keys stay valid.
        dtype_codes = dict(zip(self.features.names or (), self.features.dtype_codes, strict=True))
        used_names = set(self.features.used_names or ())
        types = {
            str(name): feature_type
            for name, (feature_type, _) in options.columns.items()
            if name in used_names
            if name in options.declared_types
            or feature_type in ("text", "time")
            or (dtype_codes[name] == "U" and feature_type != "category")
        }
        settings = {"data": fingerprint, "types": types, "text_model": options.text_model_key}
        return hash_settings(settings) if types else fingerprint

    def encode_for_learner(self, labeled: da.Array, accepts_sparse: bool) -> BlockTable:
        """Like `numeric`, after `Encoder.add_learner_features`. `labeled` is a mask of rows."""
        if not self.is_frame:
            return self
        rows = self.sample_for_statistics(), gather_rows(self.blocks, labeled)
        extend = create_task(
            "extend-encoder", Encoder.add_learner_features, self._encoder[0], *rows, accepts_sparse
        )
        [lazy_encoder] = self.session.persist(extend)
        [encoder] = self.session.compute([lazy_encoder])
        if not encoder.is_sparse and encoder.width == self._encoder[1].width:
            return self._encoded
        encoded = self._apply_encoder(lazy_encoder, encoder)
        if encoder.is_sparse and encoder.has_text and not encoder.pretrained:
            self._term_blocks[:] = [encoded.blocks]
        return encoded

    def select_columns(self, features: Features, n_features: int) -> Self:
        if features == self.features:
            return self
        meta = make_meta(self.blocks.dtype, len(features.positions))
        selected = map_blocks("select-columns", features.select_columns, self.blocks, meta=meta)
        [blocks] = self.session.cache_blocks(selected)
        return replace(self, blocks=blocks, features=features, n_features=n_features)

    def sample_for_statistics(self, array: da.Array | None = None) -> Delayed:
        """Gather a fixed sample of the table's rows, or the same rows of `array`."""
        size = min(STATISTICS_ROWS, RAW_SAMPLE_VALUES // self.n_features)
        return sample_rows(self.blocks if array is None else array, size)

    @property
    def is_frame(self) -> bool:
        return self.features.names is not None and self.features.encoder is None

    def list_columns(self, feature_type: str) -> list[Any]:
        """Return the names of a frame's columns that are read as `feature_type`."""
        columns = self.options.columns or {}
        names = (self.features.used_names or []) if self.is_frame else []
        return [name for name in names if name in columns and columns[name].type == feature_type]

    @cached_property
    def _encoder(self) -> tuple[Delayed, Encoder]:
        """The dense encoder, on the workers and on the driver."""
        options, text_sample = self.options, None
        if self.list_columns("text") and not options.text_model:
            rows = min(TEXT_SAMPLE_ROWS, SAMPLE_VALUES // (self.n_features + options.text_length))
            text_sample = sample_rows(self.blocks, rows)
        arguments = self.sample_for_statistics(), options.columns, options.text_model, text_sample
        fit = create_task(
            "fit-encoder", Encoder.fit, *arguments, choose_component_count(self.n_rows)
        )
        [encoder] = self.session.persist(fit)
        return encoder, self.session.compute([encoder])[0]

    @cached_property
    def _encoded(self) -> Self:
        return self._apply_encoder(*self._encoder)

    @cached_property
    def _embeddings(self) -> list[da.Array]:
        """The text model's embeddings of each text column, which all encoders share."""
        arrays = []
        for encoding in self._encoder[1].pretrained:
            texts = map_tasks("select-text", get_series, self.blocks, position=encoding.position)
            groups: list[Any] = [None] * len(texts)
            if store := self.options.store:
                key = compute_fingerprint(self.session, texts), self.options.text_model_key
                entry = store.open_entry("embeddings", {"texts": key[0], "model": key[1]})
                groups = entry.group.list_blocks(len(texts))
            arrays += self.session.cache_blocks(
                map_blocks(
                    "embed-text",
                    _embed_block,
                    *(texts, groups),
                    meta=make_meta(np.float32, len(encoding.probe)),
                    chunks=self.blocks.chunks[0],
                    encoding=encoding,
                ),
                phase="Embedding",
            )
        return arrays

    def _apply_encoder(self, lazy_encoder: Delayed, encoder: Encoder) -> Self:
        meta: Any = make_meta(np.float32, encoder.width)
        n_features = encoder.width
        if encoder.is_sparse:
            meta = sparse.csr_array(meta)
            embedded_count = sum(len(encoding.probe) for encoding in encoder.pretrained)
            n_features = encoder.table_width + embedded_count + len(encoder.terms)
            n_features += 0 if embedded_count else estimate_term_count(self.options.text_length)
        shared = self._term_blocks if self._term_blocks and not encoder.is_sparse else None
        function = _encode_with_terms if shared else _encode_block
        inputs = self.blocks, *(shared or self._embeddings)
        encoded = map_blocks("encode", function, *inputs, meta=meta, encoder=lazy_encoder)
        [blocks] = self.session.cache_blocks(encoded)
        features = replace(self.features, encoder=encoder)
        return replace(self, blocks=blocks, features=features, n_features=n_features)


def _encode_block(frame: pd.DataFrame, *embeddings: np.ndarray, encoder: Encoder) -> Rows:
    return encoder.transform(frame, *embeddings)


def _encode_with_terms(frame: pd.DataFrame, terms: sparse.csr_array, encoder: Encoder) -> Rows:
    return encoder.transform_with_terms(frame, terms)


def _embed_block(
    texts: pd.Series, group: ArrayGroup | None, encoding: PretrainedEncoding
) -> np.ndarray:
    """Read a block's embeddings from `group`, or else compute them and write them there."""
    if group is not None:
        with suppress(DamagedBlockError):
            return group.read_array("embeddings")
    embeddings = encoding.embed_series(texts)
    if group is not None:
        group.write_arrays(embeddings=embeddings)
    return embeddings


def compute_fingerprint(session: Session, *inputs: Blocks) -> str:
    """Hash every value of the inputs, block by block on the workers."""
    hashes = session.compute(map_tasks("fingerprint", hash_blocks, *inputs))
    return hash_settings({"blocks": hashes})


def sample_rows(array: da.Array, size: int) -> Delayed:
    """Gather about `size` rows to one worker. The choice depends on the row indices alone."""
    spans, fraction = chunks_to_spans(array.chunks[0]), size / array.shape[0]
    masks = map_tasks("sample", make_sample_mask, spans, fraction=fraction, inline=True)
    return gather_rows(array, masks)


def gather_rows(array: da.Array, selections: Blocks) -> Delayed:
    """Gather to one worker the rows that a mask or index array selects in each block."""
    return reduce_tree("gather", stack_rows, map_tasks("take-rows", take_rows, array, selections))
