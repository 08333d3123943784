"""The learner on the labels alone. Fitting it first finds most errors before any long work."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from dsemiboost.data.features import Features
from dsemiboost.data.labels import Labels
from dsemiboost.data.notation import looks_numeric
from dsemiboost.data.sizes import LABELED_VALUES, SAMPLE_VALUES
from dsemiboost.data.table import BlockTable, gather_rows, sample_rows
from dsemiboost.data.targets import LabeledSample, Targets
from dsemiboost.ensemble.explanation import REFERENCE_ROWS, fit_reference
from dsemiboost.ensemble.learner import Learner, get_weight_parameter
from dsemiboost.ensemble.selection import describe_selection, select_default_learner
from dsemiboost.errors import InputError
from dsemiboost.execution.tasks import create_task
from dsemiboost.progress import Step
from dsemiboost.rows import Rows


@dataclass(frozen=True)
class Baseline:
    learner: Learner
    table: BlockTable  # the rows in the form that the learner takes
    labeled: LabeledSample
    member: Any
    n_labels: int  # that `member` was fitted on
    selection: dict[str, Any] | None = None  # how the default learner was chosen

    @classmethod
    def fit(cls, learner: Learner, table: BlockTable, targets: Targets) -> Self:
        """Fit the learner on one worker. If its estimator is None, select the default first."""
        session, mask = table.session, targets.select_labeled(LABELED_VALUES // table.n_features)
        X, labels = session.persist(gather_rows(table.blocks, mask), targets.gather_labels(mask))
        selection = None
        if learner.estimator is None:
            encoder = table.features.encoder
            options = {
                "table_width": encoder.table_width if encoder and encoder.is_sparse else None,
                "has_text": bool(encoder and encoder.has_text),
                "groups": None if targets.groups is None else gather_rows(targets.groups, mask),
                "n_threads": learner.n_threads,
            }
            task = create_task("select-learner", _select_learner, X, labels, **options)
            [(estimator, selection)] = session.compute([task])
            session.report_step(Step("plan", 1, 1, describe_selection(selection)))
            learner = replace(learner, estimator=estimator)
        shared = session.broadcast_value("learner", learner)
        [(member, n_labels)] = session.compute([create_task("fit", _fit_labels, shared, X, labels)])
        return cls(learner, table, LabeledSample(X, labels), member, n_labels, selection)

    def reseed_learner(self, seed: int, targets: Targets) -> Self:
        """Return the baseline for `seed`, which is fitted again if that differs from its own."""
        if seed == self.learner.seed:
            return self
        return self.fit(replace(self.learner, seed=seed), self.table, targets)


def fit_baseline(table: BlockTable, targets: Targets, estimator: Any, seed: int) -> Baseline:
    """Fit `estimator` on the columns as they are, or if it refuses those, on their encoding."""
    learner = Learner(estimator, targets.classes, seed, table.session.n_threads)
    labeled = targets.select_labeled(SAMPLE_VALUES // table.n_features)
    if estimator is None:
        return Baseline.fit(learner, table.encode_for_learner(labeled, True), targets)
    if targets.weights is not None:
        get_weight_parameter(estimator)
    _check_takes_table(estimator)
    # Encoding reorders the columns, so it cannot help a learner that selects its own.
    if selects_columns(estimator) or not table.is_frame:
        return Baseline.fit(learner, table, targets)
    with suppress(InputError):
        if names := table.list_columns("category"):
            rows = gather_rows(table.blocks, labeled), gather_rows(targets.codes, labeled)
            shared = table.session.broadcast_value("learner", learner)
            table.session.compute([create_task("probe", _probe_categories, shared, *rows, names)])
        return Baseline.fit(learner, table, targets)
    has_tags = hasattr(estimator, "__sklearn_tags__")
    encoded = table.encode_for_learner(labeled, has_tags and get_tags(estimator).input_tags.sparse)
    return Baseline.fit(learner, encoded, targets)


def compute_reference(table: BlockTable, features: Features) -> dict[str, Any] | None:
    """Return the reference values for explanations, from the learner's columns before encoding."""
    sample = sample_rows(table.blocks, min(REFERENCE_ROWS, SAMPLE_VALUES // table.n_features))
    text_positions = features.encoder.text_positions if features.encoder else None
    task = create_task("reference", fit_reference, sample, text_positions)
    return table.session.compute([task])[0]


def selects_columns(estimator: Any) -> bool:
    """Return whether a learner addresses columns by name or position, and so needs them all."""
    parts = () if estimator is None else estimator.get_params().values()
    return any(isinstance(part, ColumnTransformer) for part in parts)


def _check_takes_table(estimator: Any) -> None:
    first = estimator.steps[0][1] if isinstance(estimator, Pipeline) else None
    if hasattr(first, "__sklearn_tags__") and not get_tags(first).input_tags.two_d_array:
        raise InputError(
            f"The learner's first step, {type(first).__name__}, takes one column and not a table. "
            "Wrap it in make_column_transformer((step, column_name)), or remove it: free text is "
            "encoded for the learner."
        )


def _select_learner(X: Rows, labels: Labels, **options: Any) -> tuple[Any, dict[str, Any]]:
    # A fixed seed, since the selection is part of the key under which a store keeps the fit's seed.
    return select_default_learner(X, labels.codes, labels.weights, seed=0, **options)


def _probe_categories(learner: Learner, X: pd.DataFrame, codes: np.ndarray, names: list) -> None:
    """Raise InputError if the learner could take categories only by reading them as numbers."""
    X = X.copy(deep=False)
    numeric = [name for name in names if looks_numeric(set(map(str, X[name].dropna())))]
    for name in numeric:
        X[name] = ("level " + X[name].astype(str)).astype("category")
    if numeric:
        learner.fit(X, codes)


def _fit_labels(learner: Learner, X: Rows, labels: Labels) -> tuple[Any, int]:
    return learner.fit(X, labels.codes, labels.weights), len(labels.codes)
