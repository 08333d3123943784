"""The promotion gate: whether a new model replaces the current one.

Three checks compare it with the current run. `table` compares the column statistics, `score`
compares scores on the validation rows or on held-out labels, and `predictions` compares the two
models' predictions for this run's rows.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import dask.dataframe as dd
import numpy as np

from dsemiboost.errors import ClusterError, InputError
from dsemiboost.evaluation.cross_validation import get_out_of_fold
from dsemiboost.evaluation.gain import MAX_UNCOVERED
from dsemiboost.execution.tasks import create_task
from dsemiboost.files import Table, read_table
from dsemiboost.files.partitions import compute_tasks
from dsemiboost.jobs.config import Job
from dsemiboost.jobs.drift import find_table_drift
from dsemiboost.jobs.metrics import (
    ClassProbabilities,
    IncompatibleModelError,
    Metric,
    compare_predictions,
    detect_useless_model,
    encode_labels,
    gather_labels,
    gather_probabilities,
    score_models,
)
from dsemiboost.jobs.models import JobModel, get_positive_class, get_trusted_types, load_run
from dsemiboost.jobs.publishing import OutputDirectory
from dsemiboost.jobs.summary import RunSummary
from dsemiboost.jobs.validation import attribute_errors_to_validation
from dsemiboost.progress import logger
from dsemiboost.storage import is_storage_fault

DEFAULT_TOLERANCE = 0.01
# A loss must exceed the tolerance by this many standard errors. Recorded scores get a wider margin,
# because the best of them is not measured again.
_PAIRED_STANDARD_ERRORS, _NOISE_STANDARD_ERRORS = 2.0, 2.5
_ROUNDING_TOLERANCE = 1e-12
_MIN_ADDED_SCORE_RATIO = 0.35  # of the score on new labels to that on the earlier ones
_MIN_CHANGE_LIMIT = 0.25  # This fraction of the predictions may always change.
_SAMPLE_PARTITIONS, _SAMPLE_ROWS_PER_PARTITION = 8, 5_000
_MAX_LISTED_PROBLEMS = 5


class PromotionDecision(NamedTuple):
    is_promoted: bool
    reason: str
    metrics: dict[str, float]


def try_load_run(job: Job, output: OutputDirectory, run_id: str) -> JobModel | None:
    """Load a published run's model, or log why it cannot be loaded and return None."""
    with _warn_on_error(f"The model of run {run_id} cannot be loaded."):
        return load_run(output, run_id, get_trusted_types(job.model))
    return None


