"""The join of separate labels files to the rows, by id."""

from collections import Counter
from functools import partial
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
from dask.delayed import Delayed

from dsemiboost.config import Source
from dsemiboost.data.columns import Column
from dsemiboost.data.notation import clean_strings
from dsemiboost.errors import InputError, Setting
from dsemiboost.execution.tasks import create_task, map_tasks, reduce_tree
from dsemiboost.files.partitions import (
    FileLayout,
    Partition,
    RawRows,
    compute_tasks,
    concatenate_rows,
    create_partitions,
)
from dsemiboost.progress import logger

MAX_UNMATCHED_FRACTION = 0.5  # A table may have lost old rows whose labels are still on file.


class LabelJoin(NamedTuple):
    """The labels files as a lazy series indexed by id, and how they compare with the rows."""

    labels: Delayed
    corrected_count: int  # labels that a later file changes, or that change a label in the data
    unmatched_count: int


class _Matches(NamedTuple):
    row_counts: Counter[str]  # by id
    override_count: int


def read_label_files(
    source: Source,
    column: Column,
    label_layouts: list[FileLayout],
    partitions: list[Partition],
    is_training: bool,
) -> LabelJoin:
    """Read the labels files, and check their ids against the rows in `partitions`."""
    files = [create_partitions([layout], source) for layout in label_layouts if layout.readers]
    if not files:
        raise InputError(
            t"{label_layouts[0].file}, given as {Setting('data.labels')}, has no rows."
        )
    history = create_task("read-labels", _read_labels, files, source, column)
    labels = create_task("select-labels", _select_latest, history)
    matches = map_tasks("match-ids", _match_ids, partitions, labels=labels, column=column)
    total = reduce_tree("merge-matches", _merge_matches, matches)
    check = partial(_check_matches, str(label_layouts[0].file), is_training)
    [(corrected_count, unmatched_count, example)] = compute_tasks(
        [create_task("check-matches", check, history, total)]
    )
    if unmatched_count:
        logger.warning(
            "%d ids in %s, such as %r, match no row, so their labels are not used.",
            *(unmatched_count, Setting("data.labels"), example),
        )
    if corrected_count:
        logger.info("%s corrects %d earlier labels.", Setting("data.labels"), corrected_count)
    return LabelJoin(labels, corrected_count, unmatched_count)


def look_up_labels(labels: pd.Series, ids: pd.Series, row_labels: pd.Series) -> pd.Series:
    """Return each row's label from `labels`, or else from `row_labels`."""
    found = labels.reindex(_make_join_keys(ids)).set_axis(ids.index)
    return found.fillna(row_labels)


def _make_join_keys(ids: pd.Series) -> pd.Series:
    """Return the ids as strings, without the padding and escapes that a spreadsheet adds."""
    return clean_strings(pa.array(ids).cast(pa.large_string())).to_pandas()


def _read_keyed_labels(partition: Partition, column: Column) -> pd.DataFrame:
    id, label = str(partition.source.id), str(partition.source.label)

    def parse_rows(rows: RawRows) -> pd.DataFrame:
        keys = _make_join_keys(rows.parse_ids(id, Column(kind="text")))
        return pd.DataFrame({"key": keys, "label": rows.parse_series(label, column)})

    return concatenate_rows(partition.map_rows(parse_rows, [id, label]))


def _read_labels(files: list[list[Partition]], source: Source, column: Column) -> pd.Series:
    """Return every label by id, in the order of the files. An id occurs once for each file."""
    frames = []
    for partitions in files:
        file = partitions[0].ranges[0][0].file
        frame = concatenate_rows([_read_keyed_labels(each, column) for each in partitions])
        frame = frame.dropna(subset="label").drop_duplicates()
        if frame["key"].isna().any():
            raise InputError(f"A row of {file} has a label but no id. Add the id, or remove it.")
        if len(conflicts := frame[frame["key"].duplicated(keep=False)]):
            key = conflicts["key"].iloc[0]
            raise InputError(
                f"{file} gives the id {key!r} different labels: "
                f"{conflicts['label'][conflicts['key'] == key].tolist()}. Keep one, or move the "
                "correction to a later file."
            )
        frames.append(frame)
    return concatenate_rows(frames).set_index("key")["label"].rename(source.label)


def _select_latest(history: pd.Series) -> pd.Series:
    return history[~history.index.duplicated(keep="last")]


def _match_ids(partition: Partition, labels: pd.Series, column: Column) -> _Matches:
    rows = _read_keyed_labels(partition, column)
    rows = rows[rows["key"].isin(labels.index)]
    labeled = rows.dropna()
    is_changed = labels[labeled["key"]].array != labeled["label"].array
    return _Matches(Counter(rows["key"]), int(is_changed.sum()))


def _merge_matches(parts: list[_Matches]) -> _Matches:
    row_counts = Counter[str]()
    for part in parts:
        row_counts.update(part.row_counts)
    return _Matches(row_counts, sum(part.override_count for part in parts))


def _check_matches(
    file: str, is_training: bool, history: pd.Series, matches: _Matches
) -> tuple[int, int, str | None]:
    """Return the number of corrected labels and of unmatched ids, and one such id."""
    for key, count in matches.row_counts.most_common(1):
        if count > 1:
            raise InputError(
                t"The id {key!r} has a label in {Setting('data.labels')} and occurs in {count} "
                t"rows. Set {Setting('data.id')} to a unique column, or remove the repeated rows."
            )
    keys = set(history.index)
    unmatched = keys.difference(matches.row_counts)
    example = min(unmatched, default=None)
    # Outside training, the rows are often a small part of those that the labels describe.
    is_excessive = is_training and len(unmatched) > MAX_UNMATCHED_FRACTION * len(keys)
    if unmatched and (is_excessive or not matches.row_counts):
        raise InputError(
            t"{len(unmatched)} of the {len(keys)} ids in {file}, such as {example!r}, are not in "
            t"the data. Check {Setting('data.id')}, and that a spreadsheet has not rewritten them."
        )
    changed_count = int((history.groupby(level=0).nunique() > 1).sum())
    return changed_count + matches.override_count, len(unmatched), example
