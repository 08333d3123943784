"""The fit's own cross-validation: its folds, and its predictions for the held-out labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from dsemiboost.data.labels import UNLABELED
from dsemiboost.ensemble.ensemble import Ensemble
from dsemiboost.ensemble.probabilities import predict_class_probabilities
from dsemiboost.evidence.blend import blend_views
from dsemiboost.evidence.nodes import FitLearner, Nodes
from dsemiboost.evidence.views import Evidence, Views
from dsemiboost.folds import split_folds
from dsemiboost.reliability.bias import LabelBias, estimate_label_bias
from dsemiboost.reliability.duplicates import group_duplicates
from dsemiboost.reliability.out_of_fold import OutOfFold
from dsemiboost.rows import normalize_rows, take_rows

N_FOLDS = 5
FOLD_DRAW_FRACTION = 0.1  # of the unlabeled nodes
MIN_FOLD_DRAW = 200
FOLD_MEMBER_WEIGHT = 0.75  # beside the evidence, which members with full draws follow more closely
CLOSENESS_STEPS = 11

# A fold's probabilities by a member, by the labels alone and by the evidence.
type FoldProbabilities = tuple[np.ndarray, np.ndarray, np.ndarray]


class LabelSplit(NamedTuple):
    """Folds of labeled nodes. `groups` and `bias.importance` are indexed by node."""

    folds: list[np.ndarray]
    groups: np.ndarray
    bias: LabelBias

    def select_nodes(self, kept: np.ndarray) -> LabelSplit:
        """Renumber for the ascending nodes `kept`, which include every labeled one."""
        bias = self.bias._replace(importance=self.bias.importance[kept])
        return LabelSplit([kept.searchsorted(fold) for fold in self.folds], self.groups[kept], bias)


@dataclass(frozen=True)
class FoldPredictions:
    """What each fold's evidence, and one member fitted on it, predict for the fold's labels."""

    record: OutOfFold  # with the probabilities of the folds' members
    evidence: np.ndarray

    def estimate_ensemble(self, ensemble: Ensemble, disagreements: Sequence[float]) -> OutOfFold:
        """Estimate the out-of-fold probabilities of `ensemble`.

        A fold's member stands for the first round. As far as larger draws then lowered the
        members' `disagreements` with the evidence, the probabilities move toward the evidence. But
        they must not agree with it more than the members do, which a linear learner may not.
        """
        disagreement = min(disagreements, default=1)
        ratio = disagreement / (disagreements[0] or 1) if disagreements else 1
        for closeness in np.linspace(1 - FOLD_MEMBER_WEIGHT * ratio, 0, CLOSENESS_STEPS).tolist():
            members = (1 - closeness) * self.record.probabilities + closeness * self.evidence
            differs = members.argmax(axis=1) != self.evidence.argmax(axis=1)
            if differs.mean() + np.sqrt(disagreement / len(differs)) >= disagreement:
                break
        return self._apply_corrections(members, ensemble, bool(disagreements))

    def estimate_members(self, ensemble: Ensemble, has_rounds: bool) -> OutOfFold:
        """Estimate them from the members alone: less accurate, but as confident as `ensemble`."""
        return self._apply_corrections(self.record.probabilities, ensemble, has_rounds)

    def _apply_corrections(
        self, members: np.ndarray, ensemble: Ensemble, has_rounds: bool
    ) -> OutOfFold:
        if not has_rounds:  # the ensemble is the baseline
            return replace(self.record, probabilities=self.record.labels_only)
        if ensemble.class_factors is not None:
            members = normalize_rows(members * ensemble.class_factors)
        weight = ensemble.baseline_weight
        return replace(
            self.record, probabilities=(1 - weight) * members + weight * self.record.labels_only
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the stored form."""
        return self.record.to_arrays() | {"evidence": self.evidence}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Read the stored form."""
        return cls(OutOfFold.from_arrays(arrays), arrays["evidence"])


def split_labels(nodes: Nodes, user_groups: np.ndarray | None, seed: int) -> LabelSplit:
    """Split the labels so that duplicates and groups share a fold, and test them for bias."""
    labeled = np.flatnonzero(nodes.codes >= 0)
    groups = labeled if user_groups is None else user_groups[labeled]
    bias = LabelBias(np.ones(len(labeled), np.float32), 0.0)
    if nodes.points is not None:
        points = nodes.points[labeled], nodes.points[nodes.codes == UNLABELED]
        rows = take_rows(nodes.X, labeled), take_rows(nodes.X, nodes.codes == UNLABELED)
        groups = group_duplicates(*points, groups, rows)
        bias = estimate_label_bias(*points, groups)
    folds = split_folds(nodes.codes[labeled], N_FOLDS, np.random.default_rng(seed), groups)
    positions = np.cumsum(nodes.codes >= 0) - 1
    bias = bias._replace(importance=bias.importance[positions])
    return LabelSplit([labeled[fold] for fold in folds], groups[positions], bias)


def predict_fold(
    fold: np.ndarray, views: Views, nodes: Nodes, evidence: Evidence, fit: FitLearner, seed: int
) -> FoldProbabilities | None:
    """Fit a member on a small draw from the `views` that have not seen the labels `fold`.

    Return None if the learner cannot be fitted without those labels.
    """
    if views.learner is None:
        return None
    candidates = np.flatnonzero((nodes.codes == UNLABELED) & evidence.is_reached)
    n_drawn = max(int(FOLD_DRAW_FRACTION * len(candidates)), MIN_FOLD_DRAW)
    drawn = np.random.default_rng([seed, fold[0]]).permutation(candidates)[:n_drawn]
    blend = blend_views(views.predict_nodes(nodes, np.r_[fold, drawn]), evidence.weights)
    blend = normalize_rows(blend * evidence.class_factors)

    training = np.setdiff1d(np.flatnonzero(nodes.codes >= 0), fold)
    codes = np.r_[nodes.codes[training], blend[len(fold) :].argmax(axis=1)]
    member = nodes.fit_learner(fit, np.r_[training, drawn], codes)
    by_member, by_learner = (
        predict_class_probabilities(model, take_rows(nodes.X, fold), nodes.n_classes)
        for model in (views.learner if member is None else member, views.learner)
    )
    return by_member.astype(np.float32), by_learner.astype(np.float32), blend[: len(fold)]


def merge_folds(
    parts: list[FoldProbabilities | None], nodes: Nodes, node_rows: np.ndarray, split: LabelSplit
) -> FoldPredictions | None:
    """Join the results of `predict_fold`. Return None if there are none, or one is None."""
    if not parts or None in parts:
        return None
    members, labels_only, evidence = map(np.concatenate, zip(*parts, strict=True))
    held_out = np.concatenate(split.folds)
    record = OutOfFold(
        rows=node_rows[held_out],
        codes=nodes.codes[held_out],
        folds=np.repeat(np.arange(len(parts), dtype=np.int8), list(map(len, split.folds))),
        groups=split.groups[held_out],
        weights=np.ones(len(held_out)) if nodes.weights is None else nodes.weights[held_out],
        probabilities=members,
        labels_only=labels_only,
        importance=split.bias.importance[held_out],
        uncovered=split.bias.uncovered,
    )
    return FoldPredictions(record, evidence)
