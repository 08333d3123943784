"""L: how strongly the labels favor each class in each row, in the order of S."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from scipy import sparse

from dsemiboost.data.labels import Labels
from dsemiboost.data.sizes import BLOCK_SCORES, SAMPLE_VALUES
from dsemiboost.data.table import BlockTable, gather_rows
from dsemiboost.data.targets import Targets
from dsemiboost.evidence.baseline import Baseline
from dsemiboost.evidence.contraction import UNASSIGNED, assign_rows, contract_matrix
from dsemiboost.evidence.cross_validation import FoldPredictions
from dsemiboost.evidence.feedback import Feedback
from dsemiboost.evidence.nodes import Nodes
from dsemiboost.evidence.stages import fit_stages
from dsemiboost.evidence.views import Evidence, combine_blends
from dsemiboost.execution.tasks import create_task, make_meta, map_blocks, map_tasks, reduce_tree
from dsemiboost.rows import Rows, normalize_rows, take_rows
from dsemiboost.similarity.base import SimilarityMatrix
from dsemiboost.similarity.sparsify import sparsify_matrix

MAX_NODES = 10_000  # of each kind: labeled and unlabeled
SMOOTHING_STEPS = 4
MIN_GRAPH_WEIGHT = 0.2  # below this, smoothing has a negligible effect


class LabelEvidence(NamedTuple):
    L: da.Array
    facts: dict[str, Any]  # the entries of `diagnostics_["evidence"]`
    fold_predictions: FoldPredictions | None

    @property
    def trust(self) -> float:
        """How far held-out labels favor L over the baseline, from 0 to 1. The paper's L has 0."""
        return self.facts.get("trust", 0.0)

    @property
    def feedback(self) -> Feedback | None:
        """The update of L by each round's member, if held-out labels favor one."""
        return Feedback.from_weight(self.facts.get("feedback", 0))


def sum_label_similarities(S: SimilarityMatrix, targets: Targets) -> LabelEvidence:
    """Compute the paper's L: each row's total similarity to the labeled rows of each class."""
    inputs = [targets.codes] if targets.weights is None else [targets.codes, targets.weights]
    meta = make_meta(np.float32, targets.n_classes)
    one_hot = map_blocks("one-hot", _encode_one_hot, *inputs, meta=meta, n_classes=meta.shape[1])
    [sources] = S.session.persist(S.sort_rows(one_hot))
    return LabelEvidence(S.multiply_blocks(sources), {}, None)


def propagate_labels(
    S: SimilarityMatrix,
    points: da.Array | None,
    baseline: Baseline,
    targets: Targets,
    class_prior: np.ndarray | None,
) -> LabelEvidence:
    """Compute the default's L.

    S is contracted, the views are fitted on its nodes, and their blend is extended to every row.
    A precomputed S has no `points`.
    """
    session, table, graph = S.session, baseline.table, sparsify_matrix(S)
    [masks] = session.persist(_select_nodes(table, targets))
    row_indices = map_tasks("node-rows", _list_selected_rows, masks, table.spans)
    [node_rows] = session.persist(reduce_tree("node-rows", np.concatenate, row_indices))
    assignment, is_contracted = assign_rows(graph, node_rows)

    nodes = create_task(
        "nodes",
        _make_nodes,
        contract_matrix(graph, assignment, node_rows),
        None if points is None else gather_rows(points, masks),
        gather_rows(table.blocks, masks),
        targets.gather_labels(masks),
    )
    groups = None if targets.groups is None else gather_rows(targets.groups, masks)
    evidence, folds = fit_stages(nodes, node_rows, groups, baseline, targets.n_labeled, class_prior)
    summary = create_task("describe-evidence", _describe_evidence, evidence)
    evidence, results = session.persist(evidence, [summary, folds], phase="Evidence")
    (facts, graph_weight), fold_predictions = session.compute(results)

    meta = make_meta(np.float32, targets.n_classes)
    by_node = create_task("graph-views", Evidence.blend_graph_views, evidence)
    by_graph = map_blocks("expand-nodes", _expand_nodes, assignment, meta=meta, by_node=by_node)
    # A node's rows all start alike. Smoothing over S resolves the boundaries between them.
    if is_contracted and graph_weight >= MIN_GRAPH_WEIGHT:
        for _ in range(SMOOTHING_STEPS):
            by_graph = map_blocks("smooth", normalize_rows, graph.multiply_blocks(by_graph))
        [by_graph] = session.persist(by_graph, phase="Evidence")

    point_blocks: Iterable[Any] = [None] * len(table.spans) if points is None else points
    inputs = table.blocks, point_blocks
    by_row = map_blocks("row-views", _blend_row_views, *inputs, meta=meta, evidence=evidence)
    blends = S.sort_rows(by_row), by_graph
    L = map_blocks("label-evidence", combine_blends, *blends, graph_weight=graph_weight)
    return LabelEvidence(L, facts, fold_predictions)


def _encode_one_hot(
    codes: np.ndarray, weights: np.ndarray | None = None, *, n_classes: int
) -> np.ndarray:
    one_hot = (codes[:, None] == np.arange(n_classes)).astype(np.float32)
    if weights is not None:
        one_hot *= weights[:, None]
    return one_hot


def _select_nodes(table: BlockTable, targets: Targets) -> da.Array:
    """Mask a sample of the labeled rows and one of the unlabeled rows. Small tables stay whole."""
    max_nodes = min(SAMPLE_VALUES // table.n_features, 2 * BLOCK_SCORES // targets.n_classes) // 2
    return targets.select_sample(min(MAX_NODES, max_nodes))


def _list_selected_rows(mask: np.ndarray, span: slice) -> np.ndarray:
    return span.start + np.flatnonzero(mask)


def _make_nodes(
    graph: sparse.csr_array, points: np.ndarray | None, X: Rows, labels: Labels
) -> Nodes:
    return Nodes(graph, points, X, labels.codes, labels.weights)


def _describe_evidence(evidence: Evidence) -> tuple[dict[str, Any], float]:
    return evidence.collect_facts(), evidence.graph_weight


def _expand_nodes(assignment: np.ndarray, by_node: np.ndarray) -> np.ndarray:
    by_row = take_rows(by_node, assignment)
    by_row[assignment == UNASSIGNED] = 0
    return by_row


def _blend_row_views(X: Rows, points: np.ndarray | None, evidence: Evidence) -> np.ndarray:
    return evidence.blend_row_views(points, X)
