"""The entry point of the command line. `dsemiboost --help` imports only the standard library."""

import argparse
import atexit
import gc
import signal
import sys

from dsemiboost.version import __version__
lazy from dsemiboost.jobs.commands import COMMANDS, execute_command
lazy from dsemiboost.jobs.flags import add_arguments

COMMAND_SUMMARIES = {
    "demo": "compare labels alone with SemiBoost on handwritten digits",
    "check": "validate a table, and print how each column and label is read",
    "fit": "fit a model on a table and publish it with its predictions",
    "predict": "predict a table with the current model",
    "suggest": "write the rows that are most worth labeling next",
    "audit": "write the labeled rows, with the labels most likely to be wrong first",
    "run": "run the job that a TOML file describes",
    "submit": "start a job on a cluster, print its run id and leave it running",
    "status": "show the progress, result or error of submitted runs",
    "cancel": "stop a submitted run; submitting the job again resumes it",
    "runs": "list the runs in an output directory",
    "accept": "promote a run that failed a check, because its change was intended",
    "rollback": "make the previous promoted run current again",
}
_EXIT_CODES = """exit codes:
  0 success    2 bad input    3 not promoted    4 cluster failure    5 storage failure
  1 a fault in dsemiboost or the learner    130 interrupted or cancelled    143 terminated"""


def main(argv: list[str] | None = None) -> int:
    """Run one command and return its exit code.

    Parameters
    ----------
    argv : list of str, default=None
        The arguments. None reads `sys.argv`, and lets the command configure and end the process.
    """
    if owns_process := argv is None:
        # The libraries allocate many long-lived objects, and collecting them costs seconds.
        gc.set_threshold(10_000)
        atexit.register(gc.freeze)
    try:
        flags = parse_arguments(sys.argv[1:] if argv is None else argv)
        return execute_command(flags, owns_process)
    except KeyboardInterrupt:  # during the imports, before the command handles it
        print("dsemiboost: Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT


def parse_arguments(argv: list[str]) -> dict[str, object]:
    """Return the given flags under their keys in a job file, such as "data.label"."""
    parser = argparse.ArgumentParser(
        prog="dsemiboost",
        description="Train a classifier from a few labels and many unlabeled rows.",
        epilog=_EXIT_CODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"dsemiboost {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMAND_SUMMARIES.items():
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS
        )
        # Flags derive from the declarations, which import pydantic: build only those in use.
        if argv[:1] == [name]:
            add_arguments(subparser, COMMANDS[name].grammar)
            # Intermixed, so that a flag may stand between an optional MODEL and DATA.
            return {"command": name, **vars(subparser.parse_intermixed_args(argv[1:]))}
    return vars(parser.parse_args(argv))
