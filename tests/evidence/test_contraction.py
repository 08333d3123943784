import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.csgraph import dijkstra
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.neighbors import kneighbors_graph

from dsemiboost.evidence import contraction
from dsemiboost.execution.session import Session
from dsemiboost.rows import make_spans
from dsemiboost.similarity.precomputed import load_precomputed
from dsemiboost.similarity.sparsify import N_EDGES, sparsify_matrix


@pytest.fixture(scope="module")
def edges():
    """A weighted neighbor graph whose last 20 rows are a component of their own."""
    points = np.random.default_rng(0).uniform(size=(600, 2))
    points[-20:] += 10
    W = sparse.csr_array(kneighbors_graph(points, 6, mode="distance"), dtype=np.float32)
    W.data = np.exp(-10 * W.data)
    return W + W.T


@pytest.mark.parametrize("block_rows", [600, 170])
def test_contraction_equals_the_matrix_product(edges, block_rows):
    session, node_rows = Session(), np.arange(0, 580, 25)
    S = load_precomputed(session, edges, make_spans(600, block_rows))
    lazy_rows = session.broadcast_value("rows", node_rows)
    lazy, is_contracted = contraction.assign_rows(S, lazy_rows)
    assignment, graph = lazy.compute(), contraction.contract_matrix(S, lazy, lazy_rows).compute()

    assert is_contracted
    np.testing.assert_array_equal(assignment[node_rows], np.arange(len(node_rows)))
    np.testing.assert_array_equal(assignment == contraction.UNASSIGNED, np.arange(600) >= 580)
    A = assignment[:, None] == np.arange(len(node_rows))
    expected = A.T @ edges.toarray() @ A
    np.fill_diagonal(expected, 0)
    assert graph.toarray() == pytest.approx(expected, rel=1e-5)
    if block_rows == 600:
        hops = dijkstra(edges, indices=node_rows, unweighted=True)[:, :580]
        np.testing.assert_array_equal(hops[assignment[:580], np.arange(580)], hops.min(axis=0))


def test_row_joins_its_strongest_assigned_neighbor():
    block = sparse.csr_array(np.array([[0, 0.2, 0.5, 0.9]], np.float32))
    assert contraction.grow_nodes(block, np.array([-1, 7, 3, -1], np.int32), 1).tolist() == [3]


def test_pruning_keeps_the_strongest_edges():
    dense = sparse.random_array((50, 80), density=0.4, dtype=np.float32, rng=0).toarray()
    thresholds = np.sort(dense, axis=1)[:, -contraction.MAX_DEGREE, None]
    pruned = contraction.prune_edges(sparse.csr_array(dense))
    np.testing.assert_array_equal(pruned.toarray(), dense * (dense >= thresholds))


def test_dense_matrix_is_reduced_to_its_strongest_edges():
    dense = rbf_kernel(np.random.default_rng(0).normal(size=(900, 3))).astype(np.float32)
    S = sparsify_matrix(load_precomputed(Session(), dense, make_spans(900, 500)))
    kept = dense * (dense >= np.sort(dense, axis=1)[:, -N_EDGES, None])
    assert np.allclose(S.to_dask().compute().toarray(), (kept + kept.T) / 2, atol=1e-6)
