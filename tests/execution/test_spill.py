import pickle
import time
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client
from scipy import sparse

from dsemiboost.errors import ClusterError
from dsemiboost.execution.session import Session
from dsemiboost.execution.spill import BlockFile, CachedBlock
from dsemiboost.execution.tasks import create_task, get_blocks, map_tasks
from tests.clusters import list_remaining_keys, start_local_cluster
from tests.problems import assert_same_model, make_classifier, make_problem

pytestmark = pytest.mark.usefixtures("small_blocks")
X, y, _ = make_problem()
FRAME = pd.DataFrame(X).add_prefix("x").assign(side=np.where(X[:, 0] > 0, "right", None))
SPILL_EVERYTHING = {"distributed.worker.memory.target": 1e-9}


@pytest.fixture(scope="module")
def spilling_workers():
    with dask.config.set(SPILL_EVERYTHING):
        cluster = start_local_cluster(2, memory_limit="4GB")
    with cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def client(spilling_workers):
    with spilling_workers.as_current(), dask.config.set(scheduler=spilling_workers):
        yield spilling_workers


def list_block_files(client):
    directories = client.run(lambda dask_worker: dask_worker.local_directory).values()
    return {file for directory in directories for file in Path(directory).glob("semiboost-*")}


def cache_rows(client):
    session = Session(client)
    [array] = session.cache_blocks(da.from_array(X, (len(X) // 2, -1)), phase="Loading")
    return session, array


def test_block_is_written_once_and_deleted_on_release(client):
    earlier_files = list_block_files(client)
    session, array = cache_rows(client)
    files = {file: file.stat().st_mtime_ns for file in list_block_files(client) - earlier_files}
    assert len(files) == 2
    for _ in range(2):
        np.testing.assert_array_equal(
            np.vstack(session.compute(map_tasks("copy", np.copy, array))), X
        )
    assert files == {file: file.stat().st_mtime_ns for file in files}

    del array
    assert list_remaining_keys(client) == []
    deadline = time.monotonic() + 60
    while list_block_files(client) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not list_block_files(client)


def test_blocks_are_spread_over_workers_and_sent_by_value(client):
    session, array = cache_rows(client)
    assert len({file.parent for file in list_block_files(client)}) == 2
    [joined] = session.compute([create_task("join", np.vstack, get_blocks(array))])
    np.testing.assert_array_equal(joined, X)


@pytest.mark.parametrize("rows", [sparse.csr_array(X), FRAME], ids=["sparse", "frame"])
def test_spilling_gives_same_model(client, rows):
    parameters = {"n_rounds": 1} | ({"similarity_columns": ["x0", "x1"]} if rows is FRAME else {})
    model = make_classifier(**parameters).fit(rows, y)
    with dask.config.set(scheduler="sync"):
        assert_same_model(model, make_classifier(**parameters).fit(rows, y), rows)


def test_block_file_is_mapped_once_and_never_modified(tmp_path):
    wide = pd.DataFrame(np.ones((100, 600))).astype("Int8")
    large = np.asfortranarray(np.arange(1e4).reshape(-1, 4))
    file, process = BlockFile(tmp_path, (wide, large)), psutil.Process()
    before = process.num_fds()
    block = file.read_value()
    assert process.num_fds() <= before + 1
    pd.testing.assert_frame_equal(block[0], wide)
    assert block[1].flags.aligned
    block[1][:] = 0
    np.testing.assert_array_equal(file.read_value()[1], large)


def test_pickled_block_does_not_refer_to_its_file(tmp_path):
    pickled = pickle.dumps(CachedBlock("key", BlockFile(tmp_path, X)))
    assert not list(tmp_path.iterdir())
    np.testing.assert_array_equal(pickle.loads(pickled).get_value(), X)


def test_deleted_block_file_is_named(tmp_path):
    file = BlockFile(tmp_path, X)
    file.path.unlink()
    with pytest.raises(ClusterError, match=f"{file.path.name}.*local_directory"):
        file.read_value()
