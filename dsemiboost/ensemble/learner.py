"""Fitting clones of the user's classifier on class codes."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import joblib
import numpy as np
from sklearn import config_context
from sklearn.base import clone, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from dsemiboost.ensemble.defaults import DefaultLearner
from dsemiboost.ensemble.guarding import protect_input
from dsemiboost.errors import InputError
from dsemiboost.rows import Rows

MIN_PARALLEL_ROWS = 1_000  # with fewer, a tree is fitted faster than a thread receives it

_SEARCH_SPACES = ("param_grid", "param_distributions")


@dataclass(frozen=True)
class Learner:
    """An unfitted estimator, with the class labels and the seed that its clones are given."""

    estimator: Any
    classes: np.ndarray
    seed: int
    n_threads: int = 1  # for the default learner

    def fit(
        self, X: Rows, codes: np.ndarray, weights: np.ndarray | None = None, round_: int = 0
    ) -> Any:
        """Return a fitted clone. Each value of `round_` gives it another seed."""
        self._check_not_frozen()
        member = self._adapt_estimator(self.estimator, np.random.default_rng([self.seed, round_]))
        X = protect_input(X, member)
        threads = (
            joblib.parallel_config("threading", n_jobs=self.n_threads)
            if self.is_thread_safe(len(codes)) and len(codes) >= MIN_PARALLEL_ROWS
            else nullcontext()
        )
        with threads, wrap_learner_errors(member), warnings.catch_warnings():
            # Few labels of many classes look like a regression target to scikit-learn.
            warnings.filterwarnings("ignore", "The number of unique classes", UserWarning)
            if weights is None:
                member.fit(X, codes)
            else:
                _fit_weighted(member, X, codes, weights)
        return member.classifier_ if isinstance(member, DefaultLearner) else member

    def limit_trees(self, n_trees: int) -> Learner:
        """Return the default learner with `n_trees` trees, and any other as it is."""
        if not isinstance(self.estimator, DefaultLearner):
            return self
        return replace(self, estimator=clone(self.estimator).set_params(n_trees=n_trees))

    def is_thread_safe(self, n_rows: int) -> bool:
        """Return whether a fit on `n_rows` is known to give one result beside other threads.

        libsvm, for one, seeds a global generator. And the filter that `fit` needs for fewer than
        two rows a class is global.
        """
        return isinstance(self.estimator, DefaultLearner) and n_rows >= 2 * len(self.classes)

    def _check_not_frozen(self) -> None:
        final = self.estimator
        while isinstance(final, Pipeline):
            final = final[-1]
        if isinstance(final, FrozenEstimator):
            raise InputError(
                "The learner is a FrozenEstimator, which ignores `fit`, so it cannot learn from "
                "the unlabeled rows. Pass the estimator that it wraps."
            )
        codes = list(range(len(self.classes)))
        for name, part in self.estimator.get_params().items():
            if (
                isinstance(part, FrozenEstimator)
                and list(getattr(part, "classes_", codes)) != codes
            ):
                raise InputError(
                    f"The learner's {name} is frozen with classes {part.classes_.tolist()}, and "
                    f"learners are fitted on the class codes 0 to {codes[-1]}. Fit it on those "
                    "codes, which number the sorted labels."
                )

    def _adapt_estimator(self, estimator: Any, seeds: np.random.Generator) -> Any:
        """Return a clone with seeds where the user set none, and class weights keyed by code."""
        adapted = clone(estimator)
        if isinstance(adapted, FrozenEstimator):
            return adapted
        overrides: dict[str, Any] = {}
        for name, value in sorted(adapted.get_params().items()):
            own_name = name.rpartition("__")[2]
            if own_name == "random_state" and value is None:
                overrides[name] = int(seeds.integers(2**31))
            elif own_name == "class_weight" and isinstance(value, dict):
                overrides[name] = self._encode_class_weight(name, value)
            elif own_name in _SEARCH_SPACES:
                overrides[name] = self._adapt_search_space(name, value, seeds)
        return adapted.set_params(**overrides)

    def _adapt_search_space(self, name: str, value: Any, seeds: np.random.Generator) -> Any:
        """Adapt the candidates of a parameter search, which `get_params` does not list."""
        if isinstance(value, Mapping) and name.endswith("class_weight"):
            return self._encode_class_weight(name, value)
        if isinstance(value, Mapping):
            return {k: self._adapt_search_space(str(k), v, seeds) for k, v in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self._adapt_search_space(name, each, seeds) for each in value)
        return self._adapt_estimator(value, seeds) if _is_estimator(value) else value

    def _encode_class_weight(self, name: str, weights: Mapping[Any, float]) -> dict[int, float]:
        codes = {label: code for code, label in enumerate(self.classes.tolist())}
        if unknown := weights.keys() - codes.keys():
            raise InputError(f"The learner's {name} has keys {unknown}, which are not classes.")
        return {codes[label]: weight for label, weight in weights.items()}


def get_weight_parameter(estimator: Any) -> str:
    """Return the keyword of `fit` for sample weights. Raise InputError if it takes none."""
    keyword = _find_weight_keyword(estimator)
    if keyword is None:
        _request_weights(clone(estimator))
    return keyword or "sample_weight"


@contextmanager
def wrap_learner_errors(member: Any) -> Iterator[None]:
    """Raise a learner's rejection of its input as an InputError that names the learner."""
    try:
        yield
    except Exception as error:
        # A library's own class, such as LightGBMError, derives directly from Exception.
        is_library_error = type(error).__bases__ == (Exception,) and (
            type(error).__module__.partition(".")[0] in _get_packages(member)
        )
        if not (isinstance(error, TypeError | ValueError) or is_library_error):
            raise
        raise InputError(f"The learner {type(member).__name__} failed: {error}") from error


