"""Held-out predictions of a model: the record that its fit kept, or else one made by refits."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from dsemiboost.boosting.settings import resolve_settings
from dsemiboost.errors import InputError, Setting
from dsemiboost.evaluation.sample import RowSample, TableSampler, open_sampler
from dsemiboost.execution.session import Session
from dsemiboost.execution.tasks import map_tasks
from dsemiboost.folds import split_folds
from dsemiboost.progress import Listener
from dsemiboost.reliability.bias import estimate_label_bias
from dsemiboost.reliability.calibration import fit_calibration, reweight_classes
from dsemiboost.reliability.decision import Decisions, decide_classes
from dsemiboost.reliability.out_of_fold import OutOfFold
from dsemiboost.rows import take_rows
lazy from dsemiboost.classifier import SemiBoostClassifier

N_SPLITS = 5
MAX_ROWS = 20_000
MAX_VALIDATION_ROWS = 100_000


class CrossValidationError(InputError):
    """The labels or the similarity do not allow any label to be held out."""


@dataclass(frozen=True)
class HeldOutPredictions:
    """A record of predictions, with a sample that contains the rows that it refers to."""

    record: OutOfFold
    sample: RowSample
    basis: str  # how the predictions were obtained, as a sentence
    threshold: float | None  # the model's `threshold_`
    class_prior: np.ndarray | None = None

    @property
    def decisions(self) -> Decisions:
        return decide_classes(self.record.probabilities, self.threshold)

    @property
    def labels_only_codes(self) -> np.ndarray:
        return decide_classes(self.record.labels_only, self.threshold).codes

    @property
    def weights(self) -> np.ndarray:
        """Weights that sum to 1, under which the held-out rows stand for the unlabeled ones."""
        weights = self.record.weights.astype(np.float64) * self.record.importance
        if self.class_prior is not None:
            weights = reweight_classes(weights, self.record.codes, self.class_prior)
        return weights / weights.sum()

    def to_frame(self) -> pd.DataFrame:
        """Return each held-out row's identifiers, label and predictions."""
        record, classes = self.record, self.sample.classes
        frame = self.sample.identifiers.iloc[self.sample.locate_rows(record.rows)].assign(
            label=classes[record.codes],
            prediction=classes[self.decisions.codes],
            confidence=self.decisions.confidence.astype(np.float64),
            labels_only=classes[self.labels_only_codes],
        )
        return frame.iloc[np.argsort(record.rows)]


def get_out_of_fold(
    model: SemiBoostClassifier,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    groups: Any = None,
    progress: Listener | None = None,
) -> OutOfFold:
    """Return out-of-fold predictions for the labeled rows. The parameters are those of `fit`."""
    with open_sampler(
        model, X, y, sample_weight=sample_weight, groups=groups, progress=progress
    ) as sampler:
        return predict_out_of_fold(model, sampler, draw_training_sample(model, sampler)).record


def draw_training_sample(
    model: SemiBoostClassifier, sampler: TableSampler, max_rows: int = MAX_ROWS
) -> RowSample:
    """Draw a sample that includes the rows of the model's own out-of-fold record."""
    record = getattr(model, "out_of_fold_", None)
    return sampler.draw_sample(max_rows, max_rows, None if record is None else record.rows)


