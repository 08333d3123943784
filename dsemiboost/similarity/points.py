"""The rows of X as float32 points in the space where they are compared."""

from contextlib import suppress
from functools import cached_property

import dask.array as da
import numpy as np
from scipy import sparse

from dsemiboost.data.table import BlockTable, sample_rows
from dsemiboost.execution.tasks import create_task, make_meta, map_blocks
from dsemiboost.rows import Rows
from dsemiboost.similarity import tiles
from dsemiboost.similarity.embedding import Embedding, fit_embedding, restore_embedding
from dsemiboost.storage.blocks import DamagedBlockError
from dsemiboost.storage.store import StoreEntry


class Points:
    """Computed on first use, since a stored S may make them unnecessary.

    They depend on neither the labels nor the fit's seed, so one S serves every later fit.
    """

    def __init__(self, table: BlockTable, is_embedded: bool) -> None:
        self.table = table
        self._is_embedded = is_embedded
        self._entry: StoreEntry | None = None

    def use_entry(self, entry: StoreEntry | None) -> None:
        """Keep the embedding with the stored S in `entry`, or use the one that it holds."""
        self._entry = entry

    @cached_property
    def embedding(self) -> Embedding:
        """The map from the rows of `table.numeric` to points."""
        entry, table = self._entry, self.table.numeric
        if entry and (names := entry.attributes.get("embedding")):
            with suppress(DamagedBlockError):
                group = entry.group / "embedding"
                return restore_embedding({name: group.read_array(name) for name in names})
        encoder = table.features.encoder
        n_text_columns = encoder.width - encoder.table_width if encoder else 0
        sample = table.sample_for_statistics()
        task = create_task("fit-embedding", fit_embedding, sample, 0, n_text_columns)
        [embedding] = table.session.compute([task])
        if entry:
            (entry.group / "embedding").write_arrays(**(arrays := embedding.to_arrays()))
            entry.update_attributes(embedding=list(arrays))
        return embedding

    @cached_property
    def array(self) -> da.Array:
        table = self.table.numeric
        session = table.session
        if self._is_embedded:
            embedding = session.broadcast_value("embedding", self.embedding)
            meta = make_meta(np.float32, self.embedding.n_dimensions)
            points = map_blocks("embed", _embed_rows, table.blocks, meta=meta, embedding=embedding)
        else:
            center = create_task("fit-center", _compute_center, table.sample_for_statistics())
            meta = make_meta(np.float32, table.blocks.shape[1])
            points = map_blocks("center", _center_rows, table.blocks, meta=meta, center=center)
        return session.cache_blocks(points, phase="Space")[0]

    def release_memory(self) -> None:
        """Free the points on the workers, unless S refers to them."""
        vars(self).pop("array", None)

    def estimate_bandwidth(self, percentile: float) -> float:
        sample = sample_rows(self.array, 2 * tiles.BANDWIDTH_ROWS)
        sigma = create_task("bandwidth", tiles.estimate_bandwidth, sample, percentile)
        return self.table.session.compute([sigma])[0]


def _embed_rows(block: Rows, embedding: Embedding) -> np.ndarray:
    return embedding.transform(block)


def _compute_center(sample: Rows) -> np.ndarray | None:
    if sparse.issparse(sample):
        return None
    return np.ma.masked_invalid(sample).mean(axis=0, dtype=np.float64).filled(0)


def _center_rows(block: Rows, center: np.ndarray | None) -> Rows:
    """A shift changes no distance, and preserves precision in the conversion to float32."""
    points = (block if center is None else block - center).astype(np.float32)
    np.nan_to_num(points.data if sparse.issparse(points) else points, copy=False)
    return points
