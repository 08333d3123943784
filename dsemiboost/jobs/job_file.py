"""Reading a job file, and merging the command line's values into it."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dsemiboost.errors import InputError
from dsemiboost.options import Section, get_usage, iterate_fields

MAX_JOB_FILE_BYTES = 1_000_000
MAX_JOB_FILE_DEPTH = 32


def read_settings(
    section: type[Section],
    job_file: str | None,
    flags: Mapping[str, Any],
    overrides: Mapping[str, Any],
) -> dict[str, Any]:
    """Merge a job file, flags and `--set` overrides, in ascending precedence.

    Parameters
    ----------
    section : type
        The declaration, which says which values are paths. Local paths become absolute.
    job_file : str or None
        The path of a TOML file.
    flags, overrides : mapping
        Values by dotted key, such as "data.label".
    """
    settings = {}
    if job_file:
        settings = _resolve_paths(section, _read_toml(job_file), Path(job_file).parent)
    if flags.keys() & {"cluster.address", "cluster.scheduler_file", "cluster.workers"}:
        # The flags name another cluster, so only the file's timeout still applies.
        cluster = settings.pop("cluster", {})
        if isinstance(cluster, dict) and "timeout" in cluster:
            settings["cluster"] = {"timeout": cluster["timeout"]}
    for key, value in {**flags, **overrides}.items():
        *table_names, name = key.split(".")
        table = settings
        for table_name in table_names:
            if not isinstance(table := table.setdefault(table_name, {}), dict):
                raise InputError(f"Cannot set {key}, since {table_name} is not a table.")
        table[name] = value
    return _resolve_paths(section, settings, Path())


def _read_toml(path: str) -> dict[str, Any]:
    too_deep = InputError(f"{path} nests tables or arrays over {MAX_JOB_FILE_DEPTH} levels deep.")
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_JOB_FILE_BYTES + 1)
        if len(content) > MAX_JOB_FILE_BYTES:
            raise ValueError(f"a job file has at most {MAX_JOB_FILE_BYTES:,} bytes")
        settings = tomllib.loads(content.decode("utf-8-sig"))
    except RecursionError:
        raise too_deep from None
    except OSError as error:
        raise InputError(f"Cannot read the job file {path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    if _exceeds_depth(settings, MAX_JOB_FILE_DEPTH):
        raise too_deep
    return settings


def _exceeds_depth(value: Any, max_depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return max_depth == 0 or any(_exceeds_depth(child, max_depth - 1) for child in children)


def _resolve_paths(section: type[Section], settings: dict[str, Any], base: Path) -> dict[str, Any]:
    """Resolve local paths against `base`, since each worker has its own working directory."""

    def resolve_path(value: Any) -> Any:
        if isinstance(value, list):
            return [resolve_path(item) for item in value]
        if not isinstance(value, str) or not value or "://" in value:
            return value
        path = (base / Path(value).expanduser()).absolute()
        # ".." after a symbolic link is the parent of the link's target.
        return str(path.resolve() if ".." in path.parts else path)

    for key, field in iterate_fields(section):
        table_name, _, name = key.rpartition(".")
        table = settings.get(table_name) if table_name else settings
        if not isinstance(table, dict) or name not in table:
            continue
        # A text model is a path only if it exists. Otherwise it is a name on the hub.
        is_model_directory = key == "model.text_model" and (base / str(table[name])).is_dir()
        if get_usage(field).is_path or is_model_directory:
            table[name] = resolve_path(table[name])
    return settings
