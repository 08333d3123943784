"""The compiled tree traversal. Importing this module compiles it, or loads it from the cache."""

import numba
import numpy as np

from dsemiboost.compilation import compile_kernel, declare_input

# One cache line holds four nodes. A leaf is its own child, with a threshold that no value exceeds.
NODE_DTYPE = np.dtype(
    [
        ("feature", np.uint32),
        ("threshold", np.float32),
        ("left_child", np.uint32),  # the right child follows it
        ("detail", np.int32),  # the index of a leaf; -1 or -2 for a split
    ]
)
MISSING_GOES_LEFT, MISSING_GOES_RIGHT = -1, -2

_LANE_COUNT = 8  # (tree, row) pairs that descend together, so that their memory loads overlap
_CHUNK_VALUES = 100_000  # of X, which stay in the CPU cache while all trees read them


@compile_kernel(
    declare_input(numba.float32, 2),
    declare_input(numba.from_dtype(NODE_DTYPE)),
    numba.int64,
    declare_input(numba.uint32),
    declare_input(numba.uint32),
    declare_input(numba.float64),
    numba.float64[:, ::1],
)
def add_leaf_values(
    X: np.ndarray,
    nodes: np.ndarray,
    tree_count: int,
    leaf_offsets: np.ndarray,
    leaf_columns: np.ndarray,
    leaf_values: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Add to `totals`, in tree order, the CSR row of each leaf that a row of X reaches.

    No index is bounds-checked: `Forest` validates them.
    """
    row_count = X.shape[0]
    chunk_rows = max(_CHUNK_VALUES // X.shape[1], 512)
    lane_nodes, lane_rows = np.empty(_LANE_COUNT, np.uint32), np.empty(_LANE_COUNT, np.uint64)
    for chunk_start in range(0, row_count, chunk_rows):
        chunk_stop = min(chunk_start + chunk_rows, row_count)
        tree, row = 0, chunk_start
        while tree < tree_count:
            lane_count = 0
            for lane in range(_LANE_COUNT):
                # Lanes past the last tree repeat it, and their results are discarded.
                lane_nodes[lane], lane_rows[lane] = min(tree, tree_count - 1), row
                lane_count += tree < tree_count
                row += 1
                if row == chunk_stop:
                    tree, row = tree + 1, chunk_start
            at_split = True
            while at_split:
                at_split = False
                for lane in range(_LANE_COUNT):  # a constant count is unrolled
                    node = nodes[lane_nodes[lane]]
                    value = X[lane_rows[lane], node.feature]
                    goes_right = value > node.threshold
                    goes_right |= (value != value) & (node.detail == MISSING_GOES_RIGHT)
                    lane_nodes[lane] = node.left_child + goes_right
                    at_split |= node.detail < 0
            for lane in range(lane_count):
                leaf = nodes[lane_nodes[lane]].detail
                for entry in range(leaf_offsets[leaf], leaf_offsets[leaf + 1]):
                    totals[lane_rows[lane], leaf_columns[entry]] += leaf_values[entry]
