"""One run of a job: read, fit or resume, evaluate, predict and publish."""

import json
import platform
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from distributed import Client

from dsemiboost import files
from dsemiboost.classifier import SemiBoostClassifier
from dsemiboost.errors import ClusterError, InputError, Setting, StoreError
from dsemiboost.evaluation.reporting import report
from dsemiboost.execution.preflight import check_worker_access
from dsemiboost.execution.session import Session
from dsemiboost.files.schema import get_input_formats
from dsemiboost.jobs.attempts import record_attempt
from dsemiboost.jobs.clusters import connect_cluster, start_workers_if_needed
from dsemiboost.jobs.config import Job
from dsemiboost.jobs.flags import format_as_key
from dsemiboost.jobs.models import (
    JobModel,
    build_classifier,
    build_learner,
    fingerprint_learner,
    get_trusted_types,
    load_run,
    resolve_threshold,
)
from dsemiboost.jobs.outcomes import ExitCode, Outcome, classify_error
from dsemiboost.jobs.promotion import PromotionGate, try_load_run
from dsemiboost.jobs.publishing import (
    MODEL_FILE,
    REPORT_FILE,
    SCHEMA_FILE,
    OutputDirectory,
    generate_run_id,
)
from dsemiboost.jobs.secrets import mask_settings, mask_text
from dsemiboost.jobs.summary import RunSummary
from dsemiboost.jobs.validation import read_validation, withhold_validation_labels
from dsemiboost.progress import Listener, Step, logger
from dsemiboost.storage import Location, Store, is_storage_fault
from dsemiboost.storage.store import hash_settings
from dsemiboost.version import __version__

_LIBRARIES = ("dask", "distributed", "numpy", "pandas", "scikit-learn", "skops", "zarr")


def run_job(
    job: Job, progress: Listener, run_id: str | None = None, client: Client | None = None
) -> Outcome:
    """Run the job on `client`, or else on the cluster that its settings name."""
    learner = build_learner(job.model)
    output = OutputDirectory(job.out, job.storage_options)
    run_id = run_id or generate_run_id()

    def describe_error(error: BaseException) -> str:
        return mask_text(classify_error(error, False, format_as_key).message, job.model_dump())

    # Lock first, so that a second run is refused before it starts any worker.
    with (
        output.hold_lock() as lock_file,
        record_attempt(lock_file, run_id, job.publish.keep_runs, describe_error),
        connect_cluster(job.cluster) as own_client,
    ):
        check_worker_access(Session(client or own_client), output.marker_file, Setting("out"))
        output.restore_lost_index()
        return _JobRun(run_id, job, learner, output, progress).execute_phases()