def predict_out_of_fold(
    model: SemiBoostClassifier, sampler: TableSampler, sample: RowSample, n_splits: int = N_SPLITS
) -> HeldOutPredictions:
    """Take the fit's own record if it describes these labels, and otherwise cross-validate."""
    record = getattr(model, "out_of_fold_", None)
    is_stored = n_splits == N_SPLITS and record is not None and _matches_fit(model, record, sample)
    if record is None or not is_stored:
        record = _cross_validate(model, sample, n_splits, sampler.listener)
    basis = (
        f"From {len(np.unique(record.folds))}-fold cross-validation of {len(record.rows):,} labels"
    )
    if not is_stored and len(sample.rows) < sample.n_rows:
        basis += f", on a sample of {len(sample.rows):,} of the {sample.n_rows:,} rows. "
        if sample.is_labeled.sum() < sample.class_counts.sum():
            basis += "The model had more labels than the sample, so its gain may be smaller"
        else:
            basis += "The model had them all, so it is likely to be more accurate"
    settings = resolve_settings(model.get_params(deep=False), has_matrix=False)
    class_prior = settings.get_class_shares(sample.classes)
    if class_prior is not None:
        class_weights = settings.get_class_weights(sample.classes, sample.class_counts)
        record = _calibrate_labels_only(record, class_prior, class_weights)
    if class_prior is not None or np.ptp(record.importance):
        basis += ". The labeled rows are reweighted to match the unlabeled ones"
    threshold = getattr(model, "threshold_", None)
    return HeldOutPredictions(record, sample, f"{basis}.", threshold, class_prior)


def predict_validation(
    model: SemiBoostClassifier, sampler: TableSampler, validation: tuple[Any, Any]
) -> HeldOutPredictions:
    """Predict validation rows with the fitted model, and with its learner on the labels alone."""
    training = sampler.draw_sample(MAX_VALIDATION_ROWS, MAX_ROWS)
    with open_sampler(model, *validation, progress=sampler.listener) as validation_sampler:
        test = validation_sampler.draw_sample(MAX_VALIDATION_ROWS, 0)
    indices = np.flatnonzero(~training.contains_labeled(test.X))
    if not len(indices):
        raise InputError("validation has no labeled rows other than labeled training rows.")
    basis = f"Scored on {len(indices):,} validation labels."
    if n_leaked := len(test.rows) - len(indices):
        basis += f" Another {n_leaked:,} equal a labeled training row, and were left out."
    if (n_used := training.is_labeled.sum()) < training.class_counts.sum():
        basis += f" The labels-only learner had a sample of {n_used:,} of the training labels."

    labels_only = refit_model(model, training, np.flatnonzero(training.is_labeled))
    record = OutOfFold(
        rows=test.rows[indices],
        codes=test.codes[indices],
        folds=np.zeros(len(indices), np.int8),
        groups=indices,
        weights=test.weights[indices],
        probabilities=predict_sample(model, test, indices),
        labels_only=predict_sample(labels_only, test, indices),
        importance=np.ones(len(indices)),
        uncovered=0.0,
    )
    return HeldOutPredictions(record, test, basis, model.threshold_)


def refit_model(
    model: SemiBoostClassifier, sample: RowSample, indices: np.ndarray
) -> SemiBoostClassifier:
    """Fit a silent copy of `model` on some rows of `sample`, without touching its store."""
    copy = _clone_silent(model)
    if copy.similarity == "precomputed":  # Only labels-only fits get here, and they need no S.
        copy.set_params(similarity="auto")
    X = take_rows(sample.X, indices)
    labels = np.array([*sample.classes.tolist(), None], object)[sample.codes[indices]]
    y = pd.Series(labels, getattr(X, "index", None), object, "__label__")
    copy.set_params(column_types=sample.column_types | {y.name: "category"})
    weights = sample.weights[indices]
    return copy.fit(X, y, None if (weights == 1).all() else weights, groups=sample.groups[indices])


def predict_sample(
    model: SemiBoostClassifier, sample: RowSample, indices: np.ndarray
) -> np.ndarray:
    """Return the probabilities of some rows of `sample`, with a column for each of its classes."""
    probabilities = np.zeros((len(indices), len(sample.classes)))
    columns = pd.Index(sample.classes).get_indexer(model.classes_)
    predicted = np.asarray(model.predict_proba(take_rows(sample.X, indices)))
    probabilities[:, columns[columns >= 0]] = predicted[:, columns >= 0]
    return probabilities


def _calibrate_labels_only(
    record: OutOfFold, class_prior: np.ndarray, class_weights: np.ndarray | None
) -> OutOfFold:
    """Apply the prior beneath the weights, or its effect would count as the model's gain."""
    class_weights = np.ones(len(class_prior)) if class_weights is None else class_weights
    unweighted = record.weight_classes(1 / class_weights).labels_only
    calibration = fit_calibration(unweighted, record.codes, class_prior=class_prior)
    labels_only = calibration.weight_classes(class_weights).adjust_probabilities(unweighted)
    return replace(record, labels_only=labels_only)


