"""The commands: the settings that each takes, and what it does with them.

Imports are lazy, so that each command loads only the libraries that it uses.
"""

import json
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

lazy import pandas as pd

from dsemiboost.errors import ClusterError, InputError, Setting
from dsemiboost.jobs import config
from dsemiboost.jobs.flags import Grammar, format_as_flag, format_as_key, read_flags
from dsemiboost.jobs.outcomes import ExitCode, Outcome, classify_error
from dsemiboost.options import Section, parse_settings
from dsemiboost.progress import (
    PLAN,
    Listener,
    Step,
    escape_control_characters,
    logger,
    show_progress,
)
lazy from dsemiboost.data.description import format_statistics
lazy from dsemiboost.data.validation import validate_data
lazy from dsemiboost.demo import compare_with_labels_alone
lazy from dsemiboost.evaluation.audit import find_label_errors
lazy from dsemiboost.evaluation.suggestions import suggest_initial_labels, suggest_labels
lazy from dsemiboost.files import Source, Table, read_table, write_predictions, write_rows
lazy from dsemiboost.jobs import clusters, models, submission
lazy from dsemiboost.jobs.publishing import OutputDirectory
lazy from dsemiboost.jobs.run import run_job
lazy from dsemiboost.jobs.secrets import mask_text
lazy from dsemiboost.jobs.terminal import log_to_stderr, raise_on_sigterm
lazy from dsemiboost.storage import Location
lazy from dsemiboost.storage.markers import read_directory_format


class Command(NamedTuple):
    handler: Callable[[Any, Listener], Outcome]  # takes an instance of `grammar.section`
    grammar: Grammar
    is_resumable: bool = False


def execute_command(flags: dict[str, Any], owns_process: bool) -> int:
    """Run the command that the parsed `flags` name, print its outcome and return its exit code."""
    command = COMMANDS[flags.pop("command")]
    section = command.grammar.section
    is_quiet, is_debug = flags.pop("quiet", False), flags.pop("debug", False)
    log_level = logging.WARNING if is_quiet else logging.DEBUG if is_debug else logging.INFO
    has_job_file = command.grammar.has_job_file
    format_setting = format_as_key if has_job_file else partial(format_as_flag, section)
    settings: dict[str, Any] = {}

    def sanitize_text(text: str) -> str:
        lines = mask_text(text, settings).split("\n")
        return "\n".join(map(escape_control_characters, lines))

    try:
        with raise_on_sigterm(), log_to_stderr(log_level, format_setting, sanitize_text):
            settings = read_flags(section, flags)
            request = parse_settings(section, settings)
            with nullcontext(lambda step: None) if is_quiet else show_progress() as progress:
                outcome = command.handler(request, progress)
        print(sanitize_text(outcome.message))
    except (Exception, KeyboardInterrupt) as error:
        outcome = classify_error(error, command.is_resumable, format_setting)
        details = traceback.format_exc() if is_debug else ""
        print(sanitize_text(f"{details}dsemiboost: {outcome.message}"), file=sys.stderr, flush=True)
        if owns_process and isinstance(error, KeyboardInterrupt | ClusterError):
            # Cleanup is done. Python would wait for a learner's thread, and Dask's exit handlers
            # would log tracebacks about the lost connection.
            os._exit(outcome.code)
    return int(outcome.code)


def _run_demo(request: Section, progress: Listener) -> Outcome:
    def draw_bars(step: Step) -> None:
        if sys.stderr.isatty() and step.phase != PLAN:
            progress(step)

    return Outcome(compare_with_labels_alone(draw_bars))


def _check_table(request: config.CheckRequest, progress: Listener) -> Outcome:
    with clusters.connect_cluster(request.cluster):
        progress(Step("Checking", 0, 1))
        table = read_table(request.data)
        with clusters.start_workers_if_needed(table, request.cluster):
            parameters = models.get_data_parameters(request, table.schema)
            statistics = validate_data(table.features, table.labels, **parameters)
        progress(Step("Checking", 1, 1))
    exclusions = [
        f"Excluded the {kind} {name}: {reason}."
        for kind in ("file", "column")
        for name, reason in table.summary[f"excluded_{kind}s"].items()
    ]
    return Outcome("\n".join([format_statistics(statistics), *exclusions]))


def _run_job(job: config.Job, progress: Listener) -> Outcome:
    return run_job(job, progress)  # Naming `run_job` in COMMANDS would resolve its lazy import.


