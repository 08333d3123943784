"""Ranking the given labels by how strongly held-out predictions contradict them."""

from typing import Any

import numpy as np
import pandas as pd

from dsemiboost.evaluation.cross_validation import (
    HeldOutPredictions,
    draw_training_sample,
    predict_out_of_fold,
    predict_sample,
    refit_model,
)
from dsemiboost.evaluation.sample import RowSample, open_sampler
from dsemiboost.progress import Listener
from dsemiboost.reliability.calibration import fit_calibration
lazy from dsemiboost.classifier import SemiBoostClassifier

MIN_SUSPECT_ODDS = 3  # of the likeliest other class against the given label
MIN_SUSPECT_CONFIDENCE = 0.5


def find_label_errors(
    model: SemiBoostClassifier,
    X: Any,
    y: Any,
    *,
    ids: Any = None,
    sample_weight: Any = None,
    groups: Any = None,
    progress: Listener | None = None,
) -> pd.DataFrame:
    """Rank every labeled row, with the label that is most likely to be wrong first.

    Parameters
    ----------
    model : SemiBoostClassifier
        If it was not fitted on `X` and `y`, copies of it are cross-validated.
    X, y, sample_weight, groups
        The training data, in any form that `fit` takes.
    ids : array or series, optional
        An id for each row, copied to the result.
    progress : callable, optional
        Takes each `dsemiboost.progress.Step`, in place of the bars.

    Returns
    -------
    DataFrame
        The id, the `row`'s position in X, its `label`, the `prediction` of a model that had not
        seen that label with its `confidence`, the `label_probability`, whether the label is
        `suspect`, and the columns of X if it is a frame. The only label of a class cannot be
        checked: it comes last, with NaN probabilities.
    """
    with open_sampler(
        model, X, y, ids=ids, sample_weight=sample_weight, groups=groups, progress=progress
    ) as sampler:
        sample = draw_training_sample(model, sampler)
        held_out = predict_out_of_fold(model, sampler, sample)
        is_complete = sample.is_labeled.sum() == sample.class_counts.sum()
        return rank_labels(model, held_out, sample if is_complete else sampler.draw_sample(None, 0))


def rank_labels(
    model: SemiBoostClassifier, held_out: HeldOutPredictions, sample: RowSample
) -> pd.DataFrame:
    """Rank the labeled rows of `sample`, which contains the rows of `held_out`."""
    record, labeled = held_out.record, np.flatnonzero(sample.is_labeled)
    probabilities = np.full((len(sample.rows), len(sample.classes)), np.nan)
    indices = sample.locate_rows(record.rows)
    probabilities[indices] = record.probabilities
    # Labels beyond the record's size limit are scored by the learner on the record's labels.
    remaining = np.setdiff1d(labeled, indices)
    remaining = remaining[np.isin(sample.codes[remaining], record.codes)]
    if len(remaining) and len(np.unique(record.codes)) > 1:
        learner = refit_model(model, sample, indices)
        probabilities[remaining] = predict_sample(learner, sample, remaining)

    probabilities, codes = probabilities[labeled], sample.codes[labeled]
    is_given = codes[:, None] == np.arange(len(sample.classes))
    # Calibrated to the labels' own class fractions, which undoes class_prior and class_weight.
    counts = np.bincount(record.codes, minlength=len(sample.classes)) + 0.5
    calibration = fit_calibration(
        record.probabilities, record.codes, record.weights, class_prior=counts / counts.sum()
    )
    calibrated = calibration.adjust_probabilities(probabilities)
    odds = np.where(is_given, 0, calibrated).max(axis=1) / calibrated[is_given]
    predictions = np.where(np.isnan(odds), codes, probabilities.argmax(axis=1))
    is_suspect = (odds >= MIN_SUSPECT_ODDS) & (calibrated.max(axis=1) >= MIN_SUSPECT_CONFIDENCE)
    # A label of a rare class is improbable on any row, so it must also be below its base rate.
    is_suspect &= calibrated[is_given] < is_given.mean(axis=0)[codes]
    is_suspect &= predictions != codes
    order = np.lexsort((-odds, ~is_suspect))
    return sample.describe_rows(
        labeled[order],
        label=sample.classes[codes[order]],
        prediction=sample.classes[predictions[order]],
        confidence=probabilities.max(axis=1)[order],
        label_probability=probabilities[is_given][order],
        suspect=is_suspect[order],
    )
