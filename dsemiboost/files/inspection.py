"""Finding the layout of every input file on the workers, with the reader of its format."""

from contextlib import suppress
from dataclasses import replace
from itertools import chain

from dsemiboost.config import Source
from dsemiboost.data.columns import FLOAT_KINDS, normalize_name
from dsemiboost.data.notation import NumberFormat
from dsemiboost.errors import InputError
from dsemiboost.execution.tasks import create_task, map_tasks
from dsemiboost.files.csv import inspect_csv
from dsemiboost.files.excel import inspect_excel
from dsemiboost.files.formats import (
    READABLE_FORMATS,
    InputFile,
    infer_format,
    is_predictions_header,
    wrap_read_errors,
)
from dsemiboost.files.jsonl import inspect_jsonl
from dsemiboost.files.listing import list_files
from dsemiboost.files.parquet import inspect_parquet
from dsemiboost.files.partitions import (
    ColumnHints,
    FileLayout,
    batch_by_size,
    compute_tasks,
    find_number_format,
)
from dsemiboost.files.schema import Schema
from dsemiboost.files.zarr import inspect_zarr
from dsemiboost.storage import StorageIOError

# A labels file is saved by another program than the data, so these options do not apply to it.
_LAYOUT_OPTIONS = ("separator", "header", "header_rows", "skip_rows", "skip_footer")
_DIALECT_OPTIONS = (*_LAYOUT_OPTIONS, "decimal", "thousands")


def inspect_files(
    source: Source, schema: Schema | None
) -> tuple[list[FileLayout], list[FileLayout], dict[str, str]]:
    """Return the layouts of the data files and of the labels files, and the excluded files."""
    data, labels = list_files(source.path, source, source.format), list_files(source.labels, source)
    label_locations = {file.location for file in labels.files}
    files = [file for file in data.files if file.location not in label_locations] or data.files
    formats = {file.format for file in files}
    if "zarr" in formats and len(formats) > 1:
        store = next(file for file in files if file.format == "zarr")
        raise InputError(f"The zarr store {store} cannot be read with files of another format.")

    unset = [*_DIALECT_OPTIONS, "sheet"] if "excel" in formats else _DIALECT_OPTIONS
    label_source = source.model_copy(update=dict.fromkeys(unset))
    hints = _create_hints(source, schema)
    batches = batch_by_size((file, file.size) for file in files)
    tasks = map_tasks("inspect-files", _inspect_batch, batches, source=source, hints=hints)
    if labels.files:
        label_hints = hints._replace(fallback_options={})
        tasks.append(
            create_task("inspect-labels", _inspect_batch, labels.files, label_source, label_hints)
        )
    layouts = list(chain.from_iterable(compute_tasks(tasks)))
    layouts, label_layouts = layouts[: len(files)], layouts[len(files) :]
    if not any(layout.readers for layout in layouts):
        advice = "" if infer_format(files[0].location) else f" {READABLE_FORMATS}"
        raise InputError(f"{files[0]} has no rows.{advice}")
    # Writers give a file without rows arbitrary types, or no columns at all.
    excluded = {str(layout.file): "it has no rows" for layout in layouts if not layout.readers}
    layouts = [layout for layout in layouts if layout.readers]
    outputs = [layout for layout in layouts if is_predictions_header(layout.columns)]
    if len(outputs) < len(layouts):
        excluded |= {str(layout.file): "it holds predictions" for layout in outputs}
    layouts = [layout for layout in layouts if str(layout.file) not in excluded]
    return layouts, label_layouts, data.excluded | labels.excluded | excluded


def _create_hints(source: Source, schema: Schema | None) -> ColumnHints:
    names = {normalize_name(name) for name in (source.label, source.id) if name}
    id = source.id or (schema["id"] if schema and schema["id"] not in source.ignore else None)
    id_name = normalize_name(id) if id else None
    if schema is None:
        return ColumnHints(names, id_name, None, {}, (), {})
    kinds = {normalize_name(name): column["kind"] for name, column in schema["features"].items()}
    return ColumnHints(
        names=names | kinds.keys(),
        id_name=id_name,
        numeric_names={name for name, kind in kinds.items() if kind in FLOAT_KINDS},
        number_formats={key: NumberFormat(*marks) for key, marks in schema["marks"].items()},
        feature_names=list(schema["features"]),
        fallback_options={
            name: value
            for name, value in schema.get("fallback_options", {}).items()
            if getattr(source, name) is None
        },
    )


def _inspect_batch(files: list[InputFile], source: Source, hints: ColumnHints) -> list[FileLayout]:
    layouts: list[FileLayout] = []
    previous = None
    for file in files:
        previous = _inspect_with_fallback(file, source, hints, previous)
        layout = _add_partition_columns(previous)
        if layouts and list(layouts[-1].columns.items()) == list(layout.columns.items()):
            layout = replace(layout, columns=layouts[-1].columns)  # serialized once
        layouts.append(layout)
    return layouts


def _inspect_with_fallback(
    file: InputFile, source: Source, hints: ColumnHints, previous: FileLayout | None
) -> FileLayout:
    if not hints.fallback_options:
        return _inspect_file(file, source, hints, previous)
    with suppress(InputError):
        layout = _inspect_file(file, source, hints, previous)
        matches = _add_partition_columns(layout).match_names(hints.feature_names)
        if len(matches) == len(hints.feature_names):
            return layout
    return _inspect_file(file, source.model_copy(update=hints.fallback_options), hints, None)


def _inspect_file(
    file: InputFile, source: Source, hints: ColumnHints, previous: FileLayout | None
) -> FileLayout:
    with wrap_read_errors(file):
        match file.format:
            case "csv":
                return _inspect_text(file, source, hints, previous)
            case "excel":
                return inspect_excel(file, source, hints)
            case "jsonl":
                layout = inspect_jsonl(file, source)
            case "zarr":
                layout = inspect_zarr(file, source)
            case _:
                layout = inspect_parquet(file)
    # The number format applies to numbers that are stored as strings.
    return replace(layout, number_format=find_number_format([], "", file, source, hints))


def _inspect_text(
    file: InputFile, source: Source, hints: ColumnHints, previous: FileLayout | None
) -> FileLayout:
    try:
        is_comparable = previous is not None and previous.file.format == "csv"
        return inspect_csv(file, source, hints, previous if is_comparable else None)
    except InputError as error:
        if isinstance(error, StorageIOError) or source.format or infer_format(file.location):
            raise
        raise InputError(
            t"{file} has no known extension. {READABLE_FORMATS} As CSV: {error}"
        ) from error


def _add_partition_columns(layout: FileLayout) -> FileLayout:
    names = [name for name, _ in layout.file.partition_values if name not in layout.columns]
    if not names:
        return layout
    columns = layout.columns | dict.fromkeys(names)
    return replace(layout, columns=columns, partition_columns=frozenset(names))
