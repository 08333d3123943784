"""The process environment of a command: logging and signal handling."""

import copy
import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dsemiboost.errors import DsemiboostError, Setting
from dsemiboost.jobs.outcomes import Terminated
from dsemiboost.progress import escape_control_characters, logger

_WARNINGS_LOGGER = logging.getLogger("py.warnings")


class _StderrHandler(logging.Handler):
    """Prints each record with its settings spelled for the command, and each warning once."""

    def __init__(
        self, format_setting: Callable[[Setting], str], sanitize_text: Callable[[str], str]
    ) -> None:
        super().__init__()
        self._format_setting, self._sanitize_text = format_setting, sanitize_text
        self._printed_warnings = set[str]()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == _WARNINGS_LOGGER.name:  # each clone of a learner repeats its warnings
            if record.getMessage() in self._printed_warnings:
                return
            self._printed_warnings.add(record.getMessage())
        elif isinstance(record.args, tuple):
            arguments = tuple(map(self._format_argument, record.args))
            record = copy.copy(record)
            record.args = arguments
        text = self.format(record).rstrip()
        if record.name == logger.name:  # one record is one line, whatever its arguments hold
            text = escape_control_characters(text)
        # sys.stderr is read on each call, since progress bars redirect it.
        print(self._sanitize_text(text), file=sys.stderr, flush=True)

    def _format_argument(self, argument: object) -> object:
        if isinstance(argument, DsemiboostError):
            return argument.format_message(self._format_setting)
        return self._format_setting(argument) if isinstance(argument, Setting) else argument


@contextmanager
def log_to_stderr(
    level: int, format_setting: Callable[[Setting], str], sanitize_text: Callable[[str], str]
) -> Iterator[None]:
    """Print the package's log from `level` up, and Python's warnings to standard error."""
    handler, previous_level = _StderrHandler(format_setting, sanitize_text), logger.level
    logger.addHandler(handler)
    logger.setLevel(level)
    _WARNINGS_LOGGER.addHandler(handler)
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        _WARNINGS_LOGGER.removeHandler(handler)
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


@contextmanager
def raise_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into an exception, so that locks are released and workers are stopped."""

    def raise_terminated(*_: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a second signal ends the process at once
        raise Terminated

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, raise_terminated)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
