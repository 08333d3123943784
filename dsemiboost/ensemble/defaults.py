"""The learner for `estimator=None`: a soft vote of models, weighted by held-out labels."""

from collections.abc import Mapping
from typing import Self

import joblib
import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_array

from dsemiboost.ensemble.candidates import (
    fit_boosting,
    fit_kernel,
    fit_linear,
    fit_linear_svm,
    fit_trees,
)
from dsemiboost.ensemble.portable import (
    LeadingColumns,
    Operation,
    PortableClassifier,
    WeightedAverage,
    apply_operations,
)
from dsemiboost.rows import Rows
lazy from dsemiboost.execution.threads import limit_native_threads

MAX_TABLE_COLUMNS = 1024  # a sparse matrix with more columns is treated as documents
MIN_WIDE_COLUMNS = 200  # the signal tends to be spread over many columns, which trees miss
MAX_LINEAR_DRAW_PER_CLASS = 500  # beside trees; more rows add time to a linear model, and no gain
MAX_PSEUDO_LABEL_WEIGHT = 40  # for text: a class's pseudo-labels count as this many labels
MAX_KERNEL_DRAW = 20_000
MAX_TREE_CLASSES = 100  # while it is fitted, each tree node holds a value for every class
# Boosting fits one tree for each class in each round, and each tree scans every column.
MAX_BOOSTING_CLASSES = 10
MAX_BOOSTING_CLASS_COLUMNS = 2_000

PRIOR_LABELS = 250  # with twice as many labels, the prior weights count half as much
MIN_MODEL_WEIGHT = 0.15  # a model below this weight is not fitted