@dataclass
class PromotionGate:
    """The evaluation of one new model. Call `decide_promotion` once."""

    job: Job
    output: OutputDirectory
    model: JobModel
    table: Table
    validation: Table | None
    # The validation table's fingerprint, if some of its rows are labeled training rows.
    overlap_fingerprint: str | None = None
    _metrics: dict[str, float] = field(default_factory=dict)
    _findings: list[str] = field(default_factory=list)
    _failures: list[str] = field(default_factory=list)
    _is_at_chance: bool = False

    def decide_promotion(self) -> PromotionDecision:
        """Run the checks. Without a current model, the new one must be better than guessing."""
        output, run_id = self.output, self.output.current_run_id
        current, history = None, []
        if run_id is not None and output.has_model(run_id):
            current, history = try_load_run(self.job, output, run_id), self._read_history()
        if history and (old_statistics := history[0].diagnostics.get("data")):
            statistics = self.model.classifier.diagnostics_["data"]
            self._record_problems("table", find_table_drift(old_statistics, statistics))
        try:
            if self.validation is None:
                self._check_held_out_score(current, history)
            elif history and self._may_have_seen_validation(history[0]):
                self._check_validation_score(self.validation, None, [])
                self._check_held_out_score(current, history)
            else:
                self._check_validation_score(self.validation, current, history)
            if current is not None:
                self._check_predictions(current, history[0].metrics if history else {})
        except IncompatibleModelError as error:
            problem = f"the current model cannot be scored: {error}".rstrip(".")
            self._record_problems("predictions", [problem])
        reason = " ".join([*self._failures, *self._findings]) or "No label could be held out."
        return PromotionDecision(not self._failures, reason, self._metrics)

    @property
    def _metric(self) -> Metric:
        assert self.model.schema is not None
        return Metric(self.job.publish.metric, get_positive_class(self.job, self.model.schema))

    @property
    def _tolerance(self) -> float:
        tolerance = self.job.publish.tolerance
        return DEFAULT_TOLERANCE if tolerance is None else tolerance

    def _may_have_seen_validation(self, run: RunSummary) -> bool:
        """Return whether `run` did not withhold the labels that this one does."""
        return self.overlap_fingerprint not in (None, run.fingerprints["validation"])

    def _record_problems(self, check: str, problems: list[str]) -> None:
        if not problems:
            return
        omitted_count = len(problems) - _MAX_LISTED_PROBLEMS
        text = "; ".join(problems[:_MAX_LISTED_PROBLEMS])
        text += f"; and {omitted_count:,} more" if omitted_count > 0 else ""
        if check in self.job.publish.skip_checks:
            self._findings.append(f"The {check} check is skipped: {text}.")
        else:
            self._failures.append(f"The {check} check failed: {text}.")

    def _read_history(self) -> list[RunSummary]:
        """Return the current run and its kept predecessors, back to the last accepted one."""
        history: dict[str, RunSummary] = {}
        run_id = self.output.current_run_id
        while run_id and run_id not in history and (summary := self.output.read_summary(run_id)):
            history[run_id] = summary
            run_id = summary.previous_run_id if summary.is_promoted else None
        return list(history.values())

    def _select_references(self, history: list[RunSummary], key: str) -> list[RunSummary]:
        """Return the current run, and the recent run with the best recorded `key` if it differs."""
        scored = [summary for summary in history if key in summary.metrics]
        best = max(scored, key=lambda run: self._metric.sign * run.metrics[key], default=None)
        return history[:1] + ([best] if best and best is not history[0] else [])

    def _compare_scores(
        self, subject: str, new_score: float, old_score: float, reference: str, margin: float
    ) -> None:
        comparison = (
            f"{subject} is {new_score:.4f}, against {old_score:.4f} {reference} "
            f"(tolerance {margin:.3g})"
        )
        if self._metric.sign * (old_score - new_score) > margin + _ROUNDING_TOLERANCE:
            self._record_problems("score", [comparison])
        else:
            self._findings.append(f"{comparison[0].upper()}{comparison[1:]}.")

    # The score on validation rows

    def _check_validation_score(
        self, validation: Table, current: JobModel | None, history: list[RunSummary]
    ) -> None:
        """Score each model on this run's validation rows, which may differ from earlier ones."""
        metric = self._metric
        key, subject = f"validation_{metric.name}", f"validation {metric.name.replace('_', ' ')}"
        references = {"for the model it would replace": current} if current else {}
        history = [run for run in history if not self._may_have_seen_validation(run)]
        for best in self._select_references(history, key)[1:]:
            if model := try_load_run(self.job, self.output, best.run_id):
                references[f"for the best recent run, {best.run_id}"] = model

        assert validation.labels is not None
        assert self.job.validation is not None
        outputs = [_predict_lazily(self.model, validation.features)]
        for model in references.values():
            with _wrap_incompatibility():
                features = read_table(self.job.validation, model.schema).features
                outputs.append(_predict_lazily(model, features))
        labels = create_task("gather-labels", gather_labels, validation.labels.to_delayed())
        tasks = [
            create_task("score-models", score_models, metric, labels, outputs, self._tolerance),
            create_task("check-ranking", detect_useless_model, metric, labels, outputs[0]),
        ]
        with attribute_errors_to_validation():
            (scores, comparisons), ranking_problems = compute_tasks(tasks)

        self._metrics |= {f"validation_{name}": score for name, score in scores[0].items()}
        if current:
            self._metrics |= {f"previous_validation_{name}": s for name, s in scores[1].items()}
        for reference, (new_score, old_score, error) in zip(references, comparisons, strict=True):
            noise = _PAIRED_STANDARD_ERRORS * error if self.job.publish.tolerance is None else 0
            self._compare_scores(subject, new_score, old_score, reference, self._tolerance + noise)
        if current is None:
            self._record_problems("score", ranking_problems)
            self._compare_recorded_score(scores[0], history[0].metrics if history else {})

    def _compare_recorded_score(self, scores: dict[str, float], recorded: dict[str, float]) -> None:
        """Compare validation `scores`, by metric name, with those of a model that cannot run."""
        # Runs of version 0.1 recorded only their own metric, which was accuracy by default.
        name = next((name for name in scores if f"validation_{name}" in recorded), None)
        key = f"validation_{name or self._metric.name}"
        subject = key.replace("_", " ")
        if name is None:
            self._findings.append(f"{subject.capitalize()} is {self._metrics[key]:.4f}.")
            return
        self._metrics[f"previous_{key}"] = recorded[key]
        reference = "recorded for the model it would replace"
        self._compare_scores(subject, scores[name], recorded[key], reference, self._tolerance)

    # The score on held-out labels

    def _check_held_out_score(self, current: JobModel | None, history: list[RunSummary]) -> None:
        """Compare with recorded scores: earlier models were trained on most of these labels."""
        metric, classifier, table, record = self._metric, self.model.classifier, self.table, None
        key, subject = f"held_out_{metric.name}", f"held-out {metric.name.replace('_', ' ')}"
        with _warn_on_error("The model was not evaluated on held-out labels."):
            record = get_out_of_fold(classifier, table.features, table.labels, groups=table.groups)
        if record is None:
            return
        classes = classifier.classes_.tolist()
        output = ClassProbabilities(record.probabilities, classes, classifier.threshold_)
        codes, weights = record.codes, record.weights.astype(float) * record.importance
        labels = np.array(classes, object)[codes]
        if current is None:
            self._record_problems("score", detect_useless_model(metric, labels, output))
        score = metric.compute_score(codes, output, weights)
        # The bootstrap gives 0 for a perfect score, however few the labels.
        error = max(metric.estimate_standard_error(codes, [output], weights), 1 / len(codes))
        chance_score = metric.compute_chance_score(codes, classes, weights)
        self._is_at_chance = metric.sign * (score - chance_score) < _NOISE_STANDARD_ERRORS * error
        self._metrics |= {
            "held_out_accuracy": Metric("accuracy").compute_score(codes, output, weights),
            key: score,
            "held_out_standard_error": error,
        }
        references = [run for run in self._select_references(history, key) if key in run.metrics]
        if record.uncovered > MAX_UNCOVERED:
            self._findings.append(
                f"About {record.uncovered:.0%} of the unlabeled rows have no similar labeled row, "
                "so the held-out score is no estimate for them."
            )
        if not references:
            warning = ", which is within the noise of guessing" if self._is_at_chance else ""
            self._findings.append(f"{subject.capitalize()} is {score:.4f}{warning}.")

        for run in references:
            old_score, statistics = run.metrics[key], run.diagnostics["data"]
            known = [entry["label"] for entry in statistics["classes"]]
            shared = [label for label in classes if label in known]
            if len(shared) < 2:
                self._record_problems("score", [f"run {run.run_id} has other classes"])
                continue
            shared_codes = encode_labels(labels, shared)
            rows = shared_codes >= 0
            shared_output = output._replace(values=output.values[rows]).restrict_classes(shared)
            new_score = metric.compute_score(shared_codes[rows], shared_output, weights[rows])
            noise = math.hypot(error, run.metrics["held_out_standard_error"])
            # Suggested rows lower the score, though with many classes less than random labels do.
            added_score = max(chance_score, _MIN_ADDED_SCORE_RATIO * old_score)
            label_count = classifier.diagnostics_["data"]["labeled_rows"]
            added_fraction = max(0, 1 - statistics["labeled_rows"] / label_count)
            allowed_loss = added_fraction * max(0, metric.sign * (old_score - added_score))
            margin = self._tolerance + max(_NOISE_STANDARD_ERRORS * noise, allowed_loss)
            reference = f"for the best recent run, {run.run_id}"
            if run is history[0]:
                self._metrics[f"previous_{key}"] = old_score
                reference = "for the model it would replace"
            self._compare_scores(subject, new_score, old_score, reference, margin)

    # The predictions for this run's rows

    def _check_predictions(self, current: JobModel, recorded: dict[str, float]) -> None:
        new_output = _predict_lazily(self.model, _sample_rows(self.table.features))
        with _wrap_incompatibility():
            features = read_table(self.job.data, current.schema).features
            old_output = _predict_lazily(current, _sample_rows(features))
            task = create_task("compare-predictions", compare_predictions, old_output, new_output)
            [(changed_fraction, vanished_classes)] = compute_tasks([task])
        self._metrics["changed_predictions"] = changed_fraction

        # Two equally accurate models with independent errors differ in up to 1 - accuracy² of rows.
        accuracy = self._metrics.get("previous_validation_accuracy") or recorded.get(
            "held_out_accuracy", recorded.get("validation_accuracy")
        )
        if accuracy is None:
            accuracy = 1 if self._is_at_chance else self._metrics.get("held_out_accuracy", 1)
        limit = max(_MIN_CHANGE_LIMIT, 1 - accuracy**2) + self._tolerance
        problems = []
        if changed_fraction > limit:
            problems.append(f"{changed_fraction:.0%} of them changed, and the limit is {limit:.0%}")
        if self._tolerance < 1 / len(current.classifier.classes_):  # the recall of one class
            problems += [
                f"class {label!r} is no longer predicted for its rows" for label in vanished_classes
            ]
        self._record_problems("predictions", problems)


