"""The interface that both layouts of S implement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from scipy import sparse

from dsemiboost.data.source import RowSource
from dsemiboost.errors import InputError
from dsemiboost.execution.session import Session
from dsemiboost.execution.tasks import identity, map_blocks
from dsemiboost.rows import chunks_to_spans

type RowTransform = Callable[[np.ndarray], np.ndarray]

to_float32: RowTransform = partial(np.ascontiguousarray, dtype=np.float32)


class SimilarityMatrix(ABC):
    """A symmetric float32 matrix in blocks of rows.

    A layout may sort the rows. `@` and `to_dask` use the order of X. `matrix` and
    `multiply_blocks` use the layout's order, so that a loop of products never has to convert.

    Attributes
    ----------
    matrix : dask array of shape (n_rows, n_rows)
        S in the layout's order, with CSR or dense chunks.
    row_order : dask array of shape (n_rows,)
        The row of X that each row of `matrix` stands for.
    facts : dict
        How it was built.
    input_chunks : tuple of int
        The row counts of the blocks of X, which may differ from those of `matrix`.
    """

    matrix: da.Array

    def __init__(
        self,
        session: Session,
        row_order: da.Array,
        facts: dict[str, Any],
        input_chunks: Sequence[int],
    ) -> None:
        self.session, self.row_order, self.facts = session, row_order, facts
        self.input_chunks = tuple(input_chunks)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.row_order), len(self.row_order)

    @property
    def spans(self) -> list[slice]:
        return chunks_to_spans(self.row_order.chunks[0])

    @abstractmethod
    def multiply_blocks(self, V: da.Array) -> da.Array:
        """Compute S @ V lazily, in the layout's order."""

    @abstractmethod
    def multiply_encoded(self, codes: da.Array, expand: RowTransform, n_columns: int) -> da.Array:
        """Like `multiply_blocks` for V = expand(codes), where `codes` holds small integers.

        `expand` maps each row to `n_columns` float32 values on the worker that needs them, so only
        the codes are sent between workers.
        """

    @abstractmethod
    def compute_mean_degree(self) -> float:
        """Compute the mean of the row sums."""

    @abstractmethod
    def to_dask(self) -> da.Array:
        """Return S in the order of X, as a dask array of dense or CSR chunks."""

    def sort_rows(self, array: da.Array) -> da.Array:
        """Convert an array from the order and chunks of X to the layout's."""
        return array

    def unsort_rows(self, array: da.Array) -> da.Array:
        """Convert an array from the layout's order and chunks to those of X."""
        return array

    def __matmul__(self, V: Any) -> da.Array:
        """Compute S @ V lazily, for a matrix or vector V with a row for each row of X."""
        if not isinstance(V, da.Array):
            V = V.toarray() if sparse.issparse(V) else np.asarray(V)
        elif np.isnan(V.shape[0]):
            V = V.copy().compute_chunk_sizes()
        if V.shape[0] != self.shape[0]:
            raise InputError(f"S has {self.shape[0]} columns and V has {V.shape[0]} rows.")
        if V.ndim == 1:
            return (self @ V[:, None])[:, 0]
        blocks = RowSource.from_data(V).to_blocks(self.session, chunks_to_spans(self.input_chunks))
        product = self.unsort_rows(self.multiply_blocks(self.sort_rows(blocks)))
        return map_blocks("product", identity, product)
