"""The migration of a store's entries from format 1. It repeats no neighbor search.

Format 1 keeps an XXH3 hash in each array's attributes, and numbers the columns of a sparse block
locally. Its fit checkpoints are keyed by the package version, so no later fit can resume them.
"""

from contextlib import suppress
from typing import Any

import numpy as np
import xxhash
import zarr
from scipy import sparse

from dsemiboost.execution.session import Session
from dsemiboost.execution.tasks import map_tasks
from dsemiboost.rows import make_row_indices, make_spans, spans_to_chunks
from dsemiboost.similarity.sparse import write_matrix_block
from dsemiboost.storage import Location, Store
from dsemiboost.storage.blocks import ArrayGroup, DamagedBlockError, wrap_read_errors
from dsemiboost.storage.store import FORMAT_1_MANIFEST, read_entry_attributes
from dsemiboost.storage.zarr_store import open_zarr_store


def migrate_entries(session: Session, store: Store) -> None:
    """Rewrite each S of format 1 on the workers. An entry is removed only after its rewrite."""
    for old in filter(_is_format_1, store.list_entries("similarity")):
        with suppress(DamagedBlockError):  # the next fit that needs this S rebuilds it
            _migrate_similarity(session, store, old, read_entry_attributes(old))
        store.remove_entry(old)
    for old in filter(_is_format_1, store.list_entries("fits")):
        store.remove_entry(old)


def _is_format_1(entry: Location) -> bool:
    return (entry / FORMAT_1_MANIFEST).exists()


def _migrate_similarity(
    session: Session, store: Store, old: Location, manifest: dict[str, Any]
) -> None:
    settings = dict(manifest["settings"])
    del settings["version"]
    n_rows, n_blocks = settings["rows"], settings.pop("blocks")
    spans = make_spans(n_rows, -(-n_rows // n_blocks))
    entry = store.open_entry("similarity", settings)
    if settings["kind"] == "rbf":
        pairs = (old / "tiles").list_children()
        tasks = map_tasks("migrate", _migrate_panels, pairs, group=entry.group / "tiles")
    else:
        blocks = [old / "matrix" / str(index) for index in range(n_blocks)]
        groups = (entry.group / "matrix").list_blocks(n_blocks)
        tasks = map_tasks("migrate", _migrate_block, blocks, groups, spans, n_rows=n_rows)
    if manifest.get("facts") and tasks:
        session.compute(tasks, phase="Migrating")
    kept = {key: manifest[key] for key in ("facts", "sigma", "last_used") if key in manifest}
    entry.update_attributes(**kept, chunks=spans_to_chunks(spans))


def _migrate_block(old: Location, group: ArrayGroup, span: slice, n_rows: int) -> None:
    names = "weights", "indices", "indptr", "halo", "rows"
    data, indices, indptr, halo, row_order = (_read_array(old / name) for name in names)
    columns = np.concatenate([make_row_indices(span).astype(halo.dtype), halo])
    block = sparse.csr_array((data, columns[indices], indptr), (len(row_order), n_rows))
    write_matrix_block(group, block.sorted_indices(), row_order)


def _migrate_panels(pair: Location, group: ArrayGroup) -> None:
    for panel in pair.list_children():
        with suppress(DamagedBlockError):
            (group / pair.name).write_arrays(**{panel.name: _read_array(panel)})


def _read_array(location: Location) -> np.ndarray:
    with wrap_read_errors(location):
        array = zarr.open_array(open_zarr_store(location, read_only=True), zarr_format=3)
        values = np.asarray(array[...])
        if xxhash.xxh3_64_hexdigest(values.reshape(-1).data) != array.attrs["xxh3"]:
            raise ValueError("the checksum does not match")
    return values