@dataclass
class _JobRun:
    run_id: str
    job: Job
    learner: Any
    output: OutputDirectory
    progress: Listener
    start_time: datetime = field(default_factory=lambda: datetime.now(UTC))
    phase_seconds: dict[str, float] = field(default_factory=dict)

    @property
    def _predictions_file(self) -> str:
        return f"predictions.{self.job.publish.predictions}"

    def execute_phases(self) -> Outcome:
        job, output = self.job, self.output
        with self._report_phase("Hashing"):
            fingerprints = self._compute_fingerprints()
        if outcome := self._check_unchanged(fingerprints):
            return outcome
        self._prune_store()  # Also before the fit, or repeated failures would fill the disk.
        with output.stage_run(self.run_id) as directory:
            try:
                with self._report_phase("Opening"):
                    table = _read_training_table(job.data)
                with start_workers_if_needed(table, job.cluster):
                    summary = self._fit_and_evaluate(directory, table, fingerprints)
            except InputError as error:
                if _is_data_error(error):
                    self._publish_predictions_only(fingerprints)
                raise
            with self._report_phase("Publishing"):
                output.publish_run(summary, job.publish.keep_runs)
        self._prune_store()
        if not summary.is_promoted:
            return Outcome(self._format_rejection(summary), ExitCode.NOT_PROMOTED)
        return Outcome(f"Published {directory}\n{_format_fit(summary)}\n{summary.reason}")

    def _fit_and_evaluate(
        self, directory: Location, table: files.Table, fingerprints: dict[str, str | None]
    ) -> RunSummary:
        """Fit, write the model, the predictions and the report, and return the run's summary."""
        job, output, options = self.job, self.output, self.job.storage_options
        model = build_classifier(job, self.learner, table.schema)
        training, validation, stopping_rows, withheld_count = table, None, None, 0
        if job.validation:
            rows = read_validation(job.validation, table.schema)
            if separated := withhold_validation_labels(table, rows, model.unlabeled):
                (training, withheld_count), validation = separated, rows
            # Early stopping biases the validation score, so only `patience` passes the rows.
            stopping_rows = (rows.features, rows.labels) if job.model.patience else None
        with self._time_phase("Fitting"):
            model.fit(
                training.features,
                training.labels,
                groups=training.groups,
                validation=stopping_rows,
                progress=self.progress,
            )
        model.threshold_ = resolve_threshold(job, model, table.schema)
        model.input_formats_ = get_input_formats(table.schema)

        with self._report_phase("Saving"):
            output.check_lock()
            (directory / SCHEMA_FILE).write_json(table.schema)
            model.save(output.get_url(self.run_id, MODEL_FILE), storage_options=options)
            # Use the saved model from here on, so that one that cannot be loaded is not published.
            saved = load_run(output, self.run_id, get_trusted_types(job.model)).classifier
        with self._report_phase("Evaluating"):
            # The fitted object has the out-of-fold predictions, which the file may lack.
            fitted = JobModel(model, table.schema)
            overlap = fingerprints["validation"] if withheld_count else None
            gate = PromotionGate(job, output, fitted, training, validation, overlap)
            decision = gate.decide_promotion()
        with self._report_phase("Predicting"):
            url = output.get_url(self.run_id, self._predictions_file)
            row_count = files.write_predictions(saved, table, url, storage_options=options)
            if not decision.is_promoted:
                self._write_current_predictions()
        if job.publish.report:
            with self._report_phase("Reporting"):
                unseen_rows = None if stopping_rows else validation
                _write_report(directory / REPORT_FILE, model, training, unseen_rows)

        return RunSummary(
            run_id=self.run_id,
            start_time=self.start_time.isoformat(timespec="seconds"),
            is_promoted=decision.is_promoted,
            reason=decision.reason,
            previous_run_id=output.current_run_id,
            versions=_get_versions(),
            fingerprints=fingerprints,
            metrics={"rows": row_count, **decision.metrics},
            phase_seconds=self.phase_seconds,
            diagnostics=model.diagnostics_,
            history=json.loads(model.history_.to_json(orient="records")),
            job_settings=self._serialize_job(),
            input_summary={**table.summary, "withheld_labels": withheld_count},
            threshold=model.threshold_,
        )

    def _write_current_predictions(self) -> bool:
        """Predict this run's table with the current model. Return whether that was possible."""
        job, output = self.job, self.output
        run_id = output.current_run_id
        if run_id is None or (current := try_load_run(job, output, run_id)) is None:
            return False
        url = output.get_url(self.run_id, f"current-{self._predictions_file}")
        # The second source is for runs that failed because of their labels or groups.
        unlabeled = job.data.model_copy(update={"labels": (), "label": None, "group": None})
        for source in (job.data, unlabeled):
            try:
                table = files.read_table(source, current.schema)
                files.write_predictions(
                    current.classifier, table, url, storage_options=job.storage_options
                )
                return True
            except InputError as error:
                if not _is_data_error(error):
                    raise
                last_error = error
        logger.warning("The current model cannot predict this table. %s", last_error)
        return False

    def _publish_predictions_only(self, fingerprints: dict[str, str | None]) -> None:
        """If new data cannot be fitted, its rows still get the current model's predictions."""
        output = self.output
        current = output.current_run_id and output.read_summary(output.current_run_id)
        if not current or current.fingerprints["data"] == fingerprints["data"]:
            return
        # If the reading options changed, they are the likelier cause of the failure.
        old, new = (
            {key: value for key, value in settings["data"].items() if key not in ("path", "labels")}
            for settings in (current.job_settings, self._serialize_job())
        )
        if old == json.loads(json.dumps(new)) and self._write_current_predictions():
            output.publish_predictions(self.run_id)
            path = output.location / str(output.predictions_path)
            logger.warning("No model was fitted. The current model's predictions are in %s", path)

    def _serialize_job(self) -> dict[str, Any]:
        return mask_settings(self.job.model_dump(by_alias=True, exclude_defaults=True))

    def _compute_fingerprints(self) -> dict[str, str | None]:
        """Hash everything that determines the run's files. The cluster and the paths do not."""
        job = self.job
        settings = {
            "model": repr(job.model.model_dump()),
            "learner": fingerprint_learner(job.model, self.learner),
            "publish": job.publish.model_dump(exclude={"keep_runs", "keep_stores"}),
            "versions": _get_versions(),
        }
        return {
            "data": files.fingerprint(job.data),
            "validation": files.fingerprint(job.validation) if job.validation else None,
            "settings": hash_settings(settings),
        }

    def _check_unchanged(self, fingerprints: dict[str, str | None]) -> Outcome | None:
        """Return the outcome of the latest run if its inputs were the same, and else None."""
        # Compare with the latest run and not the current one, or a rollback would be undone.
        output, current = self.output, self.output.current_run_id
        if not output.run_ids or (current and not output.has_model(current)):
            return None
        latest = output.run_ids[-1]
        summary = output.read_summary(latest)
        required_files = (MODEL_FILE, SCHEMA_FILE, self._predictions_file)
        if summary is None or not output.has_files(latest, *required_files):
            return None
        # A later run that failed has published predictions for another table.
        if output.predictions_path and output.predictions_path.split("/")[1] not in output.run_ids:
            return None
        # A submitted run restarts if its worker dies, even just after it has published.
        if summary.fingerprints != fingerprints and latest != self.run_id:
            return None
        message = f"Nothing changed since run {latest}."
        if summary.is_promoted or latest == current:
            return Outcome(f"{message} The current run is {current}.")
        return Outcome(f"{message}\n{self._format_rejection(summary)}", ExitCode.NOT_PROMOTED)

    def _format_rejection(self, summary: RunSummary) -> str:
        output = self.output
        run_id = output.current_run_id
        state = f"Run {run_id} stays current." if run_id else "There is no current model yet."
        lines = [f"Not promoted: {summary.reason}", state]
        if output.predictions_path:
            lines[1] += f" Its predictions are in {output.location / output.predictions_path}"
        command = shlex.join(
            ["dsemiboost", "accept", str(output.location), "--run", summary.run_id]
        )
        return "\n".join([*lines, f"If the change is intended: {command}"])

    def _prune_store(self) -> None:
        store = Location(self.job.store_url, self.job.storage_options)
        try:
            self.output.check_lock()
            if store.list_children():
                Store(store).prune_entries(self.job.publish.keep_stores, self._get_current_key())
        except (OSError, StoreError) as error:  # The run's result does not depend on pruning.
            logger.warning("The store was not pruned. %s", error)

    def _get_current_key(self) -> str | None:
        """Return the key of the current run's S, which is patched once broken rows are repaired."""
        run_id = self.output.current_run_id
        summary = run_id and self.output.read_summary(run_id)
        return summary.diagnostics.get("similarity", {}).get("fingerprint") if summary else None

    @contextmanager
    def _report_phase(self, name: str) -> Iterator[None]:
        self.progress(Step(name, 0, 1))
        with self._time_phase(name):
            yield
        self.progress(Step(name, 1, 1))

    @contextmanager
    def _time_phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.phase_seconds[name] = round(time.perf_counter() - start, 3)


