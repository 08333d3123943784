"""Progress of a fit by phase and round: bars in terminals and notebooks, log lines elsewhere."""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

lazy from IPython.display import display
lazy from rich.console import Console, Group
lazy from rich.padding import Padding
lazy from rich.progress import BarColumn, Progress, TaskID, TextColumn
lazy from rich.text import Text

logger = logging.getLogger("dsemiboost")

HEARTBEAT_SECONDS = 60.0
PLAN = "plan"  # a step with this phase is a message: only its note is shown
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class Step(NamedTuple):
    """`done` of the `total` parts of a phase are finished."""

    phase: str
    done: int
    total: int
    note: str = ""


type Listener = Callable[[Step], None]


@contextmanager
def show_progress() -> Iterator[Listener]:
    """Yield a listener that draws bars in a terminal or notebook, and logs anywhere else."""
    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        with log_progress() as log_step:
            yield log_step
        return
    columns = (
        TextColumn("{task.description}"),
        BarColumn(bar_width=20),
        TextColumn("{task.completed}/{task.total}"),
        TextColumn("{task.fields[note]}", markup=False),
    )
    bars = Progress(*columns, console=console, redirect_stdout=False)
    task_ids: dict[str, TaskID] = {}

    def draw_step(step: Step) -> None:
        if step.phase == PLAN:
            console.print(step.note, markup=False, highlight=False)
            return
        if step.phase not in task_ids:
            task_ids[step.phase] = bars.add_task(step.phase, note="")
        bars.update(task_ids[step.phase], completed=step.done, total=step.total, note=step.note)

    if console.is_jupyter:
        yield _create_notebook_listener(bars, draw_step)
    else:
        with bars:
            yield draw_step


@contextmanager
def log_progress() -> Iterator[Listener]:
    """Yield a listener that logs the start and the end of each phase, and a line each minute.

    A phase may count to its total several times, so it ends only when another one starts.
    """
    latest: Step | None = None
    started_at = time.monotonic()
    stopped = threading.Event()

    def log_step(step: Step) -> None:
        nonlocal latest, started_at
        if latest and latest.phase != step.phase:
            log_end(latest)
            latest = None
        if step.phase == PLAN:
            for line in step.note.splitlines():
                logger.info("Plan: %s", line)
            return
        if latest is None:
            logger.info("%s started", step.phase)
            started_at = time.monotonic()
        latest = step

    def log_end(step: Step) -> None:
        seconds = time.monotonic() - started_at
        logger.info("%s finished in %.1f s%s", step.phase, seconds, _format_note(step))

    def log_heartbeats() -> None:
        counted_phase_start, heartbeat_count = started_at, 0
        while not stopped.wait(HEARTBEAT_SECONDS / 60):
            if counted_phase_start != started_at:
                counted_phase_start, heartbeat_count = started_at, 0
            seconds = time.monotonic() - counted_phase_start
            if seconds >= (heartbeat_count + 1) * HEARTBEAT_SECONDS:
                heartbeat_count += 1
                step = latest or Step("Starting", 0, 1)
                logger.info("%s at %d/%d after %.0f s%s", *step[:3], seconds, _format_note(step))

    threading.Thread(target=log_heartbeats, name="dsemiboost-heartbeat", daemon=True).start()
    try:
        yield log_step
    finally:
        stopped.set()
    if latest:
        log_end(latest)


def escape_control_characters(text: str) -> str:
    r"""Replace control characters with escapes such as `\n`, so that text cannot alter a log."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def _format_note(step: Step) -> str:
    return f": {step.note}" if step.note else ""


def _create_notebook_listener(bars: Progress, draw_step: Listener) -> Listener:
    """Redraw one output of the cell. Rich's own live display would need ipywidgets."""
    output, plan = display(Text(), display_id=True), list[Text]()

    def update_output(step: Step) -> None:
        if step.phase == PLAN:
            plan.append(Text(step.note))
        else:
            draw_step(step)
        # Group has no notebook representation, and Padding has one.
        output.update(Padding(Group(*plan, bars.make_tasks_table(bars.tasks)), 0))

    return update_output
