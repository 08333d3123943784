"""The steps of a round, as block maps and reductions over dask arrays."""

from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.delayed import Delayed

from dsemiboost.boosting import draws, objective
from dsemiboost.boosting.draws import Draw
from dsemiboost.data.labels import UNLABELED, Labels
from dsemiboost.data.table import BlockTable, gather_rows
from dsemiboost.data.targets import LabeledSample, Targets
from dsemiboost.ensemble.guarding import protect_input
from dsemiboost.ensemble.learner import Learner, wrap_learner_errors
from dsemiboost.ensemble.probabilities import predict_class_probabilities, predicts_argmax
from dsemiboost.evidence.feedback import Feedback, quantize_probabilities
from dsemiboost.execution.tasks import (
    create_task,
    make_meta,
    map_blocks,
    map_tasks,
    reduce_tree,
    unpack_task,
)
from dsemiboost.rows import Rows, stack_rows
from dsemiboost.similarity.base import RowTransform, SimilarityMatrix


class RoundStatistics(NamedTuple):
    """The totals over all rows as a round begins."""

    objective: float
    pseudo_label_counts: np.ndarray


class MemberPredictions(NamedTuple):
    codes: da.Array  # in the order of X
    votes: da.Array  # the table of votes with `codes` appended, in the order of S
    levels: list[da.Array]  # the quantized probabilities in the order of S, if they are fed back


class BoostingState:
    """H, held on the workers as the members' votes and weights.

    `votes` has a column for each member, after a first that is positive for the unlabeled rows
    that the rounds cover.

    Parameters
    ----------
    S : SimilarityMatrix
    L : dask array of shape (n_rows, n_classes)
        The label evidence, in the order of S.
    C : float
        The weight of agreement among unlabeled rows.
    table : BlockTable
        The learner's input.
    targets : Targets
    skip_unreached : bool
        Whether to exclude the unlabeled rows whose L is zero.
    feedback : Feedback, optional
        Updates L after each round.
    """

    def __init__(
        self,
        S: SimilarityMatrix,
        L: da.Array,
        C: float,
        table: BlockTable,
        targets: Targets,
        skip_unreached: bool,
        feedback: Feedback | None = None,
    ) -> None:
        self.session, self.S, self.L, self.C = S.session, S, L, C
        self.table, self.targets = table, targets
        self._first_L, self._feedback = L, feedback
        self.alphas: list[float] = []
        self.member_codes: list[da.Array] = []  # each member's predictions, in the order of X
        self._code_dtype = np.min_scalar_type(targets.n_classes)

        codes, meta = S.sort_rows(targets.codes), make_meta(self._code_dtype, 1)
        votes = map_blocks("start", _initialize_votes, codes, L, meta=meta, skip=skip_unreached)
        counts = map_tasks("count-unreached", _count_unreached, codes, L)
        total = reduce_tree("count-unreached", sum, counts)
        self.votes, self._n_unreached = self.session.persist(votes, total)

    def count_unreached_rows(self) -> int:
        """Count the unlabeled rows whose first L is zero."""
        return self.session.compute([self._n_unreached])[0]

    def compute_pq(self) -> da.Array:
        """Compute [P, Q] of every row, which takes the round's one product with S."""
        n_classes = self.targets.n_classes
        expand = partial(objective.compute_exponentials, alphas=[*self.alphas], n_classes=n_classes)
        S_ER = self.S.multiply_encoded(self.votes, expand, 2 * n_classes)
        return map_blocks("pq", _compute_pq, S_ER, self.L, self.votes, expand=expand, C=self.C)

    def draw_rows(
        self, PQ: da.Array, size: int, random_key: tuple[int, ...] | None
    ) -> tuple[Delayed, Delayed]:
        """Return the round's `Draw` and its `RoundStatistics`."""
        inputs = PQ, self.S.row_order
        candidates = map_tasks("select", _select_candidates, *inputs, size=size, key=random_key)
        merged = reduce_tree("draw", _merge_candidates, candidates, size=size)
        draw, statistics = unpack_task("draw", merged, 2)
        return draw, statistics

    def fit_member(
        self, learner: Delayed, labeled: LabeledSample, draw: Delayed, round_number: int
    ) -> Delayed:
        """Gather the drawn rows to one worker, and fit a member on them and the labeled rows."""
        spans, weights = self.table.spans, self.targets.weights
        indices = map_tasks("locate", draws.locate_drawn_rows, spans, draw=draw, inline=True)
        X = gather_rows(self.table.blocks, indices)
        drawn_weights = None if weights is None else gather_rows(weights, indices)
        return create_task(
            "fit", _fit_member, learner, *labeled, X, draw, drawn_weights, round_number
        )

    def predict_rows(self, member: Any) -> MemberPredictions:
        """Predict every row. Probabilities are computed only if they are fed back."""
        # Sent from the driver, so that the loss of a worker cannot force a second fit.
        shared, dtype = self.session.broadcast_value("member", member), self._code_dtype
        blocks, chunks, n_classes = self.table.blocks, self.table.blocks.chunks[0], self.L.shape[1]
        options: dict[str, Any] = {"dtype": dtype, "n_classes": n_classes if self._feedback else 0}
        # Without feedback, only the codes are taken from each output, in the same task.
        inline = not self._feedback
        outputs = map_tasks(
            "predict", _predict_block, blocks, member=shared, inline=inline, **options
        )
        codes, levels = (
            map_blocks("predict", itemgetter(index), outputs, meta=meta, chunks=chunks)
            for index, meta in enumerate([make_meta(dtype), make_meta(np.uint8, n_classes)])
        )
        inputs, meta = (self.votes, self.S.sort_rows(codes)), make_meta(dtype, len(self.alphas) + 2)
        votes = map_blocks("vote", objective.append_votes, *inputs, meta=meta)
        return MemberPredictions(codes, votes, [self.S.sort_rows(levels)] if self._feedback else [])

    def evaluate_member(self, PQ: da.Array, predictions: MemberPredictions) -> Delayed:
        """Reduce P and Q at a member's predictions to p and q, and count its disagreements.

        Those are the unlabeled rows where it departs from the first L.
        """
        totals = map_tasks("sum-pq", _evaluate_block, PQ, self._first_L, predictions.votes)
        return reduce_tree("sum-pq", sum, totals)

    def add_member(self, predictions: MemberPredictions, alpha: float) -> None:
        """Update H += α h, and feed the member back into L."""
        self.votes = predictions.votes
        self.alphas.append(alpha)
        self.member_codes.append(predictions.codes)
        if self._feedback:
            self.L = self._feedback.update_evidence(self._first_L, *predictions.levels)


