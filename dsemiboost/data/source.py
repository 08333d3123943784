"""The user's rows, in memory or in a Dask collection, and their conversion to equal blocks."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import dask.array as da
import numpy as np
import pandas as pd
from dask.delayed import Delayed
from dask.utils import key_split
from scipy import sparse

from dsemiboost.data.features import is_lazy, is_sparse, to_dask
from dsemiboost.data.labels import validate_column
from dsemiboost.errors import InputError
from dsemiboost.execution.allocator import trim_memory
from dsemiboost.execution.session import Session
from dsemiboost.execution.tasks import identity, make_meta, map_blocks, map_tasks, reduce_tree
from dsemiboost.rows import Rows, chunks_to_spans, spans_to_chunks, stack_rows, take_rows
from dsemiboost.sampling import make_sample_mask


@dataclass(frozen=True)
class RowSource:
    """Consecutive parts of a table or column: one in memory, or any number of lazy ones."""

    parts: Sequence[Any]
    lengths: Sequence[int] | None  # unknown until a data frame has been read
    meta: Any  # an empty block
    has_index: bool = False  # whether the parts are frames or series
    name: Any = None  # of a series

    @classmethod
    def from_data(cls, data: Any) -> Self:
        data = to_dask(data) if is_lazy(data) else data
        if isinstance(data, da.Array):
            lengths = None if np.isnan(data.shape[0]) else data.chunks[0]
            return cls(list(data.to_delayed().ravel()), lengths, _make_block_meta(data))
        has_index = is_lazy(data) or isinstance(data, pd.DataFrame | pd.Series)
        details = (
            _make_block_meta(data),
            has_index,
            data.name if has_index and data.ndim == 1 else None,
        )
        if not is_lazy(data):
            return cls([data], [data.shape[0]], *details)
        # Optimizing X and y separately would read their file twice, or shuffle it in two ways.
        return cls(data.to_delayed(optimize_graph=False), None, *details)

    @property
    def is_lazy(self) -> bool:
        return isinstance(self.parts[0], Delayed)

    @property
    def n_rows(self) -> int:
        assert self.lengths is not None
        return sum(self.lengths)

    def summarize_parts(self, session: Session, summarize: Callable[[Rows], Any]) -> list[Any]:
        """Compute a small result for each part."""
        if self.is_lazy:
            return session.compute(map_tasks("summarize", summarize, self.parts))
        return [summarize(part) for part in self.parts]

    def sample_rows(self, session: Session, size: int) -> Delayed:
        """Gather about `size` rows to one worker. The choice depends on the row indices alone."""
        assert self.lengths is not None
        spans, fraction = chunks_to_spans(self.lengths), size / self.n_rows
        if not self.is_lazy:
            return session.broadcast_value(
                "sample", _sample_part(self.parts[0], spans[0], fraction)
            )
        samples = map_tasks("sample", _sample_part, self.parts, spans, fraction=fraction)
        return reduce_tree("gather", stack_rows, samples)

    def to_blocks(self, session: Session, spans: Sequence[slice]) -> da.Array:
        """Make a dask array with one chunk for each span. A frame's chunks stay data frames."""
        chunks = spans_to_chunks(spans)
        if not self.is_lazy:
            blocks = (_normalize_layout(take_rows(self.parts[0], span)) for span in spans)
            return session.upload_blocks(blocks, chunks, self.meta)
        assert self.lengths is not None
        part_spans = chunks_to_spans(self.lengths)
        ends = [part_span.stop for part_span in part_spans]
        parts, slices = [], []
        for span in spans:
            overlap = slice(bisect_right(ends, span.start), bisect_right(ends, span.stop - 1) + 1)
            starts = [part_span.start for part_span in part_spans[overlap]]
            parts.append(list(self.parts[overlap]))
            slices.append([slice(max(span.start - at, 0), span.stop - at) for at in starts])
        return map_blocks("rows", _join_parts, parts, slices, meta=self.meta, chunks=chunks)


def open_sources(
    X: Any, y: Any, sample_weight: Any = None, groups: Any = None
) -> dict[str, RowSource]:
    """Wrap the arguments of `fit` by name, without reading them."""
    sources = {"X": RowSource.from_data(X), "y": RowSource.from_data(validate_column(y, "y"))}
    for name, column in {"sample_weight": sample_weight, "groups": groups}.items():
        if column is not None:
            sources[name] = RowSource.from_data(validate_column(column, name))
    return sources


