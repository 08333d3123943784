"""Masking of credentials in summaries, logs and error messages."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from dsemiboost.storage.location import LOGIN_PATTERN

_SECRET_NAME = re.compile(
    r"(^|_|api)key|secret|token|passw|credential|auth(orization)?$|connection_str", re.IGNORECASE
)
_URL_SECRETS = re.compile(rf"{LOGIN_PATTERN.pattern}|(?<=[?&])[\w-]+=[^&\s'\"]+")
_MIN_SECRET_LENGTH = 8  # masking shorter values would corrupt ordinary words
_MASK = "***"
# The keys of these settings are the user's columns and classes, which may be named "key".
_DATA_KEYED_SETTINGS = ("column_types", "class_prior", "class_weight")


def mask_text(text: str, settings: Mapping[str, Any]) -> str:
    """Mask logins and queries in URLs, and the credentials in `settings` or the environment."""
    text = _URL_SECRETS.sub(_MASK, text)
    for secret in sorted(_find_secrets({**os.environ, **settings}), key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, _MASK)
    return text


def mask_settings(value: Any) -> Any:
    """Return a copy of nested settings with the credentials masked."""
    if isinstance(value, Mapping):
        return {key: _mask_setting(str(key), item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [mask_settings(item) for item in value]
    return _URL_SECRETS.sub(_MASK, value) if isinstance(value, str) else value


def _mask_setting(name: str, value: Any) -> Any:
    if name in _DATA_KEYED_SETTINGS:
        return value
    # Options belong to other libraries, which may keep a credential under any name.
    is_sensitive = name.endswith("options") or _SECRET_NAME.search(name)
    return _MASK if value and is_sensitive else mask_settings(value)


def _find_secrets(value: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            if key not in _DATA_KEYED_SETTINGS:
                yield from _find_secrets(item, is_secret or bool(_SECRET_NAME.search(str(key))))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _find_secrets(item, is_secret)
    elif isinstance(value, str):
        if is_secret:
            yield value
        for login in LOGIN_PATTERN.findall(value):
            if ":" in login:  # file systems quote parts of a URL in their errors
                yield from (login, login.partition("/")[0], login.partition(":")[2])
