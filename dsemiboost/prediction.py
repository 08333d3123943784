"""Applying a fitted model to rows in memory, or lazily to a Dask collection."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

# In-memory input needs none of these, so that serving a model imports no Dask.
lazy import dask.array as da
lazy import dask.dataframe as dd
lazy from dask.dataframe.utils import make_meta

from dsemiboost.data.features import Features, is_lazy, is_sparse, validate_table
from dsemiboost.ensemble.predictor import Predictor
from dsemiboost.errors import InputError
from dsemiboost.rows import Rows
lazy from dsemiboost.ensemble.explanation import ReferenceValues, explain_block
lazy from dsemiboost.evidence.novelty import NoveltyScorer
lazy from dsemiboost.execution.session import Session
lazy from dsemiboost.execution.tasks import make_unique_name, map_tasks
lazy from dsemiboost.execution.threads import limit_native_threads

type Output = Callable[[Any, Rows], np.ndarray]  # a method of the predictor


def apply_predictor(predictor: Predictor | NoveltyScorer, output: Output, X: Any) -> Any:
    """Return one of the predictor's outputs for every row of X, lazily if X is lazy."""
    X = validate_table(X)
    predictor.features.check_columns(X)
    if not is_lazy(X):
        return output(predictor, X)
    broadcast = Session.from_context(lazy_input=True).broadcast_value("model", predictor)
    empty = output(predictor, np.empty((0, 0)))
    if isinstance(X, da.Array):
        columns = {"k": empty.shape[1]} if empty.ndim == 2 else {}
        return da.blockwise(
            _predict_array_block,
            ("i", *columns),
            *(X, "ij", broadcast, None, output, None),
            new_axes=columns,
            meta=empty,
            name=make_unique_name("predict"),
        )
    meta = attach_index(empty, make_meta(X).index, getattr(predictor, "classes", empty))
    return X.map_partitions(
        _predict_partition, broadcast, output, meta=meta, token="semiboost_predict"
    )


def explain_rows(
    predictor: Predictor,
    reference: dict[str, Any] | None,
    X: Any,
    n: int,
    columns: Sequence[Any] | None,
) -> Any:
    """Return a frame of the `n` largest contributions in each row of X, lazily if X is lazy.

    `reference` is a serialized `ReferenceValues`, or None to derive one from each block of X.
    """
    if not isinstance(n, Integral) or n < 1:
        raise InputError(f"n must be an integer of at least 1, not {n!r}.")
    X = validate_table(X)
    predictor.features.check_columns(X)
    names = None if columns is None else _resolve_feature_names(predictor, X, columns)
    if not is_lazy(X):
        return _explain_block(X, predictor, reference, n, names)
    broadcast = Session.from_context(lazy_input=True).broadcast_value("model", predictor)
    arguments = {"predictor": broadcast, "reference": reference, "n": n, "names": names}
    if not isinstance(X, da.Array):
        meta = explain_block(make_meta(X), predictor, None, n)
        return X.map_partitions(_explain_block, broadcast, reference, n, names, meta=meta)
    blocks = X.rechunk({1: -1}).to_delayed()[:, 0].tolist()
    starts = np.cumulative_sum(np.nan_to_num(X.chunks[0]), include_initial=True)[:-1].astype(int)
    parts = map_tasks("explain", _explain_array_block, blocks, starts.tolist(), **arguments)
    return dd.from_delayed(parts, explain_block(np.empty((0, 0)), predictor, None, n))


def attach_index(
    values: np.ndarray, index: pd.Index, classes: np.ndarray
) -> pd.Series | pd.DataFrame:
    """Return predictions as a series, or a matrix as a frame with one column for each class."""
    if values.ndim == 2:
        return pd.DataFrame(values, index, classes.tolist(), copy=False)
    return pd.Series(values, index, "str" if values.dtype == object else None, "prediction")


def _predict_block(block: Rows, predictor: Predictor, output: Output) -> np.ndarray:
    with limit_native_threads():
        return output(predictor, block)


def _predict_array_block(blocks: list[Rows], predictor: Predictor, output: Output) -> np.ndarray:
    [block] = blocks  # the columns are in one chunk, and asking Dask to join it would copy it
    return _predict_block(block, predictor, output)


def _predict_partition(frame: pd.DataFrame, predictor: Predictor, output: Output) -> Any:
    values = _predict_block(frame, predictor, output)
    return attach_index(values, frame.index, getattr(predictor, "classes", values))


def _resolve_feature_names(predictor: Predictor, X: Any, columns: Sequence[Any]) -> frozenset[str]:
    """Return the names under which explanations list `columns` of X."""
    if is_sparse(X):
        raise InputError("columns requires a dense X. Of a sparse X, stored values are explained.")
    selected = Features.from_table(X, columns, "columns")
    names = predictor.features.names
    if names is None:
        return frozenset(f"x{position}" for position in selected.positions)
    return frozenset(map(str, selected.used_names or (names[p] for p in selected.positions)))


def _explain_block(
    block: Rows,
    predictor: Predictor,
    reference: dict[str, Any] | None,
    n: int,
    names: frozenset[str] | None,
) -> pd.DataFrame:
    values = None if reference is None else ReferenceValues.from_dict(reference)
    return explain_block(block, predictor, values, n, names)


def _explain_array_block(block: Rows, start: int, **arguments: Any) -> pd.DataFrame:
    return _explain_block(block, **arguments).set_axis(range(start, start + block.shape[0]))