def _is_estimator(value: Any) -> bool:
    return hasattr(value, "get_params") and hasattr(value, "fit") and not isinstance(value, type)


def _get_packages(member: Any) -> set[str]:
    parts = [member, *getattr(member, "get_params", dict)().values()]
    return {type(part).__module__.partition(".")[0] for part in parts if _is_estimator(part)}


def _fit_weighted(member: Any, X: Rows, codes: np.ndarray, weights: np.ndarray) -> None:
    keyword = _find_weight_keyword(member)
    with config_context(enable_metadata_routing=keyword is None):
        if keyword is None:
            _request_weights(member)
        member.fit(X, codes, **{keyword or "sample_weight": weights})


def _find_weight_keyword(estimator: Any) -> str | None:
    """Return the keyword through which `fit` takes weights without metadata routing, if any."""
    if isinstance(estimator, Pipeline):
        name, final = estimator.steps[-1]
        keyword = _find_weight_keyword(final)
        return keyword and f"{name}__{keyword}"
    if any(hasattr(estimator, name) for name in _SEARCH_SPACES):
        return _find_weight_keyword(estimator.estimator)
    if isinstance(parts := getattr(estimator, "estimators", None), list):  # a vote or a stack
        keywords = {_find_weight_keyword(part) for _, part in parts if _is_estimator(part)}
        return "sample_weight" if keywords == {"sample_weight"} else None
    return "sample_weight" if has_fit_parameter(estimator, "sample_weight") else None


def _request_weights(estimator: Any) -> None:
    """Make scikit-learn's metadata routing pass `sample_weight` to the classifiers only."""
    if hasattr(estimator, "final_estimator") and estimator.final_estimator is None:
        estimator.set_params(final_estimator=LogisticRegression())  # the default of a stack
    parts = [part for part in estimator.get_params().values() if _is_estimator(part)]
    for part in [estimator, *parts]:
        wraps_estimator = any(map(_is_estimator, part.get_params().values()))
        is_final = hasattr(part, "__sklearn_tags__") and is_classifier(part)
        if has_fit_parameter(part, "sample_weight") and hasattr(part, "set_fit_request"):
            with config_context(enable_metadata_routing=True):
                part.set_fit_request(sample_weight=is_final)
        elif not wraps_estimator and (is_final or part is estimator):
            raise InputError(
                f"sample_weight was given, but {type(part).__name__}.fit takes none. "
                "Leave the weights out, or choose a learner that accepts them."
            )
