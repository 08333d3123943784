"""Merging the nodes that are copies of one frequent row.

Unmerged, they hold the random walks that enter them, and they dominate the mixtures.
"""

from dataclasses import replace

import numpy as np

from dsemiboost.data.labels import UNLABELED
from dsemiboost.evidence.contraction import contract_block
from dsemiboost.evidence.nodes import Nodes
from dsemiboost.evidence.views import Evidence
from dsemiboost.rows import take_rows, view_rows

MIN_COPIES = 20  # unlabeled nodes with one point; fewer are left as they are


def merge_copies(nodes: Nodes) -> tuple[Nodes, np.ndarray, np.ndarray]:
    """Replace the unlabeled nodes that share a frequent point by the first of them.

    Returns
    -------
    merged : Nodes
    kept : ndarray
        The index into `nodes` of each merged node.
    targets : ndarray
        The index into `merged` of each node.
    """
    targets, is_unlabeled = np.arange(len(nodes.codes)), nodes.codes == UNLABELED
    if nodes.points is None:
        return nodes, targets, targets
    point_ids = np.unique_inverse(view_rows(nodes.points)).inverse_indices
    is_frequent = np.bincount(point_ids, is_unlabeled)[point_ids] >= MIN_COPIES
    if not len(copies := np.flatnonzero(is_frequent & is_unlabeled)):
        return nodes, targets, targets
    unique = np.unique_all(point_ids[copies])
    targets[copies] = copies[unique.indices[unique.inverse_indices]]
    kept, targets = np.unique(targets, return_inverse=True)
    graph = contract_block(nodes.graph, targets, len(kept))
    weights = None if nodes.weights is None else nodes.weights[kept]
    values = nodes.points[kept], take_rows(nodes.X, kept), nodes.codes[kept], weights
    return Nodes(graph, *values, np.flatnonzero(is_frequent[kept]).tolist()), kept, targets


def expand_evidence(evidence: Evidence, targets: np.ndarray) -> Evidence:
    """Give each node the evidence of the node that `merge_copies` merged it into."""
    by_node = {name: view[targets] for name, view in evidence.views.by_node.items()}
    views = replace(evidence.views, by_node=by_node)
    return replace(evidence, views=views, is_reached=evidence.is_reached[targets])
