"""Calibrating the fitted ensemble by its out-of-fold probabilities."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dsemiboost.data.labels import UNLABELED
from dsemiboost.data.table import BlockTable, sample_rows
from dsemiboost.data.targets import Targets
from dsemiboost.ensemble.ensemble import Ensemble
from dsemiboost.evidence.cross_validation import FoldPredictions
from dsemiboost.execution.tasks import create_task
from dsemiboost.reliability.calibration import Calibration, fit_calibration
from dsemiboost.reliability.out_of_fold import OutOfFold
from dsemiboost.rows import Rows

SAMPLE_ROWS = 2_000  # over which the mean probabilities are matched to `class_prior`


def calibrate_ensemble(
    ensemble: Ensemble,
    folds: FoldPredictions,
    disagreements: Sequence[float],
    class_prior: np.ndarray | None,
    table: BlockTable,
    targets: Targets,
) -> tuple[Ensemble, OutOfFold]:
    """Return the ensemble and its out-of-fold record, both calibrated on the held-out labels."""
    unlabeled = None
    if class_prior is not None:
        samples = [sample_rows(array, SAMPLE_ROWS) for array in (table.blocks, targets.codes)]
        shared = table.session.broadcast_value("model", replace(ensemble, smoothing=0.0))
        task = create_task("predict-sample", _predict_unlabeled, shared, *samples)
        [unlabeled] = table.session.compute([task])

    def fit_record(record: OutOfFold) -> Calibration:
        return fit_calibration(
            record.probabilities,
            record.codes,
            record.weights * record.importance,
            class_prior=class_prior,
            unlabeled_probabilities=unlabeled,
        )

    # The record includes the evidence, which is sharper than any member, so each has its exponent.
    calibration = fit_record(folds.estimate_members(ensemble, bool(disagreements)))
    record = folds.estimate_ensemble(ensemble, disagreements)
    probabilities = fit_record(record).adjust_probabilities(record.probabilities).astype(np.float32)
    return replace(ensemble, calibration=calibration), replace(record, probabilities=probabilities)


def shift_class_prior(
    ensemble: Ensemble, class_prior: np.ndarray | None, targets: Targets
) -> Ensemble:
    """Correct a model of the labels alone from their class fractions to `class_prior`."""
    factors = None if class_prior is None else class_prior / targets.class_counts
    return weight_classes(ensemble, None, factors)[0]


def weight_classes(
    ensemble: Ensemble, record: OutOfFold | None, class_weights: np.ndarray | None
) -> tuple[Ensemble, OutOfFold | None]:
    """Multiply the probabilities of the ensemble and of the record by `class_weights`."""
    if class_weights is None:
        return ensemble, record
    calibration = ensemble.calibration or Calibration(1.0, np.ones(ensemble.n_classes))
    weighted = replace(ensemble, calibration=calibration.weight_classes(class_weights))
    return weighted, record and record.weight_classes(class_weights)


def _predict_unlabeled(ensemble: Ensemble, X: Rows, codes: np.ndarray) -> np.ndarray:
    return ensemble.predict_proba(X)[codes == UNLABELED]
