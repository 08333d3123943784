"""Accuracy on labeled rows that the fit does not see, for scoring and for early stopping."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from dask.delayed import Delayed

from dsemiboost.data.features import Features, estimate_feature_count, is_lazy, validate_table
from dsemiboost.data.labels import UNLABELED, LabelCoder, Labels, get_unlabeled_markers
from dsemiboost.data.sizes import plan_block_spans
from dsemiboost.data.source import open_sources, read_sources
from dsemiboost.data.table import BlockTable
from dsemiboost.data.targets import Targets, count_classes, encode_labels
from dsemiboost.ensemble.ensemble import Ensemble
from dsemiboost.ensemble.predictor import Predictor
from dsemiboost.errors import InputError
from dsemiboost.execution.session import Session
from dsemiboost.execution.tasks import create_task, map_blocks, map_tasks, reduce_tree, unpack_task
from dsemiboost.progress import logger
from dsemiboost.reliability.leaks import find_leaked_rows
from dsemiboost.rows import Rows, hash_rows, make_row_indices, take_rows

MIN_BLOCK_ROWS = 16_000


class LabeledRows(NamedTuple):
    X: Rows
    codes: np.ndarray
    weights: np.ndarray


class ValidationScorer:
    """The rows of `read_labeled_rows`, kept on the workers in the form that the learner takes."""

    def __init__(self, session: Session, features: Features, blocks: list[Delayed]) -> None:
        self._session = session
        encoded = map_tasks("encode", _encode_rows, blocks, features=features)
        [self._blocks] = session.persist(encoded, phase="Validation")

    def compute_accuracy(self, ensemble: Ensemble) -> float:
        shared = self._session.broadcast_value("model", ensemble)
        counts = map_tasks("score", _count_correct, self._blocks, ensemble=shared)
        [(correct, total)] = self._session.compute([reduce_tree("score", sum, counts)])
        if not total:
            raise InputError("None of the rows to score has a label that the fit has not seen.")
        return float(correct / total)


def read_labeled_rows(
    session: Session, features: Features, coder: LabelCoder, X: Any, y: Any, weights: Any = None
) -> list[Delayed]:
    """Return the lazy `LabeledRows` of each block of a table that must have `features`."""
    X = validate_table(X)
    features.check_columns(X)
    sources = read_sources(session, open_sources(X, y, weights))
    size = sources["X"].n_rows, estimate_feature_count(X), len(coder.classes)
    spans = plan_block_spans(*size, MIN_BLOCK_ROWS)
    inputs = sources["X"].to_blocks(session, spans), encode_labels(session, sources, spans, coder)
    return map_tasks("select-labeled", _select_labeled, *inputs)


def separate_validation(
    table: BlockTable, targets: Targets, blocks: list[Delayed]
) -> tuple[Targets, list[Delayed]]:
    """Withhold the labels of the rows of `table` that are also among the validation `blocks`.

    If a class would then have no label, the rows are removed from `blocks` instead.
    """
    session, [blocks] = table.session, table.session.persist(blocks)
    hashes = map_tasks("hash-rows", _hash_features, blocks, features=table.features)
    inputs, known = (
        (table.blocks, targets.codes, table.spans),
        reduce_tree("hash-rows", np.concatenate, hashes),
    )
    matches = map_tasks("match-rows", _match_rows, *inputs, hashes=known)
    found = create_task("find-leaks", _find_leaks, matches, targets.n_unlabeled > targets.n_labeled)
    rows, leaked_hashes = session.persist(*unpack_task("find-leaks", found, 2))
    [codes] = session.persist(map_blocks("withhold", _remove_labels, *inputs[1:], rows=rows))
    class_counts, n_unlabeled = count_classes(session, codes, targets.n_classes)
    if not class_counts.all():
        logger.warning("The validation rows that are labeled training rows are not scored.")
        return targets, map_tasks("drop-rows", _drop_rows, blocks, hashes, dropped=leaked_hashes)
    if n_withheld := n_unlabeled - targets.n_unlabeled:
        logger.warning("%d labels are withheld from the fit: they are validation rows.", n_withheld)
    return replace(targets, codes=codes, class_counts=class_counts, n_unlabeled=n_unlabeled), blocks


def score_predictor(
    predictor: Predictor, unlabeled: Any, X: Any, y: Any, sample_weight: Any
) -> float:
    """Compute the accuracy on the labeled rows: on the workers if X is lazy, and else locally."""
    session = Session.from_context(lazy_input=True) if is_lazy(X) else Session()
    coder = LabelCoder(predictor.classes, get_unlabeled_markers(unlabeled))
    with session.supervise_tasks():
        blocks = read_labeled_rows(session, predictor.features, coder, X, y, sample_weight)
        scorer = ValidationScorer(session, predictor.features, blocks)
        return scorer.compute_accuracy(predictor.ensemble)


def _select_labeled(block: Rows, labels: Labels) -> LabeledRows:
    mask = labels.codes >= 0
    weights = np.ones(mask.sum()) if labels.weights is None else labels.weights[mask]
    return LabeledRows(take_rows(block, mask), labels.codes[mask], weights)


def _encode_rows(rows: LabeledRows, features: Features) -> LabeledRows:
    return rows._replace(X=features(rows.X)) if len(rows.codes) else rows


def _count_correct(rows: LabeledRows, ensemble: Ensemble) -> np.ndarray:
    """Sum the weights of the correct predictions, and of all."""
    if not len(rows.codes):
        return np.zeros(2)
    return np.array([rows.weights @ (ensemble.predict(rows.X) == rows.codes), rows.weights.sum()])


def _hash_features(rows: LabeledRows, features: Features) -> np.ndarray:
    return hash_rows(features.select_columns(rows.X))


def _match_rows(
    X: Rows, codes: np.ndarray, span: slice, hashes: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the index, the hash and the code of each row that has one of `hashes`."""
    own = hash_rows(X)
    matches = np.flatnonzero(np.isin(own, hashes))
    return span.start + matches, own[matches], codes[matches]


def _find_leaks(
    matches: list[tuple[np.ndarray, ...]], is_mostly_unlabeled: bool
) -> tuple[np.ndarray, np.ndarray]:
    rows, hashes, codes = map(np.concatenate, zip(*matches, strict=True))
    is_leaked = find_leaked_rows(hashes, codes >= 0, is_mostly_unlabeled)
    return rows[is_leaked], hashes[is_leaked]


def _remove_labels(codes: np.ndarray, span: slice, rows: np.ndarray) -> np.ndarray:
    return np.where(np.isin(make_row_indices(span), rows), UNLABELED, codes)


def _drop_rows(rows: LabeledRows, hashes: np.ndarray, dropped: np.ndarray) -> LabeledRows:
    is_kept = ~np.isin(hashes, dropped)
    return LabeledRows(*(take_rows(column, is_kept) for column in rows))
