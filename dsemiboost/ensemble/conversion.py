"""Conversion of fitted scikit-learn estimators to `PortableClassifier`.

Only public fitted attributes are read. The source is therefore either a live estimator or an
`EstimatorState` from a file that another scikit-learn version wrote.
"""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy import sparse

from dsemiboost.ensemble.forest import Forest, TreeArrays, validate_tree_structure
from dsemiboost.ensemble.portable import (
    ColumnSelection,
    Elementwise,
    InverseLink,
    Linear,
    Operation,
    PortableClassifier,
    RowNormalization,
    WeightedAverage,
)


class EstimatorState(SimpleNamespace):
    """The attributes of a saved scikit-learn object, without its class."""

    class_path: str  # such as "sklearn.pipeline.Pipeline"


class UnsupportedEstimatorError(Exception):
    """The estimator has no portable equivalent. The message is its class name."""


def convert_classifier(estimator: Any) -> PortableClassifier:
    """Return a classifier that predicts as the fitted `estimator` does.

    Raises
    ------
    UnsupportedEstimatorError
        If a part of the estimator is not a tree, forest, linear model, scaler, imputer, soft vote
        or pipeline.
    ValueError
        If the arrays of a tree are invalid.
    """
    operations = list(_convert_estimator(estimator))
    parts = list(_flatten_pipeline(estimator))
    n_features = _get_feature_count(parts[0])
    return PortableClassifier(np.asarray(parts[-1].classes_), n_features, operations)


def _get_class_name(estimator: Any) -> str:
    """Return the bare name of a scikit-learn class, and the full name of any other."""
    cls = type(estimator)
    path = estimator.class_path if cls is EstimatorState else f"{cls.__module__}.{cls.__name__}"
    return path.rpartition(".")[2] if path.startswith("sklearn.") else path


def _get_feature_count(estimator: Any) -> int:
    if _get_class_name(estimator) == "VotingClassifier":
        return _get_feature_count(next(_flatten_pipeline(estimator.estimators_[0])))
    return int(estimator.n_features_in_)


def _flatten_pipeline(estimator: Any) -> Iterator[Any]:
    if estimator is None or isinstance(estimator, str):  # "passthrough"
        return
    if _get_class_name(estimator) == "Pipeline":
        for _, step in estimator.steps:
            yield from _flatten_pipeline(step)
    else:
        yield estimator


def _convert_estimator(estimator: Any) -> Iterator[Operation]:
    for part in _flatten_pipeline(estimator):
        name = _get_class_name(part)
        if name not in _CONVERTERS:
            raise UnsupportedEstimatorError(name)
        yield from _CONVERTERS[name](part)


def _convert_standard_scaler(scaler: Any) -> Iterator[Operation]:
    if scaler.with_mean:
        yield Elementwise("subtract", scaler.mean_, casts_operand=True)
    if scaler.with_std:
        yield Elementwise("divide", scaler.scale_, casts_operand=True)


def _convert_robust_scaler(scaler: Any) -> Iterator[Operation]:
    if scaler.with_centering:
        yield Elementwise("subtract", scaler.center_)
    if scaler.with_scaling:
        yield Elementwise("divide", scaler.scale_)


def _convert_min_max_scaler(scaler: Any) -> Iterator[Operation]:
    yield Elementwise("multiply", scaler.scale_)
    yield Elementwise("add", scaler.min_)
    if scaler.clip:
        yield from _clip_columns(len(scaler.scale_), *scaler.feature_range)


def _convert_max_abs_scaler(scaler: Any) -> Iterator[Operation]:
    yield Elementwise("divide", scaler.scale_)
    if getattr(scaler, "clip", False):  # scikit-learn 1.8 added it
        yield from _clip_columns(len(scaler.scale_), -1, 1)


def _clip_columns(n_features: int, lower: float, upper: float) -> Iterator[Operation]:
    yield Elementwise("maximum", np.full(n_features, float(lower)))
    yield Elementwise("minimum", np.full(n_features, float(upper)))


def _convert_normalizer(normalizer: Any) -> Iterator[Operation]:
    yield RowNormalization(normalizer.norm)


