"""The views of the labels and their blend, fitted on the nodes of the contracted S.

The first stage fits four views to the labels. The second refits one of them to their blend, and
adds two. Every view is also fitted without each fold of the labels, which then decide the weights.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dsemiboost.ensemble.learner import wrap_learner_errors
from dsemiboost.ensemble.probabilities import predict_class_probabilities
from dsemiboost.evidence import mixtures
from dsemiboost.evidence.blend import (
    HeldOut,
    Weights,
    blend_views,
    estimate_trust,
    fit_weights,
    shrink_weights,
    to_log_view,
)
from dsemiboost.evidence.class_fractions import estimate_class_fractions, fit_class_factors
from dsemiboost.evidence.coverage import find_uncovered_nodes
from dsemiboost.evidence.nodes import FitLearner, Nodes
from dsemiboost.evidence.propagation import NodeGraph, square_probabilities
from dsemiboost.rows import Rows, normalize_rows, take_rows

# The prior means of the views' weights.
FIRST_PRIOR = {"learner": 0.15, "graph": 1.5, "tied": 0.1, "spherical": 0.1}
SECOND_PRIOR = {
    "learner": 0.1,
    "graph": 0.8,
    "tied": 0.2,
    "spherical": 0.05,
    "clusters": 1.0,
    "full": 0.2,
}
SHARPNESS = 3  # L is the blend to this power
FEW_LABELS = 10
CLUSTERED_WALK = 100  # walks need this length to cover a graph only if it has bottlenecks
CLAIM_PROBABILITY, MIN_CLAIMED_FRACTION = 0.8, 0.4
NO_FOLD = np.empty(0, int)  # holds out no label


@dataclass(frozen=True)
class Views:
    """The views that were fitted on one set of labels."""

    learner: Any  # None if it cannot be fitted on so few rows
    mixtures: dict[str, mixtures.Mixture]
    by_node: dict[str, np.ndarray]  # the log views that exist only on the graph

    def predict_rows(
        self, points: np.ndarray | None, X: Rows, names: Iterable[str]
    ) -> dict[str, np.ndarray]:
        """Compute those log views among `names` that apply to any row."""
        n_classes, views = self.by_node["graph"].shape[1], {}
        for name in names:
            if name == "learner" and self.learner is None:
                views[name] = np.zeros((X.shape[0], n_classes), np.float32)
            elif name == "learner":
                with wrap_learner_errors(self.learner):
                    probabilities = predict_class_probabilities(self.learner, X, n_classes)
                views[name] = to_log_view(probabilities)
            elif name in self.mixtures and points is not None:
                views[name] = to_log_view(self.mixtures[name].predict_proba(points))
        return views

    def predict_nodes(
        self, nodes: Nodes, indices: np.ndarray | slice = slice(None)
    ) -> dict[str, np.ndarray]:
        """Compute every log view of the nodes `indices`."""
        points = None if nodes.points is None else nodes.points[indices]
        views = self.predict_rows(points, take_rows(nodes.X, indices), ["learner", *self.mixtures])
        return views | {name: view[indices] for name, view in self.by_node.items()}


@dataclass(frozen=True)
class Evidence:
    """The blend of the views, in a form that extends from the nodes to every row."""

    views: Views
    weights: Weights
    trust: float
    feedback: float  # the weight of the members' probabilities in L
    class_factors: np.ndarray
    is_reached: np.ndarray  # whether a node has a path to a label, and is not uncovered

    @property
    def graph_weight(self) -> float:
        return sum(self.weights[name] for name in self.views.by_node)

    def blend_row_views(self, points: np.ndarray | None, X: Rows) -> np.ndarray:
        """Blend the views that do not depend on the graph."""
        names = [name for name, weight in self.weights.items() if weight]
        factors = np.broadcast_to(self.class_factors, (X.shape[0], len(self.class_factors)))
        views = self.views.predict_rows(points, X, names)
        return blend_views(views, self.weights) * factors if views else factors.copy()

    def blend_graph_views(self) -> np.ndarray:
        """Blend the other views, to a total weight of one. Unreached nodes get zeros."""
        weights = {name: weight / (self.graph_weight or 1) for name, weight in self.weights.items()}
        return blend_views(self.views.by_node, weights) * self.is_reached[:, None]

    def collect_facts(self) -> dict[str, Any]:
        """Return the entries of `diagnostics_["evidence"]`."""
        return {
            "nodes": len(self.is_reached),
            "weights": self.weights,
            "trust": self.trust,
            "feedback": self.feedback,
        }


def fit_first_stage(
    fold: np.ndarray, nodes: Nodes, graph: NodeGraph, fit: FitLearner, baseline: Any
) -> Views:
    """Fit the first views without the labels `fold`. If it is empty, `baseline` is the learner."""
    if len(fold):
        training = np.setdiff1d(np.flatnonzero(nodes.codes >= 0), fold)
        learner = nodes.fit_learner(fit, training, nodes.codes[training])
    else:
        learner = nodes.check_learner(baseline)
    sources = nodes.make_sources(fold)
    fitted: dict[str, mixtures.Mixture] = {}
    if nodes.points is not None:
        fitted["tied"] = mixtures.fit_tied_mixture(nodes.points, sources)
        fitted["spherical"] = mixtures.fit_spherical_mixture(nodes.points, sources)
    return Views(learner, fitted, {"graph": to_log_view(graph.diffuse_labels(sources))})


def fit_first_weights(views: list[Views], nodes: Nodes, folds: list[np.ndarray]) -> Weights:
    """Weight the first stage's views. The arguments are as for `fit_evidence`."""
    return fit_weights(_collect_held_out(nodes, folds, views), _adapt_prior(FIRST_PRIOR, folds))


