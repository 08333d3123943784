"""The marker that records which kind of directory dsemiboost wrote, and in which format."""

from collections.abc import Collection
from contextlib import suppress

from dsemiboost.errors import StoreError
from dsemiboost.storage.location import Location

MARKER_FILE = "dsemiboost-{kind}.json"
_ZARR_METADATA_FILE = "zarr.json"


def claim_directory(
    directory: Location,
    kind: str,
    names: Collection[str] | None = None,
    *,
    format_version: int = 1,
    zarr_group: bool = False,
) -> int:
    """Check the directory's format marker, or write one if it has none.

    Parameters
    ----------
    directory : Location
    kind : str
        What the directory contains: "store" or "output".
    names : collection of str, optional
        The entries that an unmarked directory must not have. By default it must be empty.
    format_version : int
        The format of a new directory, and the newest that is accepted.
    zarr_group : bool
        Whether a new marker is an attribute of a zarr group, instead of a file of its own.

    Returns
    -------
    int
        The directory's format.
    """
    if directory.exists() and not directory.is_directory():
        raise StoreError(f"{directory} is a file. Specify a directory for the {kind}.")
    present = [child.name for child in directory.list_children()]
    if (found := read_directory_format(directory, kind)) is not None:
        if found not in range(1, format_version + 1):
            raise StoreError(
                f"The {kind} at {directory} has format {found}; expected at most {format_version}. "
                "Upgrade dsemiboost, or specify a new directory."
            )
        return found
    reserved = {*(present if names is None else names), *[_ZARR_METADATA_FILE] * zarr_group}
    if conflicts := sorted(reserved.intersection(present)):
        raise StoreError(
            f"{directory} contains {conflicts[0]!r}, which dsemiboost did not write. "
            f"Specify a new or empty directory for the {kind}."
        )
    write_directory_format(directory, kind, format_version, zarr_group=zarr_group)
    return format_version


def read_directory_format(directory: Location, kind: str) -> int | None:
    """Return the format in the directory's marker for `kind`, or None if there is no marker."""
    with suppress(FileNotFoundError):
        marker = (directory / MARKER_FILE.format(kind=kind)).read_json()
        return marker.get("format", 0) if isinstance(marker, dict) else 0
    with suppress(FileNotFoundError):
        match (directory / _ZARR_METADATA_FILE).read_json():
            case {"attributes": {"dsemiboost": {"kind": found, "format": int(version)}}}:
                return version if found == kind else None
    return None


def write_directory_format(
    directory: Location, kind: str, format_version: int, *, zarr_group: bool = False
) -> None:
    """Write the directory's marker, replacing an earlier one."""
    marker = directory / MARKER_FILE.format(kind=kind)
    if not zarr_group:
        marker.write_json({"format": format_version})
        return
    attributes = {"dsemiboost": {"kind": kind, "format": format_version}}
    metadata = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    (directory / _ZARR_METADATA_FILE).write_json(metadata)
    marker.remove_path()