def _predict_table(request: config.PredictRequest, progress: Listener) -> Outcome:
    with _open_model_and_table(request) as (saved, table):
        progress(Step("Predicting", 0, 1))
        row_count = write_predictions(
            saved.classifier,
            table,
            request.out,
            min_confidence=request.min_confidence,
            novelty=request.novelty,
            explanations=request.explain,
        )
        progress(Step("Predicting", 1, 1))
    return Outcome(f"Wrote {row_count:,} predictions to {request.out}")


def _suggest_rows(request: config.SuggestRequest, progress: Listener) -> Outcome:
    has_model = request.model_path and models.is_model_location(request.model_path)
    if request.store and not (
        has_model and read_directory_format(Location(request.store), "store")
    ):
        raise InputError(
            t"{Setting('store', request.store)} requires a MODEL, and must name the store of an "
            t"earlier fit, such as DIR/store."
        )
    if has_model:
        rows = _suggest_next_rows(request, progress)
    else:  # every positional argument is data
        paths = [*filter(None, [request.model_path]), *request.data.path]
        source = request.data.model_copy(update={"path": tuple(paths)})
        with clusters.connect_cluster(request.cluster):
            table = read_table(source)
            _warn_without_ids(table)
            rows = suggest_initial_labels(
                table.features, request.count, ids=table.ids, progress=progress
            )
            rows = _add_label_column(rows, table, request.out)
    write_rows(rows, request.out)
    return Outcome(f"Wrote {len(rows):,} rows to label, the most useful first, to {request.out}")


def _suggest_next_rows(request: config.SuggestRequest, progress: Listener) -> pd.DataFrame:
    with (
        _open_model_and_table(request) as (saved, table),
        clusters.start_workers_if_needed(table, request.cluster),
    ):
        if table.labels is None:
            logger.warning(
                "The table has no labels, so any row may be suggested. "
                "To exclude the rows of a labels file, name it with %s.",
                Setting("data.labels"),
            )
        _warn_without_ids(table)
        rows = suggest_labels(
            saved.classifier.set_params(store=request.store),
            table.features,
            table.labels,
            request.count,
            ids=table.ids,
            progress=progress,
        )
        return _add_label_column(rows, table, request.out)


def _add_label_column(rows: pd.DataFrame, table: Table, out: str) -> pd.DataFrame:
    """Add an empty column to fill in, with which the file is a valid labels file at once."""
    name = table.schema["label"] if table.labels is None else table.labels.name
    if name is None or name in rows:
        return rows
    # Labels are entered in this file, so equal columns do not show that it can be replaced.
    if Location(out).exists() and not _is_column_empty(out, name):
        raise InputError(
            t"{Setting('out', out)} exists, and may hold labels. Name another file, or delete it."
        )
    return rows.assign(**{name: pd.array([None] * len(rows), "str")})


def _is_column_empty(path: str, name: str) -> bool:
    with suppress(InputError):
        values = read_table(Source(path=(path,), text=(name,)), feature_names=[name]).features[name]
        return not values.count().compute()
    return False


def _audit_labels(request: config.ModelRequest, progress: Listener) -> Outcome:
    # Labels are corrected in this file, so equal columns do not show that it can be replaced.
    if Location(request.out).exists():
        raise InputError(
            t"{Setting('out', request.out)} exists, and may hold corrected labels. "
            t"Name another file, or delete it."
        )
    with _open_model_and_table(request) as (saved, table):
        if table.labels is None:
            raise InputError(
                t"The table has no labels to audit. Name their column with "
                t"{Setting('data.label')}, or their file with {Setting('data.labels')}."
            )
        rows = find_label_errors(
            saved.classifier,
            table.features,
            table.labels,
            ids=table.ids,
            groups=table.groups,
            progress=progress,
        )
    _warn_without_ids(table)
    # Under the table's own name, so that the corrected file can be passed as --labels.
    label = str(table.labels.name)
    write_rows(rows.rename(columns={label: f"{label}_audit", "label": label}), request.out)
    return Outcome(
        f"Wrote {len(rows):,} labeled rows, the most suspect first, to {request.out}\n"
        f"{rows['suspect'].sum():,} of their labels are probably wrong."
    )


