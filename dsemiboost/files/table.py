"""From a `Source` to lazy features, labels and ids."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import getitem
from typing import Any

import dask.array as da
import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
from dask.dataframe.utils import clear_known_categories
from dask.delayed import Delayed

from dsemiboost.config import Source
from dsemiboost.data.columns import FLOAT_KINDS, Column, match_names, normalize_name
from dsemiboost.data.input_formats import InputFormats
from dsemiboost.errors import InputError, Setting
from dsemiboost.execution.tasks import create_task
from dsemiboost.files.inspection import inspect_files
from dsemiboost.files.labels import look_up_labels, read_label_files
from dsemiboost.files.partitions import (
    FileLayout,
    Partition,
    RawRows,
    concatenate_rows,
    create_empty_frame,
    create_partitions,
)
from dsemiboost.files.schema import (
    Schema,
    apply_stored_options,
    count_stored_columns,
    infer_schema,
    migrate_schema,
    require_column,
    require_columns,
)
from dsemiboost.files.survey import survey_files
from dsemiboost.files.zarr import read_zarr_features
from dsemiboost.progress import logger

_MAX_LOGGED_EXCLUSIONS = 10


@dataclass(frozen=True)
class Table:
    """Lazy columns with the same partitions, in the order of the files' rows.

    Attributes
    ----------
    features : dask.dataframe.DataFrame, or dask.array.Array for a zarr store
    labels : dask.dataframe.Series or None
        Missing in the unlabeled rows.
    ids : dask.dataframe.Series or None
    schema : dict
        How the columns were parsed, as plain JSON.
    summary : dict
        Plain JSON: `excluded_files` and `excluded_columns`, each with the reason, and the numbers
        of `corrected_labels` and `unmatched_labels` in the labels files.
    groups : dask.dataframe.Series or None
    """

    features: dd.DataFrame | da.Array
    labels: dd.Series | None
    ids: dd.Series | None
    schema: Schema
    summary: dict[str, Any] = field(default_factory=dict)
    groups: dd.Series | None = None


def read_table(
    source: Source,
    schema: Schema | None = None,
    *,
    feature_names: Sequence[str] | None = None,
    formats: InputFormats | None = None,
) -> Table:
    """Open the files of `source` as one lazy table.

    Parameters
    ----------
    source : Source
        The paths and the reading options.
    schema : dict, optional
        The `schema` of the training table. Columns are then parsed as they were in training, and
        `source.id` and `source.label` default to the training columns, where the files have them.
    feature_names : sequence of str, optional
        For a model that has no `schema`: the columns to read as features. Their types are inferred.
    formats : InputFormats, optional
        The `input_formats_` of such a model, which replace that inference where they apply.

    Returns
    -------
    Table

    Raises
    ------
    InputError
        If a file is malformed or ambiguous. A bad value is found when its rows are computed.
    """
    is_training = schema is None and feature_names is None
    formats = formats or InputFormats()
    source = source.model_copy(update={"missing": (*source.missing, *formats.missing_markers)})
    if schema:
        schema = migrate_schema(schema)
        source = apply_stored_options(source, schema)
    layouts, label_layouts, excluded_files = inspect_files(source, schema)
    source = _resolve_roles(source, schema, layouts, label_layouts)
    if source.header is False:
        _check_column_counts(layouts, schema["label"] if schema else source.label, schema)
    excluded_columns: dict[str, str] = {}
    if schema is None:
        schema, excluded_columns = infer_schema(
            source, layouts, label_layouts, feature_names, formats.columns
        )
        source = apply_stored_options(source, schema)
    else:
        _check_features(schema, layouts)
        survey_files([], source, layouts, [])
    _log_exclusions("file %s", excluded_files)
    _log_exclusions("column %r", excluded_columns)

    partitions = create_partitions(layouts, source)
    label_column = schema["label_column"] or Column(kind="text")
    join = None
    if label_layouts:
        join = read_label_files(source, label_column, label_layouts, partitions, is_training)
    plan = _ReadPlan(
        schema["features"],
        {source.label: label_column} if source.label else {},
        {source.id: _get_id_column(source.id, layouts)} if source.id else {},
        {source.group: Column(kind="text")} if source.group else {},
        [name for name in source.text if name in schema["features"]],
    )
    features, labels, ids, groups = plan.create_collections(
        partitions, join.labels if join else None
    )
    if features is None:
        features = read_zarr_features([layout.file for layout in layouts], source)
    summary = {
        "excluded_files": excluded_files,
        "excluded_columns": excluded_columns,
        "corrected_labels": join.corrected_count if join else 0,
        "unmatched_labels": join.unmatched_count if join else 0,
    }
    return Table(features, labels, ids, schema, summary, groups)


@dataclass(frozen=True)
class _ReadPlan:
    """The columns to parse. One task reads all of them, so a file is decoded once."""

    features: dict[str, Column]
    labels: dict[str, Column]  # at most one
    ids: dict[str, Column]  # at most one
    groups: dict[str, Column]  # at most one
    categorical_names: list[str]  # The dtype tells the classifier not to parse them as numbers.

    def create_collections(self, partitions: list[Partition], joined: Delayed | None) -> list[Any]:
        """Return the lazy features, labels, ids and groups, each None if it has no column."""
        # With `map_tasks`, `from_delayed` would traverse the graph of all partitions once for each.
        reads = [
            create_task("read-rows", self._read_partition, each, joined) for each in partitions
        ]
        collections: list[Any] = []
        for name in ("features", "labels", "ids", "groups"):
            if not (columns := getattr(self, name)):
                collections.append(None)
                continue
            meta = create_empty_frame(columns)
            if name != "features":
                meta = meta.iloc[:, 0]
            elif self.categorical_names:
                meta = clear_known_categories(self._convert_categories(meta))
            tasks = [create_task(f"select-{name}", getitem, read, name) for read in reads]
            collections.append(dd.from_delayed(tasks, meta=meta, verify_meta=False, prefix=name))
        return collections

    def _read_partition(self, partition: Partition, joined: pd.Series | None) -> dict[str, Any]:
        numeric_names = [n for n, column in self.features.items() if column["kind"] in FLOAT_KINDS]
        names = [*self.features, *self.labels, *self.ids, *self.groups]
        parts = partition.map_rows(self._parse_rows, names, numeric_names)
        result = {key: concatenate_rows([part[key] for part in parts]) for key in parts[0]}
        result["features"] = self._convert_categories(result["features"])
        pa.default_memory_pool().release_unused()  # NumPy cannot reuse what the parser freed.
        if joined is not None:
            result["labels"] = look_up_labels(joined, result["ids"], result["labels"])
        return result

    def _parse_rows(self, rows: RawRows) -> dict[str, Any]:
        result = {"features": rows.parse_frame(self.features)}
        for name, column in self.labels.items():
            result["labels"] = rows.parse_series(name, column)
        for key, columns in (("ids", self.ids), ("groups", self.groups)):
            for name, column in columns.items():
                result[key] = rows.parse_ids(name, column)
        return result

    def _convert_categories(self, frame: pd.DataFrame) -> pd.DataFrame:
        dtypes = dict.fromkeys(self.categorical_names, "category")
        return frame.astype(dtypes) if dtypes else frame


def _resolve_roles(
    source: Source,
    schema: Schema | None,
    layouts: list[FileLayout],
    label_layouts: list[FileLayout],
) -> Source:
    """Return `source` with `id`, `label` and `group` filled in, and check that they exist."""
    id, label, group = source.id, source.label, source.group
    id_setting, label_setting = Setting("data.id"), Setting("data.label")
    if schema:
        id = id or _find_trained_column(schema["id"], source, layouts, all)
        group = group or _find_trained_column(schema.get("group"), source, layouts, all)
        label = label or _find_trained_column(
            schema["label"], source, label_layouts or layouts, any
        )
    if group:
        require_columns([group], layouts, t" Check {Setting('data.group')}.")
    if id:
        require_columns([id], [*layouts, *label_layouts], t" Check {id_setting}.")
    if label_layouts:
        first = label_layouts[0]
        if not id:
            raise InputError(t"Set {id_setting} to the column that joins {first.file} to the rows.")
        others = first.unnamed_columns | first.partition_columns | {first.match_names([id])[id]}
        candidates = first.columns.keys() - others
        if not label and len(candidates) != 1:
            raise InputError(t"Set {label_setting} to the column of labels in {first.file}.")
        label = label or candidates.pop()
    if label:
        require_columns([label], label_layouts, t" Check {label_setting}.")
        require_column(label, label_layouts or layouts, t" Check {label_setting}.")
        if not schema:
            _check_label_spelling(label, source, layouts)
        if label == id:
            raise InputError(t"{id!r} cannot be both {id_setting} and {label_setting}.")
    return source.model_copy(update={"id": id, "label": label, "group": group})


def _find_trained_column(
    name: str | None, source: Source, layouts: list[FileLayout], quantifier: Callable[..., bool]
) -> str | None:
    """Return `name` if it is not ignored, and `all` or `any` of the files have it."""
    if name is None or match_names([name], source.ignore):
        return None
    return name if quantifier(layout.match_names([name]) for layout in layouts) else None


def _check_label_spelling(label: str, source: Source, layouts: list[FileLayout]) -> None:
    """Raise for a second column that differs from `label` only in case: it may hold the answer."""
    key, declared = normalize_name(label), {*source.ignore, *source.text, *source.numbers} - {label}
    for layout in {tuple(layout.columns): layout for layout in layouts}.values():
        names = [n for n in layout.columns if normalize_name(n) == key and n not in declared]
        if len(names) > 1:
            raise InputError(
                t"{layout.file} has the columns {names[0]!r} and {names[1]!r}, and either may hold "
                t"the labels. List the other under {Setting('data.ignore')}, or under "
                t"{Setting('data.text')} or {Setting('data.numbers')} if it is a feature."
            )


def _check_features(schema: Schema, layouts: list[FileLayout]) -> None:
    is_zarr = layouts[0].file.format == "zarr"
    if is_zarr == bool(schema["features"]):
        trained_on = "named columns, which a zarr array lacks" if is_zarr else "a zarr array"
        raise InputError(f"The model was trained on {trained_on}. Use that format to predict.")
    require_columns(schema["features"], layouts, t" The model was trained with it.")


def _log_exclusions(subject_format: str, reasons: dict[str, str]) -> None:
    for name, reason in list(reasons.items())[:_MAX_LOGGED_EXCLUSIONS]:
        logger.warning(f"Excluded the {subject_format}: %s.", name, reason)
    if len(reasons) > _MAX_LOGGED_EXCLUSIONS:
        logger.warning("Excluded %d more.", len(reasons) - _MAX_LOGGED_EXCLUSIONS)


def _check_column_counts(
    layouts: list[FileLayout], label: str | None, schema: Schema | None
) -> None:
    """Without a header, columns match by position, so only a last label column may be absent."""
    expected = schema["n_columns"] if schema else max(map(count_stored_columns, layouts))
    allowed = {expected, expected - 1} if label == f"column{expected}" else {expected}
    for layout in layouts:
        count = count_stored_columns(layout)
        # Earlier schemas include the partition columns in `n_columns`.
        is_allowed = not allowed.isdisjoint({count, len(layout.columns)})
        if layout.file.format in ("csv", "excel") and not is_allowed:
            raise InputError(
                f"{layout.file} has {count} columns where {expected} are expected, "
                "and no header to match them by. Give the files the same columns, or headers."
            )


def _get_id_column(name: str, layouts: list[FileLayout]) -> Column:
    """Ids are integers if every file stores them as such, and otherwise strings."""
    is_integer = all(
        layout.match_names([name])[name] in layout.integer_columns for layout in layouts
    )
    return Column(kind="integer" if is_integer else "text")