def _is_reached(L: np.ndarray) -> np.ndarray:
    return np.einsum("ij->i", L) > objective.MIN_EVIDENCE


def _initialize_votes(codes: np.ndarray, L: np.ndarray, skip: bool) -> np.ndarray:
    is_covered = (codes == UNLABELED) & (_is_reached(L) if skip else True)
    return objective.initialize_votes(is_covered, L.shape[1])


def _count_unreached(codes: np.ndarray, L: np.ndarray) -> int:
    return int(((codes == UNLABELED) & ~_is_reached(L)).sum())


def _evaluate_block(PQ: np.ndarray, L: np.ndarray, votes: np.ndarray) -> np.ndarray:
    n_disagreements = np.count_nonzero((L.argmax(axis=1) != votes[:, -1]) & (votes[:, 0] > 0))
    return np.array([*objective.sum_pq(PQ, votes), n_disagreements])


def _compute_pq(
    S_ER: np.ndarray, L: np.ndarray, votes: np.ndarray, expand: RowTransform, C: float
) -> np.ndarray:
    return objective.compute_pq(L, expand(votes), S_ER, C)


def _select_candidates(
    PQ: np.ndarray, rows: np.ndarray, size: int, key: tuple[int, ...] | None
) -> tuple[Draw, RoundStatistics]:
    labels, confidence = objective.assign_pseudo_labels(PQ)
    counts = np.bincount(labels[confidence > 0], minlength=PQ.shape[1] // 2)
    statistics = RoundStatistics(objective.compute_objective(PQ), counts)
    return draws.select_candidates(rows, labels, confidence, size, key), statistics


def _merge_candidates(
    parts: list[tuple[Draw, RoundStatistics]], size: int
) -> tuple[Draw, RoundStatistics]:
    candidates, statistics = zip(*parts, strict=True)
    objectives, counts = zip(*statistics, strict=True)
    total = RoundStatistics(sum(objectives), np.sum(counts, axis=0))
    return draws.merge_candidates(candidates, size), total


def _fit_member(
    learner: Learner,
    labeled_X: Rows,
    labels: Labels,
    drawn_X: Rows,
    draw: Draw,
    drawn_weights: np.ndarray | None,
    round_number: int,
) -> Any:
    weights = None if drawn_weights is None else np.r_[labels.weights, drawn_weights]
    X, codes = stack_rows([labeled_X, drawn_X]), np.r_[labels.codes, draw.labels]
    return learner.fit(X, codes, weights, round_number)


def _predict_block(
    X: Rows, member: Any, dtype: np.dtype, n_classes: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the class codes, and the quantized probabilities of `n_classes` classes if any."""
    with wrap_learner_errors(member):
        probabilities = predict_class_probabilities(member, X, n_classes) if n_classes else None
        if probabilities is not None and predicts_argmax(member):
            codes = probabilities.argmax(axis=1)
        else:
            codes = np.ravel(member.predict(protect_input(X, member)))
    levels = None if probabilities is None else quantize_probabilities(probabilities)
    return codes.astype(dtype), levels
