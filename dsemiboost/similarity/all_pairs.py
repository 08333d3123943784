"""The exact S between all pairs of rows, of which only the upper triangle is computed."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.delayed import Delayed

from dsemiboost.execution.session import Session
from dsemiboost.execution.tasks import get_blocks, make_meta, map_blocks, map_tasks
from dsemiboost.rows import Rows, chunks_to_spans, make_row_indices
from dsemiboost.similarity import tiles
from dsemiboost.similarity.base import RowTransform, SimilarityMatrix, to_float32
from dsemiboost.similarity.tiles import PANEL_SIZE, TILE_SIZE, Region, Tile
from dsemiboost.storage.blocks import ArrayGroup


class BlockPair(NamedTuple):
    """The chunk of S between the row blocks i ≤ j."""

    i: int
    j: int
    region: Region

    @property
    def on_diagonal(self) -> bool:
        return self.i == self.j

    def list_panels(self) -> dict[str, Region]:
        """List the units of storage, by array name."""
        return {
            f"{self.i}-{self.j}/{panel.rows.start}-{panel.columns.start}": panel
            for panel in self.region.split_squares(PANEL_SIZE, self.on_diagonal)
        }

    def list_tiles(self, panel: Region | None = None) -> list[Region]:
        """List tiles panel by panel, so that sums have one order for every source of tiles."""
        panels = [panel] if panel else self.list_panels().values()
        return [tile for one in panels for tile in one.split_squares(TILE_SIZE, self.on_diagonal)]


class TileSource(NamedTuple):
    """The tiles of the k-th block pair are `iterate_tiles(pair, operands[k])`."""

    iterate_tiles: Callable[[BlockPair, Any], Iterator[Tile]]
    operands: Sequence[Any]


class AllPairsSimilarity(SimilarityMatrix):
    """S with a dense chunk for each pair of row blocks.

    A product streams each chunk of the upper triangle tile by tile, and uses each tile for both of
    its sides. So no chunk has to fit in memory, as it would for Dask's own `matrix @ V`.
    """

    def __init__(
        self, session: Session, chunks: Sequence[int], source: TileSource, facts: dict[str, Any]
    ) -> None:
        spans, meta = chunks_to_spans(chunks), make_meta(int)
        rows = map_blocks("range", make_row_indices, spans, meta=meta, chunks=chunks, inline=True)
        super().__init__(session, rows, {"layout": "all pairs", **facts}, chunks)
        self.pairs, self.source = list_block_pairs(chunks), source

    @cached_property
    def matrix(self) -> da.Array:  # type: ignore[override]
        grid: list[list[Any]] = [[None] * len(self.input_chunks) for _ in self.input_chunks]
        for pair, values in zip(
            self.pairs, assemble_chunks(self.source, self.input_chunks), strict=True
        ):
            chunk = da.from_delayed(values, pair.region.shape, np.float32)
            grid[pair.j][pair.i], grid[pair.i][pair.j] = chunk.T, chunk
        return da.block(grid)

    def multiply_blocks(self, V: da.Array) -> da.Array:
        return self.multiply_encoded(V, to_float32, V.shape[1])

    def multiply_encoded(self, codes: da.Array, expand: RowTransform, n_columns: int) -> da.Array:
        blocks = map_tasks("expand", expand, codes)
        products = map_tasks(
            "multiply",
            _multiply_chunk,
            self.pairs,
            self.source.operands,
            [blocks[pair.i] for pair in self.pairs],
            [blocks[pair.j] for pair in self.pairs],
            iterate_tiles=self.source.iterate_tiles,
        )
        terms: list[list[Delayed]] = [[] for _ in blocks]
        sides: list[list[int]] = [[] for _ in blocks]
        for pair, product in zip(self.pairs, products, strict=True):
            for side, block in enumerate((pair.i, pair.j)):
                terms[block].append(product)
                sides[block].append(side)
        meta = make_meta(np.float32, n_columns)
        return map_blocks(
            "sum-products",
            _sum_terms,
            terms,
            sides,
            meta=meta,
            chunks=self.input_chunks,
            inline=True,
        )

    def compute_mean_degree(self) -> float:
        degrees = self.multiply_blocks(da.ones((self.shape[0], 1), chunks=(self.input_chunks, 1)))
        totals = self.session.compute(map_tasks("sum-degrees", np.sum, degrees, dtype=np.float64))
        return float(sum(totals)) / self.shape[0]

    def to_dask(self) -> da.Array:
        return self.matrix


def list_block_pairs(chunks: Sequence[int]) -> list[BlockPair]:
    return [
        BlockPair(i, j, Region(slice(0, chunks[i]), slice(0, chunks[j])))
        for i, j in combinations_with_replacement(range(len(chunks)), 2)
    ]


def recompute_tiles(points: da.Array, sigma: float) -> TileSource:
    """Make a source that computes each tile when it is used."""
    return TileSource(partial(_compute_tiles, sigma=sigma), _pair_blocks(points))


def persist_tiles(session: Session, chunks: list[Delayed]) -> TileSource:
    """Make a source from the dense chunk of each block pair, kept in Dask's memory and spill."""
    return TileSource(_slice_tiles, session.persist(chunks, phase="Similarity")[0])


