"""The result of a command: an exit code and a message."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from dsemiboost.errors import ClusterError, DsemiboostError, InputError, Setting, StoreError
lazy from dsemiboost.storage.faults import is_storage_fault


class ExitCode(IntEnum):
    SUCCESS = 0
    FAULT = 1
    BAD_INPUT = 2
    NOT_PROMOTED = 3
    CLUSTER_FAILURE = 4
    STORAGE_FAILURE = 5
    INTERRUPTED = 130
    TERMINATED = 143


class Outcome(NamedTuple):
    message: str
    code: ExitCode = ExitCode.SUCCESS


class Terminated(KeyboardInterrupt):
    """SIGTERM was received. As a `KeyboardInterrupt`, it triggers the same cleanup as Ctrl-C."""


def classify_error(
    error: BaseException, is_resumable: bool, format_setting: Callable[[Setting], str] = str
) -> Outcome:
    """Return the exit code for `error`, and a message without a traceback.

    Parameters
    ----------
    error : BaseException
        The exception that ended the command.
    is_resumable : bool
        Whether running the command again resumes from its checkpoints.
    format_setting : callable
        Formats the settings in the message, as flags or as job keys.
    """
    resume_hint = " Finished work is kept, and the same command resumes." if is_resumable else ""
    message = (
        error.format_message(format_setting) if isinstance(error, DsemiboostError) else str(error)
    )
    match error:
        case Terminated():
            return Outcome(f"Terminated.{resume_hint}", ExitCode.TERMINATED)
        case KeyboardInterrupt():
            return Outcome(f"Interrupted.{resume_hint}", ExitCode.INTERRUPTED)
        case ClusterError():
            return Outcome(message, ExitCode.CLUSTER_FAILURE)
        case InputError() if is_storage_fault(error):
            return Outcome(f"{message.rstrip('.')}.{resume_hint}", ExitCode.STORAGE_FAILURE)
        case StoreError():
            return Outcome(message, ExitCode.STORAGE_FAILURE)
        case InputError():
            return Outcome(message, ExitCode.BAD_INPUT)
    if isinstance(error, OSError) or is_storage_fault(error):
        advice = "Check that the disk or bucket is reachable, has free space and allows access."
        message = f"Storage failed: {message.rstrip('.')}. {advice}{resume_hint}"
        return Outcome(message, ExitCode.STORAGE_FAILURE)
    return Outcome(
        f"{type(error).__name__}: {message}\nAdd --debug for a traceback.", ExitCode.FAULT
    )
