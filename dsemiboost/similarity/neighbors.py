"""Exact nearest neighbors among points in memory, and the weights of their edges."""

from typing import NamedTuple

import faiss
import numpy as np
from scipy import sparse

from dsemiboost.rows import group_indices, make_spans, take_rows

BATCH_DISTANCES = 2**16  # computed at a time, so that they stay in the CPU cache
SAMPLE_NEIGHBORS = 10
TIE_NOISE = 1e-3  # relative to the standard deviation of the points
_MAX_DISTANCE = 1e38  # the distance of a missing neighbor


class Neighbors(NamedTuple):
    """For each row, its neighbors' indices (-1 where it has too few) and squared distances."""

    indices: np.ndarray
    distances: np.ndarray


def find_nearest(queries: np.ndarray, candidates: np.ndarray, k: int) -> Neighbors:
    """Find the `k` nearest candidates of each query, nearest first."""
    # Expanding the square loses short distances far from the origin.
    center = queries[:: 1 + len(queries) // 64].mean(axis=0)
    left, right = queries - center, candidates - center
    return _to_neighbors(left, *_rank_candidates(left, right, _compute_half_norms(right), k))


def find_nearest_in_groups(
    queries: np.ndarray,
    query_groups: np.ndarray,
    candidates: np.ndarray,
    candidate_groups: np.ndarray,
    k: int,
) -> Neighbors:
    """Like `find_nearest` among the candidates of each query's group, for many small groups."""
    n_groups = max(query_groups.max(initial=0), candidate_groups.max(initial=0)) + 1
    centers = compute_group_means(candidates, candidate_groups, n_groups)
    left = queries - take_rows(centers, query_groups)
    right = candidates - take_rows(centers, candidate_groups)
    offsets = _compute_half_norms(right)
    scores = np.full((len(left), k), -np.inf, np.float32)
    indices = np.full(scores.shape, -1)
    for asked, members in zip(
        group_indices(query_groups, n_groups),
        group_indices(candidate_groups, n_groups),
        strict=True,
    ):
        if len(asked) and len(members):
            arrays = left.take(asked, 0), right.take(members, 0), offsets[members]
            scores[asked], found = _rank_candidates(*arrays, k)
            indices[asked] = np.where(found >= 0, members[found], -1)
    return _to_neighbors(left, scores, indices)


def compute_group_means(points: np.ndarray, groups: np.ndarray, n_groups: int) -> np.ndarray:
    """Compute the float32 mean of each group's points, which is zero for an empty group."""
    ones, starts = np.ones(len(groups), np.float32), np.arange(len(groups) + 1)
    membership = sparse.csc_array((ones, groups, starts), (n_groups, len(groups)))
    sizes = np.bincount(groups, minlength=n_groups).clip(1).astype(np.float32)
    return (membership @ points) / sizes[:, None]


def find_nearest_others(
    queries: np.ndarray,
    query_ids: np.ndarray,
    candidates: np.ndarray,
    candidate_ids: np.ndarray,
    k: int,
) -> Neighbors:
    """Find the ids of each query's `k` nearest candidates, excluding the one with its own id."""
    return exclude_own_ids(find_nearest(queries, candidates, k + 1), query_ids, candidate_ids)


def exclude_own_ids(
    found: Neighbors, query_ids: np.ndarray, candidate_ids: np.ndarray
) -> Neighbors:
    """Convert indices to ids, and drop from each row its query's id, or else its farthest."""
    ids, shape = np.append(candidate_ids, -1)[found.indices], (-1, found.indices.shape[1] - 1)
    is_self = ids == query_ids[:, None]
    is_self[:, -1] |= ~is_self.any(axis=1)
    return Neighbors(ids[~is_self].reshape(shape), found.distances[~is_self].reshape(shape))


def find_duplicates(points: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Find the rows that equal at least `k` earlier rows, and for each the last `k` of those.

    Such rows need no search. Linking them in a chain also keeps the first copies of a row that
    occurs millions of times from becoming hubs.
    """
    factors = np.random.default_rng(0).integers(2**63, size=points.shape[1], dtype=np.uint64) | 1
    # Round numbers have only high bits set, so fold those down before hashing.
    bits = np.ascontiguousarray(points).view(np.uint32)
    hashes = np.einsum("ij,j->i", bits ^ (bits >> 16), factors)
    ordered = np.sort(hashes)
    ranks = k + np.flatnonzero(ordered[k:] == ordered[:-k])
    order = np.argsort(hashes, kind="stable") if len(ranks) else ranks  # 10x the time of `sort`
    return order[ranks], order[ranks[:, None] - np.arange(1, k + 1)]


def compute_edge_weights(neighbors: Neighbors, sigma: float | None = None) -> np.ndarray:
    """Compute exp(-d² / σ²). Without `sigma`, σ is half the distance to the farthest neighbor."""
    is_present = neighbors.indices >= 0
    if sigma is not None:
        return np.exp(-np.where(is_present, neighbors.distances, np.inf) / sigma**2)
    distances = np.where(is_present, neighbors.distances, 0)
    scale = np.maximum(distances.max(axis=1, keepdims=True), np.finfo(np.float32).tiny)
    return np.exp(-4 * (distances / scale)) * is_present


def build_neighbor_graph(points: np.ndarray) -> sparse.csr_array:
    """Return the symmetric nearest-neighbor graph of a sample of points."""
    k, rows = min(SAMPLE_NEIGHBORS, len(points) - 1), np.arange(len(points))
    # Without noise to break ties, the first copies of a frequent row are every copy's neighbors.
    noise = np.random.default_rng(0).standard_normal(points.shape, np.float32)
    points = points + TIE_NOISE * points.std() * noise
    if not k:
        return sparse.csr_array((1, 1), dtype=np.float32)
    neighbors = find_nearest_others(points, rows, points, rows, k)
    edges = compute_edge_weights(neighbors).ravel(), (rows.repeat(k), neighbors.indices.ravel())
    graph = sparse.csr_array(edges, (len(points),) * 2)
    return graph + graph.T


def _compute_half_norms(points: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", points, points) / 2


def _rank_candidates(
    left: np.ndarray, right: np.ndarray, offsets: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Find the `k` largest values in each row of left @ right.T - offsets, and their columns."""
    # `faiss.knn` does not use BLAS for the few queries of a cell, and takes twice as long.
    # BLAS packs `right` anew for each batch, which takes longer than a few wide rows' products.
    min_batch_size = min(max(2 * left.shape[1], 48), 256)
    batch_size = min(max(BATCH_DISTANCES // len(right), min_batch_size), len(left))
    top_scores, indices = np.empty((len(left), k), np.float32), np.empty((len(left), k), np.int64)
    # A reused buffer: Dask's workers trim freed memory at once, so allocation is slow there.
    score_buffer = np.empty((batch_size, len(right)), np.float32)
    for batch in make_spans(len(left), batch_size):
        scores = np.matmul(left[batch], right.T, out=score_buffer[: batch.stop - batch.start])
        scores -= offsets
        top_scores[batch], indices[batch] = _find_top_k(scores, k)
    return top_scores, indices


def _to_neighbors(left: np.ndarray, scores: np.ndarray, indices: np.ndarray) -> Neighbors:
    """Convert the result of `_rank_candidates` to squared distances."""
    half_distances = _compute_half_norms(left)[:, None] - scores
    return Neighbors(indices, 2 * half_distances.clip(0, _MAX_DISTANCE))


def _find_top_k(scores: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Find the `k` largest values of each row, and their columns."""
    if k > 1:
        return faiss.kmax(scores, k)
    columns = scores.argmax(axis=1)
    return scores[np.arange(len(scores)), columns, None], columns[:, None]
