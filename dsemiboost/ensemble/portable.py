"""A fitted classifier as a sequence of array operations, with no scikit-learn state in it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Protocol

import numpy as np
from scipy import sparse
from scipy.special import expit
from sklearn import get_config
lazy from sklearn.preprocessing import normalize

from dsemiboost.ensemble.forest import Forest
from dsemiboost.ensemble.gaussian_kernel import KernelExpansion
from dsemiboost.rows import Rows

MAX_EXPONENT = 75  # up to here, sums of exponentials stay finite in float32
_UFUNCS = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
}


class Operation(Protocol):
    """One stage of a `PortableClassifier`."""

    def transform_rows(self, X: Rows) -> Rows: ...


@dataclass(frozen=True, eq=False)
class Elementwise:
    """Arithmetic with one operand for each column. It overwrites its input."""

    operator: str  # a key of _UFUNCS, or "fill" to replace NaN
    operand: np.ndarray
    casts_operand: bool = False  # to the type of dense input, as StandardScaler does

    def transform_rows(self, X: Rows) -> Rows:
        operator = self.operator
        if not sparse.issparse(X):
            values = X
            operand = self.operand.astype(X.dtype) if self.casts_operand else self.operand
        elif operator in ("add", "subtract"):
            raise ValueError("The model centers its input, so X must be dense, as in training.")
        elif operator == "divide":
            values, operator, operand = X.data, "multiply", (1 / self.operand)[X.indices]
        else:
            values, operand = X.data, self.operand[X.indices]
        if operator == "fill":
            np.copyto(values, operand, where=np.isnan(values))
        else:
            _UFUNCS[operator](values, operand, out=values)
        return X


@dataclass(frozen=True, eq=False)
class ColumnSelection:
    """A subset of the columns."""

    columns: np.ndarray

    def transform_rows(self, X: Rows) -> Rows:
        return X[:, self.columns]


@dataclass(frozen=True)
class LeadingColumns:
    """The first `count` columns, as a new dense array."""

    count: int

    def transform_rows(self, X: Rows) -> np.ndarray:
        leading = X[:, : self.count]
        return leading.toarray() if sparse.issparse(leading) else leading.copy()


@dataclass(frozen=True)
class RowNormalization:
    """Rows scaled to unit norm."""

    norm: Any  # "l1", "l2" or "max"

    def transform_rows(self, X: Rows) -> Rows:
        return normalize(X, self.norm)


@dataclass(frozen=True, eq=False)
class Linear:
    """`X @ coefficients + intercepts`."""

    coefficients: np.ndarray  # (inputs, outputs)
    intercepts: np.ndarray

    def transform_rows(self, X: Rows) -> np.ndarray:
        scores = X @ self.coefficients + self.intercepts
        if np.isnan(scores).any():
            raise ValueError("Input X contains NaN, which a linear model does not accept.")
        return scores


@dataclass(frozen=True)
class InverseLink:
    """Scores to probabilities. A single column is the score of the second of two classes."""

    function: str  # "softmax", or one-versus-rest: "logistic" or "modified_huber"

    def transform_rows(self, X: np.ndarray) -> np.ndarray:
        if self.function == "softmax":
            return apply_softmax(X.copy())
        with np.errstate(under="ignore"):
            positive = expit(X) if self.function == "logistic" else (np.clip(X, -1, 1) + 1) / 2
            if X.shape[1] == 1:
                return np.hstack([1 - positive, positive])
            positive[~positive.any(axis=1)] = 1
            return positive / positive.sum(axis=1, keepdims=True)


@dataclass(frozen=True)
class WeightedAverage:
    """The weighted mean of several sequences of operations on one input."""

    branches: Sequence[Sequence[Operation]]
    weights: Sequence[float]

    def transform_rows(self, X: Rows) -> np.ndarray:
        with np.errstate(under="ignore"):
            first, *others = (
                apply_operations(branch, X) * np.float64(weight / sum(self.weights))
                for branch, weight in zip(self.branches, self.weights, strict=True)
            )
            return sum(others, first)


# The stored name of each type, and the stored key of each of its fields, in their order.
_STORED_KEYS: dict[Any, tuple[str, ...]] = {
    Elementwise: ("elementwise", "operator", "operand", "casts_operand"),
    ColumnSelection: ("column_selection", "columns"),
    LeadingColumns: ("leading_columns", "count"),
    RowNormalization: ("row_normalization", "norm"),
    Linear: ("linear", "coefficients", "intercepts"),
    KernelExpansion: ("kernel_expansion", "landmarks", "coefficients", "intercepts"),
    InverseLink: ("inverse_link", "function"),
}
_TYPES_BY_NAME = {keys[0]: cls for cls, keys in _STORED_KEYS.items()}


def apply_softmax(scores: np.ndarray) -> np.ndarray:
    """Overwrite `scores`, and avoid NumPy's slow reductions along a short last axis."""
    if max(scores.max(initial=0), -scores.min(initial=0)) > MAX_EXPONENT:
        scores -= scores.max(axis=1, keepdims=True)
    with np.errstate(under="ignore"):
        odds = np.exp(scores, out=scores)
        odds *= 1 / np.einsum("ij->i", odds)[:, None]
    return odds


