"""K-means cells that restrict the search for neighbors.

A row is a member of its nearest cell and a candidate in its `n_probes` nearest cells. Its
neighbors are searched among the candidates of its own cell, so no result is sent between blocks.

A large table is first split into *regions*, whose cells are fitted by separate tasks.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import faiss
import numpy as np
from scipy.cluster import hierarchy

from dsemiboost.rows import group_indices, take_rows
from dsemiboost.sampling import make_sample_mask
from dsemiboost.similarity.neighbors import find_duplicates, find_nearest

CELL_ROWS = 400
SAMPLE_ROWS_PER_CELL = 16
REGION_SAMPLE_ROWS = 65_536  # the sample of one task, which gives 4,096 cells
MAX_COARSE_CELLS = 100  # in a region; more would shorten their lists and lower the recall
MAX_SCANNED_POINTS = 256  # an index of more points gains a level
BRANCHING = 16  # points for each centroid, in the upper levels of an index
TARGET_RECALL = 0.965  # the documented recall is 0.95; the rest covers the estimate's error
LISTS_PER_PROBE = 2  # the number of coarse cells that list a cell, for each probe
MIN_LISTS = 16  # that list a point of an upper level, where a miss costs most
# Rows that fill many dimensions would need most cells, and the search would be quadratic.
MAX_PROBES = 16  # for each row, unless all rows together stay below MAX_TOTAL_PROBES
MAX_TOTAL_PROBES = 8_000_000


class FlatIndex(NamedTuple):
    """A query scans all points."""

    points: np.ndarray

    def find_points(self, queries: np.ndarray, k: int) -> np.ndarray:
        return find_nearest(queries, self.points, k).indices


class InvertedIndex(NamedTuple):
    """Each point is listed at its few nearest centroids, and a query scans its nearest one's list.

    The centroids are indexed in the same way, so a query scans one list in each of O(log n) levels.
    Queries that share a list take one matrix product. FAISS's inverted files and its HNSW go query
    by query, and take three times as long.
    """

    points: np.ndarray
    centroids: PointIndex
    lists: list[np.ndarray]

    @classmethod
    def from_points(cls, points: np.ndarray, centroids: np.ndarray, lists_per_point: int) -> Self:
        lists_per_point = min(lists_per_point, len(centroids))
        nearest = index_points(centroids, lists_per_point).find_points(points, lists_per_point)
        _, *groups = group_indices(nearest.ravel() + 1, len(centroids) + 1)
        used = [index for index, entries in enumerate(groups) if len(entries)]
        lists = [groups[index] // lists_per_point for index in used]
        return cls(points, index_points(centroids[used], lists_per_point), lists)

    def find_points(self, queries: np.ndarray, k: int) -> np.ndarray:
        """Find `k` point indices for each query, nearest first, and -1 where there are fewer."""
        indices = np.empty((len(queries), k), np.int32)
        nearest = self.centroids.find_points(queries, 1)[:, 0]
        for rows, entries in zip(group_indices(nearest, len(self.lists)), self.lists, strict=True):
            if len(rows):
                found = find_nearest(take_rows(queries, rows), take_rows(self.points, entries), k)
                indices[rows] = np.append(entries, -1)[found.indices]
        return indices


type PointIndex = FlatIndex | InvertedIndex


class Cells(NamedTuple):
    """Cell centers, indexed by coarse cell and ordered so that near cells have near indices."""

    centers: PointIndex
    n_probes: int

    @classmethod
    def from_centers(cls, centers: CellCenters, n_probes: int = 1) -> Self:
        return cls(InvertedIndex.from_points(*centers, LISTS_PER_PROBE * n_probes), n_probes)

    @property
    def n_cells(self) -> int:
        return len(self.centers.points)


class CellCenters(NamedTuple):
    fine: np.ndarray
    coarse: np.ndarray


class SampleRecords(NamedTuple):
    points: np.ndarray


class NearestPoints(NamedTuple):
    """For each of a few queries, the squared distances to its nearest points, and those points."""

    distances: np.ndarray
    points: np.ndarray


def index_points(points: np.ndarray, lists_per_point: int) -> PointIndex:
    """Index points in which near ones are adjacent, so that a stride spreads evenly over them."""
    if len(points) <= MAX_SCANNED_POINTS:
        return FlatIndex(points)
    return InvertedIndex.from_points(points, points[::BRANCHING], max(lists_per_point, MIN_LISTS))


def probe_cells(points: np.ndarray, cells: Cells) -> np.ndarray:
    """Find each point's `n_probes` nearest cells, nearest first, and -1 where there are fewer."""
    return cells.centers.find_points(points, cells.n_probes)


