"""Finding a class that may be an undeclared marker of unlabeled rows, by its name or its rows."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse
from scipy.stats import rankdata
lazy from sklearn.ensemble import RandomForestClassifier

from dsemiboost.data.notation import MISSING_MARKERS
from dsemiboost.errors import InputError, Setting
from dsemiboost.rows import Rows

_SYMBOLIC_MARKERS = MISSING_MARKERS - {"NA", "N/A", "n/a", "NULL", "null"}
# These patterns match a label in lower case, without spaces and punctuation.
_MARKER = re.compile(
    r"na|nan|null|unk|unknown|missing|undefined|tbd|todo|-9{2,}|-1"
    r"|(un|not|notyet|tobe)(label+ed|classified|assigned|annotated|reviewed).*"
)
_UNLABELED = re.compile(r"(un|not|notyet|tobe)label+ed|nolabel")  # never a class
_MARKER_IF_LARGEST = re.compile(r"nil|blank|empty|-[0-9]+|9{2,}|255|65535|4294967295|1844\d+")
_PLACEHOLDER = re.compile(r"0|none|other|pending")  # as often a class as a marker
_SYMBOL = re.compile(r"[-–—.?_'\" ]+")
_PUNCTUATION = re.compile(r"\.0$|(?!-[0-9])[\W_]")

# The size of the largest class, relative to the second, from which its name or rows are checked.
_SUSPECT_NAME_RATIO, _SUSPECT_ROWS_RATIO = 1.5, 2
# A larger class needs less evidence. Each rule gives the minimum of that ratio, the class's maximum
# AUC, and the minimum by which the AUC among the other classes exceeds it.
_MIXTURE_RULES = ((_SUSPECT_ROWS_RATIO, 0.62, 0.35), (8, 0.65, 0.2))
# With features that separate no class, only the name distinguishes a marker from a large class.
_PLACEHOLDER_RULE = (3, 0.62, -1)


def check_marker_names(class_counts: Mapping[Any, int], unlabeled_count: int) -> None:
    """Raise if the name of a class suggests that it marks unlabeled rows."""
    suspect = _find_largest_class(class_counts, unlabeled_count, _SUSPECT_NAME_RATIO)
    labels = []
    for label, count in class_counts.items():
        word = _normalize_marker(label)
        is_symbol = bool(_SYMBOL.fullmatch(str(label))) and "+" not in class_counts
        is_marker = is_symbol or label == "None" or _MARKER.fullmatch(word)
        if (
            label in _SYMBOLIC_MARKERS
            or _UNLABELED.fullmatch(word)
            or (is_marker and count >= unlabeled_count)
            or (label == suspect and _MARKER_IF_LARGEST.fullmatch(word))
        ):
            labels.append(label)
    if labels:
        count, listed = sum(map(class_counts.__getitem__, labels)), " or ".join(map(repr, labels))
        marker = labels[0] if len(labels) == 1 else labels
        raise _create_marker_error(marker, f"{count:,} rows have the label {listed}.")


def has_dominant_class(class_counts: np.ndarray, unlabeled_count: int) -> bool:
    """Return whether the largest class is large enough for `check_dominant_class`."""
    counts = dict(enumerate(class_counts.tolist()))
    return _find_largest_class(counts, unlabeled_count, _SUSPECT_ROWS_RATIO) is not None


def check_dominant_class(
    X: Rows, codes: np.ndarray, classes: np.ndarray, class_counts: np.ndarray
) -> None:
    """Raise if the largest class is a mixture of the others, as unlabeled rows are.

    A forest cannot separate such rows from the rest, although it separates the other classes from
    each other. `X` and `codes` are a sample of the labeled rows.
    """
    if sparse.issparse(X):
        X = sparse.csr_array((np.nan_to_num(X.data), X.indices, X.indptr), X.shape)
    forest = RandomForestClassifier(40, oob_score=True, random_state=0).fit(X, codes)
    probabilities, is_member = forest.oob_decision_function_, codes[:, None] == forest.classes_
    *_, second, largest = np.argsort(class_counts)
    is_largest, is_other = forest.classes_ == largest, codes != largest
    [largest_auc] = _compute_aucs(probabilities[:, is_largest], is_member[:, is_largest])
    others = np.ix_(is_other, ~is_largest)
    shares = probabilities[others] / (probabilities[others].sum(axis=1, keepdims=True) + 1e-9)
    margin = _compute_aucs(shares, is_member[others]).mean() - largest_auc
    ratio = class_counts[largest] / class_counts[second]
    label, count = classes.tolist()[largest], class_counts[largest]
    rules = [*_MIXTURE_RULES]
    if _PLACEHOLDER.fullmatch(_normalize_marker(label)):
        rules.append(_PLACEHOLDER_RULE)
    if any(
        ratio >= min_ratio and largest_auc < max_auc and margin > min_margin
        for min_ratio, max_auc, min_margin in rules
    ):
        raise _create_marker_error(
            label, f"The {count:,} rows with the label {label!r} resemble those of other classes."
        )


def _normalize_marker(label: Any) -> str:
    return _PUNCTUATION.sub("", str(label).casefold())


def _find_largest_class(counts: Mapping[Any, int], unlabeled_count: int, min_ratio: float) -> Any:
    """Return the largest of 3 or more classes, if it exceeds the second and the unlabeled rows."""
    if len(counts) < 3:
        return None
    *_, second, largest = sorted(counts, key=counts.__getitem__)
    return largest if counts[largest] >= max(min_ratio * counts[second], unlabeled_count) else None


def _compute_aucs(scores: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Return the area under the ROC curve of each column, from the rank sum of its positives."""
    positives, negatives = is_positive.sum(axis=0), (~is_positive).sum(axis=0)
    rank_sums = (rankdata(scores, axis=0) * is_positive).sum(axis=0)
    return (rank_sums - positives * (positives + 1) / 2) / np.maximum(positives * negatives, 1)


def _create_marker_error(label: Any, cause: str) -> InputError:
    return InputError(
        t"{cause} It is ambiguous whether that is a class or marks unlabeled rows. If it marks "
        t"them, set {Setting('model.unlabeled', label)}. If it is a class, set "
        t"{Setting('model.unlabeled', None)}."
    )
