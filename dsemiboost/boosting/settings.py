"""The classifier's parameters, with the defaults that depend on the method filled in."""

import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from dsemiboost.boosting.draws import DrawSchedule
from dsemiboost.config import validate_parameters
from dsemiboost.data.sizes import SAMPLE_VALUES
from dsemiboost.data.targets import Targets
from dsemiboost.ensemble.defaults import DefaultLearner
from dsemiboost.errors import InputError, Setting
from dsemiboost.similarity.build import SimilarityConfig
from dsemiboost.storage import Location, Store

MAX_GROWN_DRAW = 131_072
MAX_GROWN_FRACTION = 0.8  # of the unlabeled rows
CAPACITY_PARAMETERS = ("max_depth", "max_leaf_nodes", "hidden_layer_sizes")


@dataclass(frozen=True)
class MethodConfig:
    """The constants of a method. The classifier's parameters of the same names override them."""

    method: str
    similarity: str
    sigma_percentile: float | None  # None scales each row by its own neighbors
    n_rounds: int
    C: float | None  # None is the paper's n_labeled / n_unlabeled
    draw_fraction: float
    draw_rows_per_class: int | None
    learning_rate: float
    draw: str = "weighted"

    def make_draw_schedule(self, targets: Targets, n_features: int, grows: bool) -> DrawSchedule:
        """Bound the draws. Unless `grows`, or with a given `draw_fraction`, they have one size."""
        max_rows = max(SAMPLE_VALUES // n_features, 1)
        size = min(max(round(self.draw_fraction * targets.n_unlabeled), 1), max_rows)
        if not self.draw_rows_per_class:
            return DrawSchedule(size, size)
        # With many labels, a smaller draw would have no effect on the learner.
        size = min(size, max(self.draw_rows_per_class * targets.n_classes, targets.n_labeled))
        grown_size = min(round(MAX_GROWN_FRACTION * targets.n_unlabeled), MAX_GROWN_DRAW, max_rows)
        return DrawSchedule(size, max(size, grown_size) if grows else size)


def has_growing_capacity(estimator: Any) -> bool:
    """Return whether a learner has trees or hidden layers, which gain from a large draw.

    A linear model gains little, and the cost of a kernel method grows faster than the draw.
    """
    if isinstance(estimator, DefaultLearner):
        return not estimator.has_text
    return any(name.endswith(CAPACITY_PARAMETERS) for name in estimator.get_params())


METHODS = {
    "paper": MethodConfig(
        method="paper",
        similarity="rbf",
        sigma_percentile=10.0,
        n_rounds=20,
        C=None,
        draw_fraction=0.1,
        draw_rows_per_class=None,
        learning_rate=1.0,
    ),
    "auto": MethodConfig(
        method="auto",
        similarity="knn",
        sigma_percentile=None,
        n_rounds=5,
        C=0.1,
        draw_fraction=0.4,
        draw_rows_per_class=500,
        learning_rate=0.3,
    ),
}


@dataclass(frozen=True)
class FitSettings:
    estimator: Any  # None for the default learner
    method: MethodConfig
    similarity: SimilarityConfig
    tiles: str
    class_prior: Any
    class_weight: Any
    similarity_columns: Sequence[Any] | None
    learner_columns: Sequence[Any] | None
    column_types: Mapping[Any, str] | None
    text_model: str | None
    unlabeled: Any
    patience: int | None
    store: Store | None
    verbose: bool
    seed: int
    is_seeded: bool  # if not, the seed of a checkpoint replaces `seed`

    def get_class_shares(self, classes: np.ndarray) -> np.ndarray | None:
        """Return `class_prior` in the order of `classes`, scaled to a sum of one."""
        prior, labels = self.class_prior, classes.tolist()
        if prior is None:
            return None
        if isinstance(prior, Mapping) or hasattr(prior, "to_dict"):
            # The keys in a job file are always strings.
            by_name = {str(label): share for label, share in prior.items()}
            shares = [prior.get(label, by_name.get(str(label), np.nan)) for label in labels]
            prior = shares if len(by_name) == len(labels) else []
        prior = np.asarray(prior, np.float64)
        if prior.shape != classes.shape or not (np.isfinite(prior) & (prior > 0)).all():
            raise InputError(
                t"{Setting('model.class_prior')} needs one positive share for each of "
                t"{labels[:20]}."
            )
        return prior / prior.sum()

    def get_class_weights(self, classes: np.ndarray, class_counts: np.ndarray) -> np.ndarray | None:
        """Return `class_weight` in the order of the classes. A class that it omits has weight 1."""
        if self.class_weight is None:
            return None
        if self.class_weight == "balanced":
            shares = self.get_class_shares(classes)
            return 1 / (class_counts if shares is None else shares)
        labels, weights = classes.tolist(), np.ones(len(classes))
        codes = {key: code for code, label in enumerate(labels) for key in (label, str(label))}
        for label, weight in self.class_weight.items():
            if label not in codes or not 0 < weight < np.inf:
                raise InputError(
                    t"{Setting('model.class_weight')} has {label!r}: {weight!r}; expected a "
                    t"positive weight for one of {labels[:20]}."
                )
            weights[codes[label]] = weight
        return weights


def resolve_settings(parameters: Mapping[str, Any], has_matrix: bool) -> FitSettings:
    """Validate the result of `get_params(deep=False)`, and fill in the method's constants."""
    given = validate_parameters(parameters, has_matrix)
    method = _resolve_method(given)
    percentile = method.sigma_percentile
    if method.similarity == "rbf":
        percentile = percentile or METHODS["paper"].sigma_percentile
    store = None if given["store"] is None else Location(given["store"], given["storage_options"])
    return FitSettings(
        estimator=given["estimator"],
        method=method,
        similarity=SimilarityConfig(
            kind=method.similarity,
            is_embedded=method.method == "auto",
            n_neighbors=given["n_neighbors"],
            sigma=given["sigma"],
            sigma_percentile=percentile,
        ),
        tiles=given["tiles"],
        class_prior=given["class_prior"],
        class_weight=given["class_weight"],
        similarity_columns=given["similarity_columns"],
        learner_columns=given["learner_columns"],
        column_types=given["column_types"],
        text_model=given["text_model"] and os.fspath(given["text_model"]),
        unlabeled=given["unlabeled"],
        patience=given["patience"],
        store=Store(store) if store else None,
        verbose=bool(given["verbose"]),
        seed=_resolve_seed(given["random_state"]),
        is_seeded=given["random_state"] is not None,
    )


def _resolve_method(given: Mapping[str, Any]) -> MethodConfig:
    names = (field.name for field in fields(MethodConfig))
    overrides = {name: given[name] for name in names if given.get(name) not in (None, "auto")}
    if "draw_fraction" in overrides:
        overrides["draw_rows_per_class"] = None
    return replace(METHODS[given["method"]], **overrides)


def _resolve_seed(random_state: Any) -> int:
    if random_state is None:
        return secrets.randbits(31)
    try:
        generator = check_random_state(random_state)
    except ValueError as error:
        raise InputError(
            t"{Setting('model.random_state')} must be an integer of 0 or more: {error}"
        ) from error
    return random_state if isinstance(random_state, int) else int(generator.randint(2**31))