def _matches_fit(model: SemiBoostClassifier, record: OutOfFold, sample: RowSample) -> bool:
    """Check that the sample has the labels, weights and groups with which `model` was fitted."""
    fitted = model.diagnostics_["labeled"], model.diagnostics_["unlabeled"], model.n_features_in_
    given = sample.class_counts.sum(), sample.n_unlabeled, sample.X.shape[1]
    if fitted != given or not len(record.rows) or not np.isin(record.rows, sample.rows).all():
        return False
    indices = sample.locate_rows(record.rows)
    weights, groups = sample.weights[indices], sample.groups[indices]
    return (
        len(sample.classes) == len(model.classes_)
        and np.array_equal(sample.codes[indices], record.codes)
        and ((weights == 1).all() or np.allclose(weights, record.weights))
        and bool(pd.Series(record.folds).groupby(groups).nunique().max() == 1)
    )


def _cross_validate(
    model: SemiBoostClassifier, sample: RowSample, n_splits: int, listener: Listener | None
) -> OutOfFold:
    """Fit copies of the model on the sample, with each fold's rows left out in turn."""
    if n_splits < 2:
        raise InputError(f"n_splits must be at least 2, got {n_splits}.")
    if model.similarity == "precomputed":
        raise CrossValidationError(
            t"A model with {Setting('model.similarity', 'precomputed')} cannot be "
            t"cross-validated. Give {Setting('validation')}."
        )
    labeled, groups = np.flatnonzero(sample.is_labeled), sample.group_labeled_rows()
    folds = split_folds(sample.codes[labeled], n_splits, np.random.default_rng(0), groups)
    if len(folds) < 2:
        raise CrossValidationError(
            f"Cannot make 2 folds from {len(labeled):,} labels in {len(set(groups)):,} groups of "
            "duplicate or related rows. Label at least two distinct rows of a class."
        )
    session = Session.from_context(lazy_input=True, listener=listener)
    with session.supervise_tasks():
        shared = session.broadcast_value("sample", (_clone_silent(model), sample))
        tasks = map_tasks("fold", _predict_fold, [labeled[fold] for fold in folds], shared=shared)
        boosted, labels_only = np.hstack(session.compute(tasks, phase="Cross-validation"))

    bias = estimate_label_bias(sample.points[labeled], sample.points[~sample.is_labeled], groups)
    held_out = np.concatenate(folds)
    return OutOfFold(
        rows=sample.rows[labeled[held_out]],
        codes=sample.codes[labeled[held_out]],
        folds=np.repeat(np.arange(len(folds)), list(map(len, folds))),
        groups=groups[held_out],
        weights=sample.weights[labeled[held_out]],
        probabilities=boosted,
        labels_only=labels_only,
        importance=bias.importance[held_out],
        uncovered=bias.uncovered,
    )


def _predict_fold(test: np.ndarray, shared: tuple[SemiBoostClassifier, RowSample]) -> np.ndarray:
    """Return the boosted and the labels-only probabilities of the rows `test`, stacked."""
    model, sample = shared
    # Left out altogether, the test rows stand for new rows and not for pseudo-labeled ones.
    train = np.flatnonzero(~np.isin(sample.groups, sample.groups[test]))
    fits = (refit_model(model, sample, rows) for rows in (train, train[sample.is_labeled[train]]))
    return np.stack([predict_sample(fitted, sample, test) for fitted in fits])


def _clone_silent(model: SemiBoostClassifier) -> SemiBoostClassifier:
    """Return an unfitted copy without a store or progress bars, and with the fit's own seed."""
    seed = getattr(model, "diagnostics_", {}).get("seed", model.random_state)
    return clone(model).set_params(store=None, verbose=False, unlabeled=None, random_state=seed)
