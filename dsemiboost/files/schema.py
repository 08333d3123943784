"""The columns of a table and how each is parsed: inferred in training, reused in prediction."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from difflib import get_close_matches
from string.templatelib import Template
from typing import Any, NotRequired, TypedDict

from dsemiboost.config import Source
from dsemiboost.data.columns import FLOAT_KINDS, Column, get_flat_names, match_names, normalize_name
from dsemiboost.data.inference import infer_feature_column, infer_label_column
from dsemiboost.data.input_formats import InputFormats
from dsemiboost.data.problems import collect_problem, raise_problems
from dsemiboost.errors import InputError, Setting
from dsemiboost.files.formats import READABLE_FORMATS, infer_format
from dsemiboost.files.partitions import (
    FileLayout,
    check_column_count,
)
from dsemiboost.files.survey import survey_files

# These options describe the table and not one file, so the schema keeps them for later files.
_LIST_OPTIONS = ("text", "numbers", "missing")
_STORED_OPTIONS = {*_LIST_OPTIONS, "lowercase", "date_format"}
# These apply to a later file only if it lacks the training columns without them.
_FALLBACK_OPTIONS = {"separator", "sheet"}
_DATE = re.compile(r"(19|20)\d\d([-_/.][01]\d|[01]\d[0-3]\d|-W\d\d).*")


class Schema(TypedDict):
    """Plain JSON, saved beside the model as schema.json. `features` is empty for zarr."""

    features: dict[str, Column]
    label: str | None
    label_column: Column | None
    id: str | None
    n_columns: int
    options: dict[str, Any]
    marks: dict[str, list[str | None]]  # decimal and thousands, by separator
    group: NotRequired[str]
    fallback_options: NotRequired[dict[str, Any]]


def migrate_schema(schema: Schema) -> Schema:
    """Return a saved schema in the current form. The first form has no `marks`."""
    if "marks" in schema:
        return schema
    schema = deepcopy(schema)
    schema["marks"] = {}
    for column in (*schema["features"].values(), schema["label_column"]):
        if column and column["kind"] == "text":
            column["untidied"] = True
    return schema


def apply_stored_options(source: Source, schema: Schema) -> Source:
    """Fill the options that `source` leaves at their defaults with those used in training."""
    stored = schema["options"]
    lists = {name: (*stored.get(name, ()), *getattr(source, name)) for name in _LIST_OPTIONS}
    source = Source.model_validate(stored | source.model_dump(exclude_defaults=True) | lists)
    return _match_option_names(source, [*schema["features"], *filter(None, [schema["label"]])])


def get_input_formats(schema: Schema) -> InputFormats:
    """Return the formats with which a frame of the files' raw values is read as the files were."""
    columns = deepcopy(schema["features"])
    options = {name: value for name, value in schema["options"].items() if name in _STORED_OPTIONS}
    marks = {tuple(each) for each in schema["marks"].values()}
    for name, column in columns.items():
        if name in options.get("numbers", ()):
            column["formatted"] = True
        if column["kind"] in FLOAT_KINDS and len(marks) == 1:
            column["marks"] = list(*marks)
    return InputFormats.from_columns(columns, options)


def infer_schema(
    source: Source,
    layouts: list[FileLayout],
    label_layouts: list[FileLayout],
    feature_names: Sequence[str] | None,
    known_columns: Mapping[str, Column],
) -> tuple[Schema, dict[str, str]]:
    """Return the schema, and the reason for each column that is excluded without being asked."""
    for option in ("ignore", "text", "numbers", "partition_columns"):
        for name in getattr(source, option):
            require_column(name, [*layouts, *label_layouts], t" Check {Setting(f'data.{option}')}.")
    if layouts[0].file.format == "zarr":
        names, excluded = list[str](), dict[str, str]()
    elif feature_names is None:
        names, excluded = _select_features(source, layouts)
    else:
        names, excluded = list(feature_names), {}
        require_columns(names, layouts, t" The model was trained with it.")
    label_names = [source.label] if source.label else []
    source = _match_option_names(source, [*names, *label_names])

    columns = {
        name: known_columns.get(name) or _get_declared_column(name, source, layouts)
        for name in names
    }
    untyped = [name for name in names if columns[name] is None]
    distinct = survey_files([*untyped, *label_names], source, layouts, label_layouts)
    if source.label and not all(layout.match_names(label_names) for layout in layouts):
        distinct[source.label].add("")  # the files without the column hold the unlabeled rows
    if label_names and len(untyped) == len(names) > 0:
        _check_no_header_row(distinct)
    problems: list[InputError] = []
    features, label_column = {}, None
    for name, column in columns.items():
        with collect_problem(problems):
            features[name] = column or infer_feature_column(
                name, distinct[name], source.date_format
            )
    if source.label in source.text:
        label_column = Column(kind="text")
    elif source.label:
        with collect_problem(problems):
            label_column = infer_label_column(source.label, distinct[source.label])
    raise_problems(problems)
    check_column_count(sum(column.get("width", 1) for column in features.values()), layouts[0].file)
    _check_flat_names(features)

    stored_options = _STORED_OPTIONS | ({"header"} if source.header is False else set())
    schema = Schema(
        features=features,
        label=source.label,
        label_column=label_column,
        id=source.id,
        n_columns=max(map(count_stored_columns, layouts)),
        options=source.model_dump(mode="json", include=stored_options, exclude_defaults=True),
        marks={
            layout.separator: [*layout.number_format]
            for layout in layouts
            if any(layout.number_format)
        },
    )
    if source.group:
        schema["group"] = source.group
    if fallback := source.model_dump(include=_FALLBACK_OPTIONS, exclude_defaults=True):
        schema["fallback_options"] = fallback
    return schema, excluded