class DefaultLearner(ClassifierMixin, BaseEstimator):
    """A soft vote of randomized trees, a linear model, a kernel model and gradient boosting.

    It accepts missing values, sparse input and sample weights.

    Parameters
    ----------
    weights : mapping, default=None
        The weights of "trees", "linear", "kernel" and "boosting". None chooses by the shape of
        the input.
    n_labeled : int, default=None
        The number of true labels. Any further rows are pseudo-labeled, and move the weights up to
        halfway to those of `weights=None`, and less with more labels: a model that is best on a
        few labels can be too rigid for many.
    table_width : int, default=None
        For an encoder's sparse output, the number of leading columns that trees read. The matrix
        is then taken to be scaled for the linear model.
    has_text : bool, default=False
        Whether the columns past `table_width` hold TF-IDF.
    random_state : int, default=None
    n_trees : int, default=40

    Attributes
    ----------
    classifier_ : PortableClassifier
        The fitted model. `Learner.fit` returns this object as the ensemble member.
    classes_ : ndarray
    """

    def __init__(
        self,
        weights: Mapping[str, float] | None = None,
        n_labeled: int | None = None,
        table_width: int | None = None,
        has_text: bool = False,
        random_state: int | None = None,
        n_trees: int = 40,
    ) -> None:
        self.weights = weights
        self.n_labeled = n_labeled
        self.table_width = table_width
        self.has_text = has_text
        self.random_state = random_state
        self.n_trees = n_trees

    def fit(self, X: Rows, y: np.ndarray, sample_weight: np.ndarray | None = None) -> Self:
        X = validate_matrix(X)
        self.classes_, y = np.unique(y, return_inverse=True)
        weights = self._resolve_weights(X, len(self.classes_))
        draw_limits, n_threads = {"kernel": MAX_KERNEL_DRAW}, joblib.effective_n_jobs(None)
        if len(weights) > 1:
            draw_limits["linear"] = MAX_LINEAR_DRAW_PER_CLASS * len(self.classes_)

        def fit_branch(name: str) -> list[Operation]:
            rows = self._select_rows(y, draw_limits[name]) if name in draw_limits else slice(None)
            row_weights = None if sample_weight is None else sample_weight[rows]
            # The models share the threads, since only the trees and the kernel can use several.
            with joblib.parallel_config("threading", n_jobs=n_threads), limit_native_threads():
                return self.fit_model(name, X[rows], y[rows], row_weights)

        n_jobs = min(n_threads, len(weights))
        branches = joblib.Parallel(n_jobs, "threading")(map(joblib.delayed(fit_branch), weights))
        operations = [WeightedAverage(branches, list(weights.values()))]
        self.classifier_ = PortableClassifier(
            self.classes_, X.shape[1], operations if len(branches) > 1 else branches[0]
        )
        return self

    def predict(self, X: Rows) -> np.ndarray:
        return self.classifier_.predict(X)

    def predict_proba(self, X: Rows) -> np.ndarray:
        return self.classifier_.predict_proba(X)

    def list_models(self, X: Rows, n_classes: int) -> list[str]:
        """Return the names of the models that apply to this input at a reasonable cost."""
        width = self._count_tree_columns(X)
        if not width or n_classes > MAX_TREE_CLASSES:
            return ["linear"]
        names = ["trees", "linear"]
        if self.table_width is not None or not sparse.issparse(X):
            names.append("kernel")
        if n_classes <= MAX_BOOSTING_CLASSES and n_classes * width <= MAX_BOOSTING_CLASS_COLUMNS:
            names.append("boosting")
        return names

    def get_prior_weights(self, X: Rows, n_classes: int) -> dict[str, float]:
        """Return the weights that apply without held-out labels."""
        if self._is_text(X) or "trees" not in self.list_models(X, n_classes):
            return {"linear": 1.0}
        if X.shape[1] < MIN_WIDE_COLUMNS:
            return {"trees": 1.0}
        return {"trees": 2 / 3, "linear": 1 / 3} if sparse.issparse(X) else {"kernel": 1.0}

    def fit_model(
        self, name: str, X: Rows, y: np.ndarray, sample_weight: np.ndarray | None
    ) -> list[Operation]:
        """Fit one of the models, on class indexes from 0 with none absent."""
        seed = int(np.random.default_rng(self.random_state).integers(2**31))
        is_encoded = sparse.issparse(X) and self.table_width is not None
        if name == "linear" and self._is_text(X):
            # Unless it is regularized more as they grow, the model only memorizes pseudo-labels.
            n_effective = (self.n_labeled or len(y)) + MAX_PSEUDO_LABEL_WEIGHT * (int(y.max()) + 1)
            C = min(n_effective / len(y), 1)
            return fit_linear_svm(X, y, sample_weight, seed, is_encoded, C)
        if name == "linear":
            return fit_linear(X, y, sample_weight, is_encoded)
        selection = [LeadingColumns(self._count_tree_columns(X))] if is_encoded else []
        X = apply_operations(selection, X)
        if name == "boosting":
            return [*selection, *fit_boosting(X, y, sample_weight, seed)]
        if name == "kernel":
            return [*selection, *fit_kernel(X, y, sample_weight, seed)]
        n_labeled = self.n_labeled or len(y)
        return [*selection, *fit_trees(X, y, sample_weight, seed, n_labeled, self.n_trees)]

    def _resolve_weights(self, X: Rows, n_classes: int) -> dict[str, float]:
        if n_classes == 1:
            return {"trees": 1.0}  # the other models need two classes
        prior = self.get_prior_weights(X, n_classes)
        if self.weights is None:
            return prior
        n_labeled = self.n_labeled or X.shape[0]
        shift = max(1 - n_labeled / X.shape[0], 0) / (2 + n_labeled / PRIOR_LABELS)
        return prune_weights(
            {
                name: (1 - shift) * self.weights.get(name, 0) + shift * prior.get(name, 0)
                for name in sorted({*self.weights, *prior})
            }
        )

    def _select_rows(self, y: np.ndarray, max_drawn: int) -> np.ndarray:
        """Return the labeled rows, a row of each class, and evenly spaced pseudo-labeled rows."""
        n_labeled = min(self.n_labeled or len(y), len(y))
        limit = max(max_drawn, n_labeled)
        drawn = np.linspace(n_labeled, len(y) - 1, min(limit, len(y) - n_labeled), dtype=int)
        return np.union1d(np.r_[:n_labeled, drawn], np.unique(y, return_index=True)[1])

    def _count_tree_columns(self, X: Rows) -> int:
        if not sparse.issparse(X):
            return X.shape[1]
        if self.table_width is not None:
            return self.table_width
        return X.shape[1] if X.shape[1] <= MAX_TABLE_COLUMNS else 0

    def _is_text(self, X: Rows) -> bool:
        if not sparse.issparse(X):
            return False
        return X.shape[1] > MAX_TABLE_COLUMNS if self.table_width is None else self.has_text


def validate_matrix(X: Rows) -> Rows:
    return check_array(
        X, "csr", dtype=[np.float64, np.float32], ensure_all_finite="allow-nan", input_name="X"
    )


def prune_weights(weights: dict[str, float]) -> dict[str, float]:
    kept = {name: weight for name, weight in weights.items() if weight >= MIN_MODEL_WEIGHT}
    return {name: round(weight / sum(kept.values()), 2) for name, weight in kept.items()}