def _warn_without_ids(table: Table) -> None:
    if table.ids is None:
        logger.warning(
            "Without %s, this file cannot be passed back as labels. Enter the labels in the data "
            "itself, at the positions in the column `row`.",
            Setting("data.id"),
        )


@contextmanager
def _open_model_and_table(
    request: config.ModelRequest,
) -> Iterator[tuple[models.JobModel, Table]]:
    saved = models.load_saved_model(request.model_path, request.run, request.trusted)
    # A model that was saved from Python has no schema, but may know its columns' names.
    model, known = saved.classifier, {}
    if saved.schema is None and hasattr(model, "feature_names_in_"):
        known = {"feature_names": model.feature_names_in_.tolist(), "formats": model.input_formats_}
    with clusters.connect_cluster(request.cluster):
        yield saved, read_table(request.data, saved.schema, **known)


def _submit_job(job: config.Job, progress: Listener) -> Outcome:
    with clusters.connect_scheduler(job.cluster) as client:
        return Outcome(submission.submit_job(client, job))


def _show_status(request: config.StatusRequest, progress: Listener) -> Outcome:
    if request.wait and not request.run:
        raise InputError("--wait requires the id of a run. Without --wait, all ids are listed.")
    with clusters.connect_scheduler(request.cluster) as client:
        if not request.run:
            return Outcome(_format_statuses(submission.list_statuses(client), request.as_json))
        if request.wait:
            status = submission.follow_run(client, request.run, progress)
        else:
            status = submission.get_status(client, request.run)
    text = json.dumps(status.to_dict()) if request.as_json else str(status)
    return Outcome(text, ExitCode(status.exit_code or 0))


def _format_statuses(statuses: list[submission.RunStatus], as_json: bool) -> str:
    if as_json:
        return json.dumps([status.to_dict() for status in statuses])
    lines = [": ".join(str(status).splitlines()[:2]) for status in statuses]
    return "\n".join(lines) or "No run was submitted to this scheduler."


def _cancel_run(request: config.RunRequest, progress: Listener) -> Outcome:
    with clusters.connect_scheduler(request.cluster) as client:
        submission.cancel_run(client, request.run)
        logger.info("The run stops when its current task ends. You need not wait for that.")
        return Outcome(str(submission.follow_run(client, request.run, progress)))


def _list_runs(request: config.OutputRequest, progress: Listener) -> Outcome:
    runs = OutputDirectory(request.directory).list_runs()
    lines = (f"{run.run_id}  {run.state:12}  {' '.join(run.reason.split())}" for run in runs)
    return Outcome("\n".join(map(str.rstrip, lines)))


def _accept_run(request: config.AcceptRequest, progress: Listener) -> Outcome:
    run_id = OutputDirectory(request.directory).accept_run(request.run)
    return Outcome(f"Run {run_id} is now current, and the next run is compared with it.")


def _roll_back_run(request: config.RollbackRequest, progress: Listener) -> Outcome:
    run_id = OutputDirectory(request.directory).roll_back(request.to)
    return Outcome(f"Run {run_id} is now current.")


_FILE_TABLES = ("data", "validation", "model", "publish")  # set by the job file or by --set
_LOCAL_WORKERS = ("cluster.workers",)
COMMANDS = {
    "demo": Command(_run_demo, Grammar(Section)),
    "check": Command(_check_table, Grammar(config.CheckRequest)),
    "fit": Command(_run_job, Grammar(config.Job), is_resumable=True),
    "predict": Command(_predict_table, Grammar(config.PredictRequest)),
    "suggest": Command(_suggest_rows, Grammar(config.SuggestRequest)),
    "audit": Command(_audit_labels, Grammar(config.ModelRequest)),
    "run": Command(
        _run_job, Grammar(config.Job, _FILE_TABLES, has_job_file=True), is_resumable=True
    ),
    "submit": Command(
        _submit_job, Grammar(config.Job, _FILE_TABLES + _LOCAL_WORKERS, has_job_file=True)
    ),
    "status": Command(_show_status, Grammar(config.StatusRequest, _LOCAL_WORKERS)),
    "cancel": Command(_cancel_run, Grammar(config.RunRequest, _LOCAL_WORKERS)),
    "runs": Command(_list_runs, Grammar(config.OutputRequest)),
    "accept": Command(_accept_run, Grammar(config.AcceptRequest)),
    "rollback": Command(_roll_back_run, Grammar(config.RollbackRequest)),
}
