"""Text embeddings from a pretrained sentence-transformers model."""

import os
import threading
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
lazy from sentence_transformers import SentenceTransformer

from dsemiboost.errors import InputError, Setting

_SETTING = Setting("model.text_model")
_PROBE_TEXT = "The embedding of this sentence identifies the model."
# One model serves all threads of a process, and its tokenizer is not thread-safe.
_model_lock = threading.Lock()


def find_model_directory(model_name: str | os.PathLike[str]) -> str | None:
    """Return the absolute path if `model_name` is a directory: workers have their own cwd."""
    return str(Path(model_name).absolute()) if Path(model_name).is_dir() else None


def embed_texts(model_name: str, texts: pa.Array) -> np.ndarray:
    """Return a float32 embedding of unit norm for each text, and zeros for a null."""
    encoded = texts.dictionary_encode()
    with _model_lock:
        embeddings = _load_model(model_name).encode(
            [*encoded.dictionary.to_pylist(), ""],
            batch_size=64,
            normalize_embeddings=True,
            show_progress_bar=False,
        )
    embeddings[-1] = 0
    return embeddings.astype(np.float32, copy=False)[encoded.indices.fill_null(-1).to_numpy()]


@cache
def embed_probe(model_name: str) -> np.ndarray:
    """Load the model, and return the embedding of a fixed sentence, which identifies it."""
    return embed_texts(model_name, pa.array([_PROBE_TEXT]))[0]


def check_text_model(model_name: str, expected_probe: np.ndarray) -> None:
    """Raise unless `model_name` still resolves to the model that gave `expected_probe`."""
    probe = embed_probe(model_name)
    if probe.shape != expected_probe.shape or probe @ expected_probe < 0.999:
        raise InputError(
            t"{_SETTING} {model_name!r} gives other embeddings than it gave in training. "
            t"Restore that version of it, or fit again."
        )


@cache
def _load_model(model_name: str) -> Any:
    try:
        model_class = SentenceTransformer
    except ImportError as error:
        raise InputError(
            t"{_SETTING} {model_name!r} needs sentence-transformers on every worker: install "
            t"dsemiboost with its `text` extra. {error}"
        ) from None
    try:
        return model_class(model_name)
    except Exception as error:  # the hub client, the tokenizer and torch share no base class
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            t"Cannot load {_SETTING} {model_name!r}. Give a model's name on the Hugging Face Hub, "
            t"or without network access a directory that every worker can read. {cause}"
        ) from None