def _convert_imputer(imputer: Any) -> Iterator[Operation]:
    fills_nan = isinstance(imputer.missing_values, float) and np.isnan(imputer.missing_values)
    if imputer.add_indicator or not fills_nan:
        raise UnsupportedEstimatorError("SimpleImputer with add_indicator or missing_values")
    values = imputer.statistics_.astype(np.float64)
    yield Elementwise("fill", values)
    if np.isnan(values).any():  # the columns that were empty in training are dropped
        yield ColumnSelection(np.flatnonzero(~np.isnan(values)))


def _convert_linear_model(model: Any) -> Iterator[Operation]:
    coefficients = model.coef_.toarray() if sparse.issparse(model.coef_) else model.coef_
    coefficients, intercepts = np.atleast_2d(coefficients).T, np.atleast_1d(model.intercept_)
    is_binary, function = coefficients.shape[1] == 1, _get_link_function(model)
    if function is None and is_binary:
        # The softmax of (-margin, margin), as in `predict_class_probabilities`.
        coefficients, intercepts = 2 * coefficients, 2 * intercepts
    if function in (None, "softmax"):
        function = "logistic" if is_binary else "softmax"
    yield Linear(coefficients, intercepts)
    yield InverseLink(function)


def _get_link_function(model: Any) -> str | None:
    """Return the function behind the model's `predict_proba`, or None if it has only margins."""
    name = _get_class_name(model)
    if name == "SGDClassifier":
        return {"log_loss": "logistic", "modified_huber": "modified_huber"}.get(model.loss)
    if name.startswith("LogisticRegression"):
        # Before scikit-learn 1.8, these two settings meant one-versus-rest.
        is_ovr = model.solver == "liblinear" or getattr(model, "multi_class", None) == "ovr"
        return "logistic" if is_ovr else "softmax"
    return "softmax" if name == "LinearDiscriminantAnalysis" else None


def _convert_forest(model: Any) -> Iterator[Operation]:
    if getattr(model, "is_categorical_", None) is not None:
        raise UnsupportedEstimatorError("trees with categorical_features")
    trees = []
    for estimator in getattr(model, "estimators_", [model]):
        tree = estimator.tree_
        structure = tree.children_left, tree.children_right, tree.feature
        validate_tree_structure(*structure, model.n_features_in_)
        if tree.value.shape != (len(tree.feature), 1, len(model.classes_)):
            raise ValueError(f"the values of a tree have shape {tree.value.shape}")
        trees.append(
            TreeArrays(*structure, tree.threshold, tree.missing_go_to_left, tree.value[:, 0])
        )
    yield Forest.from_trees(trees, divisor=len(trees))


def _convert_soft_vote(vote: Any) -> Iterator[Operation]:
    if vote.voting != "soft":
        raise UnsupportedEstimatorError('VotingClassifier with voting="hard"')
    weights = np.ones(len(vote.estimators)) if vote.weights is None else np.array(vote.weights)
    is_used = [not isinstance(estimator, str) for _, estimator in vote.estimators]  # not "drop"
    branches = [list(_convert_estimator(estimator)) for estimator in vote.estimators_]
    yield WeightedAverage(branches, weights[is_used].tolist())


_CONVERTERS: dict[str, Callable[[Any], Iterator[Operation]]] = {
    "MaxAbsScaler": _convert_max_abs_scaler,
    "MinMaxScaler": _convert_min_max_scaler,
    "Normalizer": _convert_normalizer,
    "RobustScaler": _convert_robust_scaler,
    "SimpleImputer": _convert_imputer,
    "StandardScaler": _convert_standard_scaler,
    "LinearDiscriminantAnalysis": _convert_linear_model,
    "LinearSVC": _convert_linear_model,
    "LogisticRegression": _convert_linear_model,
    "LogisticRegressionCV": _convert_linear_model,
    "PassiveAggressiveClassifier": _convert_linear_model,
    "Perceptron": _convert_linear_model,
    "RidgeClassifier": _convert_linear_model,
    "RidgeClassifierCV": _convert_linear_model,
    "SGDClassifier": _convert_linear_model,
    "DecisionTreeClassifier": _convert_forest,
    "ExtraTreeClassifier": _convert_forest,
    "ExtraTreesClassifier": _convert_forest,
    "RandomForestClassifier": _convert_forest,
    "VotingClassifier": _convert_soft_vote,
}
