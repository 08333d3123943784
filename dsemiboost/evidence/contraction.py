"""Contracting S to a graph that fits on one worker.

Some rows are *nodes*. Every other row joins the node of its strongest assigned neighbor, hop by
hop, which gives an assignment matrix A. The contracted graph is AᵀSA without its diagonal. Unlike
a neighbor graph of the nodes alone, it has few edges across a narrow gap that only all rows reveal.
"""

import dask.array as da
import numba
import numpy as np
from dask.delayed import Delayed
from scipy import sparse

from dsemiboost.compilation import CSR_TYPES, compile_kernel, declare_input, get_csr_arrays
from dsemiboost.execution.tasks import (
    create_task,
    identity,
    make_meta,
    map_blocks,
    map_tasks,
    reduce_tree,
)
from dsemiboost.similarity.sparse import SparseSimilarity

UNASSIGNED = -1
# Hops within each block, between two exchanges of halos. Rows beyond their sum stay unassigned.
# Each group is one task graph, after which the unassigned rows are counted.
HOP_GROUPS = ((1, 2, 4), (8,), (16,), (32, 32), (64, 64), (128, 128), (256,))
MAX_DEGREE = 32  # the strongest edges that a node keeps


def assign_rows(S: SparseSimilarity, node_rows: Delayed) -> tuple[da.Array, bool]:
    """Assign each row to a node, in the order of S.

    Parameters
    ----------
    S : SparseSimilarity
    node_rows : Delayed
        The ascending indices into X of the rows that are nodes.

    Returns
    -------
    assignment : dask array of shape (n_rows,)
        Each row's index into `node_rows`, or `UNASSIGNED` if it has no path to a node.
    is_contracted : bool
        Whether any node has more than one row.
    """
    meta = make_meta(np.int32)
    lazy = map_blocks("find-nodes", _find_nodes, S.row_order, meta=meta, node_rows=node_rows)
    assignment, n_unassigned = _persist_assignment(S, lazy)
    n_initial = n_unassigned
    for group in HOP_GROUPS:
        if not (n_previous := n_unassigned):
            break
        for n_hops in group:
            lazy = S.map_neighborhoods("grow-nodes", grow_nodes, assignment, meta, n_hops=n_hops)
            assignment = map_blocks("assign", identity, lazy)
        assignment, n_unassigned = _persist_assignment(S, assignment)
        if n_unassigned == n_previous:
            break
    return assignment, n_unassigned < n_initial


def contract_matrix(S: SparseSimilarity, assignment: da.Array, node_rows: Delayed) -> Delayed:
    """Return the symmetric CSR graph of the nodes."""
    n_nodes = create_task("count-nodes", len, node_rows)
    meta = make_meta(np.float32)
    blocks = S.map_neighborhoods("contract", contract_block, assignment, meta, n_nodes=n_nodes)
    total = reduce_tree("contract", _sum_graphs, map_tasks("contract", prune_edges, blocks))
    return create_task("symmetrize", _symmetrize_graph, total)


def grow_nodes(block: sparse.csr_array, assignment: np.ndarray, n_hops: int) -> np.ndarray:
    """Extend the `assignment` of a block's columns by `n_hops`, and return that of its rows."""
    assignment = assignment.astype(np.int32)
    own, arrays = assignment[: block.shape[0]], get_csr_arrays(block)
    open_rows = np.flatnonzero(own == UNASSIGNED)
    for _ in range(n_hops):
        nodes = np.empty(len(open_rows), np.int32)
        _find_strongest_nodes(*arrays, assignment, open_rows, nodes)
        if (nodes == UNASSIGNED).all():
            break
        own[open_rows], open_rows = nodes, open_rows[nodes == UNASSIGNED]
    return own.copy()


def contract_block(
    block: sparse.csr_array, assignment: np.ndarray, n_nodes: int
) -> sparse.csr_array:
    """Sum a block's edges by the pair of nodes that they connect."""
    sources = np.repeat(assignment[: block.shape[0]], np.diff(block.indptr))
    targets = assignment[block.indices]
    kept = np.flatnonzero((sources != targets) & (np.minimum(sources, targets) != UNASSIGNED))
    return sparse.csr_array((block.data[kept], (sources[kept], targets[kept])), (n_nodes, n_nodes))


def prune_edges(graph: sparse.csr_array) -> sparse.csr_array:
    """Keep the `MAX_DEGREE` strongest edges of each row."""
    degrees = np.diff(graph.indptr)
    if degrees.max(initial=0) <= MAX_DEGREE:
        return graph
    rows = np.repeat(np.arange(len(degrees), dtype=np.uint64), degrees)
    order = np.argsort(rows << 32 | ~graph.data.view(np.uint32), kind="stable")
    kept = np.sort(order[np.arange(graph.nnz) - np.repeat(graph.indptr[:-1], degrees) < MAX_DEGREE])
    indptr = np.r_[0, np.minimum(degrees, MAX_DEGREE).cumsum()].astype(graph.indptr.dtype)
    return sparse.csr_array((graph.data[kept], graph.indices[kept], indptr), graph.shape)


@compile_kernel(
    *CSR_TYPES, declare_input(numba.int32), declare_input(numba.int64), numba.int32[::1]
)
def _find_strongest_nodes(
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    assignment: np.ndarray,
    rows: np.ndarray,
    nodes: np.ndarray,
) -> None:
    """Find the node of each row's strongest assigned neighbor. The higher node wins a tie."""
    for index, row in enumerate(rows):
        best_weight, best_node = np.float32(0), UNASSIGNED
        for edge in range(indptr[row], indptr[row + 1]):
            weight, node = weights[edge], assignment[indices[edge]]
            if node != UNASSIGNED and weight > 0 and (weight, node) > (best_weight, best_node):
                best_weight, best_node = weight, node
        nodes[index] = best_node


def _find_nodes(rows: np.ndarray, node_rows: np.ndarray) -> np.ndarray:
    indices = np.searchsorted(node_rows, rows).clip(max=len(node_rows) - 1)
    return np.where(node_rows[indices] == rows, indices, UNASSIGNED).astype(np.int32)


def _persist_assignment(S: SparseSimilarity, lazy: da.Array) -> tuple[da.Array, int]:
    counts = reduce_tree("count-rows", sum, map_tasks("count-rows", _count_unassigned, lazy))
    assignment, total = S.session.persist(lazy, counts, phase="Evidence")
    return assignment, S.session.compute([total])[0]


def _count_unassigned(assignment: np.ndarray) -> int:
    return int((assignment == UNASSIGNED).sum())


def _sum_graphs(graphs: list[sparse.csr_array]) -> sparse.csr_array:
    return prune_edges(sum(graphs[1:], graphs[0]))


def _symmetrize_graph(graph: sparse.csr_array) -> sparse.csr_array:
    return graph.maximum(graph.T).tocsr()
