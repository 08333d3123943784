"""Command-line flags, derived from the declared settings: their help, values and spelling."""

import argparse
import ast
import json
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import NoneType
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic.fields import FieldInfo

from dsemiboost.errors import InputError, Setting
from dsemiboost.jobs.config import Job
from dsemiboost.jobs.job_file import read_settings
from dsemiboost.options import Section, get_member_types, get_usage, iterate_fields

# The classifier's parameters that a job sets through keys of other names.
_JOB_KEYS = {"model.estimator": "model.learner", "model.random_state": "model.seed"}


class Grammar(NamedTuple):
    """The arguments of one command."""

    section: type[Section]
    excluded_keys: tuple[str, ...] = ()  # the settings and tables that get no flag
    has_job_file: bool = False


class Flag(NamedTuple):
    """The command-line form of one setting."""

    name: str  # such as "--label", or the placeholder of a positional argument
    metavar: str
    description: str
    field: FieldInfo

    @property
    def is_positional(self) -> bool:
        return not self.name.startswith("--")

    @property
    def is_repeatable(self) -> bool:
        return not _get_base_types(self.field).isdisjoint({tuple, list, dict})


def add_arguments(parser: argparse.ArgumentParser, grammar: Grammar) -> None:
    """Add the command's arguments. Each is stored under its setting's key."""
    groups: dict[str, Any] = {"": parser}
    usage = ["%(prog)s"]
    if grammar.has_job_file:
        parser.add_argument("job", metavar="JOB.toml", help="flags take precedence over its keys")
        usage.append("JOB.toml")
    flags = dict(_iterate_flags(grammar))
    for key, flag in sorted(flags.items(), key=lambda item: not item[1].is_positional):
        if flag.is_positional:
            count: Any = "+" if flag.is_repeatable else None if flag.field.is_required() else "?"
            parser.add_argument(key, metavar=flag.name, nargs=count, help=_format_help(flag))
            usage.append({"+": "{0} [{0} ...]", "?": "[{0}]", None: "{0}"}[count].format(flag.name))
            continue
        table = key.rpartition(".")[0]
        if table not in groups:
            groups[table] = parser.add_argument_group(table)
        is_required = flag.field.is_required() and not (table or grammar.has_job_file)
        groups[table].add_argument(
            flag.name,
            dest=key,
            required=is_required,
            help=_format_help(flag),
            **_get_action(flag, table),
        )
        if is_required:
            usage.append(f"{flag.name} {flag.metavar}")
    if grammar.section is Job:
        parser.add_argument(
            "--set", metavar="KEY=VALUE", action="append", help="any job key, such as model.sigma=2"
        )
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    parser.add_argument("--debug", action="store_true", help="show tracebacks and Dask's log")
    parser.usage = " ".join([*usage, "[options]"])


