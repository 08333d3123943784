"""The store: a zarr group with one entry for each S and each fit, named by its settings."""

import json
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Literal, Self, get_args

import xxhash

from dsemiboost.storage.blocks import ArrayGroup
from dsemiboost.storage.location import Location
from dsemiboost.storage.lock import LOCK_DIRECTORY, check_lock_held, hold_lock
from dsemiboost.storage.markers import claim_directory, write_directory_format

type EntryKind = Literal["similarity", "fits", "embeddings"]

STORE_FORMAT = 2
FORMAT_1_MANIFEST = "manifest.json"  # format 1 has this file in place of a group's attributes
_ENTRY_KINDS = get_args(EntryKind.__value__)
_METADATA_FILE = "zarr.json"


def hash_settings(settings: Mapping[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(settings, sort_keys=True).encode())


class StoreEntry:
    """A group whose content follows from `settings`. Its attributes record those and more."""

    def __init__(self, parent: Location, settings: Mapping[str, Any]) -> None:
        self.key = hash_settings({"format": STORE_FORMAT, **settings})
        self.group = ArrayGroup(parent / self.key)
        self.attributes = read_entry_attributes(self.group.root) or {"settings": dict(settings)}
        self.update_attributes()

    def update_attributes(self, **attributes: Any) -> None:
        """Write these attributes, and mark the entry as the most recently used."""
        self.attributes.update({"last_used": time.time(), **attributes})
        _write_group(self.group.root, self.attributes)


class Store:
    """A directory of similarity matrices and checkpoints. Other files in it are left alone."""

    def __init__(self, location: Location) -> None:
        self.location = location

    @contextmanager
    def acquire_lock(self) -> Iterator[Self]:
        """Create the store if it is new, and hold its lock."""
        location, names = self.location, (*_ENTRY_KINDS, "lock")
        found = claim_directory(
            location, "store", names, format_version=STORE_FORMAT, zarr_group=True
        )
        if found == 1:  # its entries are migrated by the workers, when a fit starts
            with hold_lock(location):
                write_directory_format(location, "store", STORE_FORMAT, zarr_group=True)
            (location / LOCK_DIRECTORY).remove_if_empty()
        lock_directory = ArrayGroup(location).create_file_directory("lock") / "holders"
        with hold_lock(location, lock_directory) as self.lock_file:
            yield self

    def open_entry(self, kind: EntryKind, settings: Mapping[str, Any]) -> StoreEntry:
        _write_group(self.location / kind, {})
        return StoreEntry(self.location / kind, settings)

    def list_entries(self, kind: EntryKind) -> list[Location]:
        children = (self.location / kind).list_children()
        return [child for child in children if re.fullmatch("[0-9a-f]{32}", child.name)]

    def remove_entry(self, entry: Location) -> None:
        check_lock_held(self.lock_file)
        entry.remove_path()

    def get_available_bytes(self, n_rows: int) -> int | None:
        """Return the disk space for an S of `n_rows`, or None for remote storage.

        A stored S of that size may be the one that is needed, so its space counts as available.
        """
        if not self.location.is_local:
            return None
        sizes = (
            sum(file.size for file in entry.list_files())
            for entry in self.list_entries("similarity")
            if read_entry_attributes(entry).get("settings", {}).get("rows") == n_rows
        )
        return shutil.disk_usage(self.location.path).free + max(sizes, default=0)

    def prune_entries(self, keep: int, protected_key: str | None = None) -> None:
        """Keep only `protected_key` and the `keep` most recently used entries of each kind."""
        with self.acquire_lock():
            for kind in _ENTRY_KINDS:
                entries = sorted(self.list_entries(kind), key=_read_last_used, reverse=True)
                for entry in entries[keep:]:
                    if entry.name != protected_key:
                        self.remove_entry(entry)


def read_entry_attributes(entry: Location) -> dict[str, Any]:
    """Return the attributes of an entry of any format, or none if it does not exist."""
    with suppress(FileNotFoundError):
        return (entry / _METADATA_FILE).read_json().get("attributes", {})
    with suppress(FileNotFoundError):
        return (entry / FORMAT_1_MANIFEST).read_json()
    return {}


def _write_group(location: Location, attributes: Mapping[str, Any]) -> None:
    # Written through `Location`, which syncs the file to disk; zarr does not.
    metadata = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    (location / _METADATA_FILE).write_json(metadata)


def _read_last_used(entry: Location) -> float:
    return read_entry_attributes(entry).get("last_used", 0.0)
