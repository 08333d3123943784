"""One fit, phase by phase: load, baseline, S, L, the rounds, and the fitted model."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import dask.array as da
import numpy as np

from dsemiboost.boosting.calibration import calibrate_ensemble, shift_class_prior, weight_classes
from dsemiboost.boosting.checkpoint import open_checkpoint
from dsemiboost.boosting.history import History, collect_history
from dsemiboost.boosting.loop import Round, run_rounds
from dsemiboost.boosting.problem import Problem, load_problem, open_session
from dsemiboost.boosting.rounds import BoostingState
from dsemiboost.boosting.settings import FitSettings, MethodConfig, has_growing_capacity
from dsemiboost.boosting.transduction import compute_transduction, make_lazy_transduction
from dsemiboost.boosting.validation import ValidationScorer, read_labeled_rows, separate_validation
from dsemiboost.data.features import validate_table
from dsemiboost.data.source import open_sources
from dsemiboost.data.targets import Targets
from dsemiboost.ensemble.ensemble import Ensemble
from dsemiboost.ensemble.predictor import FittedModel, Predictor
from dsemiboost.errors import InputError
from dsemiboost.evidence.baseline import Baseline, compute_reference, fit_baseline
from dsemiboost.evidence.build import LabelEvidence, propagate_labels, sum_label_similarities
from dsemiboost.evidence.novelty import fit_novelty_scorer
from dsemiboost.execution.allocator import trim_memory
from dsemiboost.execution.session import Session
from dsemiboost.progress import Listener
from dsemiboost.reliability.out_of_fold import OutOfFold
from dsemiboost.similarity.base import SimilarityMatrix
from dsemiboost.similarity.build import build_similarity
from dsemiboost.similarity.precomputed import load_precomputed

MIN_GROWTH_TRUST = 0.5  # below this, a larger draw would only copy the baseline more closely


@dataclass(frozen=True)
class BoostingResult:
    ensemble: Ensemble
    history: History
    out_of_fold: OutOfFold | None = None
    member_codes: Sequence[da.Array] = ()  # each member's predictions, in the order of X
    facts: Mapping[str, Any] = field(default_factory=dict)  # entries of `diagnostics_`


def fit_model(
    settings: FitSettings,
    X: Any,
    y: Any,
    sample_weight: Any,
    groups: Any,
    matrix: Any,
    validation: tuple[Any, Any] | None,
    listener: Listener | None,
) -> FittedModel:
    """Run a fit. The arguments are those of `SemiBoostClassifier.fit`."""
    started = time.perf_counter()
    is_pair = isinstance(validation, tuple | list) and len(validation) == 2
    if not (validation is None or is_pair):
        raise InputError("validation must be one pair (X, y).")
    X = validate_table(X)
    sources = open_sources(X, y, sample_weight, groups)
    with open_session(settings, X, listener) as session:
        fitted = _fit_sources(session, settings, X, sources, matrix, validation)
    fitted.diagnostics["seconds"] = {**session.seconds, "Total": time.perf_counter() - started}
    return fitted


def _fit_sources(
    session: Session, settings: FitSettings, X: Any, sources: Any, matrix: Any, validation: Any
) -> FittedModel:
    """A frame of its own, so that its futures are released when it returns or raises."""
    problem = load_problem(session, settings, X, sources, matrix)
    blocks = None
    if validation:
        blocks = read_labeled_rows(session, problem.table.features, problem.coder, *validation)
        remaining, blocks = separate_validation(problem.table, problem.targets, blocks)
        problem = replace(problem, targets=remaining)
    targets = problem.targets
    class_weights = settings.get_class_weights(targets.classes, targets.class_counts)
    class_shares = settings.get_class_shares(targets.classes)
    baseline = fit_baseline(problem.table, targets, settings.estimator, settings.seed)
    if sources["X"].lengths is None:  # the partitions that were read are now freed
        trim_memory()
    features = baseline.table.features
    scorer = ValidationScorer(session, features, blocks) if blocks else None

    if targets.n_unlabeled:
        result = _boost_baseline(settings, problem, baseline, class_shares, scorer)
    else:
        ensemble = shift_class_prior(_wrap_baseline(baseline), class_shares, targets)
        result = BoostingResult(ensemble, History([], [], "no unlabeled rows"))
    ensemble, out_of_fold = weight_classes(result.ensemble, result.out_of_fold, class_weights)
    predictor = Predictor(features, ensemble, targets.classes)

    extras: dict[str, Any] = {"reference": compute_reference(problem.table, features)}
    if out_of_fold:
        extras["out_of_fold"] = out_of_fold.to_arrays()
    if settings.method.method == "auto" and matrix is None and targets.n_unlabeled:
        extras["novelty"] = fit_novelty_scorer(problem.points, targets).to_dict()
    if sources["X"].is_lazy:
        transduction = make_lazy_transduction(X, sources, problem, predictor)
    else:
        transduction = compute_transduction(baseline.table, targets, result.member_codes, predictor)
    history = result.history.to_frame(targets.classes)
    diagnostics = _make_diagnostics(problem, baseline, result)
    return FittedModel(predictor, history, diagnostics, transduction, extras)


def _boost_baseline(
    settings: FitSettings,
    problem: Problem,
    baseline: Baseline,
    class_shares: np.ndarray | None,
    scorer: ValidationScorer | None,
) -> BoostingResult:
    """Build S and L, take the rounds, and calibrate their ensemble."""
    method, targets, session = settings.method, problem.targets, problem.table.session
    S = _build_similarity(settings, problem)
    checkpoint = open_checkpoint(settings, S, baseline, targets)
    baseline = baseline.reseed_learner(checkpoint.load_or_save_seed(settings.seed), targets)
    compute_evidence = partial(_compute_evidence, method, problem, S, baseline, class_shares)
    evidence = checkpoint.load_or_compute_evidence(S, targets.n_classes, compute_evidence)
    problem.points.release_memory()

    state = BoostingState(
        S,
        evidence.L,
        _resolve_agreement_weight(method, S, targets),
        baseline.table,
        targets,
        # The paper's L reaches one hop, and leaves the rows beyond it to the rounds.
        skip_unreached=method.method != "paper",
        feedback=evidence.feedback,
    )
    grows = evidence.trust >= MIN_GROWTH_TRUST and has_growing_capacity(baseline.learner.estimator)
    schedule = method.make_draw_schedule(targets, baseline.table.n_features, grows)
    finished = checkpoint.load_rounds(method.n_rounds)
    # Lazy: each new round is fitted and saved when `collect_history` takes it.
    new_rounds = run_rounds(state, baseline, method, schedule, finished)
    rounds = chain(finished, checkpoint.save_rounds(new_rounds, len(finished) + 1))

    make_ensemble = partial(_make_ensemble, method, baseline, targets, evidence.trust)
    score = (lambda taken: scorer.compute_accuracy(make_ensemble(taken))) if scorer else None
    if evidence.facts.get("trust") == 0:
        history = History([], [], "the labels do not cover the unlabeled rows")
    else:
        history = collect_history(
            rounds, method.n_rounds, settings.patience, score, session.report_step
        )
    kept = history.kept_rounds
    ensemble, record = make_ensemble(kept), None
    if folds := evidence.fold_predictions:
        disagreements = [round_.disagreement for round_ in kept]
        ensemble, record = calibrate_ensemble(
            ensemble, folds, disagreements, class_shares, baseline.table, targets
        )
    facts = {
        "seed": baseline.learner.seed,
        "similarity": S.facts,
        "evidence": evidence.facts,
        "unreached": state.count_unreached_rows(),
        "rounds_resumed": len(finished),
        **checkpoint.facts,
    }
    return BoostingResult(ensemble, history, record, state.member_codes[: len(kept)], facts)


def _build_similarity(settings: FitSettings, problem: Problem) -> SimilarityMatrix:
    if problem.matrix is not None:
        return load_precomputed(problem.table.session, problem.matrix, problem.table.spans)
    return build_similarity(problem.points, settings.similarity, problem.plan.tiles, settings.store)


def _compute_evidence(
    method: MethodConfig,
    problem: Problem,
    S: SimilarityMatrix,
    baseline: Baseline,
    class_shares: np.ndarray | None,
) -> LabelEvidence:
    if method.method == "paper":
        return sum_label_similarities(S, problem.targets)
    points = problem.points.array if problem.matrix is None else None
    return propagate_labels(S, points, baseline, problem.targets, class_shares)


def _resolve_agreement_weight(method: MethodConfig, S: SimilarityMatrix, targets: Targets) -> float:
    """Return C, the weight of agreement among unlabeled rows relative to the evidence."""
    C = targets.n_labeled / targets.n_unlabeled if method.C is None else method.C
    # Each row of the default's L sums to one, so S is put on the same scale.
    return C if method.method == "paper" else C / (S.compute_mean_degree() or 1)


def _make_ensemble(
    method: MethodConfig,
    baseline: Baseline,
    targets: Targets,
    trust: float,
    rounds: Sequence[Round],
) -> Ensemble:
    if not rounds:
        return _wrap_baseline(baseline)
    members, alphas = [r.member for r in rounds], [r.alpha for r in rounds]
    if method.method == "paper":
        return Ensemble(members, alphas, targets.n_classes, soft=False)
    counts = targets.class_counts, rounds[0].pseudo_label_counts
    ensemble = Ensemble(members, alphas, targets.n_classes, soft=True)
    return ensemble.apply_corrections(baseline.member, trust, *counts)


def _wrap_baseline(baseline: Baseline) -> Ensemble:
    return Ensemble([baseline.member], [1.0], len(baseline.learner.classes), soft=True)


def _make_diagnostics(
    problem: Problem, baseline: Baseline, result: BoostingResult
) -> dict[str, Any]:
    return {
        "plan": problem.plan.to_dict(),
        "data": problem.statistics,
        "labeled": problem.targets.n_labeled,
        "unlabeled": problem.targets.n_unlabeled,
        "learner": baseline.selection,
        "labeled_used": baseline.n_labels,
        "encoded": baseline.table.features.encoder is not None,
        "seed": baseline.learner.seed,
        "stop_reason": result.history.stop_reason,
        "rounds_kept": len(result.history.kept_rounds),
        **result.facts,
    }
