"""Label propagation over the contracted S, which fits on one worker."""

import math

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from dsemiboost.evidence.class_fractions import rescale_classes
from dsemiboost.rows import normalize_rows, view_rows
from dsemiboost.similarity.neighbors import compute_edge_weights, find_nearest_others

EDGE_EXPONENT = 1.5  # weakens the few edges that cross between clusters
WALK_LENGTHS = (25, 100, 400, 1_600)  # mean step counts, tried in turn
MIN_DENSITY = 0.1  # relative to the mean; a lower density of walks is weak evidence
SHARPENING_PASSES = 5
STEPS_PER_PASS = 3
MIN_COMPONENT_POINTS = 10


class NodeGraph:
    """Random walks on a symmetric weighted graph.

    Parameters
    ----------
    graph : sparse array of shape (n_nodes, n_nodes)
    label_weights : float32 ndarray of shape (n_nodes,)
        Zero for an unlabeled node. They determine `walk_length` and `is_reached`.

    Attributes
    ----------
    walk_length : int
        The shortest of `WALK_LENGTHS` at which walks from the labels cover the graph. Walks
        advance slowly on a curve or a thin sheet.
    is_reached : bool ndarray of shape (n_nodes,)
        Whether a node has a path to a label.
    """

    def __init__(self, graph: sparse.sparray, label_weights: np.ndarray) -> None:
        graph = sparse.csr_array(graph, dtype=np.float64, copy=True)
        graph.data = (graph.data / (graph.data.max(initial=0) or 1)) ** EDGE_EXPONENT
        graph.eliminate_zeros()
        _, components = connected_components(graph, directed=False)
        self.is_reached = np.isin(components, components[label_weights > 0])

        degrees = graph.sum(axis=1)
        # The floor bounds the density around a labeled outlier.
        self._degrees = np.maximum(degrees, 1e-3 * degrees.mean() or 1).astype(np.float32)
        inverse_degrees = sparse.diags_array(1 / np.where(degrees > 0, degrees, 1))
        self._transition = (inverse_degrees @ graph).astype(np.float32)
        sources = label_weights[:, None]
        for self.walk_length in WALK_LENGTHS:
            if np.quantile(self._compute_density(sources)[self.is_reached], 0.1) > MIN_DENSITY:
                break

    def diffuse_labels(self, sources: np.ndarray) -> np.ndarray:
        """Return each node's class probabilities, given each label's weight in `sources`."""
        density = self._compute_density(sources)
        floor = np.minimum(np.einsum("ij->i", density) / 2, MIN_DENSITY)
        return normalize_rows(density + floor[:, None])

    def sharpen_clusters(
        self, probabilities: np.ndarray, sources: np.ndarray, fractions: np.ndarray
    ) -> np.ndarray:
        """Alternate squaring and smoothing, which moves class boundaries to sparse cuts.

        Each pass rescales the classes to `fractions`, so that none absorbs the others.
        """
        for _ in range(SHARPENING_PASSES):
            probabilities = square_probabilities(probabilities, sources, fractions)
            for _ in range(STEPS_PER_PASS):
                probabilities = self._transition @ probabilities
        return probabilities

    def _compute_density(self, sources: np.ndarray) -> np.ndarray:
        """Solve density = decay · transition @ density + sources, scaled to a mean of one.

        Equal means keep a class with more labels from dominating. Golub and Varga's second-order
        Richardson iteration needs only about √walk_length steps.
        """
        decay = 1 - 1 / self.walk_length
        relaxation = 2 / (1 + math.sqrt(1 - decay**2))
        step = self._transition * (relaxation * decay)
        sources = sources / self._degrees[:, None]
        density, previous = np.zeros((2, *sources.shape), np.float32)
        for _ in range(5 * math.isqrt(self.walk_length)):
            previous *= 1 - relaxation
            previous += step @ density
            previous += sources
            density, previous = previous, density
        density = np.maximum(density, 0)
        return density * (self._degrees.sum() / (self._degrees @ density))


def square_probabilities(
    probabilities: np.ndarray, sources: np.ndarray, fractions: np.ndarray
) -> np.ndarray:
    """Square the odds, rescale the classes to `fractions`, and restore the labels in `sources`."""
    squared = rescale_classes(probabilities**2, fractions)
    labeled = np.flatnonzero(np.einsum("ij->i", sources))
    labels = sources[labeled].clip(max=1)  # a label of less than the mean weight counts in part
    squared[labeled] = labels + (1 - labels.sum(axis=1, keepdims=True)) * squared[labeled]
    return squared


def link_duplicates(graph: sparse.csr_array, points: np.ndarray) -> sparse.csr_array:
    """Link each component of few distinct points to the nearest other points.

    A row with as many copies as neighbors has no other neighbor in S, which would isolate it.
    """
    _, components = connected_components(graph, directed=False)
    _, distinct, point_ids = np.unique(view_rows(points), return_index=True, return_inverse=True)
    point_counts = np.bincount(components[distinct], minlength=components.max() + 1)
    isolated = np.flatnonzero(point_counts[components] < MIN_COMPONENT_POINTS)
    if not len(isolated):
        return graph
    queries, candidates = (points[isolated], distinct[point_ids[isolated]]), points[distinct]
    neighbors = find_nearest_others(*queries, candidates, distinct, MIN_COMPONENT_POINTS)
    sources, ranks = np.nonzero(neighbors.indices >= 0)
    weights = compute_edge_weights(neighbors)[sources, ranks]
    links = sparse.csr_array(
        (weights, (isolated[sources], neighbors.indices[sources, ranks])), graph.shape
    )
    return graph + (links + links.T) * (graph.data.mean() if graph.nnz else 1)
