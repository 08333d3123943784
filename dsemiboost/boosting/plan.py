"""The resources that a fit needs, estimated and checked before it starts."""

import math
from dataclasses import dataclass
from string.templatelib import Template
from typing import Any

from dask.utils import format_bytes

from dsemiboost.data.sizes import plan_block_spans
from dsemiboost.errors import InputError, Setting
from dsemiboost.execution.preflight import ClusterCapacity
from dsemiboost.similarity.build import TileStorage
from dsemiboost.similarity.embedding import MAX_DIMENSIONS

# Below these sizes, more blocks cost more in tasks than they gain in parallelism.
SPARSE_BLOCK_ROWS = 16_000
DENSE_BLOCK_ROWS = 4_000
# Reading a tile takes about as long as computing it from points with this many dimensions.
MAX_RECOMPUTED_DIMENSIONS = 128
_FLOAT_BYTES = 4


@dataclass(frozen=True)
class ProblemSize:
    n_rows: int
    n_features: int
    n_classes: int
    layout: str  # "sparse" or "all pairs"
    n_neighbors: int
    is_embedded: bool
    is_precomputed: bool = False

    @property
    def spans(self) -> list[slice]:
        min_rows = SPARSE_BLOCK_ROWS if self.layout == "sparse" else DENSE_BLOCK_ROWS
        return plan_block_spans(self.n_rows, self.n_features, self.n_classes, min_rows)

    @property
    def n_dimensions(self) -> int:
        return min(self.n_features, MAX_DIMENSIONS) if self.is_embedded else self.n_features

    @property
    def matrix_bytes(self) -> int:
        if self.layout == "sparse":  # symmetry adds about half as many edges again
            return self.n_rows * (math.ceil(1.5 * self.n_neighbors) + 2) * 2 * _FLOAT_BYTES
        return self.n_rows * (self.n_rows + self.spans[0].stop) // 2 * _FLOAT_BYTES


@dataclass(frozen=True)
class Plan:
    layout: str
    n_rows: int
    n_blocks: int
    block_rows: int
    tiles: TileStorage | None
    task_bytes: int
    working_bytes: int  # over all workers, in memory or spilled
    store_bytes: int

    def __str__(self) -> str:
        tiles = {"recomputed": " (recomputed)", "memory": " (in memory)", "store": " (stored)"}
        return (
            f"{self.n_rows:,} rows in {self.n_blocks:,} block{'s' * (self.n_blocks > 1)}; "
            f"{self.layout} similarity{tiles.get(self.tiles or '', '')}; "
            f"about {format_bytes(self.task_bytes)} a task, "
            f"{format_bytes(self.working_bytes)} in memory or spilled"
            + (f", {format_bytes(self.store_bytes)} in the store" if self.store_bytes else "")
        )

    def to_dict(self) -> dict[str, Any]:
        """Serialize the plan for `diagnostics_`, which model files and summaries store."""
        return {
            "layout": self.layout,
            "rows": self.n_rows,
            "blocks": self.n_blocks,
            "block_rows": self.block_rows,
            "tiles": self.tiles,
            "task_memory": self.task_bytes,
            "working_data": self.working_bytes,
            "store_disk": self.store_bytes,
        }


def make_plan(
    size: ProblemSize, tiles: str, capacity: ClusterCapacity, has_store: bool, free_disk: int | None
) -> Plan:
    """Make the plan, or raise an `InputError` that gives the shortfall and its remedy."""
    spans, is_sparse = size.spans, size.layout == "sparse"
    disk = math.inf if free_disk is None else free_disk
    storage = None if is_sparse else _select_tile_storage(size, tiles, capacity, has_store, disk)

    block_rows = spans[0].stop
    values_per_row = size.n_features + size.n_dimensions + 3 * size.n_classes
    task_values = block_rows * max(4 * size.n_features, 16 * size.n_classes, 200)
    task_values += 2 * block_rows**2 * (storage == "memory")
    matrix_in_memory = size.matrix_bytes if is_sparse or storage == "memory" else 0
    matrix_in_store = size.matrix_bytes if is_sparse or storage == "store" else 0
    plan = Plan(
        layout=size.layout,
        n_rows=size.n_rows,
        n_blocks=len(spans),
        block_rows=block_rows,
        tiles=storage,
        task_bytes=task_values * _FLOAT_BYTES,
        working_bytes=size.n_rows * values_per_row * _FLOAT_BYTES + matrix_in_memory,
        store_bytes=has_store * (matrix_in_store + size.n_rows * size.n_classes * _FLOAT_BYTES),
    )
    _check_capacity(plan, capacity, disk)
    return plan


def _select_tile_storage(
    size: ProblemSize, tiles: str, capacity: ClusterCapacity, has_store: bool, disk: float
) -> TileStorage:
    """All three choices give the same values, so this one may depend on the machine."""
    if size.is_precomputed:
        return "memory"
    available = disk / 2 if has_store else min(capacity.memory / 4, capacity.task_memory * 2)
    is_faster = size.n_dimensions > MAX_RECOMPUTED_DIMENSIONS and size.matrix_bytes < available
    if tiles == "stored" or (tiles == "auto" and is_faster):
        return "store" if has_store else "memory"
    return "recomputed"


def _check_capacity(plan: Plan, capacity: ClusterCapacity, disk: float) -> None:
    remedy: str | Template
    if plan.store_bytes > disk:
        needed, scope, available = plan.store_bytes, "in the store", int(disk)
        remedy = "Put the store on a larger disk."
    elif plan.task_bytes > capacity.task_memory:
        needed, scope, available = plan.task_bytes, "for one task", capacity.task_memory
        remedy = "Give the workers more memory or fewer threads."
    elif plan.working_bytes > (available := capacity.memory + capacity.spill_space):
        needed, scope = plan.working_bytes, "in memory or spilled"
        workers = Setting("cluster.workers", 2, python="a distributed.Client")
        remedy = t"Use {workers}, since workers spill to disk."
        if capacity.n_workers:
            remedy = "Add workers, or give them a larger local directory."
    else:
        return
    alternative = t""
    if plan.tiles in ("store", "memory"):
        knn, recomputed = Setting("model.similarity", "knn"), Setting("model.tiles", "recomputed")
        alternative = t" Or set {knn}, or {recomputed}, which keeps no tiles."
    raise InputError(
        t"The {plan.layout} similarity of {plan.n_rows:,} rows needs about {format_bytes(needed)} "
        t"{scope}, and {format_bytes(available)} is available. {remedy}{alternative}"
    )
