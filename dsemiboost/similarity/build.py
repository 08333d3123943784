"""Building S from the points: by a search, from a store, or by patching a stored S."""

from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal

from dsemiboost.execution.tasks import make_meta, map_blocks, map_tasks
from dsemiboost.progress import logger
from dsemiboost.similarity import all_pairs, graph
from dsemiboost.similarity.append import RebuildRequiredError, append_rows, find_prefix_entry
from dsemiboost.similarity.base import SimilarityMatrix
from dsemiboost.similarity.points import Points
from dsemiboost.similarity.search import SearchResult, search_neighbors
from dsemiboost.similarity.sparse import (
    SparseSimilarity,
    read_matrix,
    write_matrix_block,
)
from dsemiboost.storage.blocks import ArrayGroup, DamagedBlockError
from dsemiboost.storage.store import Store, StoreEntry

type TileStorage = Literal["recomputed", "memory", "store"]


@dataclass(frozen=True)
class SimilarityConfig:
    """All that S depends on, besides the data."""

    kind: str  # "knn" or "rbf"
    is_embedded: bool  # whether the features are scaled and projected
    n_neighbors: int
    sigma: float | None
    sigma_percentile: float | None  # if both are None, each row's neighbors set its scale


def build_similarity(
    points: Points, config: SimilarityConfig, tiles: TileStorage | None, store: Store | None
) -> SimilarityMatrix:
    """Build S. With a `store`, reuse whatever it holds intact, and write the rest to it."""
    entry = store.open_entry("similarity", _serialize_settings(points, config)) if store else None
    points.use_entry(entry)
    if config.kind == "rbf":
        S = _build_all_pairs(points, _resolve_sigma(points, config, entry), tiles, entry)
    else:
        S = _load_sparse(points, entry) or _build_sparse(points, config, store, entry)
    if entry:
        S.facts["fingerprint"] = entry.key
    return S


def _serialize_settings(points: Points, config: SimilarityConfig) -> dict[str, Any]:
    """These keys and values name a stored S, so a change to them is a change of format."""
    return {
        "data": points.table.fingerprint,
        "rows": points.table.n_rows,
        "kind": config.kind,
        "learn_space": config.is_embedded,
        "n_neighbors": config.n_neighbors,
        "sigma": config.sigma,
        "sigma_percentile": config.sigma_percentile,
    }


def _load_sparse(points: Points, entry: StoreEntry | None) -> SimilarityMatrix | None:
    if entry is not None and (facts := entry.attributes.get("facts")):
        table = points.table
        stored = read_matrix(entry.group / "matrix", entry.attributes["chunks"])
        with suppress(DamagedBlockError):
            facts = facts | {"reused": True}
            return SparseSimilarity(table.session, *stored, facts, table.blocks.chunks[0])
    return None


def _build_sparse(
    points: Points, config: SimilarityConfig, store: Store | None, entry: StoreEntry | None
) -> SimilarityMatrix:
    session, input_chunks = points.table.session, points.table.blocks.chunks[0]
    matrix, blocks, facts = _patch_or_search(points, config, store, entry)
    chunks, meta = matrix.chunks[0], make_meta(graph.get_index_dtype(matrix.shape[0]))
    row_order = map_blocks("row-order", attrgetter("row_order"), blocks, meta=meta, chunks=chunks)
    if entry:
        group = entry.group / "matrix"
        entry.update_attributes(facts=None)  # marks the matrix as incomplete
        writes = map_tasks(
            "write-matrix", _write_block, group.list_blocks(len(chunks)), matrix, blocks
        )
        session.compute(writes, phase="Storing")
        entry.update_attributes(facts=facts, chunks=chunks, input_chunks=input_chunks)
        (entry.group / "search").location.remove_path()
        # From here on, a lost worker's blocks are read from the store and not searched again.
        matrix, row_order = read_matrix(group, chunks)
    return SparseSimilarity(session, matrix, row_order, facts | {"reused": False}, input_chunks)


def _patch_or_search(
    points: Points, config: SimilarityConfig, store: Store | None, entry: StoreEntry | None
) -> SearchResult:
    session, k, facts = points.table.session, config.n_neighbors, dict[str, Any](patched=False)
    sigma = _resolve_sigma(points, config, entry)
    if store and entry:
        try:
            if prefix := find_prefix_entry(points.table, store, entry.attributes["settings"]):
                return append_rows(session, points.array, prefix, k)
        except (RebuildRequiredError, DamagedBlockError) as error:
            logger.warning("The table has grown, but S is rebuilt: %s", error)
            facts["rebuild_reason"] = str(error)
    checkpoint = entry.group / "search" if entry else None
    result = search_neighbors(session, points.array, k, sigma, checkpoint)
    return result._replace(facts=result.facts | facts)


def _write_block(group: ArrayGroup, matrix: Any, block: graph.NeighborBlock) -> None:
    write_matrix_block(group, matrix, block.row_order, cells=block.cells)


def _build_all_pairs(
    points: Points, sigma: float, tiles: TileStorage | None, entry: StoreEntry | None
) -> SimilarityMatrix:
    session, chunks = points.table.session, points.array.chunks[0]
    source, is_reused = all_pairs.recompute_tiles(points.array, sigma), False
    if tiles == "memory":
        source = all_pairs.persist_tiles(session, all_pairs.assemble_chunks(source, chunks))
    elif tiles == "store":
        assert entry
        group = entry.group / "tiles"
        source, n_written = all_pairs.store_tiles(session, points.array, sigma, group)
        is_reused = not n_written
        entry.update_attributes(chunks=chunks)
    facts = {"sigma": sigma, "tiles": tiles, "reused": is_reused}
    return all_pairs.AllPairsSimilarity(session, chunks, source, facts)


def _resolve_sigma(points: Points, config: SimilarityConfig, entry: StoreEntry | None) -> Any:
    if config.sigma is not None or config.sigma_percentile is None:
        return config.sigma
    if entry is None:
        return points.estimate_bandwidth(config.sigma_percentile)
    if "sigma" not in entry.attributes:
        entry.update_attributes(sigma=points.estimate_bandwidth(config.sigma_percentile))
    return entry.attributes["sigma"]
