"""The models that the default learner combines, each fitted into portable operations.

Every function takes a float matrix, class indexes from 0 with none absent, weights and a seed.
"""

from typing import Any

import numpy as np
from scipy import sparse
lazy import lightgbm
lazy from sklearn.ensemble import ExtraTreesClassifier
lazy from sklearn.linear_model import LogisticRegression
lazy from sklearn.utils.extmath import randomized_svd

from dsemiboost.ensemble.conversion import convert_classifier
from dsemiboost.ensemble.forest import LEAF, Forest, TreeArrays
from dsemiboost.ensemble.gaussian_kernel import KernelExpansion
from dsemiboost.ensemble.portable import (
    ColumnSelection,
    Elementwise,
    InverseLink,
    Linear,
    Operation,
    apply_operations,
)
from dsemiboost.errors import ClusterError
from dsemiboost.rows import Rows, make_spans
lazy from dsemiboost.ensemble.linear_svm import solve_linear_svm

MIN_LEAVES, MAX_LEAVES = 500, 6_000
MAX_TREE_ROWS = 2**16  # of a larger draw, each tree takes its own sample
BOOSTING_ROUNDS = 50
MARGIN_SCALE = 4  # turns a linear SVM's margins into log odds
LANDMARKS_PER_CLASS, MIN_LANDMARKS, MAX_LANDMARKS = 150, 500, 1_500
MAX_EXACT_RATIO = 1.8  # of rows to landmarks; up to it, the exact solution is much faster to fit
KERNEL_COMPONENTS = 50  # more columns are projected to this many principal axes
KERNEL_DECAY = 1.8  # the kernel is exp(-KERNEL_DECAY) at the mean squared distance between rows
SCALING_BATCH_COLUMNS = 256  # bounds the temporary memory
MAX_SCALING_ROWS = 2_000  # from which the column statistics are estimated


