from typing import NamedTuple
from unittest.mock import patch

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsemiboost.execution import exchange
from dsemiboost.execution.exchange import RowGather, shuffle_records
from dsemiboost.execution.session import Session
from dsemiboost.execution.tasks import map_tasks


class Records(NamedTuple):
    ids: np.ndarray


@pytest.mark.parametrize(
    ("n_sources", "n_targets"), [(1, 1), (5, 5), (13, 13), (3, 30), (160, 150)]
)
def test_shuffle_delivers_records_in_source_order(n_sources, n_targets):
    targets = np.random.default_rng(0).integers(n_targets, size=(n_sources, 9))
    ids = np.arange(targets.size).reshape(targets.shape)
    sources = map_tasks("source", lambda to, ids: (to, Records(ids)), targets, ids)
    actual = Session().compute(shuffle_records(sources, n_targets))
    expected = [ids[targets == target].tolist() for target in range(n_targets)]
    assert [records.ids.tolist() for records in actual] == expected


@given(st.integers(0, 2**31), st.lists(st.integers(1, 9), min_size=1, max_size=30))
def test_row_gather_equals_fancy_indexing(seed, chunks):
    rng = np.random.default_rng(seed)
    V, indices = rng.random((sum(chunks), 2)), rng.integers(sum(chunks), size=20)
    with patch.object(exchange, "MAX_FAN_IN", 3):
        gather = RowGather(Session(), da.from_array(indices, 3), chunks)
    actual = gather(da.from_array(V, (tuple(chunks), 2)))
    np.testing.assert_array_equal(actual.compute(scheduler="sync"), V[indices])
