"""The scores that decide promotion. These kernels run in tasks, so rows stay on the workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import rankdata
from sklearn import metrics

from dsemiboost.errors import InputError, Setting
from dsemiboost.reliability.decision import decide_classes

_BOOTSTRAP_COUNT = 40
_MIN_CLASS_ROWS = 10  # A class that was predicted for this many sampled rows must not vanish.
_MIN_REPLACED_FRACTION = 0.03  # of all rows; a smaller class may move by chance
_MIN_KEPT_FRACTION = 0.1  # of a class's rows
# With fewer labels or a noisier ROC AUC, a useful model cannot be told from a random one.
_MIN_TESTED_LABELS, _MAX_NULL_DEVIATION = 50, 0.07


class IncompatibleModelError(InputError):
    """An earlier model cannot be scored on this run's data, as when a column is gone."""


class ClassProbabilities(NamedTuple):
    """One model's output. `threshold` is the probability from which it predicts `classes[1]`."""

    values: np.ndarray
    classes: list[Any]
    threshold: float | None = None

    def restrict_classes(self, classes: list[Any]) -> ClassProbabilities:
        """Return the probabilities given that the class is one of `classes`."""
        if classes == self.classes:
            return self
        frame = pd.DataFrame(self.values, columns=pd.Index(self.classes, object))
        values = frame.reindex(columns=pd.Index(classes, object), fill_value=0).to_numpy() + 1e-12
        return ClassProbabilities(values / values.sum(axis=1, keepdims=True), classes)

    def predict_codes(self) -> np.ndarray:
        return decide_classes(self.values, self.threshold).codes


@dataclass(frozen=True)
class Metric:
    """A metric by its name in `publish.metric`.

    `f1`, `average_precision` and `roc_auc` score `positive_class`. By default that is the rarer
    of two classes, and more classes are averaged one-vs-rest.
    """

    name: str
    positive_class: Any = None

    @property
    def sign(self) -> int:
        """1 if higher is better, and -1 if lower is."""
        return -1 if self.name == "log_loss" else 1

    def compute_score(
        self, codes: np.ndarray, output: ClassProbabilities, weights: np.ndarray
    ) -> float:
        """Score `output` against `codes`, which are indices into its classes."""
        if self.name == "log_loss":
            probabilities = output.values[np.arange(len(codes)), codes].clip(1e-15)
            return float(np.average(-np.log(probabilities), weights=weights))
        if self.name in ("accuracy", "balanced_accuracy"):
            if self.name == "balanced_accuracy":
                weights = weights / np.bincount(codes, weights)[codes]
            return float(np.average(output.predict_codes() == codes, weights=weights))
        targets = self._select_classes(codes, output.classes)
        if self.name == "f1":
            options = {"labels": targets, "average": "macro", "sample_weight": weights}
            return float(metrics.f1_score(codes, output.predict_codes(), **options))
        score = metrics.roc_auc_score if self.name == "roc_auc" else metrics.average_precision_score
        scores = [score(codes == k, output.values[:, k], sample_weight=weights) for k in targets]
        return float(np.mean(scores))

    def compute_chance_score(
        self, codes: np.ndarray, classes: list[Any], weights: np.ndarray
    ) -> float:
        """Return the score of a model that predicts the class frequencies for every row."""
        frequencies = np.bincount(codes, weights, len(classes)) / weights.sum()
        constant = np.broadcast_to(frequencies, (len(codes), len(classes)))
        return self.compute_score(codes, ClassProbabilities(constant, classes), weights)

    def estimate_standard_error(
        self, codes: np.ndarray, outputs: Sequence[ClassProbabilities], weights: np.ndarray
    ) -> float:
        """Bootstrap the standard error of one output's score, or of the difference between two."""
        rng, replicates = np.random.default_rng(0), []
        for _ in range(_BOOTSTRAP_COUNT):
            # Exponential weights (the Bayesian bootstrap) keep every class in every replicate.
            resampled = weights * rng.exponential(size=len(codes))
            first, *others = (self.compute_score(codes, output, resampled) for output in outputs)
            replicates.append(first - sum(others))
        return float(np.std(replicates, ddof=1))

    def _select_classes(self, codes: np.ndarray, classes: list[Any]) -> np.ndarray:
        counts = np.bincount(codes, minlength=len(classes))
        present = np.flatnonzero(counts)
        if self.positive_class in classes:
            targets = np.array([classes.index(self.positive_class)])
        else:
            targets = np.array([int(counts[1] <= counts[0])]) if len(classes) == 2 else present
        if len(present) < 2 or not counts[targets].all():
            raise InputError(
                t"{Setting('publish.metric', self.name)} needs labels of the positive class and "
                t"of another class; found only {[classes[code] for code in present]}."
            )
        return targets


def gather_probabilities(
    blocks: list[Any], classes: list[Any], threshold: float | None
) -> ClassProbabilities:
    values = np.concatenate([np.reshape(block, (-1, len(classes))) for block in blocks])
    return ClassProbabilities(values, classes, threshold)