@contextmanager
def _wrap_incompatibility() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if is_storage_fault(error):  # A decision lasts until the data changes, so do not guess.
            raise
        raise IncompatibleModelError(t"{error}") from error


@contextmanager
def _warn_on_error(message: str) -> Iterator[None]:
    """Log an error that a retry would repeat. A learner can fail with any exception type."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ClusterError | MemoryError) or is_storage_fault(error):
            raise
        logger.warning("%s %s", message, error)


def _sample_rows(features: Any) -> Any:
    """Return evenly spaced rows of evenly spaced partitions, including the last."""
    positions = np.linspace(0, features.npartitions - 1, _SAMPLE_PARTITIONS)
    indices = np.unique(positions.round().astype(int)).tolist()
    if isinstance(features, dd.DataFrame):
        return features.partitions[indices].map_partitions(_subsample_rows)
    return _subsample_rows(features.blocks[indices], len(indices))


def _subsample_rows(rows: Any, partition_count: int = 1) -> Any:
    return rows[:: 1 + len(rows) // (partition_count * _SAMPLE_ROWS_PER_PARTITION)]


def _predict_lazily(model: JobModel, features: Any) -> Any:
    """Return a task that gathers the model's `ClassProbabilities` on one worker."""
    blocks = list(np.ravel(model.classifier.predict_proba(features).to_delayed()))
    classes = model.classifier.classes_.tolist()
    return create_task(
        "gather-probabilities", gather_probabilities, blocks, classes, model.classifier.threshold_
    )
