"""How each column of a table is read, as JSON and as text."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dsemiboost.data.exclusion import (
    DECLARED_IGNORED,
    LABELED_ONLY,
    REMOVAL_REASONS,
    ROW_COUNTER,
    UNLABELED_ONLY,
    explain_uninformative,
    find_row_counters,
    is_labeled_only,
    is_unlabeled_only,
)
from dsemiboost.data.notation import format_time
from dsemiboost.data.statistics import (
    QUANTITY_TYPES,
    ColumnTotals,
    SampleSummary,
    to_frame,
    to_json_numbers,
)
from dsemiboost.rows import Rows


def describe_columns(
    summary: SampleSummary,
    totals: ColumnTotals,
    declared: Mapping[Any, str],
    row_count: int,
    class_counts: np.ndarray,
) -> list[dict[str, Any]]:
    """Return each column's statistics as JSON, with the reason if it is excluded."""
    descriptions, counters = [], find_row_counters(summary, totals, row_count)
    labeled_count = int(class_counts.sum())
    ranges = zip(to_json_numbers(totals.minimum), to_json_numbers(totals.maximum), strict=True)
    for position, (name, (minimum, maximum)) in enumerate(zip(summary.names, ranges, strict=True)):
        feature_type = summary.columns[position].type if position in summary.columns else None
        description = {
            "name": str(name),
            "type": feature_type,
            "missing": int(totals.missing[:, position].sum()),
        } | summary.details.get(position, {})
        if feature_type in QUANTITY_TYPES:
            description |= {"minimum": minimum, "maximum": maximum}
        if feature_type == "number" and position < len(totals.magnitudes):
            positive, negative = np.split(totals.magnitudes[position], 2)
            description["magnitudes"] = _describe_magnitudes(positive + negative)
            description["negative"] = int(negative[1:-1].sum())
        if feature_type == "text":
            description["short"] = int(totals.short_texts[position])
        if name in declared:
            description["excluded"] = DECLARED_IGNORED if declared[name] == "ignore" else None
        elif position in counters:
            description["excluded"] = ROW_COUNTER
        elif is_labeled_only(position, totals, row_count, class_counts):
            description["excluded"] = LABELED_ONLY
        elif is_unlabeled_only(position, totals, row_count, labeled_count):
            description["excluded"] = UNLABELED_ONLY
        else:
            description["excluded"] = explain_uninformative(description, row_count)
        descriptions.append(description)
    return descriptions


def get_column_types(model: Any, X: Rows) -> dict[Any, str]:
    """Return the `column_types` with which a sample of X is read as `model` read the whole.

    A sample could hide a row counter, or make a category look like text.
    """
    columns = getattr(model, "diagnostics_", {}).get("data", {}).get("columns", [])
    descriptions = {column["name"]: column for column in columns}
    declared, column_types = model.column_types or {}, {}
    names = () if sparse.issparse(X) else to_frame(X).columns
    for position, name in enumerate(names):
        description = descriptions.get(str(name), {})
        if description.get("excluded") in REMOVAL_REASONS:
            column_types[name] = "ignore"
        elif column_type := declared.get(name) or declared.get(position):
            column_types[name] = column_type
        elif description.get("type") in ("category", "text"):
            column_types[name] = description["type"]
    return column_types


def format_statistics(statistics: Mapping[str, Any]) -> str:
    """Format the result of `validate_data` as a table of the columns, then the classes."""
    rows = [("column", "read as", "missing", "values")]
    for column in statistics["columns"]:
        usage = f"excluded: {column['excluded']}" if column["excluded"] else column["type"]
        name = _format_name(column["name"])
        rows.append((name, usage, f"{column['missing']:,}", _format_values(column)))
    widths = [max(len(row[index]) for row in rows) for index in range(3)]
    lines = [
        f"{name:{widths[0]}}  {usage:{widths[1]}}  {missing:>{widths[2]}}  {values}".rstrip()
        for name, usage, missing, values in rows
    ]
    row_count, labeled_count = statistics["rows"], statistics["labeled_rows"]
    lines += [
        "",
        f"{row_count:,} rows: {labeled_count:,} labeled, {row_count - labeled_count:,} not",
    ]
    lines += [f"  {entry['label']!r}: {entry['rows']:,}" for entry in statistics["classes"]]
    return "\n".join(lines)


def format_column_usage(columns: Sequence[Mapping[str, Any]]) -> str:
    """Summarize how the columns are read in one line, such as `number: a, b; text: title`."""
    groups: dict[str, list[str]] = {}
    for column in columns:
        usage = f"excluded ({column['excluded']})" if column["excluded"] else column["type"]
        groups.setdefault(usage, []).append(_format_name(column["name"]))
    return "; ".join(
        f"{usage}: {', '.join(names[:8])}" + (f" and {len(names) - 8:,} more" if names[8:] else "")
        for usage, names in groups.items()
    )


def _describe_magnitudes(counts: np.ndarray) -> dict[str, int]:
    """Key the non-zero counts by floor(log2(|value|))."""
    fields = np.flatnonzero(counts[:-1]).tolist()
    return {str(field - 127) if field else "zero": int(counts[field]) for field in fields}


def _format_name(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _format_values(column: Mapping[str, Any]) -> str:
    if "levels" in column:
        examples = ", ".join(repr(level[:20]) for level in list(column["levels"])[:3])
        return f"{column['distinct']:,} levels" + (f": {examples}" if examples else "")
    if "mean_length" in column:
        return f"{column['mean_length']:,.0f} characters on average"
    if column.get("minimum") is None:
        return ""
    bounds = column["minimum"], column["maximum"]
    if column["type"] == "date":
        return " to ".join(str(np.datetime64(int(np.floor(days)), "D")) for days in bounds)
    if column["type"] == "time":
        return " to ".join(format_time(pd.Timedelta(round(bound), "s")) for bound in bounds)
    return " to ".join(f"{bound:.10g}" for bound in bounds)