def read_sources(session: Session, sources: dict[str, RowSource]) -> dict[str, RowSource]:
    """Read and persist the sources of unknown length, and check that all rows line up."""
    if len({_find_disk_shuffles(source) for source in sources.values()}) > 1:
        raise InputError(
            "X and y come from separate runs of a Dask shuffle, merge or sort, so their rows may "
            "not line up. Pass both as columns of one Dask frame, or call persist() on it first."
        )
    sources = dict(sources)
    if unread := [name for name, source in sources.items() if source.lengths is None]:
        trim_memory()
        reads = [map_tasks("read", identity, sources[name].parts) for name in unread]
        for name, parts in zip(unread, session.persist(*reads, phase="Reading"), strict=True):
            lengths = session.compute(map_tasks("count-rows", _count_rows, parts))
            sources[name] = replace(sources[name], parts=parts, lengths=lengths)
    n_rows = sources["X"].n_rows
    for name, source in sources.items():
        if source.n_rows != n_rows:
            raise InputError(f"X has {n_rows} rows and {name} has {source.n_rows}; expected equal.")
    if not n_rows:
        raise InputError("X has no rows.")
    _check_index_order(session, sources)
    return sources


def _check_index_order(session: Session, sources: dict[str, RowSource]) -> None:
    """Raise if X and another source have the same unique index values in different orders."""
    indexed = [name for name, source in sources.items() if source.has_index]
    if "X" not in indexed or len(indexed) == 1:
        return
    hashes = {name: _hash_index(session, sources[name]) for name in indexed}
    for name, (unordered, ordered) in hashes.items():
        if unordered is not None and unordered == hashes["X"][0] and ordered != hashes["X"][1]:
            raise InputError(
                f"X and {name} have the same index in different orders, so it is ambiguous how "
                f"their rows pair. Pass {name}.loc[X.index] to pair them by index, or "
                f"{name}.values to pair them by position."
            )


def _hash_index(session: Session, source: RowSource) -> tuple[int | None, int]:
    """Return a hash that ignores order, None for duplicates, and a hash that depends on order."""
    assert source.lengths is not None
    parts = source.summarize_parts(session, _sum_index_hashes)
    unordered = ordered = 0
    for span, (total, weighted_total, _) in zip(
        chunks_to_spans(source.lengths), parts, strict=True
    ):
        unordered += total
        ordered += weighted_total + span.start * total
    return unordered % 2**64 if all(part[2] for part in parts) else None, ordered % 2**64


def _sum_index_hashes(part: pd.DataFrame | pd.Series) -> tuple[int, int, bool]:
    index = part.index
    if index.dtype == np.float64 and (index % 1 == 0).all():  # 7.0 is the same key as 7
        index = index.astype(np.int64)
    elif isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
        index = index.as_unit("us")
    hashes = pd.util.hash_pandas_object(index).to_numpy()
    weighted = hashes * np.arange(len(hashes), dtype=np.uint64)
    return int(hashes.sum()), int(weighted.sum()), index.is_unique


def _find_disk_shuffles(source: RowSource) -> frozenset[Any]:
    """Find the tasks of Dask's local shuffle, whose row order changes with every run."""
    graph = source.parts[0].dask if source.is_lazy else ()
    return frozenset(key for key in graph if key_split(key).startswith("diskshuffle"))


def _make_block_meta(data: Any) -> Any:
    if is_sparse(data):
        return sparse.csr_array((0, data.shape[1]), dtype=data.dtype)
    dtype = data.dtype if isinstance(data, np.ndarray | da.Array) else object
    return make_meta(dtype, *data.shape[1:])


def _sample_part(part: Rows, span: slice, fraction: float) -> Rows:
    return take_rows(part, make_sample_mask(span, fraction))


def _count_rows(part: Rows) -> int:
    return part.shape[0]


def _join_parts(parts: list[Rows], slices: list[slice]) -> Rows:
    pieces = [take_rows(_normalize_layout(part), s) for part, s in zip(parts, slices, strict=True)]
    joined = stack_rows(pieces)
    # A view would keep the whole of its partition in memory.
    return joined.copy() if len(pieces) == 1 else _normalize_layout(joined)


def _normalize_layout(rows: Rows) -> Rows:
    """Use one memory layout for each container type, since the layout sets the order of sums."""
    if isinstance(rows, pd.DataFrame | pd.Series):
        return rows
    if hasattr(rows, "tocsr"):
        return rows.tocsr() if sparse.issparse(rows) else sparse.csr_array(rows.tocsr())
    return np.ascontiguousarray(rows)
