"""`transduction_`: the given label of each training row, or else the model's prediction."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import dask.array as da
import dask.dataframe as dd
import numpy as np
from dask.dataframe.utils import make_meta

from dsemiboost.boosting.problem import Problem
from dsemiboost.data.labels import Labels
from dsemiboost.data.source import RowSource
from dsemiboost.data.table import BlockTable
from dsemiboost.data.targets import Targets, encode_labels
from dsemiboost.ensemble.ensemble import Ensemble
from dsemiboost.ensemble.predictor import Predictor
from dsemiboost.execution.session import Session
from dsemiboost.execution.tasks import map_blocks, map_tasks
from dsemiboost.prediction import attach_index
from dsemiboost.rows import Rows, take_rows


def compute_transduction(
    table: BlockTable, targets: Targets, member_codes: Sequence[da.Array], predictor: Predictor
) -> np.ndarray:
    """Compute it for input in memory, reusing the members' predictions from the rounds."""
    shared = table.session.broadcast_value("model", predictor.ensemble)
    inputs = table.blocks, targets.codes, *member_codes
    codes = table.session.compute(map_tasks("transduce", _fill_codes, *inputs, ensemble=shared))
    return predictor.classes[np.concatenate(codes)]


def make_lazy_transduction(
    X: Any, sources: Mapping[str, RowSource], problem: Problem, predictor: Predictor
) -> Any:
    """Build it on the user's own collections, so that the model holds no data on a cluster."""
    session, spans, empty = Session(), problem.table.spans, predictor.classes[:0]
    sources = {name: replace(s, lengths=problem.part_lengths[name]) for name, s in sources.items()}
    blocks = sources["X"].to_blocks(session, spans)
    inputs = blocks, encode_labels(session, sources, spans, problem.coder)
    shared = session.broadcast_value("model", predictor)
    if not isinstance(X, dd.DataFrame):
        return map_blocks("transduce", _fill_labels, *inputs, meta=empty, predictor=shared)
    # With the index, since the rows of a shuffled frame may come in another order each time.
    partitions = map_tasks("transduce", _fill_series, *inputs, predictor=shared)
    meta = attach_index(empty, make_meta(X).index, empty)
    return dd.from_delayed(partitions, meta, verify_meta=False)


def _fill_codes(
    X: Rows, codes: np.ndarray, *member_codes: np.ndarray, ensemble: Ensemble
) -> np.ndarray:
    codes = codes.copy()
    if member_codes:
        is_known = (codes < 0) & ensemble.find_unanimous_rows(X, np.column_stack(member_codes))
        codes[is_known] = member_codes[0][is_known]
    if (is_unknown := codes < 0).any():
        codes[is_unknown] = ensemble.predict(take_rows(X, is_unknown))
    return codes


def _fill_labels(block: Rows, labels: Labels, predictor: Predictor) -> np.ndarray:
    codes = _fill_codes(predictor.features(block), labels.codes, ensemble=predictor.ensemble)
    return predictor.classes[codes]


def _fill_series(frame: Rows, labels: Labels, predictor: Predictor) -> Any:
    return attach_index(_fill_labels(frame, labels, predictor), frame.index, predictor.classes)