def count_stored_columns(layout: FileLayout) -> int:
    return len(layout.columns) - len(layout.partition_columns)


def require_column(name: str, layouts: Sequence[FileLayout], advice: Template) -> None:
    """Raise unless at least one of the files has the column `name`."""
    if any(layout.match_names([name]) for layout in layouts):
        return
    file, names = layouts[0].file, list(layouts[0].columns)
    listed = ", ".join(map(repr, names[:12])) + (f" ... {names[-1]!r}" if names[12:] else "")
    if similar := get_close_matches(name, names, 1):
        advice += t" Did you mean {similar[0]!r}?"
    if file.format in ("csv", "excel"):
        advice += (
            t" If those are not its column names, set {Setting('data.header')}, "
            t"{Setting('data.skip_rows')} or {Setting('data.separator')}."
        )
    if file.format == "csv" and not infer_format(file.location):
        advice += t" It was read as CSV. {READABLE_FORMATS}"
    raise InputError(t"{file} has no column {name!r}. It has {listed or 'none'}.{advice}")


def require_columns(names: Iterable[str], layouts: Sequence[FileLayout], advice: Template) -> None:
    """Raise unless every file has every column in `names`."""
    names = list(names)
    for layout in layouts:
        found = layout.match_names(names)
        for name in names:
            if name not in found:
                require_column(name, [layout], advice)


def _match_option_names(source: Source, names: list[str]) -> Source:
    """Return `source` with the columns in `text` and `numbers` spelled as in `names`."""
    return source.model_copy(
        update={
            option: tuple(match_names(getattr(source, option), names).values())
            for option in ("text", "numbers")
        }
    )


def _select_features(source: Source, layouts: list[FileLayout]) -> tuple[list[str], dict[str, str]]:
    """Return the features, which are those of the first file, and the excluded columns."""
    requested = [*source.text, *source.numbers, *source.partition_columns]
    partition_reasons = _find_excluded_partition_columns(layouts)
    excluded: dict[str, str] = {}

    def list_features(layout: FileLayout) -> list[str]:
        others = set(
            layout.match_names(
                filter(None, [source.label, source.id, source.group, *source.ignore])
            ).values()
        )
        reasons = dict.fromkeys(layout.unnamed_columns, "it has no name, like a saved index")
        reasons |= {n: r for n, r in partition_reasons.items() if n in layout.partition_columns}
        for name in (*others, *layout.match_names(requested).values()):
            reasons.pop(name, None)
        excluded.update(sorted(reasons.items()))
        return [name for name in layout.columns if name not in others and name not in reasons]

    first = layouts[0]
    names = list_features(first)
    advice = t" {first.file} has it. Add it, or exclude it with {Setting('data.ignore')}."
    require_columns(names, layouts, advice)
    for layout in {tuple(layout.columns): layout for layout in reversed(layouts)}.values():
        own = list_features(layout)
        matched = set(layout.match_names(names).values())
        added = [name for name in own if name not in matched]
        if len(added) > len(names):  # `first` is more likely a stray file than an old one.
            require_column(added[0], [first], t" {layout.file} has it, and {len(added) - 1} more.")
        excluded |= dict.fromkeys(added, f"{layout.file} has it, and {first.file} does not")
    if not names:
        raise InputError(f"{first.file} has no columns left to use as features.")
    return names, excluded


def _find_excluded_partition_columns(layouts: list[FileLayout]) -> dict[str, str]:
    values: dict[str, set[str]] = {}
    for layout in layouts:
        for name, value in layout.file.partition_values:
            values.setdefault(name, set()).add(value)
    reasons = {}
    for name, distinct in values.items():
        if any(map(_DATE.fullmatch, distinct)):
            reasons[name] = "it is a partition date; list it under partition_columns to use it"
        elif len(distinct) == 1:
            reasons[name] = "it is a partition directory with one value"
    return reasons


def _get_declared_column(name: str, source: Source, layouts: list[FileLayout]) -> Column | None:
    """Return the type that the options state or the files agree on, or None to infer it."""
    if name in source.text or name in source.numbers:
        return Column(kind="text" if name in source.text else "float64")
    stored = [layout.columns[layout.match_names([name])[name]] for layout in layouts]
    known = [column for column in stored if column]
    kinds = {column["kind"] for column in known}
    if kinds == {"float32", "float64"}:
        return known[0] | {"kind": "float64"}
    return known[0] if len(kinds) == 1 and kinds != {"text"} else None


def _check_no_header_row(distinct: dict[str, set[str]]) -> None:
    """Raise if every column holds a column's name, as after files were concatenated."""
    names = set(map(normalize_name, distinct))
    row = []
    for values in distinct.values():
        if not (matches := [value for value in values if value.casefold() in names]):
            return
        row.append(min(matches))
    if len(set(row)) == len(row):
        raise InputError(
            f"The data has a row of column names, {','.join(row)[:80]!r}. Remove it, and check "
            "that the rows after it have their columns in the order of the first header."
        )


def _check_flat_names(features: dict[str, Column]) -> None:
    counts = Counter(flat for name in features for flat in get_flat_names(name, features[name]))
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise InputError(
            f"{repeated[0]!r} names both a column and an element of a vector. Rename the column."
        )
