"""Kernels of the all-pairs RBF similarity, which compute it one cache-sized tile at a time."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.utils.extmath import row_norms

from dsemiboost.rows import Rows, make_spans, take_rows

TILE_SIZE = 384  # a tile stays in the L2 cache between the exponential and the two products
PANEL_SIZE = 6 * TILE_SIZE  # the unit of storage: about 21 MB
MIN_EXPONENT = -70.0  # lower ones give denormal numbers, which are many times slower
BANDWIDTH_ROWS = 1_000


class Region(NamedTuple):
    """A rectangle of S, relative to a pair of row blocks."""

    rows: slice
    columns: slice

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    def split_squares(self, size: int, on_diagonal: bool) -> list[Region]:
        """List the squares that cover it. On the diagonal of S, only the upper triangle's."""
        return [
            Region(rows, columns)
            for rows in _split_span(self.rows, size)
            for columns in _split_span(self.columns, size)
            if not on_diagonal or columns.start >= rows.start
        ]

    def relative_to(self, outer: Region) -> Region:
        rows = _shift_span(self.rows, -outer.rows.start)
        return Region(rows, _shift_span(self.columns, -outer.columns.start))


type Tile = tuple[Region, np.ndarray]


def estimate_bandwidth(sample: Rows, percentile: float) -> float:
    """Find σ such that σ² is a tenth of that percentile of the squared distances between rows.

    Identical rows are excluded, so that σ is never zero.
    """
    chosen = np.random.default_rng(0).permutation(sample.shape[0])[:BANDWIDTH_ROWS]
    points = take_rows(sample, chosen).astype(np.float64)
    distances, norms = euclidean_distances(points, squared=True), row_norms(points, squared=True)
    nonzero = distances[distances > 1e-12 * np.add.outer(norms, norms)]
    return float(np.sqrt(0.1 * np.percentile(nonzero, percentile))) if len(nonzero) else 1.0


def compute_rbf_tiles(
    left: Rows, right: Rows, sigma: float, regions: Iterable[Region]
) -> Iterator[Tile]:
    """Yield exp(-d² / σ²) between two blocks of points. Each tile overwrites the previous one."""
    max_distance = sum(row_norms(side).max() / sigma for side in (left, right))
    # The terms cancel, so float32 is precise enough only near the origin.
    dtype = np.float32 if max_distance < 60 else np.float64
    a, b = _augment_points(left, 0, sigma, dtype), _augment_points(right, 1, sigma, dtype)
    may_underflow = max_distance**2 > -MIN_EXPONENT
    buffer = np.empty(TILE_SIZE * TILE_SIZE, np.float32)
    for region in regions:
        values = buffer[: math.prod(region.shape)].reshape(region.shape)
        if sparse.issparse(a):
            values[:] = (a[region.rows] @ b[region.columns].T).toarray()
        else:
            np.matmul(a[region.rows], b[region.columns].T, out=values)
        if may_underflow:
            values.clip(MIN_EXPONENT, 0, out=values)
        yield region, np.exp(values, out=values)


def assemble_tiles(tiles: Iterable[Tile], outer: Region, mirror: bool) -> np.ndarray:
    """Join the tiles that cover `outer`, or with `mirror`, that cover its upper triangle."""
    result = np.empty(outer.shape, np.float32)
    for region, values in tiles:
        rows, columns = region.relative_to(outer)
        result[rows, columns] = values
        if mirror and rows != columns:
            result[columns, rows] = values.T
    return result


def multiply_tiles(
    tiles: Iterable[Tile], left: np.ndarray, right: np.ndarray, on_diagonal: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Compute (T @ right, Tᵀ @ left) for the tiles T. A tile on the diagonal counts once."""
    product, transposed = np.zeros_like(left), np.zeros(right.shape[::-1], np.float32)
    for (rows, columns), values in tiles:
        product[rows] += values @ right[columns]
        if not (on_diagonal and rows == columns):
            transposed[:, columns] += left[rows].T @ values  # reads the tile in memory order
    return product, np.ascontiguousarray(transposed.T)


def _augment_points(points: Rows, norm_column: int, sigma: float, dtype: type) -> Rows:
    """Append two columns, so that the product of a left and a right row is -d² / σ²."""
    scaled = points.astype(dtype, copy=False) * (2**0.5 / sigma)
    extra = np.ones((scaled.shape[0], 2), dtype)
    extra[:, norm_column] = -row_norms(scaled, squared=True) / 2
    if sparse.issparse(points):
        return sparse.hstack([scaled, extra], "csr")
    return np.hstack([scaled, extra])


def _split_span(span: slice, size: int) -> list[slice]:
    return [_shift_span(part, span.start) for part in make_spans(span.stop - span.start, size)]


def _shift_span(span: slice, offset: int) -> slice:
    return slice(span.start + offset, span.stop + offset)