def apply_operations(operations: Sequence[Operation], X: Rows) -> Rows:
    """Apply the operations in order. `X` is left unchanged."""
    original = X
    for operation in operations:
        if X is original and isinstance(operation, Elementwise):
            X = X.copy()
        X = operation.transform_rows(X)
    return X


@dataclass(frozen=True, eq=False, repr=False)
class PortableClassifier:
    """A fitted classifier whose predictions do not depend on the scikit-learn version.

    Attributes
    ----------
    classes_ : ndarray
        The class codes that it was fitted on.
    n_features_in_ : int
    operations : sequence of Operation
        They map a float matrix to probabilities.
    """

    classes_: np.ndarray
    n_features_in_: int
    operations: Sequence[Operation]

    def predict_proba(self, X: Rows) -> np.ndarray:
        """Return the probability of each class in `classes_`."""
        return apply_operations(self.operations, self._validate_input(X))

    def predict(self, X: Rows) -> np.ndarray:
        """Return the most probable class of each row."""
        has_link = isinstance(self.operations[-1], InverseLink)
        operations = self.operations[:-1] if has_link else self.operations
        scores = apply_operations(operations, self._validate_input(X))
        is_binary_score = has_link and scores.shape[1] == 1
        return self.classes_.take(scores[:, 0] > 0 if is_binary_score else scores.argmax(axis=1))

    def to_dict(self) -> dict[str, Any]:
        return {
            "classes": self.classes_,
            "n_features": self.n_features_in_,
            "operations": list(map(_serialize_operation, self.operations)),
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> PortableClassifier:
        """Rebuild the classifier, and check on one row that its operations fit together."""
        operations = list(map(_deserialize_operation, data["operations"]))
        classifier = cls(data["classes"], data["n_features"], operations)
        shape = classifier.predict_proba(np.zeros((1, data["n_features"]), np.float32)).shape
        if shape != (1, len(classifier.classes_)):
            raise ValueError(f"a classifier of {len(classifier.classes_)} classes outputs {shape}")
        return classifier

    def __repr__(self) -> str:
        names = ", ".join(type(operation).__name__ for operation in self.operations)
        return f"PortableClassifier({names})"

    def _validate_input(self, X: Rows) -> Rows:
        X = X.tocsr() if sparse.issparse(X) else np.asarray(X)
        if X.dtype not in (np.float32, np.float64):
            X = X.astype(np.float64)
        if X.ndim != 2 or X.shape[1] != self.n_features_in_:
            raise ValueError(f"X has shape {X.shape}; expected {self.n_features_in_} columns.")
        values = X.data if sparse.issparse(X) else X
        if not get_config()["assume_finite"] and np.isinf(values).any():
            raise ValueError("Input X contains infinity.")
        return X


def _serialize_operation(operation: Any) -> dict[str, Any]:
    if isinstance(operation, Forest):
        return {"type": "forest", **operation.to_dict()}
    if isinstance(operation, WeightedAverage):
        branches = [list(map(_serialize_operation, branch)) for branch in operation.branches]
        return {"type": "weighted_average", "branches": branches, "weights": operation.weights}
    name, *keys = _STORED_KEYS[type(operation)]
    values = (getattr(operation, field.name) for field in fields(operation))
    return {"type": name, **dict(zip(keys, values, strict=True))}


def _deserialize_operation(data: dict[str, Any]) -> Operation:
    if data["type"] == "forest":
        return Forest.from_dict(data)
    if data["type"] == "weighted_average":
        branches = [list(map(_deserialize_operation, branch)) for branch in data["branches"]]
        return WeightedAverage(branches, data["weights"])
    cls = _TYPES_BY_NAME[data["type"]]
    return cls(*(data[key] for key in _STORED_KEYS[cls][1:]))