def fit_second_stage(
    fold: np.ndarray,
    first: Views,
    nodes: Nodes,
    graph: NodeGraph,
    weights: Weights,
    class_prior: np.ndarray | None,
) -> Views:
    """Refit the views `first` to their blend by `weights`, again without the labels `fold`."""
    sources, blend = nodes.make_sources(fold), blend_views(first.predict_nodes(nodes), weights)
    blend *= graph.is_reached[:, None]
    fractions = _estimate_fractions(nodes, blend) if class_prior is None else class_prior
    clusters = to_log_view(graph.sharpen_clusters(blend, sources, fractions))
    fitted = dict(first.mixtures)
    if nodes.points is not None:
        membership = square_probabilities(blend, sources, fractions)
        fitted["tied"] = mixtures.refit_tied_mixture(nodes.points, sources, membership)
        fitted["full"] = mixtures.fit_full_mixture(nodes.points, sources, membership)
    return Views(first.learner, fitted, first.by_node | {"clusters": clusters})


def fit_evidence(
    views: list[Views],
    nodes: Nodes,
    graph: NodeGraph,
    folds: list[np.ndarray],
    class_prior: np.ndarray | None,
    max_trust: float,
) -> Evidence:
    """Blend the views of all labels, with weights that are fitted on the held-out ones.

    Parameters
    ----------
    views : list of Views
        The second stage without each of `folds`, and then with all labels.
    nodes : Nodes
    graph : NodeGraph
    folds : list of ndarray
        Disjoint sets of labeled nodes.
    class_prior : ndarray of shape (n_classes,) or None
        The class fractions among the unlabeled rows. By default they are estimated.
    max_trust : float
        A factor on the trust.
    """
    held_out = _collect_held_out(nodes, folds, views)
    fitted = fit_weights(held_out, _adapt_prior(SECOND_PRIOR, folds))
    trust = max_trust * estimate_trust(held_out, fitted)
    if _has_unclaimed_clusters(nodes, graph, views[-1]):
        trust = 0.0

    weights = shrink_weights(fitted, trust)
    blend = blend_views(views[-1].predict_nodes(nodes), weights)
    fractions = blend.mean(axis=0) if class_prior is None else class_prior
    # Labels at a merged point outnumber its one unlabeled node, so they are not tested.
    tested = [fold[~np.isin(fold, nodes.frequent)] for fold in folds]
    is_uncovered = find_uncovered_nodes(nodes.graph, _balance_labels(nodes, fractions), tested)
    is_reached = graph.is_reached & ~is_uncovered
    if class_prior is None:
        squared = normalize_rows(blend[is_reached] ** 2)
        factors = fit_class_factors(squared, _estimate_fractions(nodes, blend[is_reached]), 10)
        factors **= trust**2 / 2
    else:
        unlabeled = sharpen_blend(blend[is_reached & (nodes.codes < 0)]).astype(np.float64)
        factors = fit_class_factors(unlabeled, class_prior, 100) ** (1 / SHARPNESS)
    feedback = _compute_feedback(nodes, fitted, trust)
    return Evidence(views[-1], weights, trust, feedback, factors.astype(np.float32), is_reached)


