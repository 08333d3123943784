"""The driver loop. It holds learners and scalars, and no per-row data."""

import time
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

from dsemiboost.boosting.draws import DrawSchedule
from dsemiboost.boosting.objective import compute_alpha, compute_error
from dsemiboost.boosting.rounds import BoostingState, MemberPredictions
from dsemiboost.boosting.settings import MethodConfig
from dsemiboost.evidence.baseline import Baseline


class Round(NamedTuple):
    member: Any
    alpha: float
    error: float
    objective: float  # F as the round began
    pseudo_label_counts: list[int]
    n_drawn: int
    seconds: float
    disagreement: float  # the fraction of unlabeled rows where the member departs from the first L


def run_rounds(
    state: BoostingState,
    baseline: Baseline,
    method: MethodConfig,
    schedule: DrawSchedule,
    finished: list[Round],
) -> Iterator[Round]:
    """Replay the `finished` rounds, then yield new ones until one would have α ≤ 0.

    The methods of `state` only build task graphs. `persist` and `compute` run them, and wait.
    """
    session = state.session
    for past in finished:
        predictions = session.persist(*state.predict_rows(past.member), phase="Resuming")
        state.add_member(MemberPredictions(*predictions), past.alpha)

    learner = session.broadcast_value("learner", baseline.learner)
    disagreements = [past.disagreement for past in finished]
    for number in count(len(finished) + 1):
        started, draw_size = time.perf_counter(), schedule.get_size(disagreements)
        random_key = (baseline.learner.seed, number) if method.draw == "weighted" else None

        # First graph: the product with S, the draw, and the fit on one worker.
        PQ = state.compute_pq()
        draw, statistics = state.draw_rows(PQ, draw_size, random_key)
        fit_task = state.fit_member(learner, baseline.labeled, draw, number)
        PQ, results = session.persist(PQ, [fit_task, statistics])
        member, (objective, counts) = session.compute(results)

        # Second graph: the member's predictions, and the sums that give its weight.
        pending = state.predict_rows(member)
        *predictions, totals = session.persist(*pending, state.evaluate_member(PQ, pending))
        p, q, n_disagreements = session.compute([totals])[0].tolist()
        error = compute_error(p, q)
        alpha = method.learning_rate * compute_alpha(error)
        if alpha <= 0:
            return
        state.add_member(MemberPredictions(*predictions), alpha)
        del PQ  # the largest array of a fit

        n_drawn, seconds = min(draw_size, int(counts.sum())), time.perf_counter() - started
        disagreement = n_disagreements / state.targets.n_unlabeled
        disagreements.append(disagreement)
        yield Round(
            member, alpha, error, objective, counts.tolist(), n_drawn, seconds, disagreement
        )
