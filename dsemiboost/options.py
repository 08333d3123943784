"""How a setting is declared, and how the declarations validate a mapping of values."""

import difflib
from collections.abc import Iterator, Mapping
from string.templatelib import Template
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from dsemiboost.errors import InputError, Setting


class Section(BaseModel):
    """A group of settings, such as one table of a job file."""

    # Rejected values stay out of pydantic's messages, since they may be credentials.
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        hide_input_in_errors=True,
        allow_inf_nan=False,
        defer_build=True,
    )


class Usage(NamedTuple):
    """How a setting appears on the command line. See `declare_option`."""

    metavar: str | None = None
    flag: str | bool = False
    is_positional: bool = False
    is_path: bool = False


def declare_option(
    default: Any,
    description: str,
    metavar: str | None = None,
    *,
    flag: str | bool = True,
    is_positional: bool = False,
    is_path: bool = False,
    **constraints: Any,
) -> Any:
    """Declare one setting of a `Section`.

    Parameters
    ----------
    default : object
        The default value, or `...` for a required setting.
    description : str
        The help text. The command line appends the default value.
    metavar : str, default=None
        The value's placeholder in the help. None derives it from the type.
    flag : str or bool, default=True
        The flag's name. True derives it from the field's name, and False offers no flag.
    is_positional : bool, default=False
        Whether the command line takes the value without a flag.
    is_path : bool, default=False
        Whether a relative value is resolved against the job file's directory.
    **constraints
        Passed to `pydantic.Field`.
    """
    extra: dict[str, Any] = {"usage": Usage(metavar, flag, is_positional, is_path)}
    return Field(default, description=description, json_schema_extra=extra, **constraints)


def get_usage(field: FieldInfo) -> Usage:
    """Return what `declare_option` recorded. Any other field has no flag."""
    extra: Any = field.json_schema_extra
    return extra["usage"] if extra else Usage()


def parse_settings[T: Section](
    section: type[T], settings: Mapping[str, Any], table: str = "", strict: bool = False
) -> T:
    """Validate `settings`, or raise one `InputError` that names every invalid setting.

    Parameters
    ----------
    section : type
        The declaration.
    settings : mapping
        The values, with a nested mapping for each nested section.
    table : str, default=""
        The section's key in a job file, if it is not the root.
    strict : bool, default=False
        Whether to reject values that need a conversion, such as "3" for an integer.
    """
    try:
        return section.model_validate(settings, strict=strict)
    except ValidationError as error:
        # A union reports one problem for each of its members, all under one key.
        problems = dict(_describe_problem(section, table, each) for each in error.errors()[::-1])
        lines = [t"\n  {message}" for message in reversed(problems.values())]
        raise InputError("The settings are not valid.", *lines) from None


def iterate_fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield the dotted key and the field of each setting, including those of nested sections."""
    for name, field in section.model_fields.items():
        key = prefix + (field.alias or name)
        yield key, field
        for member in get_member_types(field.annotation):
            if isinstance(member, type) and issubclass(member, Section):
                yield from iterate_fields(member, f"{key}.")


def get_member_types(annotation: Any) -> list[Any]:
    """Return the alternatives of a type annotation, without `Annotated` and `Union` wrappers."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return get_member_types(arguments[0])
    if origin is Union:
        return [member for argument in arguments for member in get_member_types(argument)]
    return [annotation]


def _describe_problem(
    section: type[Section], table: str, problem: Mapping[str, Any]
) -> tuple[str, Template]:
    """Return the key and the message for one entry of `ValidationError.errors()`."""
    prefix = f"{table}." if table else ""
    keys = [key for key, _ in iterate_fields(section, prefix)]
    key = prefix + ".".join(map(str, problem["loc"]))
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, InputError):  # raised by a check of several settings, which it names
        return key, t"{cause}."
    if problem["type"] == "extra_forbidden":
        return key, t"{key}: unknown key. {_suggest_key(key, keys)}"
    while key not in keys and "." in key:  # remove list indices and the names of union members
        key = key.rpartition(".")[0]
    value = problem["input"]
    is_printable = isinstance(value, str | int | float) and not key.endswith("options")
    actual = f"; got {value!r}" if is_printable else ""
    return key, t"{Setting(key)}: {cause or problem['msg']}{actual}."


def _suggest_key(unknown_key: str, keys: list[str]) -> str:
    table, _, name = unknown_key.rpartition(".")
    names = [key.rpartition(".")[2] for key in keys if key.rpartition(".")[0] == table]
    if matches := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {matches[0]!r}?"
    return f"The keys are {', '.join(names)}."
