"""A zarr store for a `Location`."""

import asyncio
from collections.abc import AsyncIterator, Iterable

from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import (
    ByteRequest,
    OffsetByteRequest,
    RangeByteRequest,
    Store,
    SuffixByteRequest,
)
from zarr.storage import LocalStore

from dsemiboost.storage.location import Location


def open_zarr_store(location: Location, read_only: bool = False) -> Store:
    """Return a picklable zarr store whose root is `location`."""
    if location.is_local:
        return LocalStore(location.path, read_only=read_only)
    return RemoteZarrStore(location, read_only=read_only)


class RemoteZarrStore(Store):
    """A store with the guarantees of `Location`. zarr's `FsspecStore` deletes by pattern."""

    supports_writes = True
    supports_deletes = True
    supports_listing = True

    def __init__(self, location: Location, read_only: bool = False) -> None:
        super().__init__(read_only=read_only)
        self.location = location

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteZarrStore) and self.location == other.location

    def __str__(self) -> str:
        return str(self.location)

    def with_read_only(self, read_only: bool = False) -> RemoteZarrStore:
        return RemoteZarrStore(self.location, read_only)

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        start = end = None
        match byte_range:
            case RangeByteRequest():
                start, end = byte_range.start, byte_range.end
            case OffsetByteRequest():
                start = byte_range.offset
            case SuffixByteRequest():
                start = -byte_range.suffix
        try:
            data = await asyncio.to_thread(self._locate_key(key).read_bytes, start, end)
        except FileNotFoundError:
            return None
        return prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return await asyncio.gather(*(self.get(key, prototype, span) for key, span in key_ranges))

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread(self._locate_key(key).exists)

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()
        await asyncio.to_thread(self._locate_key(key).write_bytes, value.to_bytes())

    async def delete(self, key: str) -> None:
        self._check_writable()
        await asyncio.to_thread(self._locate_key(key).remove_path)

    async def delete_dir(self, prefix: str) -> None:
        await self.delete(prefix)

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for file in await asyncio.to_thread(self._locate_key(prefix).list_files):
            yield file.location.get_relative_path(self.location)

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for child in await asyncio.to_thread(self._locate_key(prefix).list_children):
            yield child.name

    def _locate_key(self, key: str) -> Location:
        return self.location / key.strip("/") if key.strip("/") else self.location
