import numpy as np
from scipy import sparse
from sklearn.datasets import make_blobs

from dsemiboost.evidence import copies
from dsemiboost.evidence.nodes import Nodes
from tests.problems import make_classifier


def test_unlabeled_copies_become_one_node_with_their_summed_edges(monkeypatch):
    monkeypatch.setattr(copies, "MIN_COPIES", 2)
    points, codes = np.float32([[5], [7], [5], [5], [9]]), np.array([-1, -1, 0, -1, 1])
    graph = sparse.csr_array(1 - np.eye(5))
    merged, kept, targets = copies.merge_copies(Nodes(graph, points, points, codes, None))
    assert (kept.tolist(), targets.tolist()) == ([0, 1, 2, 4], [0, 1, 2, 0, 3])
    assert merged.graph.toarray()[:2].tolist() == [[0, 2, 2, 2], [2, 0, 1, 1]]
    assert merged.codes.tolist() == [-1, -1, 0, 1]


def test_frequent_rows_leave_no_row_without_evidence():
    X, truth = make_blobs(2_000, 5, centers=3, cluster_std=5, random_state=0)
    rng = np.random.default_rng(0)
    rows = np.where(rng.random(2_000) < 0.6, rng.integers(5, size=2_000), np.arange(2_000))
    y = np.where(np.arange(2_000) < 150, truth[rows], -1)
    assert make_classifier(n_rounds=1).fit(X[rows], y).diagnostics_["unreached"] == 0
