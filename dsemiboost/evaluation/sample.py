"""Bounded random samples of a table, drawn block by block where the table is."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from dask.dataframe.utils import make_meta
from scipy import sparse

from dsemiboost.data.description import get_column_types
from dsemiboost.data.encoder import Encoder
from dsemiboost.data.features import Features, estimate_feature_count, is_lazy, validate_table
from dsemiboost.data.frames import infer_feature_types
from dsemiboost.data.labels import (
    UNLABELED,
    LabelCoder,
    count_values,
    encode_label_block,
    get_unlabeled_markers,
    validate_column,
)
from dsemiboost.data.sizes import RAW_SAMPLE_VALUES
from dsemiboost.data.source import RowSource, read_sources
from dsemiboost.execution.session import Session
from dsemiboost.execution.tasks import map_tasks
from dsemiboost.folds import encode_groups
from dsemiboost.progress import Listener, show_progress
from dsemiboost.reliability.duplicates import group_duplicates
from dsemiboost.rows import (
    Rows,
    chunks_to_spans,
    hash_rows,
    make_row_indices,
    stack_rows,
    take_rows,
)
from dsemiboost.sampling import make_sample_mask, subsample_labels
from dsemiboost.similarity.embedding import fit_embedding
from dsemiboost.similarity.neighbors import build_neighbor_graph
lazy from dsemiboost.classifier import SemiBoostClassifier

MIN_ROW_LIMIT = 500  # however wide the rows are


@dataclass(frozen=True)
class RowSample:
    """Some rows of a table in their original order, with the counts of the whole table."""

    X: Rows
    rows: np.ndarray  # positions in the table
    codes: np.ndarray  # indices into `classes`, or UNLABELED
    weights: np.ndarray
    groups: np.ndarray
    identifiers: pd.DataFrame  # each row's id and position, under the index of X
    classes: np.ndarray
    class_counts: np.ndarray
    n_unlabeled: int
    similarity_columns: Sequence[Any] | None
    column_types: dict[Any, str]
    text_model: str | None

    @property
    def is_labeled(self) -> np.ndarray:
        return self.codes != UNLABELED

    @property
    def n_rows(self) -> int:
        """The number of rows in the whole table, other than those of zero weight."""
        return self.n_unlabeled + int(self.class_counts.sum())

    @cached_property
    def points(self) -> np.ndarray:
        """The rows in an embedding like the one in which a fit compares them."""
        features = Features.from_table(self.X, self.similarity_columns, "similarity_columns")
        ignored = {name for name, usage in self.column_types.items() if usage == "ignore"}
        if features.names:
            ignored = set(map(features.names.index, ignored))
        encoded = features.exclude_columns(ignored).select_columns(self.X)
        n_text_columns = 0
        if isinstance(encoded, pd.DataFrame):
            columns = infer_feature_types(encoded, self.column_types)
            encoder = Encoder.fit(encoded, columns, self.text_model)
            encoded = encoder.transform(encoded)
            n_text_columns = encoder.width - encoder.table_width
        return fit_embedding(encoded, 0, n_text_columns).transform(encoded)

    @cached_property
    def graph(self) -> sparse.csr_array:
        """The neighbor graph of `points`."""
        return build_neighbor_graph(self.points)

    def locate_rows(self, rows: np.ndarray) -> np.ndarray:
        """Convert positions in the table, which must be in the sample, to indices into it."""
        return np.searchsorted(self.rows, rows)

    def group_labeled_rows(self) -> np.ndarray:
        """Return an id for each labeled row, which its duplicates and its own group share."""
        mask = self.is_labeled
        rows = take_rows(self.X, mask), take_rows(self.X, ~mask)
        return group_duplicates(self.points[mask], self.points[~mask], self.groups[mask], rows)

    def contains_labeled(self, X: Rows) -> np.ndarray:
        """Mask the rows of `X` that equal a labeled row, and that equal no unlabeled row."""
        if not X.shape[0]:
            return np.zeros(0, bool)
        features = Features.from_table(self.X)
        hashes = hash_rows(
            stack_rows([features.select_columns(self.X), features.select_columns(X)])
        )
        own, given = np.split(hashes, [len(self.rows)])
        return np.isin(given, np.setdiff1d(own[self.is_labeled], own[~self.is_labeled]))

    def describe_rows(self, indices: np.ndarray, **columns: Any) -> pd.DataFrame:
        """Tabulate rows: their identifiers, `columns`, and their own values if X is a frame."""
        frame = self.identifiers.iloc[indices].assign(**columns)
        if not isinstance(self.X, pd.DataFrame):
            return frame
        values = self.X.iloc[indices]
        values = values.rename(columns=lambda name: f"{name}_value" if name in frame else name)
        parts = [part.reset_index(drop=True) for part in (frame, values)]  # the index may repeat
        return pd.concat(parts, axis=1).set_axis(frame.index)


class TableSampler:
    """Draws rows by their positions alone, whatever the partitions and the cluster."""

    def __init__(
        self,
        session: Session,
        listener: Listener | None,
        model: SemiBoostClassifier,
        inputs: dict[str, Any],
    ) -> None:
        self.session, self.listener, self.table, self._model = session, listener, inputs["X"], model
        self._max_rows = max(
            MIN_ROW_LIMIT, RAW_SAMPLE_VALUES // estimate_feature_count(inputs["X"])
        )
        sources = {name: RowSource.from_data(data) for name, data in inputs.items()}
        sources = read_sources(session, sources)
        self.source = sources["X"]
        spans = chunks_to_spans(sources["X"].lengths or ())
        self._spans = [span for span in spans if span.stop > span.start]
        self._blocks = {name: s.to_blocks(session, self._spans) for name, s in sources.items()}

        counts = sources["y"].summarize_parts(session, count_values) if "y" in sources else []
        self._coder = _make_coder(model, counts)
        totals = sum(counts, Counter[Any]())
        self._class_counts = np.array([totals[name] for name in self._coder.classes.tolist()], int)
        self.n_unlabeled = sources["X"].n_rows - int(self._class_counts.sum())

    def draw_sample(
        self, n_labeled: int | None, n_unlabeled: int, required_rows: np.ndarray | None = None
    ) -> RowSample:
        """Draw up to about these numbers of rows, and fewer of very wide ones.

        No class is left out, and `n_labeled=None` takes every label. The positions in
        `required_rows` are drawn as well. Rows of zero weight never are.
        """
        all_labels = int(self._class_counts.sum())
        tasks = map_tasks(
            "sample",
            _sample_block,
            self._spans,
            *self._get_blocks("X", "y", "sample_weight", "groups", "ids"),
            coder=self._coder,
            class_counts=self._class_counts,
            n_labeled=all_labels if n_labeled is None else min(n_labeled, self._max_rows),
            unlabeled_fraction=min(n_unlabeled, self._max_rows) / max(self.n_unlabeled, 1),
            required_rows=np.empty(0, int) if required_rows is None else required_rows,
        )
        counts, *parts = zip(*self.session.compute(tasks, phase="Sampling"), strict=True)
        X, rows, codes, weights, groups, identifiers = map(stack_rows, parts)
        totals = np.sum(counts, axis=0)
        return RowSample(
            *(X, rows, codes, weights, groups, identifiers),
            classes=self._coder.classes,
            class_counts=totals[1:],
            n_unlabeled=int(totals[0]),
            similarity_columns=self._model.similarity_columns,
            column_types=get_column_types(self._model, X),
            text_model=str(self._model.text_model) if self._model.text_model else None,
        )

    def find_top_rows(self, score_rows: Callable[[Rows], np.ndarray], n_rows: int) -> np.ndarray:
        """Score the whole table, and return the `n_rows` highest unlabeled rows of each score.

        `score_rows` maps a block of X to an array with one column for each score.
        """
        tasks = map_tasks(
            "score-rows",
            _find_top_block_rows,
            self._spans,
            *self._get_blocks("X", "y"),
            coder=self._coder,
            score_rows=self.session.broadcast_value("model", score_rows),
            n_rows=n_rows,
        )
        parts = zip(*self.session.compute(tasks, phase="Scoring"), strict=True)
        rows, scores = map(np.concatenate, parts)
        return rows[_select_top_indices(scores, n_rows)]

    def _get_blocks(self, *names: str) -> list[Any]:
        return [self._blocks.get(name, [None] * len(self._spans)) for name in names]


@contextmanager
def open_sampler(
    model: SemiBoostClassifier, X: Any, y: Any, *, progress: Listener | None = None, **columns: Any
) -> Iterator[TableSampler]:
    """Read a table, with optional `ids`, `sample_weight` and `groups`, and show progress."""
    inputs = {"X": _convert_table(model, validate_table(X))}
    for name, values in {"y": y, **columns}.items():
        if values is not None:
            inputs[name] = validate_column(values, name)
    with ExitStack() as stack:
        if progress is None and model.verbose:
            progress = stack.enter_context(show_progress())
        if any(map(is_lazy, inputs.values())):
            session = Session.from_context(lazy_input=True, listener=progress)
        else:
            session = Session(listener=progress)
        stack.enter_context(session.supervise_tasks())
        yield TableSampler(session, progress, model, inputs)


def _convert_table(model: SemiBoostClassifier, X: Any) -> Any:
    """Apply the model's `input_formats_`, which the copies that are fitted on a sample lack."""
    formats = getattr(model, "input_formats_", None)
    if formats is None or not formats.columns or not hasattr(X, "columns"):
        return X
    if is_lazy(X):
        return X.map_partitions(formats.convert_frame, meta=formats.convert_frame(make_meta(X)))
    return formats.convert_frame(X)


