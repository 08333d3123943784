"""Named arrays in a zarr group, which read back exactly as written or raise an error."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec

from dsemiboost.errors import StoreError
from dsemiboost.storage.faults import StorageIOError, describe_fault
from dsemiboost.storage.location import Location
from dsemiboost.storage.zarr_store import open_zarr_store


class DamagedBlockError(StoreError):
    """A stored array is missing or fails its checksum. It can be computed again."""


@dataclass(frozen=True)
class ArrayGroup:
    """The group at `path` in the zarr hierarchy at `root`. Workers receive it pickled."""

    root: Location
    path: str = ""

    def __truediv__(self, name: str | int) -> Self:
        return replace(self, path=f"{self.path}/{name}".lstrip("/"))

    @property
    def location(self) -> Location:
        return self.root / self.path

    def list_blocks(self, n_blocks: int) -> list[Self]:
        """Return one subgroup for each block of rows. Blocks may differ in size."""
        return [self / index for index in range(n_blocks)]

    def write_arrays(self, **arrays: np.ndarray) -> None:
        """Write each array as one chunk with a checksum. Repeating a write is harmless."""
        for name, values in arrays.items():
            try:
                zarr.create_array(
                    open_zarr_store(self.root),
                    name=(self / name).path,
                    data=values,
                    chunks=tuple(max(length, 1) for length in values.shape),
                    # zstd would save a tenth of the space and double the time to read.
                    compressors=Crc32cCodec(),
                    config={"write_empty_chunks": True},
                    overwrite=True,
                )
            except OSError as error:
                message = f"Cannot write {(self / name).location}: {describe_fault(error)}."
                raise StorageIOError(message) from error

    def read_array(self, name: str) -> np.ndarray:
        """Read an array, or raise `DamagedBlockError` if it is missing or damaged."""
        location = (self / name).location
        with wrap_read_errors(location):
            array = zarr.open_array(open_zarr_store(location, read_only=True), zarr_format=3)
            return np.asarray(array.with_config({"read_missing_chunks": False})[...])

    def verify_arrays(self, *names: str) -> bool:
        """Return whether all the named arrays are present and intact."""
        try:
            for name in names:
                self.read_array(name)
        except DamagedBlockError:
            return False
        return True

    def create_file_directory(self, name: str) -> Location:
        """Create a directory for other files. It is an empty array, which zarr does not list."""
        location = (self / name).location
        if not (location / "zarr.json").exists():
            metadata = zarr.create_array({}, shape=(0,), dtype="uint8").metadata
            (location / "zarr.json").write_json(metadata.to_dict())
        return location


@contextmanager
def wrap_read_errors(location: Location) -> Iterator[None]:
    """Distinguish a damaged array, which can be rebuilt, from a storage fault, which cannot."""
    try:
        yield
    except StorageIOError:
        raise
    except (KeyError, TypeError, ValueError, FileNotFoundError) as error:
        raise DamagedBlockError(
            f"The stored array {location} is missing or damaged. Fit again to rebuild it."
        ) from error
    except OSError as error:
        raise StorageIOError(f"Cannot read {location}: {describe_fault(error)}.") from error
