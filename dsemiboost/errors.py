"""The errors that users can act on. Each message names the cause and the fix.

A message that refers to a setting is a template string with a `Setting` in it:

    raise InputError(t"{path} has no header row. Set {Setting('data.header', False)}.")

`str(error)` spells the setting for Python. The command line passes its own formatter to
`format_message`, to spell it as a flag or as a job key.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from string.templatelib import Template, convert
from typing import Any


@dataclass(frozen=True)
class Setting:
    """A setting, by its key in a job file, and optionally a value for it."""

    key: str  # such as "data.header" or "model.unlabeled"
    value: Any = ...
    python: str = ""  # its spelling in Python, if that is not a parameter of the same name

    def __str__(self) -> str:
        if self.python:
            return self.python
        name = self.key.rpartition(".")[2]
        return f"`{name}`" if self.value is ... else f"{name}={self.value!r}"


class DsemiboostError(Exception):
    """The base of this package's errors. `args` holds the message as text and `Setting` parts."""

    def __init__(self, *message: str | Setting | Template) -> None:
        super().__init__(*_flatten_message(message))

    def __str__(self) -> str:
        return self.format_message(str)

    def format_message(self, format_setting: Callable[[Setting], str]) -> str:
        """Return the message, with each setting spelled by `format_setting`."""
        return "".join(
            part if isinstance(part, str) else format_setting(part) for part in self.args
        )


class InputError(DsemiboostError, ValueError):
    """The data, the settings or a saved file cannot be used as given."""


class StoreError(InputError):
    """A store or output directory is unreachable, locked, damaged or of an unknown format."""


class ClusterError(DsemiboostError, RuntimeError):
    """The cluster cannot do the work: it has no workers, lacks a module or is unreachable."""


def _flatten_message(parts: Any) -> Iterator[str | Setting]:
    """Yield text and settings. Nested templates and errors keep their settings."""
    for part in parts:
        if isinstance(part, str | Setting):
            yield part
        elif isinstance(part, Template):
            yield from _flatten_message(part)
        elif isinstance(part.value, DsemiboostError):
            yield from part.value.args
        elif isinstance(part.value, Setting | Template):
            yield from _flatten_message([part.value])
        else:
            yield format(convert(part.value, part.conversion), part.format_spec)
