"""Collecting the independent errors of a table, to report them in one message."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from dsemiboost.errors import InputError, StoreError

_MAX_REPORTED_PROBLEMS = 20


@contextmanager
def collect_problem(problems: list[InputError]) -> Iterator[None]:
    """Append an `InputError` to `problems` and suppress it. A storage fault propagates."""
    try:
        yield
    except StoreError:
        raise
    except InputError as error:
        problems.append(error)


def raise_problems(problems: Sequence[InputError]) -> None:
    """Raise one error that lists `problems`, if there are any."""
    if len(problems) == 1:
        raise problems[0]
    if problems:
        items = [t"\n- {problem}" for problem in problems[:_MAX_REPORTED_PROBLEMS]]
        raise InputError(f"The data has {len(problems):,} problems:", *items)
