"""Jobs that a worker drives, so that they outlive the process that submitted them.

The driver is an ordinary task: if its worker dies, the scheduler starts it on another, where it
resumes from the store. Its future is a published dataset until the run ends, and its status is in
the scheduler's metadata, so any client can read both.
"""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from distributed import Client, get_worker, worker_client

from dsemiboost.errors import ClusterError, InputError
from dsemiboost.jobs.config import ClusterSettings, Job
from dsemiboost.jobs.flags import format_as_key
from dsemiboost.jobs.outcomes import ExitCode, Outcome, classify_error
from dsemiboost.jobs.publishing import generate_run_id
from dsemiboost.jobs.secrets import mask_text
from dsemiboost.progress import Listener, Step, logger
lazy from dsemiboost.execution.preflight import check_versions
lazy from dsemiboost.jobs.run import run_job

# Metadata keys. Not the task's key, since the scheduler drops such metadata with the task.
_STATUSES, _CANCELLATIONS = "dsemiboost-statuses", "dsemiboost-cancellations"
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.25, 10
_CANCELLED = Outcome("Cancelled. Submitting the job again resumes it.", ExitCode.INTERRUPTED)
_LOST = Outcome(
    "The run's task failed, most often because the workers that drove it died more often than "
    "distributed.scheduler.allowed-failures. Submitting the job again resumes it.",
    ExitCode.CLUSTER_FAILURE,
)


@dataclass(frozen=True)
class RunStatus:
    """The state of a submitted run."""

    run: str
    state: Literal["waiting", "running", "finished", "cancelled", "failed"] = "waiting"
    worker: str | None = None  # the address of the worker that drives the run
    attempts: int = 0
    step: Step | None = None
    message: str = ""
    exit_code: int | None = None

    def apply_outcome(self, outcome: Outcome) -> RunStatus:
        """Return the final status of a run that ended with `outcome`."""
        states: dict[ExitCode, Any] = {
            ExitCode.SUCCESS: "finished",
            ExitCode.NOT_PROMOTED: "finished",
            ExitCode.INTERRUPTED: "cancelled",
        }
        state = states.get(outcome.code, "failed")
        return replace(self, state=state, message=outcome.message, exit_code=int(outcome.code))

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that `status --json` prints."""
        return {
            "run": self.run,
            "state": self.state,
            "worker": self.worker,
            "attempts": self.attempts,
            "step": list(self.step) if self.step else None,
            "message": self.message,
            "exit_code": self.exit_code,
        }

    def __str__(self) -> str:
        headline = f"{self.run} {self.state}"
        if self.state == "running" and self.step:
            return "{} on {}: {} {}/{} {}".format(headline, self.worker, *self.step).rstrip()
        return f"{headline}\n{self.message}".rstrip()


def submit_job(client: Client, job: Job) -> str:
    """Start the job, and return its run id once the scheduler has it."""
    check_versions(client)
    if not client.nthreads():
        logger.warning("The cluster has no worker yet. The run waits for one.")
    run_id = generate_run_id()
    _write_status(client, RunStatus(run_id))
    job = job.model_copy(update={"cluster": ClusterSettings(workers=0)})
    future = client.submit(_drive_run, job, run_id, key=_get_task_key(run_id))
    client.publish_dataset(future, name=future.key)
    if future.status == "error":
        client.unpublish_dataset(future.key)
        raise ClusterError(f"The scheduler refused the job: {future.exception()}")
    return run_id


def get_status(client: Client, run_id: str) -> RunStatus:
    """Return the run's last recorded status, corrected for the state of its task."""
    # The task first, since it writes its final status before it ends.
    task_state = _get_task_state(client, run_id)
    status = _read_status(client, run_id)
    if status.exit_code is not None or task_state == "processing":
        return status
    if _is_cancelled(client, run_id):
        return status.apply_outcome(_CANCELLED)
    if task_state == "lost":
        return status.apply_outcome(_LOST)
    return replace(status, state="waiting", worker=None)


def list_statuses(client: Client) -> list[RunStatus]:
    """Return the status of every run that was submitted to this scheduler, oldest first."""
    return [get_status(client, run_id) for run_id in client.get_metadata([_STATUSES], {})]


def follow_run(client: Client, run_id: str, progress: Listener) -> RunStatus:
    """Report the run's progress until it ends, and return its final status."""
    reported_step, started = None, time.monotonic()
    while (status := get_status(client, run_id)).exit_code is None:
        step = status.step if status.state == "running" else Step("Waiting for a worker", 0, 1)
        if step and step != reported_step:
            progress(reported_step := step)
        backoff = (time.monotonic() - started) / 50
        time.sleep(min(_MIN_POLL_SECONDS + backoff, _MAX_POLL_SECONDS))
    return status


def cancel_run(client: Client, run_id: str) -> None:
    """Make the run stop at its next step. Dask cannot interrupt a task that has started."""
    _read_status(client, run_id)  # raises for an unknown id
    client.set_metadata([_CANCELLATIONS, run_id], True)


def _drive_run(job: Job, run_id: str) -> None:
    # worker_client frees the worker's thread, which may be the only one in the cluster.
    with worker_client() as client:
        attempts = _read_status(client, run_id).attempts + 1
        status = RunStatus(run_id, "running", get_worker().address, attempts)
        next_report_at = 0.0

        def report_step(step: Step) -> None:
            nonlocal status, next_report_at
            is_new_phase = status.step is None or status.step.phase != step.phase
            # A run that has begun to publish cannot be cancelled.
            if is_new_phase or (time.monotonic() > next_report_at and step.phase != "Publishing"):
                next_report_at = time.monotonic() + _MIN_POLL_SECONDS
                status = replace(status, step=step)
                _write_status(client, status)
                if _is_cancelled(client, run_id):
                    raise KeyboardInterrupt

        try:
            report_step(Step("Starting", 0, 1))
            outcome = run_job(job, report_step, run_id, client)
        except KeyboardInterrupt:
            outcome = _CANCELLED
        except Exception as error:
            outcome = classify_error(error, True, format_as_key)
        outcome = outcome._replace(message=mask_text(outcome.message, job.model_dump()))
        logger.info("Run %s ended: %s", run_id, outcome.message)
        _write_status(client, status.apply_outcome(outcome))
        client.unpublish_dataset(_get_task_key(run_id))


def _get_task_key(run_id: str) -> str:
    return f"dsemiboost-run-{run_id}"


def _get_task_state(client: Client, run_id: str) -> Literal["processing", "waiting", "lost"]:
    key = _get_task_key(run_id)
    if any(key in keys for keys in client.processing().values()):
        return "processing"
    if (future := client.get_dataset(key, default=None)) is None:
        return "lost"
    with suppress(TimeoutError):  # the scheduler reports a failure asynchronously
        future.exception(timeout=_MIN_POLL_SECONDS)
    return "lost" if future.done() else "waiting"


def _is_cancelled(client: Client, run_id: str) -> bool:
    return client.get_metadata([_CANCELLATIONS, run_id], False)


def _write_status(client: Client, status: RunStatus) -> None:
    client.set_metadata([_STATUSES, status.run], status.to_dict())


def _read_status(client: Client, run_id: str) -> RunStatus:
    fields = client.get_metadata([_STATUSES, run_id], None)
    if fields is None:
        raise InputError(
            f"This scheduler knows no run {run_id}. Check the id and the address. If the "
            "cluster was restarted, submit the job again, and it resumes."
        )
    return RunStatus(**fields | {"step": fields["step"] and Step(*fields["step"])})