def gather_labels(blocks: list[pd.Series]) -> np.ndarray:
    return pd.concat(blocks).to_numpy(object, na_value=None)


def encode_labels(labels: Any, classes: list[Any]) -> np.ndarray:
    """Return each label's index in `classes`, or -1."""
    return pd.Index(classes, object).get_indexer(pd.Index(labels, object))


def score_models(
    metric: Metric, labels: np.ndarray, outputs: list[ClassProbabilities], tolerance: float
) -> tuple[list[dict[str, float]], list[tuple[float, float, float]]]:
    """Score the new model, `outputs[0]`, and compare it with each other on that one's classes.

    Returns each model's scores by metric name, and for each comparison the new score, the old
    score and the standard error of their difference.
    """
    scores, comparisons = [], []
    for output in outputs:
        codes = encode_labels(labels, output.classes)
        if not (rows := codes >= 0).any():
            # Every model would score zero, and pass the comparison.
            error_type = InputError if output is outputs[0] else IncompatibleModelError
            raise error_type(
                f"None of the labels, such as {pd.Series(labels).dropna().tolist()[0]!r}, is a "
                f"class of the training data, such as {output.classes[0]!r}. Use the same spelling."
            )
        codes, weights = codes[rows], np.ones(rows.sum())
        old, new = (o._replace(values=o.values[rows]) for o in (output, outputs[0]))
        scores.append(
            {m.name: m.compute_score(codes, old, weights) for m in (metric, Metric("accuracy"))}
        )
        if output is not outputs[0]:
            new = new.restrict_classes(old.classes)
            new_score = metric.compute_score(codes, new, weights)
            old_score = scores[-1][metric.name]
            is_worse = metric.sign * (old_score - new_score) > tolerance
            error = metric.estimate_standard_error(codes, [old, new], weights) if is_worse else 0.0
            comparisons.append((new_score, old_score, error))
    return scores, comparisons


def detect_useless_model(metric: Metric, labels: Any, output: ClassProbabilities) -> list[str]:
    """Return a problem if `output` ranks at random, or has one prediction where that matters."""
    codes = encode_labels(labels, output.classes)
    first, *others = np.unique(output.predict_codes())
    missed_count = np.count_nonzero((codes >= 0) & (codes != first))
    problems = detect_random_ranking(labels, output)
    if others or missed_count < _MIN_CLASS_ROWS or metric.name not in ("balanced_accuracy", "f1"):
        return problems
    return [
        *problems,
        f"the model predicts {output.classes[first]!r} for every row, and so misses "
        f"{missed_count:,} labels of a rarer class (a class weight or a threshold can change that)",
    ]


def detect_random_ranking(labels: Any, output: ClassProbabilities) -> list[str]:
    """Return a problem if enough labels show that `output` ranks rows no better than at random.

    The statistic is the mean one-vs-rest ROC AUC, which does not depend on the class shares or on
    a threshold. It must exceed 0.5 by two standard deviations of its permutation distribution.
    """
    codes = encode_labels(labels, output.classes)
    is_known = codes >= 0
    present, codes, counts = np.unique(codes[is_known], return_inverse=True, return_counts=True)
    if (label_count := len(codes)) < _MIN_TESTED_LABELS or len(present) < 2:
        return []
    ranks = rankdata(output.values[is_known][:, present], axis=0) - (label_count + 1) / 2
    # terms[i, k] is what row i adds to the AUC if its label is k.
    terms = ranks / (counts * (label_count - counts) * len(present))
    auc = 0.5 + terms[np.arange(label_count), codes].sum()
    centered = terms - (terms @ counts / label_count)[:, None]
    deviation = np.sqrt((centered**2 @ counts).sum() / (label_count - 1))
    if deviation > _MAX_NULL_DEVIATION or auc > 0.5 + 2 * deviation + 1e-9:
        return []
    return [f"the ROC AUC on {label_count:,} labels is {auc:.2f}, which is no better than guessing"]


def compare_predictions(
    old: ClassProbabilities, new: ClassProbabilities
) -> tuple[float, list[Any]]:
    """Return the changed fraction, not counting new classes, and the classes that lost their rows.

    A class has lost them if it vanished, or was exchanged with another.
    """
    old_codes = old.predict_codes()
    new_codes = encode_labels(new.classes, old.classes)[new.predict_codes()]
    is_known = new_codes >= 0
    if set(old.classes).isdisjoint(new.classes):
        return 1.0, []
    old_counts = np.bincount(old_codes[is_known], minlength=len(old.classes))
    new_counts = np.bincount(new_codes[is_known], minlength=len(old.classes))
    kept_counts = np.bincount(old_codes[old_codes == new_codes], minlength=len(old.classes))
    is_replaced = (old_counts >= _MIN_REPLACED_FRACTION * len(old_codes)) & (
        kept_counts < _MIN_KEPT_FRACTION * old_counts
    )
    vanished = np.flatnonzero((old_counts >= _MIN_CLASS_ROWS) & ((new_counts == 0) | is_replaced))
    return float(np.mean(is_known & (old_codes != new_codes))), [old.classes[k] for k in vanished]
