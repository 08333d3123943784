"""The file-system layer, and the zarr store, locks and atomic outputs that are built on it."""

from dsemiboost.storage.faults import StorageIOError, is_storage_fault
from dsemiboost.storage.location import FileInfo, Location
from dsemiboost.storage.lock import check_lock_held, hold_lock
lazy from dsemiboost.storage.store import Store

__all__ = [
    "FileInfo",
    "Location",
    "StorageIOError",
    "Store",
    "check_lock_held",
    "hold_lock",
    "is_storage_fault",
]