def read_flags(section: type[Section], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the nested settings that the parsed flags, and any job file among them, give."""
    flags = dict(flags)
    job_file = flags.pop("job", None)
    fields = dict(iterate_fields(section))
    assignments = (_split_assignment(text, "--set") for text in flags.pop("set", []))
    overrides = {key: _parse_override(text, fields.get(key)) for key, text in assignments}
    for key, flag in _iterate_flags(Grammar(section)):
        if key in flags:
            flags[key] = _parse_flag(flag, flags[key])
    return read_settings(section, job_file, flags, overrides)


def format_as_key(setting: Setting) -> str:
    """Spell a setting as in a job file, such as `data.header = false`."""
    key, value = _convert_to_job_setting(setting)
    if value is ...:
        return key
    return f"{key} = {json.dumps(value, ensure_ascii=False, default=str)}"


def format_as_flag(section: type[Section], setting: Setting) -> str:
    """Spell a setting as an argument of the command that `section` declares, as `--no-header`."""
    key, value = _convert_to_job_setting(setting)
    flag = dict([*_iterate_flags(Grammar(Job)), *_iterate_flags(Grammar(section))]).get(key)
    if flag is None:
        assignment = key if value is ... else shlex.quote(f"{key}={value}")
        return f"--set {assignment}" if section is Job else format_as_key(setting)
    if value is ... or value is True:
        return flag.name
    if value is False:
        return flag.name.replace("--", "--no-", 1)
    if isinstance(value, Mapping):
        value = [f"{name}={item}" for name, item in value.items()]
    values = value if isinstance(value, list | tuple) else [value]
    return " ".join(f"{flag.name} {shlex.quote(str(item))}" for item in values)


def _convert_to_job_setting(setting: Setting) -> tuple[str, Any]:
    key, value = _JOB_KEYS.get(setting.key, setting.key), setting.value
    # TOML has no null, so "None" stands for None. That label, or several, need another option.
    if (key, value) == ("model.unlabeled", "None"):
        value = [value]
    if key == "model.unlabeled" and isinstance(value, list):
        return "data.missing", list(map(str, value))
    return key, "None" if value is None else value


def _iterate_flags(grammar: Grammar) -> Iterator[tuple[str, Flag]]:
    fields = dict(iterate_fields(grammar.section))
    for key, field in fields.items():
        table, _, name = key.rpartition(".")
        usage = get_usage(field)
        is_excluded = not {key, table}.isdisjoint(grammar.excluded_keys)
        if is_excluded or not usage.flag or table == "validation":
            continue
        metavar = usage.metavar or _derive_metavar(field)
        flag_name = f"--{name.replace('_', '-') if usage.flag is True else usage.flag}"
        description = field.description or ""
        if key == "validation":  # its flag sets its path; its other keys require --set
            key, field = "validation.path", fields["validation.path"]
        yield key, Flag(metavar if usage.is_positional else flag_name, metavar, description, field)


def _get_base_types(field: FieldInfo) -> set[Any]:
    return {get_origin(member) or member for member in get_member_types(field.annotation)}


def _derive_metavar(field: FieldInfo) -> str:
    first_type = get_member_types(field.annotation)[0]
    if get_origin(first_type) is Literal:
        return f"{{{','.join(get_args(first_type))}}}"
    return "N" if first_type is int else "X"


def _get_action(flag: Flag, table: str) -> dict[str, Any]:
    if _get_base_types(flag.field) <= {bool, NoneType}:
        return {"action": argparse.BooleanOptionalAction if table else "store_true"}
    return {"metavar": flag.metavar, "action": "append" if flag.is_repeatable else "store"}


def _format_help(flag: Flag) -> str:
    default, text = flag.field.default, flag.description
    if flag.is_repeatable and not flag.is_positional:
        text += " (repeatable)"
    elif not flag.field.is_required() and default not in (None, "") and default is not False:
        text += f" (default: {'yes' if default is True else default})"
    return text.replace("%", "%%")


def _parse_flag(flag: Flag, value: Any) -> Any:
    """Convert what pydantic cannot convert from a string."""
    base_types = _get_base_types(flag.field)
    if dict in base_types:
        if Literal in base_types and "=" not in value[-1]:  # such as --class-weight balanced
            return value[-1]
        assignments = (_split_assignment(text, flag.name) for text in value)
        return {name: _parse_literal(text) for name, text in assignments}
    if Any in base_types:
        with suppress(ValueError):
            return int(value) if str(int(value)) == value else value
    return value


def _split_assignment(text: str, flag_name: str) -> tuple[str, str]:
    # A value can contain "=", as in year=2024/, and so can a class, as in <=50K.
    is_named_by_data = flag_name not in ("--param", "--set") or text.startswith("model.class_")
    name, _, value = text.rpartition("=") if is_named_by_data else text.partition("=")
    if not (name and value):
        raise InputError(f"{flag_name} takes NAME=VALUE.")
    return name, value


def _parse_override(text: str, field: FieldInfo | None) -> Any:
    """Parse the value of `--set`. For a setting that takes strings, 2024 is a string."""
    value = _parse_literal(text)
    base_types = _get_base_types(field) if field else set()
    is_string = type(value) in (int, float) and not base_types.isdisjoint({str, tuple})
    return text if is_string or (value is None and Any in base_types) else value


def _parse_literal(text: str) -> Any:
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    return text
