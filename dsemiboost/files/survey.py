"""One pass over the files, which samples the columns' distinct values and checks the ids."""

from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd

from dsemiboost.config import Source
from dsemiboost.data.columns import Column
from dsemiboost.errors import InputError, Setting
from dsemiboost.execution.tasks import create_task, map_tasks, reduce_tree
from dsemiboost.files.partitions import (
    FileLayout,
    Partition,
    RawRows,
    compute_tasks,
    create_partitions,
)

MAX_DISTINCT_VALUES = 2000  # of a column in one partition
MAX_CHECKED_IDS = 2**21
# A fully labeled table may record a few entities twice, since it has no row to look up by id.
MAX_REPEATED_FRACTION = 0.1
_TEXT = Column(kind="text")


class _Sample(NamedTuple):
    distinct: dict[str, set[str]]
    id_hashes: np.ndarray  # the smallest ones, so that an id has all of its rows or none
    is_fully_labeled: bool


def survey_files(
    names: list[str], source: Source, layouts: list[FileLayout], label_layouts: list[FileLayout]
) -> dict[str, set[str]]:
    """Return a sample of the distinct values of each column in `names`, and check the ids."""
    id = source.id if source.id != source.group else None  # A group's id is meant to repeat.
    partitions = create_partitions((x for x in layouts if id or x.match_names(names)), source)
    label_partitions = create_partitions((x for x in label_layouts if x.match_names(names)), source)
    samples = [
        *map_tasks("survey", _sample_partition, partitions, names=names, id=id),
        *map_tasks("survey", _sample_partition, label_partitions, names=[source.label], id=None),
    ]
    if not samples:
        return {name: set() for name in names}
    sample = reduce_tree("merge-surveys", _merge_samples, samples)
    [(distinct, repeated_hash)] = compute_tasks([create_task("check-ids", _check_ids, sample)])
    if repeated_hash is not None:
        matches = map_tasks("find-id", _find_id, partitions, id_hash=repeated_hash)
        ids, counts = zip(*chain.from_iterable(compute_tasks(matches)), strict=True)
        raise InputError(
            t"The id {ids[0]!r} occurs {sum(counts):,} times in column {id!r}. Check whether rows "
            t"were copied or files overlap. If ids are meant to repeat, set "
            t"{Setting('data.group', id)}."
        )
    return distinct


def _sample_partition(partition: Partition, names: list[str], id: str | None) -> _Sample:
    id_names = [name for name in (id, partition.source.label) if id and name]
    sample_rows = partial(_sample_rows, names=names, id=id)
    return _merge_samples(partition.map_rows(sample_rows, dict.fromkeys([*names, *id_names])))


def _sample_rows(rows: RawRows, names: list[str], id: str | None) -> _Sample:
    distinct = {
        name: rows.create_parser(name).find_distinct(rows.columns[name], MAX_DISTINCT_VALUES)
        for name in names
    }
    if id is None:
        return _Sample(distinct, np.empty(0, np.uint64), True)
    labels = rows.parse_series(rows.source.label, _TEXT) if rows.source.label else None
    is_fully_labeled = labels is not None and not labels.fillna("-1").eq("-1").any()
    return _Sample(distinct, _hash_ids(rows).index.to_numpy(), is_fully_labeled)


def _hash_ids(rows: RawRows) -> pd.Series:
    """Return the non-missing ids, indexed by their hashes."""
    ids = rows.parse_ids(str(rows.source.id), _TEXT).dropna()
    return ids.set_axis(pd.util.hash_array(ids.to_numpy(object), categorize=False))


def _merge_samples(samples: list[_Sample]) -> _Sample:
    distinct: dict[str, set[str]] = {}
    for sample in samples:
        for name, values in sample.distinct.items():
            if len(distinct.setdefault(name, set())) < 10 * MAX_DISTINCT_VALUES:
                distinct[name] |= values
    hashes = np.concatenate([sample.id_hashes for sample in samples])
    hashes.sort()
    is_fully_labeled = all(sample.is_fully_labeled for sample in samples)
    return _Sample(distinct, hashes[:MAX_CHECKED_IDS].copy(), is_fully_labeled)


def _check_ids(sample: _Sample) -> tuple[dict[str, set[str]], int | None]:
    """Replace the hashes, which stay on the workers, with one that must not repeat and does."""
    hashes = sample.id_hashes
    repeated = hashes[1:][hashes[1:] == hashes[:-1]]
    max_count = MAX_REPEATED_FRACTION * len(hashes) if sample.is_fully_labeled else 0
    return sample.distinct, int(repeated[0]) if len(repeated) > max_count else None


def _find_id(partition: Partition, id_hash: int) -> list[tuple[str, int]]:
    """Return the id that has `id_hash` with its row count, if the partition has it."""
    ids = pd.concat(partition.map_rows(_hash_ids, [str(partition.source.id)]))
    return list(ids[ids.index == id_hash].value_counts().items())