def fit_trees(
    X: Rows, y: np.ndarray, weights: np.ndarray | None, seed: int, n_labeled: int, n_trees: int
) -> list[Operation]:
    """Fit extremely randomized trees. All but `n_labeled` of the rows are pseudo-labeled."""
    operations = _fit_tree_preprocessing(X)
    max_leaf_nodes = min(max(n_labeled, len(y) // 4, MIN_LEAVES), MAX_LEAVES)
    model = ExtraTreesClassifier(n_trees, max_leaf_nodes=max_leaf_nodes, random_state=seed)
    if len(y) > (max_rows := max(MAX_TREE_ROWS, 4 * n_labeled)):
        model.set_params(bootstrap=True, max_samples=max_rows)
    X = apply_operations(operations, X)
    # A split scans one column at a time.
    model.fit(X if sparse.issparse(X) else np.asfortranarray(X, np.float32), y, weights)
    return [*operations, *convert_classifier(model).operations]


def fit_boosting(X: Rows, y: np.ndarray, weights: np.ndarray | None, seed: int) -> list[Operation]:
    """Fit gradient-boosted trees, whose size grows with the number of rows."""
    operations, n_classes = _fit_tree_preprocessing(X), int(y.max()) + 1
    output_count = 1 if n_classes == 2 else n_classes
    parameters = {
        "objective": "binary" if n_classes == 2 else "multiclass",
        "num_class": output_count,
        "num_leaves": int(np.clip(np.sqrt(len(y)) / 3, 2, 31)),
        "learning_rate": 0.15,
        "lambda_l2": 1,
        "feature_fraction_bynode": 0.5,
        "min_data_in_leaf": 3,
        "min_data_in_bin": 1,
        "max_bin": 63,
        "seed": seed,
        "deterministic": True,
        "force_col_wise": True,
        "num_threads": 1,
        "verbosity": -1,
    }
    X = apply_operations(operations, X).astype(np.float32, copy=False)
    try:
        train, dataset = lightgbm.train, lightgbm.Dataset
    except OSError as error:
        raise ClusterError(
            f"The default learner cannot load LightGBM ({error}). Install the OpenMP runtime on "
            "every worker: libgomp1 on Debian, or libomp with Homebrew."
        ) from error
    X = sparse.csr_matrix(X) if sparse.issparse(X) else X
    booster = train(parameters, dataset(X, y, weight=weights), BOOSTING_ROUNDS)
    trees = [
        _convert_boosted_tree(tree["tree_structure"], index % output_count, output_count)
        for index, tree in enumerate(booster.dump_model()["tree_info"])
    ]
    return [*operations, Forest.from_trees(trees, divisor=1), _make_inverse_link(output_count)]


def fit_linear(
    X: Rows, y: np.ndarray, weights: np.ndarray | None, is_scaled: bool
) -> list[Operation]:
    """Fit logistic regression. `is_scaled` says that X is sparse, and needs no preprocessing."""
    operations, X = _fit_linear_preprocessing(X, is_scaled)
    # The tolerance bounds the mean gradient, of which each class contributes its fraction.
    tolerance = min(1e-3, 0.1 / (y.max() + 1))
    model = LogisticRegression(solver="lbfgs", tol=tolerance, max_iter=500).fit(X, y, weights)
    return [*operations, *_make_linear_model(model.coef_.T, model.intercept_)]


def fit_linear_svm(
    X: Rows, y: np.ndarray, weights: np.ndarray | None, seed: int, is_scaled: bool, C: float
) -> list[Operation]:
    """Fit a linear SVM, which on text is as accurate as logistic regression and much faster."""
    operations, X = _fit_linear_preprocessing(X, is_scaled)
    costs = np.full(len(y), C) if weights is None else C * weights
    coefficients, intercepts = solve_linear_svm(X, y, costs, seed)
    linear = _make_linear_model(MARGIN_SCALE * coefficients, MARGIN_SCALE * intercepts)
    return [*operations, *linear]


def fit_kernel(
    X: np.ndarray, y: np.ndarray, weights: np.ndarray | None, seed: int
) -> list[Operation]:
    """Fit Gaussian kernel ridge regression to targets of ±1, with random rows as landmarks."""
    operations = _fit_kernel_space(X, seed)
    X, n_classes = apply_operations(operations, X), y.max() + 1
    n_landmarks = np.clip(LANDMARKS_PER_CLASS * n_classes, MIN_LANDMARKS, MAX_LANDMARKS)
    landmarks = None
    if len(X) > MAX_EXACT_RATIO * n_landmarks:
        landmarks = X[np.random.default_rng(seed).permutation(len(X))[:n_landmarks]]
    targets = np.where(y[:, None] == np.arange(n_classes), 1.0, -1.0)
    weights = np.ones(len(y)) if weights is None else weights
    expansion = KernelExpansion.fit(X, targets, weights, landmarks)
    return [*operations, expansion, InverseLink("modified_huber")]


def project_rows(X: Rows, is_scaled: bool, seed: int) -> np.ndarray:
    """Scale the rows as for the linear model, and project wide ones to random float32 axes."""
    _, X = _fit_linear_preprocessing(X, is_scaled)
    if sparse.issparse(X) or X.shape[1] > KERNEL_COMPONENTS:
        shape = X.shape[1], KERNEL_COMPONENTS
        X = X @ np.random.default_rng(seed).standard_normal(shape, np.float32)
    return np.ascontiguousarray(X, np.float32)


def _fit_kernel_space(X: np.ndarray, seed: int) -> list[Operation]:
    """Standardize, project, and scale the rows so that the kernel has unit width."""
    operations = _fit_dense_scaling(X)
    sample = apply_operations(operations, _sample_rows(X))
    if X.shape[1] > KERNEL_COMPONENTS:
        axes = randomized_svd(sample, KERNEL_COMPONENTS, n_iter=2, random_state=seed)[2].T
    else:
        axes = np.eye(X.shape[1])
    mean_squared_distance = 2 * (sample @ axes).var(axis=0).sum()
    axes = axes * np.sqrt(KERNEL_DECAY / (mean_squared_distance or 1))
    projection = Linear(axes.astype(np.float32, order="C"), np.zeros(axes.shape[1], np.float32))
    return [*operations, projection]


def _fit_linear_preprocessing(X: Rows, is_scaled: bool) -> tuple[list[Operation], Rows]:
    """Return the operations that precede a linear model, and their result on X."""
    selection = _fit_column_selection(X) if sparse.issparse(X) else []
    X = apply_operations(selection, X)
    if is_scaled:
        return selection, X
    scaling = _fit_sparse_scaling(X) if sparse.issparse(X) else _fit_dense_scaling(X)
    return [*selection, *scaling], apply_operations(scaling, X)


def _make_linear_model(coefficients: np.ndarray, intercepts: np.ndarray) -> list[Operation]:
    # C order, or SciPy would copy the coefficients for each product with sparse rows.
    linear = Linear(np.ascontiguousarray(coefficients, np.float32), intercepts.astype(np.float32))
    return [linear, _make_inverse_link(len(intercepts))]


def _make_inverse_link(output_count: int) -> InverseLink:
    return InverseLink("logistic" if output_count == 1 else "softmax")


def _fit_tree_preprocessing(X: Rows) -> list[Operation]:
    """Trees split on float32, which would erase an uncentered float64 column such as timestamps."""
    if sparse.issparse(X):
        return [Elementwise("fill", np.zeros(X.shape[1], np.float32))]
    if X.dtype == np.float32:
        return []
    return [Elementwise("subtract", _compute_quantiles(X, [0.5])[0])]


def _fit_column_selection(X: Rows) -> list[Operation]:
    """Drop the columns without a stored value, if they are the majority."""
    columns = np.flatnonzero(np.bincount(X.indices)).astype(np.int32)
    return [ColumnSelection(columns)] if 0 < len(columns) < X.shape[1] / 2 else []


def _fit_sparse_scaling(X: Rows) -> list[Operation]:
    """Shrink columns to [-1, 1]. Those within it, such as TF-IDF, keep their relative weights."""
    scales = np.ones(X.shape[1], np.float32)
    np.fmax.at(scales, X.indices, np.abs(X.data))
    return [Elementwise("fill", np.zeros_like(scales)), Elementwise("divide", scales)]


def _fit_dense_scaling(X: np.ndarray) -> list[Operation]:
    """Clip outliers, standardize, and impute the mean. Indicator columns keep their scale."""
    spans = make_spans(X.shape[1], SCALING_BATCH_COLUMNS)
    operands = np.hstack([_compute_scaling_operands(X[:, span]) for span in spans]).astype(X.dtype)
    operators = "maximum", "minimum", "subtract", "divide", "fill"
    return list(map(Elementwise, operators, operands, strict=True))


def _compute_scaling_operands(X: np.ndarray) -> np.ndarray:
    """Return a row each of lower bounds, upper bounds, means, scales and fill values."""
    minimum, low, high, maximum = _compute_quantiles(X, [0, 0.05, 0.95, 1])
    margin = np.where(high > low, high - low, np.inf)
    lower, upper = low - margin, high + margin
    sample = np.ma.masked_invalid(_sample_rows(X).clip(lower, upper).astype(np.float64), copy=False)
    value_range = np.minimum(maximum, upper).astype(np.float64) - np.maximum(minimum, lower)
    # The range keeps a column that is rarely nonzero from being amplified.
    scales = np.maximum(sample.std(axis=0).filled(0), value_range / 4)
    is_indicator = ((sample == 0) | (sample == 1)).filled(True).all(axis=0)
    scales = np.where(is_indicator | (scales == 0), 1, scales)
    return np.stack([lower, upper, sample.mean(axis=0).filled(0), scales, np.zeros_like(scales)])


def _sample_rows(X: np.ndarray) -> np.ndarray:
    return X[:: -(-len(X) // MAX_SCALING_ROWS)]


def _compute_quantiles(X: np.ndarray, levels: list[float]) -> np.ndarray:
    """Return (levels, columns) order statistics, rounded toward the median. NaN is ignored."""
    ordered = np.sort(_sample_rows(X), axis=0)
    last = np.maximum((~np.isnan(ordered)).sum(axis=0) - 1, 0)
    positions = np.outer(levels, last)
    ranks = np.where(np.c_[levels] < 0.5, np.ceil(positions), np.floor(positions)).astype(int)
    return np.nan_to_num(np.take_along_axis(ordered, ranks, axis=0))


def _convert_boosted_tree(root: dict[str, Any], output: int, output_count: int) -> TreeArrays:
    """Convert one tree of LightGBM's JSON dump, whose leaves add to column `output`."""
    nodes, left_children = [root], []
    for node in nodes:  # the list grows, in breadth-first order
        left_children.append(len(nodes) if "left_child" in node else LEAF)
        nodes.extend(node[side] for side in ("left_child", "right_child") if side in node)
    thresholds = np.array([node.get("threshold", 0.0) for node in nodes], np.float64)
    # A column without NaN in training reads NaN as zero.
    missing_goes_left = [
        node["default_left"] if node.get("missing_type") == "NaN" else threshold >= 0
        for node, threshold in zip(nodes, thresholds, strict=True)
    ]
    values = np.zeros((len(nodes), output_count))
    values[:, output] = [node.get("leaf_value", 0) for node in nodes]
    return TreeArrays(
        np.array(left_children),
        np.array(left_children) + 1,
        np.array([node.get("split_feature", 0) for node in nodes]),
        thresholds,
        np.array(missing_goes_left),
        values,
    )