def _is_data_error(error: InputError) -> bool:
    return not (isinstance(error, StoreError) or is_storage_fault(error))


def _read_training_table(source: files.Source) -> files.Table:
    table = files.read_table(source)
    if table.labels is None:
        raise InputError(
            t"The data has no labels. Name their column with {Setting('data.label')}, "
            t"or their file with {Setting('data.labels')}."
        )
    return table


def _write_report(
    file: Location, model: SemiBoostClassifier, table: files.Table, validation: files.Table | None
) -> None:
    rows = (validation.features, validation.labels) if validation else None
    try:
        page = report(
            model, table.features, table.labels, ids=table.ids, groups=table.groups, validation=rows
        )
    except Exception as error:  # A fault in the report must not block a valid model.
        if isinstance(error, ClusterError) or is_storage_fault(error):
            raise
        logger.warning("No report was written: %s", error)
    else:
        file.write_bytes(page.html.encode())


def _format_fit(summary: RunSummary) -> str:
    fit = summary.diagnostics
    message = (
        f"{fit['labeled']:,} labeled and {fit['unlabeled']:,} unlabeled rows; "
        f"{fit['rounds_kept']} rounds kept ({fit['stop_reason']})."
    )
    match fit.get("similarity"):
        case {"patched": True, "appended_rows": row_count}:
            return f"{message} S was patched with {row_count:,} appended rows."
        case {"rebuild_reason": reason}:
            return f"{message} S was rebuilt: {reason.rstrip('.')}."
    return message


def _get_versions() -> dict[str, str]:
    versions = {"dsemiboost": __version__, "python": platform.python_version()}
    return versions | {name: version(name) for name in _LIBRARIES}
