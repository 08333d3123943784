"""The classes of y, its markers of unlabeled rows, and their integer codes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.utils.validation import column_or_1d

from dsemiboost.data.features import fill_masked, is_lazy, to_dask, to_pandas
from dsemiboost.data.markers import check_marker_names
from dsemiboost.data.notation import NULL_STRINGS
from dsemiboost.errors import InputError, Setting
from dsemiboost.rows import Rows

MAX_CLASSES = 10_000
UNLABELED = -1
IGNORED = -2  # a row of zero weight
_MINUS_ONE = (-1, "-1", "-1.0")


class Labels(NamedTuple):
    """A block's class codes and, if any were given, its weights."""

    codes: np.ndarray
    weights: np.ndarray | None = None


def validate_column(values: Any, name: str) -> Any:
    """Return `values` as a one-dimensional array, series or Dask collection."""
    if values is None:
        raise InputError(
            f"SemiBoostClassifier requires {name} to be passed, but the target y is None."
        )
    if is_lazy(values):
        values = fill_masked(to_dask(values), None)
        if values.ndim == 2 and values.shape[1] == 1:
            return values[values.columns[0]] if hasattr(values, "columns") else values[:, 0]
        if values.ndim != 1:
            raise InputError(f"{name} must be a single column.")
        return values
    if isinstance(values := to_pandas(values), pd.DataFrame):
        values = values.squeeze(axis="columns")
    if isinstance(values, pd.Series):
        return values
    values = fill_masked(values, None)
    # NumPy would convert the numbers and NaN of a mixed list to strings.
    mixed = isinstance(values, list | tuple) and len(set(map(type, values))) > 1
    return column_or_1d(np.asarray(values, dtype=object if mixed else None), warn=True)


def count_values(y: Rows) -> Counter[Any]:
    """Count each value of y, in order of appearance. Missing values, except "nan", are None."""
    codes, values = pd.factorize(y)
    if len(values) > MAX_CLASSES + len(_MINUS_ONE):
        _raise_class_limit(len(values))
    missing_count, *counts = np.bincount(codes + 1, minlength=len(values) + 1).tolist()
    totals = Counter({None: missing_count})
    for value, count in zip(values.tolist(), counts, strict=True):
        totals[None if _is_null_string(value) and value != "nan" else value] += count
    return +totals


@dataclass(frozen=True)
class LabelCoder:
    """The sorted classes, and the non-missing values that mark a row as unlabeled."""

    classes: np.ndarray
    markers: tuple[Any, ...] = _MINUS_ONE

    @classmethod
    def from_counts(cls, parts: Sequence[Counter[Any]], unlabeled: Any) -> LabelCoder:
        counts = sum(parts, Counter[Any]())
        markers = get_unlabeled_markers(unlabeled)
        is_auto = isinstance(unlabeled, str) and unlabeled == "auto"
        # Converting labels to strings leaves no missing value, so beside one "nan" may be a class.
        if "nan" in counts and (None not in counts or (markers and not is_auto)):
            counts[None] += counts.pop("nan")
        classes = [value for value in counts if value is not None and value not in markers]
        if is_auto:
            if any(marker in counts for marker in markers):
                _check_minus_one(classes, has_missing=None in counts)
            class_counts = {label: counts[label] for label in classes}
            check_marker_names(class_counts, counts.total() - sum(class_counts.values()))
        return cls(_make_classes(classes), markers)

    def encode_labels(self, y: Rows) -> np.ndarray:
        """Return each row's class index, `UNLABELED`, or `len(classes)` for an unknown class."""
        rows, values = pd.factorize(y)
        known = {label: code for code, label in enumerate(self.classes.tolist())}
        codes = [
            known[value] if value in known else self._encode_unknown(value)
            for value in values.tolist()
        ]
        return np.array([*codes, UNLABELED], np.int32)[rows]

    def _encode_unknown(self, value: Any) -> int:
        if value in self.markers or _is_null_string(value):
            return UNLABELED
        if isinstance(value, str) != isinstance(self.classes[0], str):
            raise InputError(
                f"The label {value!r} is of another type than the model's classes, such as "
                f"{self.classes.tolist()[0]!r}. Convert the labels."
            )
        return len(self.classes)


def get_unlabeled_markers(unlabeled: Any) -> tuple[Any, ...]:
    if isinstance(unlabeled, list | tuple | set):
        return tuple(marker for each in unlabeled for marker in get_unlabeled_markers(each))
    if pd.isna(unlabeled):
        return ()
    return _MINUS_ONE if unlabeled in ("auto", *_MINUS_ONE) else (unlabeled, str(unlabeled))


def encode_label_block(y: Rows, weights: Rows | None, coder: LabelCoder) -> Labels:
    codes = coder.encode_labels(y)
    if weights is None:
        return Labels(codes)
    weights = np.asarray(weights, np.float64)
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError("sample_weight must hold finite numbers of zero or more.")
    return Labels(np.where(weights > 0, codes, IGNORED), weights)


def _is_null_string(value: Any) -> bool:
    return isinstance(value, str) and value.strip() in NULL_STRINGS


def _check_minus_one(classes: list[Any], has_missing: bool) -> None:
    if has_missing:
        cause = "The labels hold both missing values and -1"
    elif len(classes) == 1:
        cause = f"The labels hold only -1 and {classes[0]!r}"
    else:
        return
    raise InputError(
        t"{cause}, so it is ambiguous whether -1 is a class or means unlabeled. If it is a class, "
        t"set {Setting('model.unlabeled', None)} and leave the unlabeled rows empty. If not, set "
        t"{Setting('model.unlabeled', -1)}."
    )


def _make_classes(values: list[Any]) -> np.ndarray:
    if len(values) > MAX_CLASSES:
        _raise_class_limit(len(values))
    if all(isinstance(value, str) for value in values):
        return np.array(sorted(values), dtype=object)
    if not all(isinstance(value, Real | np.bool_) for value in values):
        kinds = sorted({type(value).__name__ for value in values})
        raise InputError(
            f"Unknown label type: the labels are of type {' and '.join(kinds)}. "
            "Make them all text or all integers."
        )
    if fraction := next((value for value in values if not float(value).is_integer()), None):
        raise InputError(
            f"Unknown label type: continuous. Labels such as {fraction} are measurements, not "
            "classes. Use text or integers."
        )
    return np.array(sorted(values))


def _raise_class_limit(n_values: int) -> None:
    raise InputError(
        f"The labels take at least {n_values:,} values, and the limit is {MAX_CLASSES:,} classes. "
        "Check that the label column is not an id or a continuous measurement."
    )
