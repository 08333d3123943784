"""The columns of a predictions file, and the tasks that compute and write them."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from dask.delayed import Delayed

from dsemiboost.config import FileFormat
from dsemiboost.data.labels import get_unlabeled_markers
from dsemiboost.data.sizes import PARALLEL_BLOCKS
from dsemiboost.errors import InputError
from dsemiboost.files.formats import (
    DETAIL_NAME,
    LABEL_NAMES,
    PROBABILITY_PREFIX,
    is_predictions_header,
    open_location,
)
from dsemiboost.files.table import Table
from dsemiboost.files.writing import write_blocks
from dsemiboost.reliability.decision import decide_classes
from dsemiboost.rows import make_spans


def write_predictions(
    model: Any,
    table: Table,
    out: str | os.PathLike[str],
    *,
    format: FileFormat | None = None,
    storage_options: dict[str, Any] | None = None,
    min_confidence: float | None = None,
    threshold: float | None = None,
    novelty: bool = False,
    explanations: bool = False,
) -> int:
    """Write each row's id, `prediction` and class probabilities, in the order of the input.

    If the table has labels, `label` is the given label or else the prediction, and `label_source`
    is "given" or "inferred".

    Parameters
    ----------
    model : SemiBoostClassifier
        A fitted model.
    table : Table
        The rows to predict.
    out : str or path-like
        One file or zarr store, if its extension names a format, and otherwise a directory.
        It is replaced atomically, and only if it holds earlier predictions.
    format : str, default="parquet"
        The format of the files in a directory.
    storage_options : dict, optional
        Arguments of the fsspec file system of `out`.
    min_confidence : float, optional
        Leave `prediction` empty where the probability of the predicted class is lower.
    threshold : float, optional
        With two classes, predict `model.classes_[1]` where its probability is at least this. By
        default, it is the model's `threshold_`.
    novelty : bool, default=False
        Whether to add the column `novelty`, from `model.score_novelty`.
    explanations : bool, default=False
        Whether to add the columns of `model.explain_predictions`.

    Returns
    -------
    int
        The number of rows written.
    """
    threshold = getattr(model, "threshold_", None) if threshold is None else threshold
    for name, value in (("min_confidence", min_confidence), ("threshold", threshold)):
        if value is not None and not 0 <= value <= 1:
            raise InputError(f"{name} must be between 0 and 1; got {value}.")
    if threshold is not None and len(model.classes_) != 2:
        raise InputError(f"threshold needs two classes; the model has {len(model.classes_)}.")
    markers = get_unlabeled_markers(getattr(model, "unlabeled", None))
    formatter = _PredictionFormatter(model.classes_, markers, min_confidence, threshold)
    names = ["prediction", *formatter.probability_names]
    names += [] if table.labels is None else LABEL_NAMES
    id_name = None if table.ids is None else str(table.ids.name)
    if id_name in names or ((novelty or explanations) and DETAIL_NAME.fullmatch(id_name or "")):
        raise InputError(f"The id column cannot be named {id_name!r}. Rename it.")

    blocks = _apply_method(model.predict_proba, table.features)
    absent = [None] * len(blocks)
    novelty_blocks = _apply_method(model.score_novelty, table.features) if novelty else absent
    explained = _apply_method(model.explain_predictions, table.features) if explanations else absent
    ids, labels = (
        absent if series is None else series.to_delayed() for series in (table.ids, table.labels)
    )
    target = open_location(os.fspath(out), storage_options)
    arguments = blocks, ids, labels, novelty_blocks, explained
    return write_blocks(target, format, is_predictions_header, formatter.create_table, *arguments)


@dataclass(frozen=True)
class _PredictionFormatter:
    classes: np.ndarray
    unlabeled_markers: tuple[Any, ...]
    min_confidence: float | None
    threshold: float | None

    @property
    def probability_names(self) -> list[str]:
        return [f"{PROBABILITY_PREFIX}{name}" for name in self.classes]

    def create_table(
        self,
        blocks: list[Any],
        ids: pd.Series | None,
        labels: pd.Series | None,
        novelty: list[Any] | None,
        explanations: list[pd.DataFrame] | None,
    ) -> pa.Table:
        probabilities = np.concatenate([np.reshape(b, (-1, len(self.classes))) for b in blocks])
        columns = {} if ids is None else {ids.name: pa.array(ids)}
        columns["prediction"] = predictions = self._select_classes(probabilities)
        columns |= zip(self.probability_names, map(pa.array, probabilities.T), strict=True)
        if labels is not None:
            columns |= zip(LABEL_NAMES, self._merge_labels(labels, predictions), strict=True)
        if novelty is not None:
            columns["novelty"] = pa.array(np.concatenate(novelty))
        if explanations is not None:
            columns |= {name: pa.array(values) for name, values in pd.concat(explanations).items()}
        return pa.table(columns)

    def _select_classes(self, probabilities: np.ndarray) -> pa.Array:
        indices, confidence = decide_classes(probabilities, self.threshold)
        is_uncertain = confidence < (self.min_confidence or 0)
        return pa.array(self.classes.tolist()).take(pa.array(indices, mask=is_uncertain))

    def _merge_labels(self, labels: pd.Series, predictions: pa.Array) -> tuple[pa.Array, pa.Array]:
        """Return the given labels completed by `predictions`, and the source of each."""
        is_marker = labels.isin(
            [v for v in labels.dropna().unique() if v in self.unlabeled_markers]
        )
        given = pa.array(labels.mask(is_marker), from_pandas=True)
        if given.type != predictions.type:  # as for the string labels "a" and the classes 0 and 1
            given, predictions = given.cast(pa.string()), predictions.cast(pa.string())
        inferred = pc.if_else(pc.is_valid(predictions), "inferred", None)
        return pc.coalesce(given, predictions), pc.if_else(pc.is_valid(given), "given", inferred)


def _apply_method(method: Callable[[Any], Any], features: Any) -> list[list[Delayed]]:
    """Return a model's lazy output for each partition. Few partitions are split for all cores."""
    split_count = PARALLEL_BLOCKS // features.npartitions
    if split_count < 2 or not isinstance(features, dd.DataFrame):
        return [[block] for block in np.ravel(method(features).to_delayed())]
    split = features.clear_divisions().repartition(npartitions=split_count * features.npartitions)
    blocks = method(split).to_delayed()
    return [blocks[span] for span in make_spans(len(blocks), split_count)]
