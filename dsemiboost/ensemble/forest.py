"""Decision trees as plain arrays, independent of the library that fitted them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dsemiboost.rows import Rows, make_spans
lazy from dsemiboost.ensemble import traversal

LEAF = -1
MAX_DENSIFIED_VALUES = 1_000_000  # of sparse input, at a time


class TreeArrays(NamedTuple):
    """One tree, with an entry for each node. Node 0 is the root, and children follow parents."""

    left_children: np.ndarray  # LEAF for a leaf
    right_children: np.ndarray
    features: np.ndarray
    thresholds: np.ndarray  # a value up to the threshold goes left
    missing_goes_left: np.ndarray
    values: np.ndarray  # (nodes, outputs); only the rows of leaves are read


def validate_tree_structure(
    left_children: np.ndarray, right_children: np.ndarray, features: np.ndarray, n_features: int
) -> None:
    """Raise ValueError unless the arrays form one tree that reads columns below `n_features`."""
    splits = np.flatnonzero(left_children != LEAF)
    children = np.stack([left_children[splits], right_children[splits]])
    if not (
        len(left_children) == 2 * len(splits) + 1
        and np.array_equal(np.sort(children, axis=None), np.arange(1, len(left_children)))
        and (children > splits).all()
    ):
        raise ValueError("the child indexes of a tree are invalid")
    if not ((features[splits] >= 0) & (features[splits] < n_features)).all():
        raise ValueError(f"a tree reads a column outside the {n_features} of its input")


@dataclass(frozen=True, eq=False)
class Forest:
    """Trees whose leaf values are summed, then divided by `divisor`.

    The nodes of all trees are in one breadth-first order: the roots come first, and the children
    of the k-th split are nodes `tree_count + 2k` and `tree_count + 2k + 1`.
    """

    features: np.ndarray  # by node; LEAF for a leaf
    thresholds: np.ndarray  # by split, float32
    missing_goes_left: np.ndarray  # by split
    leaf_values: sparse.csr_array  # (leaves, outputs)
    divisor: float

    def __post_init__(self) -> None:
        splits = np.flatnonzero(self.features != LEAF)
        if not (
            self.features.ndim == 1
            and self.features.dtype.kind == "i"
            and self.features.min() == LEAF
            and self.thresholds.shape == self.missing_goes_left.shape == splits.shape
            and self.leaf_values.shape[0] == len(self.features) - len(splits)
            and self.tree_count > 0
            and (self.tree_count + 2 * np.arange(len(splits)) > splits).all()
        ):
            raise ValueError("the node arrays of a forest are inconsistent")
        self.leaf_values.check_format()

    @classmethod
    def from_trees(cls, trees: Sequence[TreeArrays], divisor: float) -> Forest:
        """Join trees that have passed `validate_tree_structure`."""
        left, right, features, thresholds, missing_goes_left = (
            np.concatenate(arrays) for arrays in list(zip(*trees, strict=True))[:-1]
        )
        node_counts = [len(tree.features) for tree in trees]
        roots = np.cumsum([0, *node_counts[:-1]])
        children = np.column_stack([left, right]) + np.repeat(roots, node_counts)[:, None]
        is_split = left != LEAF
        levels = [roots]
        while len(levels[-1]):
            levels.append(children[levels[-1][is_split[levels[-1]]]].ravel())
        order = np.concatenate(levels)
        splits, leaves = order[is_split[order]], order[~is_split[order]]
        values = sparse.csr_array(
            np.concatenate([tree.values[tree.left_children == LEAF] for tree in trees])
        )
        return cls(
            _narrow_integers(np.where(is_split, features, LEAF)[order]),
            _round_down_to_float32(thresholds[splits]),
            missing_goes_left[splits].astype(bool),
            values[np.cumsum(~is_split)[leaves] - 1],
            divisor,
        )

    @property
    def tree_count(self) -> int:
        return len(self.features) - 2 * len(self.thresholds)

    def transform_rows(self, X: Rows) -> np.ndarray:
        """Return the float64 outputs for each row."""
        if X.shape[1] < self._min_width:
            raise ValueError(f"a tree reads a column outside the {X.shape[1]} of its input")
        totals = np.zeros((X.shape[0], self.leaf_values.shape[1]))
        if sparse.issparse(X):
            columns, compact = self._compacted
            X = X[:, columns]
            for span in make_spans(X.shape[0], max(MAX_DENSIFIED_VALUES // len(columns), 1)):
                compact._add_leaf_values(X[span].toarray(), totals[span])
        else:
            self._add_leaf_values(X, totals)
        totals /= self.divisor
        return totals

    def to_dict(self) -> dict[str, Any]:
        return {
            "features": self.features,
            "thresholds": self.thresholds,
            "missing_goes_left": self.missing_goes_left,
            "output_count": self.leaf_values.shape[1],
            "leaf_sizes": _narrow_integers(np.diff(self.leaf_values.indptr)),
            "leaf_columns": _narrow_integers(self.leaf_values.indices),
            "leaf_values": self.leaf_values.data,
            "divisor": self.divisor,
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Forest:
        offsets = np.cumulative_sum(data["leaf_sizes"], dtype=np.int32, include_initial=True)
        leaf_values = sparse.csr_array(
            (data["leaf_values"], data["leaf_columns"].astype(np.int32), offsets),
            shape=(len(offsets) - 1, data["output_count"]),
        )
        return cls(
            data["features"],
            data["thresholds"],
            data["missing_goes_left"],
            leaf_values,
            data["divisor"],
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the compact form, without the cached properties."""
        return Forest.from_dict, (self.to_dict(),)

    def _add_leaf_values(self, X: np.ndarray, totals: np.ndarray) -> None:
        with np.errstate(over="ignore", under="ignore"):
            X = np.require(X, np.float32, ["C", "A"])
        traversal.add_leaf_values(X, self._nodes, self.tree_count, *self._leaf_arrays, totals)

    @cached_property
    def _min_width(self) -> int:
        return max(int(self.features.max()) + 1, 1)

    @cached_property
    def _nodes(self) -> np.ndarray:
        is_split = self.features != LEAF
        nodes = np.zeros(len(is_split), traversal.NODE_DTYPE)
        splits, leaves = np.flatnonzero(is_split), np.flatnonzero(~is_split)
        nodes["feature"][splits] = self.features[splits]
        nodes["threshold"][splits] = self.thresholds
        nodes["left_child"][splits] = self.tree_count + 2 * np.arange(len(splits))
        nodes["detail"][splits] = np.where(
            self.missing_goes_left, traversal.MISSING_GOES_LEFT, traversal.MISSING_GOES_RIGHT
        )
        nodes["threshold"][leaves] = np.inf
        nodes["left_child"][leaves] = leaves
        nodes["detail"][leaves] = np.arange(len(leaves))
        return nodes

    @cached_property
    def _leaf_arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        values = self.leaf_values
        data = np.require(values.data, np.float64, ["C", "A"])
        return values.indptr.astype(np.uint32), values.indices.astype(np.uint32), data

    @cached_property
    def _compacted(self) -> tuple[np.ndarray, Forest]:
        """The columns that the trees read, and the same trees over only those columns."""
        columns, features = np.unique(np.maximum(self.features, 0), return_inverse=True)
        return columns, replace(self, features=np.where(self.features == LEAF, LEAF, features))


def _narrow_integers(values: np.ndarray) -> np.ndarray:
    """Return the values in the smallest signed type that holds them."""
    return values.astype(np.min_scalar_type(-int(values.max(initial=0)) - 1))


def _round_down_to_float32(thresholds: np.ndarray) -> np.ndarray:
    """For a float32 `x`, `x <= threshold` has the same result before and after this rounding."""
    with np.errstate(over="ignore", under="ignore"):
        rounded = thresholds.astype(np.float32)
        return np.where(rounded > thresholds, np.nextafter(rounded, np.float32(-np.inf)), rounded)