def combine_blends(by_row: np.ndarray, by_graph: np.ndarray, graph_weight: float) -> np.ndarray:
    """Compute L from the two partial blends of `Evidence`. It is zero where `by_graph` is."""
    by_graph = np.power(by_graph, graph_weight, out=np.zeros_like(by_graph), where=by_graph > 0)
    return sharpen_blend(normalize_rows(by_row * by_graph))


def sharpen_blend(probabilities: np.ndarray) -> np.ndarray:
    """Raise the odds to `SHARPNESS`. A row of zeros stays zero."""
    return normalize_rows(probabilities**SHARPNESS).astype(np.float32, copy=False)


def _adapt_prior(prior: Weights, folds: list[np.ndarray]) -> Weights:
    """With one label for each class nothing is held out, and only the graph's views are useful."""
    if folds:
        return prior
    return {name: weight * (name in ("graph", "clusters")) for name, weight in prior.items()}


def _has_unclaimed_clusters(nodes: Nodes, graph: NodeGraph, views: Views) -> bool:
    """Return whether a few labels leave most of a clustered graph to no class in particular.

    They cannot reveal that the graph's guess for those clusters is arbitrary.
    """
    if np.count_nonzero(nodes.codes >= 0) >= FEW_LABELS or graph.walk_length < CLUSTERED_WALK:
        return False
    is_claimed = views.by_node["graph"].max(axis=1) > to_log_view(np.array(CLAIM_PROBABILITY))
    return bool(is_claimed[graph.is_reached].mean() < MIN_CLAIMED_FRACTION)


def _compute_feedback(nodes: Nodes, fitted: Weights, trust: float) -> float:
    """Weight the members as the held-out labels weighted the learner.

    If the points hold all the learner's columns, a member knows nothing that the views do not.
    """
    if nodes.points is not None and nodes.points.shape == nodes.X.shape:
        return 0.0
    odds = 2 * trust**2 * fitted["learner"]
    return odds / (1 + odds)


def _balance_labels(nodes: Nodes, fractions: np.ndarray) -> np.ndarray:
    """Return weights that give the labels the class `fractions`, and zero for unlabeled nodes."""
    by_class = np.maximum(fractions, 1e-6) / np.bincount(nodes.codes[nodes.codes >= 0])
    return np.where(nodes.codes >= 0, by_class[nodes.codes.clip(0)], 0).astype(np.float32)


def _estimate_fractions(nodes: Nodes, blend: np.ndarray) -> np.ndarray:
    # The blend is squared, since the floor of its views overstates the rare classes.
    totals = normalize_rows(blend**2).sum(axis=0, dtype=np.float64)
    label_counts = np.bincount(nodes.codes.clip(0), nodes.get_label_weights())
    return estimate_class_fractions(label_counts, totals / totals.sum())


def _collect_held_out(nodes: Nodes, folds: list[np.ndarray], views: list[Views]) -> HeldOut:
    parts = [
        fold_views.predict_nodes(nodes, fold)
        for fold, fold_views in zip(folds, views[:-1], strict=True)
    ]
    rows, empty = np.concatenate([NO_FOLD, *folds]), np.empty((0, nodes.n_classes), np.float32)
    names = ["learner", *views[0].mixtures, *views[0].by_node]
    stacked = {name: np.vstack([empty, *(part[name] for part in parts)]) for name in names}
    return HeldOut(stacked, nodes.codes[rows], nodes.get_label_weights()[rows])
