"""The class codes and sample weights of a table, as dask arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple, Self

import dask.array as da
import numpy as np
from dask.delayed import Delayed

from dsemiboost.data.labels import IGNORED, UNLABELED, LabelCoder, Labels, encode_label_block
from dsemiboost.data.source import RowSource
from dsemiboost.data.table import gather_rows
from dsemiboost.errors import InputError
from dsemiboost.execution.session import Session
from dsemiboost.execution.tasks import (
    Blocks,
    create_task,
    make_meta,
    map_blocks,
    map_tasks,
    reduce_tree,
)
from dsemiboost.folds import encode_groups
from dsemiboost.rows import Rows, chunks_to_spans, make_row_indices, spans_to_chunks
from dsemiboost.sampling import make_sample_mask, subsample_labels


class LabeledSample(NamedTuple):
    """Lazy rows and their `Labels`, together on one worker."""

    X: Delayed
    labels: Delayed


@dataclass(frozen=True)
class Targets:
    """Each row's class code and weight, with the totals."""

    codes: da.Array
    weights: da.Array | None
    classes: np.ndarray
    class_counts: np.ndarray
    n_unlabeled: int
    groups: da.Array | None = None  # int64 ids of rows that must share a fold

    @classmethod
    def from_sources(
        cls,
        session: Session,
        sources: Mapping[str, RowSource],
        spans: Sequence[slice],
        coder: LabelCoder,
    ) -> Self:
        labels, chunks = encode_labels(session, sources, spans, coder), spans_to_chunks(spans)
        fields = {"codes": np.int32} | ({"weights": float} if "sample_weight" in sources else {})
        arrays = [
            map_blocks(name, attrgetter(name), labels, meta=make_meta(dtype), chunks=chunks)
            for name, dtype in fields.items()
        ]
        codes, weights, *_ = *session.persist(*arrays), None
        class_counts, n_unlabeled = count_classes(session, codes, len(coder.classes))
        if not class_counts.all():
            raise InputError(
                f"Every row of class {coder.classes[class_counts == 0].tolist()[0]!r} has a weight "
                "of zero. Give one of them weight, or remove the class."
            )
        groups = None
        if "groups" in sources:
            names = sources["groups"].to_blocks(session, spans)
            ids = map_blocks("groups", _encode_groups, names, spans, meta=make_meta(np.int64))
            [groups] = session.persist(ids)
        return cls(codes, weights, coder.classes, class_counts, n_unlabeled, groups)

    @property
    def n_classes(self) -> int:
        return len(self.classes)

    @property
    def n_labeled(self) -> int:
        return int(self.class_counts.sum())

    def select_labeled(self, max_rows: int) -> da.Array:
        """Mask the labeled rows, or a sample of them if there are more than `max_rows`."""
        return map_blocks(
            "select-labeled",
            _select_labeled,
            self.codes,
            chunks_to_spans(self.codes.chunks[0]),
            meta=make_meta(bool),
            inline=True,
            class_counts=self.class_counts,
            max_rows=max_rows,
        )

    def select_sample(self, max_rows: int) -> da.Array:
        """Mask about `max_rows` labeled rows and as many unlabeled ones, or all if fewer."""
        inputs = self.select_labeled(max_rows), self.codes, chunks_to_spans(self.codes.chunks[0])
        fraction = max_rows / max(self.n_unlabeled, 1)
        return map_blocks("select-sample", _add_unlabeled, *inputs, fraction=fraction)

    def gather_labels(self, selections: Blocks) -> Delayed:
        """Gather to one worker the `Labels` of the rows that are selected in each block."""
        weights = None if self.weights is None else gather_rows(self.weights, selections)
        return create_task("labels", Labels, gather_rows(self.codes, selections), weights)


def count_classes(session: Session, codes: da.Array, n_classes: int) -> tuple[np.ndarray, int]:
    """Count the rows of each class, and the unlabeled rows."""
    counts = map_tasks("count-classes", _count_codes, codes, n_classes=n_classes)
    [totals] = session.compute([reduce_tree("count-classes", sum, counts)])
    return totals[2:], int(totals[1])


def encode_labels(
    session: Session, sources: Mapping[str, RowSource], spans: Sequence[slice], coder: LabelCoder
) -> list[Delayed]:
    """Return a lazy `Labels` for each span."""
    y, weights = sources["y"].to_blocks(session, spans), sources.get("sample_weight")
    weight_blocks = weights.to_blocks(session, spans) if weights else [None] * len(spans)
    return map_tasks("labels", encode_label_block, y, weight_blocks, coder=coder, inline=True)


def _encode_groups(names: Rows, span: slice) -> np.ndarray:
    return encode_groups(names, make_row_indices(span))


def _add_unlabeled(mask: np.ndarray, codes: np.ndarray, span: slice, fraction: float) -> np.ndarray:
    return mask | (make_sample_mask(span, fraction) & (codes == UNLABELED))


def _count_codes(codes: np.ndarray, n_classes: int) -> np.ndarray:
    """Count the ignored rows, the unlabeled rows, and then each class."""
    return np.bincount(codes - IGNORED, minlength=n_classes - IGNORED)


def _select_labeled(
    codes: np.ndarray, span: slice, class_counts: np.ndarray, max_rows: int
) -> np.ndarray:
    return subsample_labels(make_row_indices(span), codes, class_counts, max_rows)
