"""SemiBoost on Dask: improve any scikit-learn classifier with unlabeled rows."""

from dsemiboost.version import __version__

# Lazy, so that `dsemiboost --help` and a saved model import only what they use.
lazy from dsemiboost.classifier import SemiBoostClassifier, load
lazy from dsemiboost.evaluation.audit import find_label_errors
lazy from dsemiboost.evaluation.folds import LabeledKFold
lazy from dsemiboost.evaluation.gain import estimate_gain
lazy from dsemiboost.evaluation.neighborhoods import find_influential_labels
lazy from dsemiboost.evaluation.reporting import report
lazy from dsemiboost.evaluation.suggestions import suggest_initial_labels, suggest_labels
lazy from dsemiboost.matrix import similarity_matrix

__all__ = [
    "LabeledKFold",
    "SemiBoostClassifier",
    "__version__",
    "estimate_gain",
    "find_influential_labels",
    "find_label_errors",
    "load",
    "report",
    "similarity_matrix",
    "suggest_initial_labels",
    "suggest_labels",
]