def _make_coder(model: SemiBoostClassifier, counts: list[Counter[Any]]) -> LabelCoder:
    """Code the model's classes first, then any that only these labels have."""
    known = getattr(model, "classes_", None)
    if known is None:
        return LabelCoder.from_counts(counts, model.unlabeled)
    markers = get_unlabeled_markers(model.unlabeled)
    given = LabelCoder.from_counts(counts, list(markers)).classes.tolist()
    new = [name for name in given if name not in known.tolist()]
    return LabelCoder(np.array([*known.tolist(), *new], object) if new else known, markers)


def _sample_block(
    span: slice,
    X: Rows,
    y: Rows | None,
    sample_weight: Rows | None,
    groups: Rows | None,
    ids: Rows | None,
    *,
    coder: LabelCoder,
    class_counts: np.ndarray,
    n_labeled: int,
    unlabeled_fraction: float,
    required_rows: np.ndarray,
) -> tuple[Any, ...]:
    """Return the block's count of each code, then the per-row fields of a `RowSample`."""
    rows = make_row_indices(span)
    codes, weights = np.full(len(rows), UNLABELED), None
    if y is not None:
        codes, weights = encode_label_block(y, sample_weight, coder)
    is_used = codes >= UNLABELED
    mask = (codes == UNLABELED) & make_sample_mask(span, unlabeled_fraction)
    mask |= is_used & np.isin(rows, required_rows)
    if n_labeled and class_counts.any():
        mask |= subsample_labels(rows, codes, np.maximum(class_counts, 1), n_labeled)

    X, rows = take_rows(X, mask), rows[mask]
    identifiers = pd.DataFrame({"row": rows}, index=getattr(X, "index", rows))
    if ids is not None:
        name = getattr(ids, "name", None) or "id"
        identifiers = identifiers.drop(columns=name, errors="ignore")
        identifiers.insert(0, name, pd.Series(take_rows(ids, mask)).array)
    return (
        np.bincount(codes[is_used] - UNLABELED, minlength=len(class_counts) + 1),
        X,
        rows,
        codes[mask],
        np.ones(len(rows)) if weights is None else weights[mask],
        rows if groups is None else encode_groups(take_rows(groups, mask), rows),
        identifiers,
    )


def _find_top_block_rows(
    span: slice,
    X: Rows,
    y: Rows | None,
    *,
    coder: LabelCoder,
    score_rows: Callable[[Rows], np.ndarray],
    n_rows: int,
) -> tuple[np.ndarray, np.ndarray]:
    rows, scores = make_row_indices(span), score_rows(X)
    if y is not None:
        is_unlabeled = coder.encode_labels(y) == UNLABELED
        rows, scores = rows[is_unlabeled], scores[is_unlabeled]
    top = _select_top_indices(scores, n_rows)
    return rows[top], scores[top]


def _select_top_indices(scores: np.ndarray, n_rows: int) -> np.ndarray:
    """Return the sorted union of each column's `n_rows` highest rows. Earlier rows win ties."""
    return np.unique(np.argsort(-scores, axis=0, kind="stable")[:n_rows])
