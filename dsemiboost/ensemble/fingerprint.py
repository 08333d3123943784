"""A hash of a learner's parameters and code, by which a stored fit is recognized."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from pickle import PicklingError
from types import CodeType, FunctionType, ModuleType
from typing import Any
from uuid import uuid4

import joblib
from sklearn.base import clone

# Their code is identified by their version, or does not change what a learner does.
_STABLE_PACKAGES = {"dsemiboost", "numpy", "pandas", "scipy", "sklearn"} | sys.stdlib_module_names
_INSTALLATION_DIRECTORIES = {"site-packages", "dist-packages"}


def fingerprint_estimator(estimator: Any) -> str:
    """Return a hash of the estimator's parameters and code, equal in every process."""
    definitions = [
        d for d in dict.fromkeys(_find_definitions(estimator)) if not _is_stable(d.__module__)
    ]
    code = [*map(_describe_definition, definitions), *_read_local_modules(definitions)]
    try:
        return str(joblib.hash([clone(estimator), code] if code else clone(estimator)))
    except PicklingError:
        return uuid4().hex  # a lambda's closure cannot be compared, so disable reuse


def _is_stable(module_name: str | None) -> bool:
    return (module_name or "builtins").partition(".")[0] in _STABLE_PACKAGES


def _read_local_modules(definitions: list[Any]) -> list[bytes]:
    """Read the modules outside installed packages that `definitions` reach through imports."""
    sources: dict[str, bytes] = {}
    pending = list(definitions)
    while pending:
        module = inspect.getmodule(pending.pop())
        if module is None or module.__name__ in sources or _is_stable(module.__name__):
            continue
        path = Path(getattr(module, "__file__", None) or "")
        if _INSTALLATION_DIRECTORIES.isdisjoint(path.parts):
            sources[module.__name__] = path.read_bytes() if path.is_file() else b""
            kinds = ModuleType, type, FunctionType
            pending += [value for value in vars(module).values() if isinstance(value, kinds)]
    return [sources[name] for name in sorted(sources)]


def _find_definitions(value: Any) -> Iterator[Any]:
    """Yield the functions, and the classes with their bases, that `value` is made of."""
    if inspect.isfunction(value):
        yield value
        return
    yield from (value if isinstance(value, type) else type(value)).__mro__
    parts: Any = ()
    if isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
    elif isinstance(value, partial):
        parts = value.func, value.args, value.keywords
    elif hasattr(value, "get_params") and not isinstance(value, type):
        parts = value.get_params(deep=False).values()
    for part in parts:
        yield from _find_definitions(part)


def _describe_definition(definition: Any) -> str:
    """Hash the source file, and the loaded bytecode, which differs from it after an edit."""
    source = b""
    with suppress(OSError, TypeError):  # a notebook has no source file
        source = Path(inspect.getfile(definition)).read_bytes()
    package = sys.modules.get(definition.__module__.partition(".")[0])
    members = vars(definition).values() if isinstance(definition, type) else [definition]
    functions = [inspect.unwrap(getattr(member, "__func__", member)) for member in members]
    bytecode = [_describe_code(each.__code__) for each in functions if inspect.isfunction(each)]
    return str(joblib.hash([source, repr([getattr(package, "__version__", None), bytecode])]))


def _describe_code(value: Any) -> Any:
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, *map(_describe_code, value.co_consts)]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value