def store_tiles(
    session: Session, points: da.Array, sigma: float, group: ArrayGroup
) -> tuple[TileSource, int]:
    """Make a source that reads from `group`. Also count the panels that had to be written."""
    pairs, operands = list_block_pairs(points.chunks[0]), _pair_blocks(points)
    writes = map_tasks("write-tiles", _write_panels, pairs, operands, sigma=sigma, group=group)
    n_written = sum(session.compute(writes, phase="Similarity"))
    return TileSource(_read_tiles, [group] * len(pairs)), n_written


def assemble_chunks(source: TileSource, chunks: Sequence[int]) -> list[Delayed]:
    """Return the dense chunk of each block pair."""
    inputs = list_block_pairs(chunks), source.operands
    return map_tasks("assemble", _assemble_chunk, *inputs, iterate_tiles=source.iterate_tiles)


def _pair_blocks(points: da.Array) -> list[list[Delayed]]:
    blocks = get_blocks(points)
    return [[blocks[pair.i], blocks[pair.j]] for pair in list_block_pairs(points.chunks[0])]


def _compute_tiles(pair: BlockPair, points: list[Rows], sigma: float) -> Iterator[Tile]:
    return tiles.compute_rbf_tiles(points[0], points[1], sigma, pair.list_tiles())


def _slice_tiles(pair: BlockPair, chunk: np.ndarray) -> Iterator[Tile]:
    return ((region, chunk[region]) for region in pair.list_tiles())


def _read_tiles(pair: BlockPair, group: ArrayGroup) -> Iterator[Tile]:
    for name, panel in pair.list_panels().items():
        values = group.read_array(name)
        for region in pair.list_tiles(panel):
            yield region, values[region.relative_to(panel)]


def _write_panels(pair: BlockPair, points: list[Rows], sigma: float, group: ArrayGroup) -> int:
    """Write the panels that are missing or damaged, and count them."""
    panels = pair.list_panels()
    missing = {name: panel for name, panel in panels.items() if not group.verify_arrays(name)}
    for name, panel in missing.items():
        computed = tiles.compute_rbf_tiles(points[0], points[1], sigma, pair.list_tiles(panel))
        mirror = pair.on_diagonal and panel.rows == panel.columns
        group.write_arrays(**{name: tiles.assemble_tiles(computed, panel, mirror)})
    return len(missing)


def _assemble_chunk(pair: BlockPair, operand: Any, iterate_tiles: Callable[..., Any]) -> np.ndarray:
    return tiles.assemble_tiles(iterate_tiles(pair, operand), pair.region, pair.on_diagonal)


def _multiply_chunk(
    pair: BlockPair,
    operand: Any,
    left: np.ndarray,
    right: np.ndarray,
    iterate_tiles: Callable[..., Any],
) -> tuple[np.ndarray, np.ndarray]:
    return tiles.multiply_tiles(iterate_tiles(pair, operand), left, right, pair.on_diagonal)


def _sum_terms(products: list[tuple[np.ndarray, np.ndarray]], sides: list[int]) -> Any:
    return sum(product[side] for product, side in zip(products, sides, strict=True))