def make_single_cell(n_dimensions: int) -> Cells:
    """Make the cells of an exact search."""
    return Cells(FlatIndex(np.zeros((1, n_dimensions), np.float32)), 1)


def fit_regions(sample: np.ndarray, n_regions: int) -> PointIndex:
    return index_points(_fit_ordered_centers(_drop_duplicates(sample), n_regions), MIN_LISTS)


def address_sample(
    points: np.ndarray, span: slice, fraction: float, regions: PointIndex
) -> tuple[np.ndarray, SampleRecords]:
    """Address a `fraction` of a block's points to their regions."""
    sample = _drop_duplicates(take_rows(points, make_sample_mask(span, fraction)))
    targets = regions.find_points(sample, 1)[:, 0] if len(sample) else np.empty(0, int)
    return targets, SampleRecords(sample)


def fit_region_cells(records: SampleRecords, fraction: float) -> CellCenters:
    """Fit the cells of a region, of whose rows `records` holds a `fraction`."""
    sample = records.points
    if not len(sample):
        return CellCenters(sample, sample)
    return fit_cells(sample, round(len(sample) / fraction))


def fit_cells(sample: np.ndarray, n_rows: int) -> CellCenters:
    """Split a sample into coarse cells, and each of those into cells of about `CELL_ROWS` rows."""
    sample = _drop_duplicates(sample)
    n_cells = max(1, min(n_rows // CELL_ROWS, len(sample) // 4))
    coarse = _fit_ordered_centers(sample, min(n_cells, 4 * math.isqrt(n_cells), MAX_COARSE_CELLS))
    members = group_indices(find_nearest(sample, coarse, 1).indices[:, 0], len(coarse))
    used = [index for index, rows in enumerate(members) if len(rows)]
    centers = [
        fit_kmeans(sample[members[index]], math.ceil(n_cells * len(members[index]) / len(sample)))
        for index in used
    ]
    return CellCenters(np.concatenate(centers), coarse[used])


def concatenate_centers(parts: Sequence[CellCenters]) -> CellCenters:
    return CellCenters(*map(np.concatenate, zip(*parts, strict=True)))


def fit_kmeans(points: np.ndarray, k: int, seed: int = 0) -> np.ndarray:
    """Fit approximate centers in a few iterations."""
    sizes = {"min_points_per_centroid": 1, "max_points_per_centroid": 64}
    kmeans = faiss.Kmeans(points.shape[1], k, niter=6, seed=seed % 2**31, **sizes)
    kmeans.train(points)
    return np.asarray(kmeans.centroids)


def find_nearest_points(points: np.ndarray, queries: np.ndarray, k: int) -> NearestPoints:
    indices, distances = find_nearest(queries, points, min(k, len(points)))
    return NearestPoints(distances, points[indices])


def merge_nearest_points(parts: Sequence[NearestPoints], k: int) -> NearestPoints:
    distances, points = (np.concatenate(column, axis=1) for column in zip(*parts, strict=True))
    best = np.arange(len(points))[:, None], distances.argsort(axis=1, kind="stable")[:, :k]
    return NearestPoints(distances[best], points[best])


def calibrate_probes(
    centers: CellCenters, queries: np.ndarray, exact: NearestPoints, n_rows: int
) -> tuple[Cells, float]:
    """Raise `n_probes` until the queries' recall reaches `TARGET_RECALL`, or to its limit."""
    cells = Cells.from_centers(centers)
    max_probes = min(max(MAX_PROBES, MAX_TOTAL_PROBES // n_rows), cells.n_cells)
    neighbors = exact.points[:, 1:]  # a query's nearest point is itself
    while True:
        own_cells = probe_cells(queries, cells)[:, 0]
        probes = probe_cells(neighbors.reshape(-1, neighbors.shape[2]), cells)
        is_found = probes.reshape(*neighbors.shape[:2], -1) == own_cells[:, None, None]
        recall = float(is_found.any(axis=2).mean())
        if recall >= TARGET_RECALL or cells.n_probes == max_probes:
            return cells, recall
        n_probes = min(math.ceil(cells.n_probes * 1.2), max_probes)
        cells = Cells.from_centers(centers, n_probes)


def _drop_duplicates(points: np.ndarray) -> np.ndarray:
    return np.delete(points, find_duplicates(points, 1)[0], axis=0)


def _fit_ordered_centers(points: np.ndarray, k: int) -> np.ndarray:
    """A block is a range of cells, so this order decides how many edges cross between blocks."""
    centers = fit_kmeans(points, min(k, len(points)))
    return centers[hierarchy.leaves_list(hierarchy.ward(centers))] if len(centers) > 1 else centers
