"""The validation stage: one pass over a table that reports all of its problems at once."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_string_dtype

from dsemiboost.data.description import describe_columns, format_column_usage
from dsemiboost.data.encoder import Encoder
from dsemiboost.data.exclusion import REMOVAL_REASONS
from dsemiboost.data.features import (
    Features,
    estimate_feature_count,
    is_lazy,
    is_sparse,
    validate_table,
)
from dsemiboost.data.frames import infer_feature_types, make_type_setting, measure_text_length
from dsemiboost.data.labels import LabelCoder, count_values
from dsemiboost.data.markers import check_dominant_class, has_dominant_class
from dsemiboost.data.pretrained import embed_probe, find_model_directory
from dsemiboost.data.problems import collect_problem, raise_problems
from dsemiboost.data.sizes import SAMPLE_VALUES, plan_block_spans
from dsemiboost.data.source import RowSource, open_sources, read_sources
from dsemiboost.data.statistics import MAX_LISTED_COLUMNS, ColumnTotals, SampleSummary
from dsemiboost.data.stray_labels import find_description_label, find_misspelled_labels
from dsemiboost.data.table import BlockTable, EncodingOptions, gather_rows
from dsemiboost.data.targets import Targets
from dsemiboost.data.text import LSA_COMPONENTS, estimate_term_count
from dsemiboost.errors import InputError, Setting
from dsemiboost.execution.session import Session
from dsemiboost.execution.tasks import create_task, map_tasks, reduce_tree
from dsemiboost.progress import Step
from dsemiboost.rows import Rows
from dsemiboost.storage.store import Store

_MIN_BLOCK_ROWS = 16_000
_WIDTH_SAMPLE_ROWS = 1_000
_MARKER_SAMPLE_ROWS = 1_000
_EMBEDDING_COPIES = 4  # the search sends a point to several blocks, and text is not projected


def validate_data(
    X: Any,
    y: Any = None,
    *,
    unlabeled: Any = "auto",
    column_types: Mapping[Any, str] | None = None,
) -> dict[str, Any]:
    """Run the validation stage of a fit alone, on the active client if there is one.

    Parameters
    ----------
    X, y : as for `SemiBoostClassifier.fit`; `y` is optional
    unlabeled, column_types : as for `SemiBoostClassifier`

    Returns
    -------
    dict
        The statistics of the columns and classes, as JSON. A fit keeps them in
        `diagnostics_["data"]`, and `format_statistics` prints them.

    Raises
    ------
    InputError
        It lists every problem that was found.
    """
    X = validate_table(X)
    sources = {"X": RowSource.from_data(X)} if y is None else open_sources(X, y)
    session = Session.from_context(lazy_input=is_lazy(X))
    with session.supervise_tasks():
        sources = read_sources(session, sources)
        validator = DataValidator(session, X, sources, unlabeled, column_types)
        size = sources["X"].n_rows, validator.estimate_row_width(), validator.n_classes
        return validator.load_data(plan_block_spans(*size, _MIN_BLOCK_ROWS)).statistics


@dataclass(frozen=True)
class ValidatedData:
    """A table that passed validation, on the workers."""

    table: BlockTable  # all columns
    targets: Targets | None  # None without y
    coder: LabelCoder | None
    statistics: dict[str, Any]
    removed_positions: frozenset[int]

    def select_features(self, X: Any, features: Features, keep_layout: bool = False) -> BlockTable:
        """Return the columns of `features`, less the removed ones. `keep_layout` masks those."""
        removed = self.removed_positions
        features = (
            features.mask_columns(removed) if keep_layout else features.exclude_columns(removed)
        )
        if features.used == []:
            raise InputError(
                t"All columns in {Setting('model.similarity_columns')} or "
                t"{Setting('model.learner_columns')} are excluded. To use one, declare its type "
                t"in {Setting('model.column_types')}."
            )
        return self.table.select_columns(features, estimate_feature_count(X, features.used))


class DataValidator:
    """Checks the labels at once, and the columns when the blocks are planned."""

    def __init__(
        self,
        session: Session,
        X: Any,
        sources: Mapping[str, RowSource],
        unlabeled: Any = "auto",
        column_types: Mapping[Any, str] | None = None,
        text_model: str | None = None,
    ) -> None:
        self._session, self._X, self._sources = session, X, sources
        self._features, self._problems = Features.from_table(X), list[InputError]()
        self._declared = self._resolve_column_types(column_types or {})
        self._coder, self._infers_marker = None, isinstance(unlabeled, str) and unlabeled == "auto"
        if "y" in sources:
            is_verbatim = (column_types or {}).get(self._label_name) == "category"
            self._coder = self._check_labels(unlabeled, is_verbatim)
        self._text_model, self._text_model_key = text_model, None
        self._embedding_width = LSA_COMPONENTS
        if text_model is not None:
            self._text_model = find_model_directory(text_model) or text_model
            [probe] = session.compute([create_task("load-model", embed_probe, self._text_model)])
            self._text_model_key = [text_model, *np.round(100 * probe[:8]).astype(int).tolist()]
            self._embedding_width = len(probe)

    @property
    def n_classes(self) -> int:
        return 2 if self._coder is None else len(self._coder.classes)

    def estimate_row_width(self) -> int:
        """Estimate the values in an encoded row, from a sample if the dtypes do not show them."""
        if all(dtype.kind not in "OU" for dtype in getattr(self._X, "dtypes", ())):
            return estimate_feature_count(self._X)
        sample = self._sources["X"].sample_rows(self._session, _WIDTH_SAMPLE_ROWS)
        arguments = sample, self._declared, self._embedding_width
        [width] = self._session.compute(
            [create_task("estimate-width", _estimate_width, *arguments)]
        )
        return width

    def load_data(self, spans: Sequence[slice], store: Store | None = None) -> ValidatedData:
        """Load one block for each span, and raise one error that lists every problem.

        A `store` will keep the embeddings of the text model.
        """
        session, row_count = self._session, self._sources["X"].n_rows
        blocks = self._sources["X"].to_blocks(session, spans)
        [blocks] = session.cache_blocks(blocks, phase="Loading")
        table = BlockTable(session, blocks, estimate_feature_count(self._X), self._features)
        targets = (
            Targets.from_sources(session, self._sources, spans, self._coder)
            if self._coder
            else None
        )

        sample_codes = table.sample_for_statistics(targets.codes) if targets else None
        arguments = table.sample_for_statistics(), sample_codes, self._declared
        lazy_summary = create_task("infer-types", SampleSummary.from_sample, *arguments)
        codes = targets.codes if targets else [None] * len(spans)
        class_counts = targets.class_counts if targets else np.empty(0, int)
        parts = map_tasks(
            "validate",
            ColumnTotals.from_block,
            *(blocks, codes),
            summary=lazy_summary,
            n_classes=len(class_counts),
        )
        lazy_totals = reduce_tree("validate", ColumnTotals.merge_parts, parts)
        summary, totals = session.compute([lazy_summary, lazy_totals], phase="Checking")
        self._problems += [*summary.problems, *chain(*totals.problems.values())]

        columns = describe_columns(summary, totals, self._declared, row_count, class_counts)
        self._check_usable_columns(columns)
        raise_problems(self._problems)
        if columns:
            session.report_step(Step("plan", 1, 1, format_column_usage(columns)))

        types = {summary.names[position]: column for position, column in summary.columns.items()}
        text_length = round(sum(column.get("mean_length", 0) for column in columns))
        options = EncodingOptions(
            types, self._declared, self._text_model, self._text_model_key, store, text_length
        )
        statistics = {
            "rows": row_count,
            "labeled_rows": int(class_counts.sum()),
            "classes": _describe_classes(targets) if targets else [],
            "columns": columns[:MAX_LISTED_COLUMNS],
        }
        removed = frozenset(p for p, c in enumerate(columns) if c["excluded"] in REMOVAL_REASONS)
        table = replace(table, options=options)
        if targets and self._infers_marker:
            # Labels often cover one period, so a date would separate them from any marker.
            dates = {p for p, column in summary.columns.items() if column.type == "date"}
            unused = {p for p, column in enumerate(columns) if column["excluded"]}
            _check_dominant_class(table, targets, self._features.exclude_columns(unused | dates))
        return ValidatedData(table, targets, self._coder, statistics, removed)

    @property
    def _label_name(self) -> Any:
        name = self._sources["y"].name if "y" in self._sources else None
        return "y" if name is None else name

    def _resolve_column_types(self, column_types: Mapping[Any, str]) -> dict[Any, str]:
        """Key the declared types by column name, or for an array by position."""
        names, declared = self._features.names, {}
        for key, column_type in column_types.items():
            if key == self._label_name and key not in (names or ()):
                continue
            [position] = Features.from_table(self._X, [key], "column_types").used or [0]
            if names is None and (column_type not in ("number", "ignore") or is_sparse(self._X)):
                raise InputError(
                    t"{make_type_setting(key, column_type)} requires X to be a data frame."
                )
            declared[names[position] if names else position] = column_type
        return declared

    def _check_labels(self, unlabeled: Any, is_verbatim: bool) -> LabelCoder | None:
        coder, source = None, self._sources["y"]
        with collect_problem(self._problems):
            parts = source.summarize_parts(self._session, count_values)
            coder = _check_class_count(LabelCoder.from_counts(parts, unlabeled), source.n_rows)
        if coder is not None and not is_verbatim:
            totals, classes = sum(parts, Counter[Any]()), set(coder.classes.tolist())
            self._check_rare_labels({label: totals[label] for label in totals if label in classes})
        return coder

    def _check_rare_labels(self, counts: Mapping[Any, int]) -> None:
        """`counts` lists the classes in the order in which they appear."""
        setting = make_type_setting(self._label_name, "category")
        self._problems += [
            InputError(
                t"The label {label!r} ({counts[label]:,} rows) may be a misspelling of {other!r} "
                t"({counts[other]:,} rows). Correct it, or if they are two classes, set {setting}."
            )
            for label, other in find_misspelled_labels(counts)
        ]
        if description := find_description_label(counts):
            self._problems.append(
                InputError(
                    t"The first label, {description[:80]!r}, may describe its column, as in a "
                    t"second header row. Remove that row, or read the file with "
                    t"{Setting('data.header_rows', 2)}. If it is a class, set {setting}."
                )
            )

    def _check_usable_columns(self, columns: list[dict[str, Any]]) -> None:
        if columns and all(column["excluded"] for column in columns) and not self._problems:
            self._problems.append(
                InputError(
                    t"No column can be used as a feature: {format_column_usage(columns)}. To use "
                    t"one regardless, declare its type in {Setting('model.column_types')}."
                )
            )
        elif self._text_model and not any(column["type"] == "text" for column in columns):
            self._problems.append(
                InputError(
                    t"{Setting('model.text_model')} is set, but no column holds free text. "
                    t"Declare one, such as {make_type_setting('title', 'text')}."
                )
            )


def _check_dominant_class(table: BlockTable, targets: Targets, features: Features) -> None:
    if features.positions and has_dominant_class(targets.class_counts, targets.n_unlabeled):
        mask = targets.select_labeled(min(_MARKER_SAMPLE_ROWS, SAMPLE_VALUES // table.n_features))
        sample = gather_rows(table.blocks, mask)
        X = create_task("encode-sample", _encode_sample, sample, features, table.options.columns)
        labels = gather_rows(targets.codes, mask), targets.classes, targets.class_counts
        table.session.compute([create_task("check-marker", check_dominant_class, X, *labels)])


def _encode_sample(sample: Rows, features: Features, columns: Any) -> Rows:
    rows = features.select_columns(sample)
    return rows if features.names is None else Encoder.fit(rows, columns).transform(rows)


def _estimate_width(sample: pd.DataFrame, declared: Mapping[Any, str], embedding_width: int) -> int:
    width = estimate_feature_count(sample)
    for name, (feature_type, column) in infer_feature_types(sample, declared, []).items():
        if feature_type == "text":
            # Stored TF-IDF has a value and an index for each term.
            term_count = estimate_term_count(round(measure_text_length(sample[name])))
            width += max(_EMBEDDING_COPIES * embedding_width, 2 * term_count)
        elif is_string_dtype(sample[name]):
            width += column.get("width", 0)
    return width


def _describe_classes(targets: Targets) -> list[dict[str, Any]]:
    pairs = zip(targets.classes.tolist(), targets.class_counts.tolist(), strict=True)
    return [{"label": label, "rows": count} for label, count in pairs]


def _check_class_count(coder: LabelCoder, row_count: int) -> LabelCoder:
    if len(coder.classes) == 0:
        raise InputError(f"None of the {row_count:,} rows has a label. Label a few of each class.")
    if len(coder.classes) == 1:
        raise InputError(
            f"The labels hold only one class, {coder.classes.tolist()[0]!r}. "
            "Label some rows of at least two classes."
        )
    return coder
