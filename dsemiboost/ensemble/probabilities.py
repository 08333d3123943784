"""Class probabilities from a fitted learner, whichever prediction methods it has."""

from typing import Any

import numpy as np
from sklearn.ensemble import (
    ExtraTreesClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    VotingClassifier,
)
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline

from dsemiboost.ensemble.guarding import protect_input
from dsemiboost.ensemble.portable import PortableClassifier, apply_softmax
from dsemiboost.rows import Rows

_ARGMAX_CLASSIFIERS = (
    ExtraTreesClassifier,
    HistGradientBoostingClassifier,
    LogisticRegression,
    MLPClassifier,
    PortableClassifier,
    RandomForestClassifier,
)


def predict_class_probabilities(learner: Any, X: Rows, n_classes: int) -> np.ndarray:
    """Return a distribution over all class codes, from a learner fitted on some or all of them."""
    X = protect_input(X, learner)
    own = _predict_own_classes(learner, X) if hasattr(learner, "classes_") else None
    if own is not None and own.shape[1] == n_classes:
        return own
    probabilities = np.zeros((X.shape[0], n_classes), np.float32)
    if own is None:
        probabilities[np.arange(len(probabilities)), np.ravel(learner.predict(X)).astype(int)] = 1
    else:
        probabilities[:, learner.classes_] = own
    return probabilities


def predicts_argmax(learner: Any) -> bool:
    """Return whether `predict` is known to be the argmax. A tuned threshold, for one, is not."""
    if type(learner) is Pipeline:
        return predicts_argmax(learner[-1])
    if type(learner) is VotingClassifier:
        return bool(learner.voting == "soft")
    return type(learner) in _ARGMAX_CLASSIFIERS


def _predict_own_classes(learner: Any, X: Rows) -> np.ndarray | None:
    """Return the probabilities of `learner.classes_`, or else the softmax of their margins."""
    if type(learner) is LogisticRegression and len(learner.classes_) > 2:
        return apply_softmax(learner.decision_function(X))  # its predict_proba, in half the time
    if hasattr(learner, "predict_proba"):
        return np.asarray(learner.predict_proba(X))
    if not hasattr(learner, "decision_function"):
        return None
    margins = np.asarray(learner.decision_function(X))
    if margins.ndim == 1:
        margins = np.column_stack([-margins, margins])
    elif any(map(_is_one_versus_one, getattr(learner, "get_params", dict)().items())):
        return None
    return apply_softmax(margins.astype(np.result_type(margins, np.float32)))


def _is_one_versus_one(parameter: tuple[str, Any]) -> bool:
    """Return whether an SVM is set to output one margin for each pair of classes."""
    name, value = parameter
    return name.endswith("decision_function_shape") and value == "ovo"
