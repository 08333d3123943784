import numpy as np
import pytest
from scipy import sparse
from sklearn.neighbors import kneighbors_graph

from dsemiboost.evidence.propagation import EDGE_EXPONENT, MIN_DENSITY, WALK_LENGTHS, NodeGraph


def build_graph(points):
    edges = sparse.csr_array(kneighbors_graph(points, 10))
    return edges + edges.T


def make_sources(n_nodes, nodes, codes):
    sources = np.zeros((n_nodes, max(codes) + 1), np.float32)
    sources[nodes, codes] = 1
    return sources


def test_diffusion_solves_the_damped_walk():
    edges = build_graph(np.random.default_rng(0).normal(size=(200, 5)))
    sources = make_sources(200, np.arange(5), [0, 0, 1, 2, 2])
    graph = NodeGraph(edges, sources.sum(axis=1))

    W = edges.toarray() ** EDGE_EXPONENT
    density = np.linalg.solve(np.diag(W.sum(1)) - (1 - 1 / graph.walk_length) * W, sources)
    density = density / np.average(density, axis=0, weights=W.sum(1))
    density += np.minimum(density.sum(axis=1, keepdims=True) / 2, MIN_DENSITY)
    expected = density / density.sum(axis=1, keepdims=True)
    assert graph.diffuse_labels(sources) == pytest.approx(expected, abs=0.005)


def test_walks_are_longer_on_a_curve_than_in_a_cloud():
    sources = make_sources(300, [0, 299], [0, 1])
    ends = sources.sum(axis=1)
    line = NodeGraph(build_graph(np.arange(300.0)[:, None]), ends)
    cloud = NodeGraph(build_graph(np.random.default_rng(0).normal(size=(300, 10))), ends)
    assert cloud.walk_length == WALK_LENGTHS[0] < line.walk_length
    nearest_end = line.diffuse_labels(sources).argmax(axis=1)
    assert nearest_end[:145].max() == 0
    assert nearest_end[155:].min() == 1


def test_only_nodes_with_a_path_to_a_label_are_reached():
    edges = sparse.csr_array(([1.0, 0.0, 1.0], ([1, 1, 2], [0, 2, 3])), shape=(5, 5))
    graph = NodeGraph(edges + edges.T, np.float32([1, 0, 0, 0, 1]))
    assert graph.is_reached.tolist() == [True, True, False, False, True]


def test_sharpening_corrects_noisy_probabilities():
    rng, codes = np.random.default_rng(0), np.arange(400) % 2
    edges = build_graph(rng.normal(size=(400, 4)) + 3 * codes[:, None])
    noisy = np.eye(2, dtype=np.float32)[codes ^ (rng.random(400) < 0.3)] * 0.4 + 0.3
    sources = make_sources(400, [0, 1], [0, 1])
    graph = NodeGraph(edges, sources.sum(axis=1))
    sharpened = graph.sharpen_clusters(noisy, sources, np.array([0.5, 0.5]))
    assert np.mean(sharpened.argmax(axis=1) == codes) > 0.98
