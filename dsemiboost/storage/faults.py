"""Classification of file-system errors: a missing path, a storage fault, or neither."""

import errno
import sys

from dsemiboost.errors import StoreError

# These describe the path or an argument, so a retry cannot succeed.
_CALLER_ERRNOS = frozenset(
    {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EINVAL, errno.ENAMETOOLONG, errno.ELOOP}
)
# The optional network clients, whose errors fsspec passes on or chains as the cause.
_CLIENT_ERRORS = (
    ("botocore.exceptions", "BotoCoreError"),
    ("botocore.exceptions", "ClientError"),
    ("aiohttp", "ClientError"),
)


class StorageIOError(StoreError):
    """An I/O operation failed. This says nothing about whether the file exists or is valid."""


def is_storage_fault(error: BaseException | None) -> bool:
    """Return whether a disk, a connection or a denied request caused `error`.

    A missing path and malformed content are not storage faults.
    """
    if error is None:
        return False
    if isinstance(error, StorageIOError):
        return True
    if _is_client_error(error):
        return _get_http_status(error) not in (404, 410)
    if isinstance(error, ConnectionError | TimeoutError | PermissionError):
        return True
    if isinstance(error, OSError) and error.errno and error.errno not in _CALLER_ERRNOS:
        return True
    # Some libraries, such as XlsxWriter, pass the OSError as an argument instead of chaining it.
    wrapped = (argument for argument in error.args if isinstance(argument, OSError))
    return is_storage_fault(error.__cause__ or next(wrapped, None))


def is_missing_path(error: BaseException) -> bool:
    """Return whether `error` proves that a path does not exist.

    fsspec's HTTP file system raises `FileNotFoundError` for every failure, so check the cause.
    """
    return isinstance(error, FileNotFoundError | NotADirectoryError) and not is_storage_fault(error)


def describe_fault(error: BaseException) -> str:
    """Return the cause of `error` without its path or URL, which may contain credentials."""
    if isinstance(error, FileNotFoundError) and is_storage_fault(error.__cause__):
        error = error.__cause__ or error
    if status := getattr(error, "status", None):
        return f"HTTP status {status}"
    return (getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")


def _is_client_error(error: BaseException) -> bool:
    return any(
        isinstance(error, getattr(sys.modules.get(module), name, ()))
        for module, name in _CLIENT_ERRORS
    )


def _get_http_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None) or {}  # botocore; aiohttp has `status`
    return response.get("ResponseMetadata", {}).get(
        "HTTPStatusCode", getattr(error, "status", None)
    )
