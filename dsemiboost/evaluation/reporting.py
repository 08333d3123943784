"""One self-contained HTML page about a fit."""

import os
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import Environment, StrictUndefined
from sklearn.metrics import average_precision_score
from sklearn.utils.validation import check_is_fitted

from dsemiboost.evaluation import plots
from dsemiboost.evaluation.audit import rank_labels
from dsemiboost.evaluation.cross_validation import (
    MAX_ROWS,
    CrossValidationError,
    HeldOutPredictions,
    draw_training_sample,
    predict_out_of_fold,
    predict_validation,
)
from dsemiboost.evaluation.gain import Gain, summarize_gain
from dsemiboost.evaluation.importance import rank_features
from dsemiboost.evaluation.neighborhoods import (
    GRAPH_ROWS,
    compute_total_influence,
    find_unlabeled_regions,
)
from dsemiboost.evaluation.sample import RowSample, open_sampler
from dsemiboost.progress import Listener
from dsemiboost.reliability.decision import decide_classes
from dsemiboost.storage import Location
lazy from dsemiboost.classifier import SemiBoostClassifier

MAX_LISTED_SUSPECTS = 20
MAX_LISTED_ITEMS = 10  # of confusions, columns and influential labels
MAX_LISTED_REGIONS = 5
N_REGION_EXAMPLES = 3
MAX_VALUE_COLUMNS = 4  # of X, shown beside each listed row
MAX_MATRIX_CLASSES = 20  # a larger confusion matrix is an image
RARE_RATIO = 0.2  # a class is rare below this multiple of the mean class's fraction
CONFIDENCE_THRESHOLDS = (0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


@dataclass(frozen=True)
class Report:
    """An HTML page that displays itself in Jupyter.

    Attributes
    ----------
    gain : Gain or None
        As from `estimate_gain`. None if no label could be held out, or every row has a label.
    suspects : DataFrame
        The rows of `find_label_errors` that are `suspect`.
    body : str
        The page as an HTML fragment.
    """

    gain: Gain | None
    suspects: pd.DataFrame = field(repr=False)
    body: str = field(repr=False)

    @property
    def html(self) -> str:
        """The page as an HTML document."""
        return (
            '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f"<title>SemiBoost report</title>\n{self.body}\n</html>\n"
        )

    def save(self, path: str | os.PathLike[str], **storage_options: Any) -> None:
        """Write the page to a path or fsspec URL."""
        Location(path, storage_options).write_bytes(self.html.encode())

    def _repr_html_(self) -> str:
        return self.body


def report(
    model: SemiBoostClassifier,
    X: Any,
    y: Any,
    *,
    ids: Any = None,
    sample_weight: Any = None,
    groups: Any = None,
    validation: tuple[Any, Any] | None = None,
    max_rows: int = MAX_ROWS,
    progress: Listener | None = None,
) -> Report:
    """Describe a fit: its gain, its errors by class, its confidence, and its labels.

    Parameters
    ----------
    model : SemiBoostClassifier
        Fitted on `X` and `y`.
    X, y, sample_weight, groups
        The training data, in any form that `fit` takes.
    ids : array or series, optional
        An id for each row, shown beside the rows that are listed.
    validation : (X, y), optional
        Rows whose labels played no part in the fit, on which to score the model itself.
    max_rows : int, default=20_000
        The report is based on at most this many labeled and unlabeled rows each.
    progress : callable, optional
        Takes each `dsemiboost.progress.Step`, in place of the bars.

    Returns
    -------
    Report
    """
    check_is_fitted(model)
    with open_sampler(
        model, X, y, ids=ids, sample_weight=sample_weight, groups=groups, progress=progress
    ) as sampler:
        sample = draw_training_sample(model, sampler, max_rows)
        try:
            out_of_fold, skip_reason = predict_out_of_fold(model, sampler, sample), ""
        except CrossValidationError as error:
            out_of_fold, skip_reason = None, str(error)
        scored = predict_validation(model, sampler, validation) if validation else out_of_fold
        graph_sample, n_graph_rows = sample, min(max_rows, GRAPH_ROWS)
        if len(sample.rows) > GRAPH_ROWS:
            graph_sample = sampler.draw_sample(n_graph_rows, n_graph_rows)

    gain = summarize_gain(scored) if scored else None
    scores = _describe_scores(scored) if scored and gain and gain.is_estimated else None
    if not sample.n_unlabeled:
        gain, skip_reason = None, "Every row has a label."
    ranked = rank_labels(model, out_of_fold, sample) if out_of_fold else None
    suspects = pd.DataFrame() if ranked is None else ranked[ranked["suspect"]]
    probabilities = np.asarray(model.predict_proba(graph_sample.X))
    predicted = decide_classes(probabilities, model.threshold_).codes

    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    template = files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    body = environment.from_string(template).render(
        gain=gain,
        gain_plot=gain and gain.is_estimated and plots.plot_gain(gain),
        skip_reason=skip_reason,
        scores=scores,
        sample=graph_sample,
        n_checked=0 if ranked is None else ranked["confidence"].count(),
        n_suspects=len(suspects),
        suspects=_format_rows(
            suspects.head(MAX_LISTED_SUSPECTS).drop(
                columns=["label_probability", "suspect"], errors="ignore"
            ),
            sample,
        ),
        features=rank_features(model, graph_sample.X, predicted, MAX_LISTED_ITEMS),
        rounds_plot=len(model.history_) and plots.plot_rounds(model.history_),
        diagnostics=pd.json_normalize(model.diagnostics_, sep=": ").to_dict("records")[0],
        **_describe_classes(graph_sample, predicted),
        **_describe_neighborhoods(graph_sample, predicted),
    )
    return Report(gain, suspects, body)


def _describe_scores(held_out: HeldOutPredictions) -> dict[str, Any]:
    """Return the template's values for the per-class scores, the confusions and the coverage."""
    classes, by_class = held_out.sample.classes, _score_classes(held_out)
    counts, curve = _count_confusions(held_out), _compute_coverage_curve(held_out)
    is_table = len(classes) <= MAX_MATRIX_CLASSES
    if not is_table:
        by_class = by_class.sort_values("average_precision", kind="stable")
    errors = [(classes[i], classes[j], n) for (i, j), n in counts.items() if i != j]
    accepted = {p: curve[curve.index >= p] for p in CONFIDENCE_THRESHOLDS}
    return {
        "by_class": by_class.to_dict("index"),
        "rare": by_class[by_class["is_rare"]],
        "classes": classes.tolist(),
        "confusion_counts": counts.to_dict() if is_table else None,
        "confusion_plot": None if is_table else plots.plot_confusions(counts),
        "frequent_errors": errors[:MAX_LISTED_ITEMS],
        "coverage_plot": plots.plot_coverage(curve),
        "thresholds": {p: rows.iloc[-1].to_dict() for p, rows in accepted.items() if len(rows)},
    }


def _score_classes(held_out: HeldOutPredictions) -> pd.DataFrame:
    """Score each class that has a held-out label. The index holds the class codes."""
    record, weights = held_out.record, held_out.weights
    n_classes, predictions = len(held_out.sample.classes), held_out.decisions.codes
    fractions = np.bincount(record.codes, weights, n_classes)
    correct = np.bincount(record.codes, weights * (predictions == record.codes), n_classes)
    scores = pd.DataFrame(
        {
            "name": held_out.sample.classes,
            "n_labels": np.bincount(record.codes, minlength=n_classes),
            "precision": pd.Series(correct) / np.bincount(predictions, weights, n_classes),
            "recall": pd.Series(correct) / fractions,
            "is_rare": fractions < RARE_RATIO / n_classes,
        }
    )[fractions > 0]
    for column, probabilities in {
        "average_precision": record.probabilities,
        "labels_only_average_precision": record.labels_only,
    }.items():
        scores[column] = [
            average_precision_score(
                record.codes == code, probabilities[:, code], sample_weight=weights
            )
            for code in scores.index
        ]
    return scores


def _count_confusions(held_out: HeldOutPredictions) -> pd.Series:
    """Count the held-out rows of each (label code, predicted code) that occurs, largest first."""
    pairs = pd.DataFrame({"label": held_out.record.codes, "prediction": held_out.decisions.codes})
    return pairs.groupby(["label", "prediction"]).size().sort_values(ascending=False, kind="stable")


def _compute_coverage_curve(held_out: HeldOutPredictions) -> pd.DataFrame:
    """For each minimum confidence, highest first, return the `coverage` and the `precision`.

    Coverage is the fraction of rows that reach that confidence, and precision their accuracy.
    """
    (codes, confidence), weights = held_out.decisions, held_out.weights
    is_correct = codes == held_out.record.codes
    rows = pd.DataFrame({"coverage": weights, "correct": weights * is_correct, "n_labels": 1})
    curve = rows.groupby(confidence).sum()[::-1].cumsum()
    return curve.assign(precision=curve.pop("correct") / curve["coverage"])


def _describe_classes(sample: RowSample, predicted: np.ndarray) -> dict[str, Any]:
    """Return the template's values for the class balance and the map."""
    pseudo_counts = np.bincount(predicted[~sample.is_labeled], minlength=len(sample.classes))
    given = sample.class_counts / max(1, int(sample.class_counts.sum()))
    pseudo = pseudo_counts / max(1, int(pseudo_counts.sum()))
    listed = np.sort(np.argsort(-(given + pseudo), kind="stable")[: len(plots.CLASS_COLORS)])
    colors = pd.Index(listed).get_indexer(np.where(sample.is_labeled, sample.codes, predicted))
    columns = sample.classes[listed], plots.CLASS_COLORS, given[listed], pseudo[listed]
    return {
        "class_balance": list(zip(*columns, strict=False)),
        "max_fraction": max(given.max(), pseudo.max()),
        "map_plot": plots.plot_map(sample.points, colors, sample.is_labeled),
    }


def _describe_neighborhoods(sample: RowSample, predicted: np.ndarray) -> dict[str, Any]:
    """Return the template's values for the unlabeled regions and the most influential labels."""
    n_unlabeled = int((~sample.is_labeled).sum())
    regions = []
    for region in find_unlabeled_regions(sample, sample.graph):
        examples = region[:N_REGION_EXAMPLES]
        rows = sample.describe_rows(examples, prediction=sample.classes[predicted[examples]])
        regions.append((len(region) / n_unlabeled, _format_rows(rows, sample)))
    influence = compute_total_influence(sample)
    strongest = np.argsort(-influence, kind="stable")[: MAX_LISTED_ITEMS if n_unlabeled else 0]
    indices = np.flatnonzero(sample.is_labeled)[strongest]
    influential = sample.describe_rows(
        indices, label=sample.classes[sample.codes[indices]], influence=influence[strongest]
    )
    return {
        "n_regions": len(regions),
        "regions": regions[:MAX_LISTED_REGIONS],
        "influential": _format_rows(influential, sample),
    }


def _format_rows(rows: pd.DataFrame, sample: RowSample) -> list[dict[Any, Any]]:
    """Convert a frame from `describe_rows` to records, with the first few columns of X only."""
    n_values = sample.X.shape[1] if isinstance(sample.X, pd.DataFrame) else 0
    n_columns = rows.shape[1] - max(n_values - MAX_VALUE_COLUMNS, 0)
    return rows.iloc[:, : max(n_columns, 0)].to_dict("records")
