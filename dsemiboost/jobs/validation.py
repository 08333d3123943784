"""The validation table of a job, and its separation from the training labels."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.dataframe.utils import make_meta

from dsemiboost.data.labels import count_values, get_unlabeled_markers
from dsemiboost.errors import InputError, Setting
from dsemiboost.execution.tasks import create_task, map_tasks
from dsemiboost.files import Source, Table, read_table
from dsemiboost.files.partitions import compute_tasks
from dsemiboost.files.schema import Schema
from dsemiboost.progress import logger
from dsemiboost.reliability.leaks import find_leaked_rows
from dsemiboost.rows import hash_rows

_MIN_ID_MATCHES = 10


@contextmanager
def attribute_errors_to_validation() -> Iterator[None]:
    """Make each `InputError` name the validation table and its reading options, not the data's."""
    try:
        yield
    except InputError as error:
        parts = [
            replace(part, key=part.key.replace("data.", "validation.", 1))
            if isinstance(part, Setting)
            else part
            for part in error.args
        ]
        raise type(error)("In the validation data: ", *parts) from error


def read_validation(source: Source, schema: Schema) -> Table:
    """Open the validation rows for the model that has `schema`. Raise if none is labeled."""
    with attribute_errors_to_validation():
        table = read_table(source, schema)
        if table.labels is None or not any(
            compute_tasks(map_tasks("count-labels", pd.Series.count, table.labels.to_delayed()))
        ):
            raise InputError(f"No row has a label in a column {source.label or schema['label']!r}.")
    return table


def withhold_validation_labels(
    table: Table, validation: Table, unlabeled: Any
) -> tuple[Table, int] | None:
    """Remove the labels of the training rows that are validation rows, or share their group.

    Returns
    -------
    tuple of Table and int, or None
        The training table and the number of labels removed. None if fewer than two classes would
        remain, as when both tables are the same file.
    """
    assert table.labels is not None
    markers = get_unlabeled_markers(unlabeled)
    validation_rows = _describe_blocks(validation)
    targets = create_task("gather-validation", _concatenate_labeled, validation_rows, markers)
    matches = map_tasks("match-validation", _match_rows, _describe_blocks(table), targets=targets)
    try:
        [leaks] = compute_tasks([create_task("find-leaks", _find_leaks, matches, markers)])
    except InputError:
        with attribute_errors_to_validation():  # Read it alone, to name the table at fault.
            compute_tasks(map_tasks("count-rows", len, validation_rows))
        raise
    positions, remaining_labels = leaks
    if not (withheld_count := sum(map(len, positions))):
        return table, 0
    if len(remaining_labels.difference(markers)) < 2:
        logger.warning(
            "The validation rows are the labeled training rows, or in their groups, so their score "
            "would be too high. The model is evaluated on held-out labels instead."
        )
        return None
    logger.warning("%d labels are withheld from the fit: they are validation rows.", withheld_count)
    # Use the table's own marker, because a mix of -1 and missing labels is ambiguous.
    marker = next(iter(remaining_labels.intersection(markers)), None)
    blocks = map_tasks(
        "withhold-labels", _remove_labels, table.labels.to_delayed(), positions, marker=marker
    )
    labels = dd.from_delayed(blocks, meta=make_meta(table.labels), verify_meta=False)
    return replace(table, labels=labels), withheld_count


def _describe_blocks(table: Table) -> list[Any]:
    assert table.labels is not None
    labels = table.labels.to_delayed()
    ids, groups = (
        [None] * len(labels) if column is None else column.to_delayed()
        for column in (table.ids, table.groups)
    )
    features = np.ravel(table.features.to_delayed())
    return map_tasks("hash-rows", _describe_rows, features, labels, ids, groups)


def _describe_rows(
    features: Any, labels: pd.Series, ids: pd.Series | None, groups: pd.Series | None
) -> pd.DataFrame:
    """Return each row's feature hash, id, group and label."""
    return pd.DataFrame(
        {
            "hash": hash_rows(features),
            "id": None if ids is None else ids.astype(str).to_numpy(),
            "group": None if groups is None else groups.to_numpy(),
            "label": labels.to_numpy(object, na_value=None),
        }
    )


def _concatenate_labeled(blocks: list[pd.DataFrame], markers: tuple[Any, ...]) -> pd.DataFrame:
    rows = pd.concat(blocks, ignore_index=True)
    return rows[_is_labeled(rows, markers)]


def _is_labeled(rows: pd.DataFrame, markers: tuple[Any, ...]) -> pd.Series:
    return rows["label"].notna() & ~rows["label"].isin(markers)


def _match_rows(rows: pd.DataFrame, targets: pd.DataFrame) -> tuple[pd.DataFrame, Counter[Any]]:
    """Return the rows with a validation row's hash, id or group, and count the others' labels."""
    by_id = targets.dropna(subset="id").drop_duplicates("id").set_index("id")
    counterparts = by_id.astype(object).reindex(rows["id"]).set_axis(rows.index)
    rows = rows.assign(
        has_target_hash=rows["hash"].isin(targets["hash"]),
        has_target_id=counterparts["label"].notna(),
        has_target_group=rows["group"].isin(targets["group"].dropna()),
        has_equal_hash=counterparts["hash"] == rows["hash"].astype(object),
        has_equal_label=counterparts["label"] == rows["label"],
    )
    is_match = rows["has_target_hash"] | rows["has_target_id"] | rows["has_target_group"]
    return rows[is_match], count_values(rows["label"][~is_match])


def _find_leaks(
    blocks: list[tuple[pd.DataFrame, Counter[Any]]], markers: tuple[Any, ...]
) -> tuple[list[np.ndarray], set[Any]]:
    """Return each block's positions of leaked labels, and the label values that remain."""
    rows = pd.concat(
        {index: block[0] for index, block in enumerate(blocks)}, names=["block", "row"]
    )
    others, is_labeled = (
        sum((block[1] for block in blocks), Counter[Any]()),
        _is_labeled(rows, markers),
    )
    is_mostly_unlabeled = 2 * sum(others[key] for key in {None, *markers}) > others.total()
    is_copy = find_leaked_rows(rows["hash"].to_numpy(), is_labeled.to_numpy(), is_mostly_unlabeled)
    is_leaked = (rows["has_target_hash"] & is_copy) | rows["has_target_group"]
    if _are_ids_shared(rows[rows["has_target_id"]], markers):
        is_leaked |= rows["has_target_id"]
    is_leaked &= is_labeled
    remaining = set(rows["label"][~is_leaked].dropna()).union(others.keys() - {None})
    leaked = rows[is_leaked].index.to_frame(index=False)
    positions = leaked.groupby("block")["row"].agg(list)
    return [np.array(positions.get(index, []), int) for index in range(len(blocks))], remaining


def _are_ids_shared(rows: pd.DataFrame, markers: tuple[Any, ...]) -> bool:
    """Return whether equal ids denote the same row. Two files may each number theirs from 0."""
    labeled = rows[_is_labeled(rows, markers)]
    has_enough_labels = len(labeled) >= _MIN_ID_MATCHES and labeled["label"].nunique() > 1
    if has_enough_labels and labeled["has_equal_label"].mean() >= 0.95:
        return True
    return 2 * rows["has_equal_hash"].sum() > len(rows)


def _remove_labels(labels: pd.Series, positions: np.ndarray, marker: Any) -> pd.Series:
    return labels.mask(np.isin(np.arange(len(labels)), positions), marker)
