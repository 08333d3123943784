"""Immutable blocks that a worker spills only once.

Dask deletes a spill file when it reads it, so a block that every round reads would be written
again in every round. A `CachedBlock` is an ordinary task result until its worker first spills it.
It then moves to a file of its own, which tasks map, and Dask spills only a reference to that file.
"""

import asyncio
import mmap
import weakref
from pathlib import Path
from pickle import PickleBuffer
from typing import Any
from uuid import uuid4

import cloudpickle
import dask
from dask.sizeof import sizeof
from distributed import Worker, get_worker
from distributed.protocol import dask_deserialize, dask_serialize

from dsemiboost.errors import ClusterError

RELEASE_CHECK_INTERVAL = 2.0  # seconds
_ALIGNMENT = 64  # bytes
# These pass a context to serializers, by which a transfer differs from a spill.
_PROTOCOLS = ("tcp://", "tls://")


class BlockFile:
    """A pickled value whose arrays are memory-mapped. The file is deleted with this object."""

    def __init__(self, directory: str | Path, value: Any) -> None:
        self.path = Path(directory, f"semiboost-{uuid4().hex}")
        weakref.finalize(self, self.path.unlink, missing_ok=True)
        buffers: list[PickleBuffer] = []
        pickled = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        self._spans: list[slice] = []
        with self.path.open("xb") as file:
            for frame in (pickled, *(buffer.raw() for buffer in buffers)):
                file.write(bytes(-file.tell() % _ALIGNMENT))
                self._spans.append(slice(file.tell(), file.tell() + file.write(frame)))

    def read_value(self) -> Any:
        try:
            with self.path.open("rb") as file:
                # Copy-on-write, since SciPy sorts indices in place.
                content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        except OSError as error:
            raise ClusterError(
                f"Cannot read the spilled block {self.path}: {error.strerror}. Give the workers a "
                "local_directory that nothing else cleans."
            ) from error
        pickled, *buffers = (content[span] for span in self._spans)
        return cloudpickle.loads(pickled, buffers=buffers)


class CachedBlock:
    """The result of the task `key`, in memory or in a `BlockFile`. It is pickled by value.

    The scheduler keeps the size that it had in memory, and so still places tasks beside it.
    """

    def __init__(self, key: Any, content: Any, worker: Worker | None = None) -> None:
        self.key, self.content = key, content
        self.worker = worker  # unknown for a replica, until a task reads it

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedBlock, (self.key, self.get_value())

    def get_value(self) -> Any:
        content = self.content
        return content.read_value() if isinstance(content, BlockFile) else content


def wrap_block(value: Any) -> CachedBlock:
    """Wrap the result of the current task."""
    worker = get_worker()
    return CachedBlock(worker.get_current_task(), value, worker)


def unwrap_block(block: CachedBlock) -> Any:
    block.worker = get_worker()
    return block.get_value()


# By file name, each spilled block whose key its worker still has.
_spilled_blocks: dict[str, CachedBlock] = {}


@sizeof.register(CachedBlock)
def _measure_block(block: CachedBlock) -> int:
    return sizeof(block.content)


@dask_serialize.register(CachedBlock)
def _spill_block(block: CachedBlock, context: Any = None) -> tuple[dict[str, str], list[bytes]]:
    """Serialize a reference to the block's file. `NotImplementedError` makes Dask pickle it."""
    worker = block.worker
    if context is not None or worker is None or not _can_write_files(worker):
        raise NotImplementedError
    if not isinstance(block.content, BlockFile):
        block.content = BlockFile(worker.local_directory, block.content)
    if (name := block.content.path.name) not in _spilled_blocks:
        _spilled_blocks[name] = block
        worker.loop.add_callback(_forget_when_released, name, worker)
    return {"name": name}, []


@dask_deserialize.register(CachedBlock)
def _unspill_block(header: dict[str, str], frames: list[bytes]) -> CachedBlock:
    return _spilled_blocks[header["name"]]


def _can_write_files(worker: Worker) -> bool:
    is_limited = dask.config.get("distributed.worker.memory.max-spill") is not False
    return worker.address.startswith(_PROTOCOLS) and not is_limited


async def _forget_when_released(name: str, worker: Worker) -> None:
    """Poll, since Dask drops a spilled key without deserializing its value."""
    try:
        while _spilled_blocks[name].key in worker.data:
            await asyncio.sleep(RELEASE_CHECK_INTERVAL)
    finally:
        del _spilled_blocks[name]
