"""Novelty: how sparse the labels are around a point, measured along the neighbor graph.

Random walks from the labeled rows give each row a label density. A class that nobody labeled is a
region that the walks rarely enter, even where it lies close to a labeled class.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse
lazy import faiss

from dsemiboost.rows import make_spans

N_STEPS = 30
DECAY = 0.95  # the probability that a walk takes another step
MIN_DENSITY = 1e-3  # relative to the mean; it bounds the score of a disconnected component
MAX_CENTROIDS = 256
MIN_CLUSTER_SIZE = 3  # a smaller cluster's centroid would put a training row in the model file
N_NEAREST_CENTROIDS = 6
OUTLIER_WEIGHT = 2  # of the log distance beyond the nearest cluster's radius
SCORE_BLOCK_ROWS = 2048


@dataclass(frozen=True)
class NoveltyReference:
    """Cluster centroids of the training points, with each cluster's mean novelty and radius."""

    centroids: np.ndarray
    scores: np.ndarray
    radii: np.ndarray

    def score_points(self, points: np.ndarray) -> np.ndarray:
        """Return the float32 novelty of each point: about 0 where labels have average density."""
        scores = np.empty(len(points), np.float32)
        for span in make_spans(len(points), SCORE_BLOCK_ROWS):
            scores[span] = self._score_block(points[span].astype(np.float64))
        return scores

    def _score_block(self, points: np.ndarray) -> np.ndarray:
        centroids = self.centroids.astype(np.float64)
        squared = (centroids**2).sum(axis=1) - 2 * points @ centroids.T
        k = min(N_NEAREST_CENTROIDS, len(centroids))
        nearest = np.argpartition(squared, k - 1, axis=1)[:, :k]
        squared = np.take_along_axis(squared, nearest, axis=1) + (points**2).sum(axis=1)[:, None]
        squared = np.maximum(squared, 1e-30)
        weights = (squared.min(axis=1, keepdims=True) / squared) ** 2
        # A point outside every cluster is novel, whatever the density of the nearest one.
        excess = np.log(np.maximum((np.sqrt(squared) / self.radii[nearest]).min(axis=1), 1))
        return np.average(self.scores[nearest], axis=1, weights=weights) + OUTLIER_WEIGHT * excess

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the stored form."""
        return {"centroids": self.centroids, "scores": self.scores, "radii": self.radii}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Read the stored form."""
        return cls(arrays["centroids"], arrays["scores"], arrays["radii"])


def fit_novelty(
    points: np.ndarray, is_labeled: np.ndarray, graph: sparse.sparray
) -> NoveltyReference:
    """Summarize the novelty of a sample of rows, so that it extends to any point.

    Parameters
    ----------
    points : float32 ndarray of shape (n_rows, n_components)
        The labeled rows and a uniform sample of the others. A few thousand are enough.
    is_labeled : bool ndarray of shape (n_rows,)
    graph : sparse array of shape (n_rows, n_rows)
        A symmetric neighbor graph of `points`.
    """
    scores = compute_novelty(graph, is_labeled)
    n_clusters = min(MAX_CENTROIDS, max(1, len(points) // (2 * MIN_CLUSTER_SIZE)))
    kmeans = faiss.Kmeans(points.shape[1], n_clusters, niter=4, seed=0, min_points_per_centroid=1)
    kmeans.train(points)
    squared, clusters = kmeans.assign(points)

    columns = np.column_stack([scores, np.maximum(squared, 0), points])
    totals = sparse.eye_array(n_clusters, format="csr")[clusters].T @ columns
    sizes = np.bincount(clusters, minlength=n_clusters)
    kept = sizes >= min(MIN_CLUSTER_SIZE, int(sizes.max()))
    means = (totals[kept] / sizes[kept, None]).astype(np.float32)
    # The mean variance is added, since a small cluster underestimates its own.
    radii = np.sqrt(means[:, 1] + means[:, 1].mean()) + 1e-6
    return NoveltyReference(means[:, 2:].copy(), means[:, 0].copy(), radii)


def compute_transitions(graph: sparse.sparray) -> sparse.csr_array:
    """Return the transition matrix of a random walk on `graph`."""
    return sparse.diags_array(1 / np.maximum(graph.sum(axis=1), 1e-30)) @ graph


def diffuse_sources(graph: sparse.sparray, sources: np.ndarray) -> np.ndarray:
    """Return the expected total of `sources` along a decaying random walk from each node."""
    transition, totals = compute_transitions(graph), sources
    for _ in range(N_STEPS):
        totals = DECAY * (transition @ totals) + sources
    # Two more steps flatten the peak at each source.
    return transition @ (transition @ totals)


def compute_novelty(graph: sparse.sparray, is_labeled: np.ndarray) -> np.ndarray:
    """Return the negative log of each node's label density, relative to the mean density."""
    density = diffuse_sources(graph, is_labeled.astype(np.float32))
    return -np.log(density / max(density.mean(), 1e-30) + MIN_DENSITY)
