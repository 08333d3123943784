"""Protection of shared or user-owned input from learners that modify it in place."""

from typing import Any

from dsemiboost.ensemble.portable import PortableClassifier
from dsemiboost.rows import Rows

MAX_ALWAYS_COPIED_VALUES = 50_000  # copying these takes less time than inspecting the learner


def protect_input(X: Rows, learner: Any) -> Rows:
    """Return `X`, or a copy of it if the learner might write to its input."""
    if isinstance(learner, PortableClassifier):
        return X
    return X.copy() if X.size <= MAX_ALWAYS_COPIED_VALUES or _may_modify_input(learner) else X


def _may_modify_input(learner: Any) -> bool:
    """scikit-learn writes to its input only with `copy=False`. Third-party code always might."""
    if _is_third_party(learner):
        return True
    return any(
        _is_third_party(value) or (value is False and name.rpartition("__")[2].startswith("copy"))
        for name, value in learner.get_params().items()
    )


def _is_third_party(part: Any) -> bool:
    is_code = callable(part) or hasattr(part, "fit")
    return is_code and not type(part).__module__.startswith(("sklearn.", "dsemiboost."))
