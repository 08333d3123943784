"""The task graph that fits the evidence on the nodes. Each stage has a task for each fold."""

from contextlib import nullcontext
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from dask.delayed import Delayed
from dask.utils import SerializableLock

from dsemiboost.ensemble.learner import Learner
from dsemiboost.evidence import views
from dsemiboost.evidence.baseline import Baseline
from dsemiboost.evidence.copies import expand_evidence, merge_copies
from dsemiboost.evidence.cross_validation import LabelSplit, merge_folds, predict_fold, split_labels
from dsemiboost.evidence.nodes import Nodes
from dsemiboost.evidence.propagation import NodeGraph, link_duplicates
from dsemiboost.execution.tasks import create_task, map_tasks, unpack_task
from dsemiboost.rows import Rows

FOLD_MEMBER_TREES = 16  # these members only estimate the model, and are not kept


def fit_stages(
    nodes: Delayed,
    node_rows: Delayed,
    groups: Delayed | None,
    baseline: Baseline,
    n_labeled: int,
    class_prior: np.ndarray | None,
) -> tuple[Delayed, Delayed]:
    """Return the lazy `Evidence`, and the lazy result of `merge_folds`.

    Parameters
    ----------
    nodes : Delayed
        The `Nodes`.
    node_rows, groups : Delayed
        Each node's index into X, and its id among the user's groups if there are any.
    baseline : Baseline
    n_labeled : int
        The labels of the whole table.
    class_prior : ndarray of shape (n_classes,) or None
    """
    session, seed = baseline.table.session, baseline.learner.seed
    prepared = create_task("prepare", _prepare_nodes, nodes, node_rows, groups, seed, n_labeled)
    parts = session.persist(*unpack_task("prepare", prepared, 6), phase="Evidence")
    nodes, graph, node_rows, split, merged_indices, max_trust = parts
    [folds] = session.compute([create_task("list-folds", attrgetter("folds"), split)])
    splits = [*folds, views.NO_FOLD]
    session.distribute_maps(len(folds), len(splits))

    lock = SerializableLock()
    fit, fit_member = (
        session.broadcast_value("learner", partial(_fit_with_lock, learner, lock))
        for learner in (baseline.learner, baseline.learner.limit_trees(FOLD_MEMBER_TREES))
    )
    member = session.broadcast_value("baseline", baseline.member)
    shared: dict[str, Any] = {"nodes": nodes, "graph": graph}
    first = map_tasks(
        "first-stage", views.fit_first_stage, splits, fit=fit, baseline=member, **shared
    )
    weights = create_task("first-weights", views.fit_first_weights, first, nodes, folds)
    shared["class_prior"] = class_prior
    second = map_tasks(
        "second-stage", views.fit_second_stage, splits, first, weights=weights, **shared
    )
    evidence = create_task(
        "blend", views.fit_evidence, second, folds=folds, max_trust=max_trust, **shared
    )

    options = {"nodes": nodes, "evidence": evidence, "fit": fit_member, "seed": seed}
    predictions = map_tasks("predict-fold", predict_fold, folds, second[:-1], **options)
    return (
        create_task("expand-copies", expand_evidence, evidence, merged_indices),
        create_task("merge-folds", merge_folds, predictions, nodes, node_rows, split),
    )


def _prepare_nodes(
    nodes: Nodes, node_rows: np.ndarray, groups: np.ndarray | None, seed: int, n_labeled: int
) -> tuple[Nodes, NodeGraph, np.ndarray, LabelSplit, np.ndarray, float]:
    """Split the labels, and merge and link the copies among the nodes."""
    split = split_labels(nodes, groups, seed)
    # Held-out labels say nothing about rows unlike any label. And only the baseline has seen the
    # labels that are not nodes.
    max_trust = max(1 - 2 * split.bias.uncovered, 0) * int((nodes.codes >= 0).sum()) / n_labeled
    nodes, kept, merged_indices = merge_copies(nodes)
    if nodes.points is not None:
        nodes = nodes._replace(graph=link_duplicates(nodes.graph, nodes.points))
    graph = NodeGraph(nodes.graph, nodes.get_label_weights())
    return nodes, graph, node_rows[kept], split.select_nodes(kept), merged_indices, max_trust


def _fit_with_lock(learner: Learner, lock: SerializableLock, X: Rows, *labels: Any) -> Any:
    """Fit one fold at a time in each process, unless the learner is thread-safe."""
    with nullcontext() if learner.is_thread_safe(X.shape[0]) else lock:
        return learner.fit(X, *labels)
