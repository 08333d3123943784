import dask
import pytest
from distributed import Client
from hypothesis import settings

from dsemiboost.boosting import plan
from dsemiboost.similarity import search
from tests.clusters import start_local_cluster
from tests.processes import start_fork_server

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def forked_workers():
    """Make every `LocalCluster` fork its workers, which saves their imports."""
    start_fork_server()
    with dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}):
        yield


@pytest.fixture(scope="session")
def two_workers():
    with start_local_cluster(2) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def client(two_workers):
    """A cluster of two worker processes, active for the duration of one test."""
    with two_workers.as_current(), dask.config.set(scheduler=two_workers):
        yield two_workers


@pytest.fixture
def small_blocks(monkeypatch):
    """Several blocks, and the approximate search, on a few hundred rows."""
    monkeypatch.setattr(plan, "SPARSE_BLOCK_ROWS", 100)
    monkeypatch.setattr(plan, "DENSE_BLOCK_ROWS", 100)
    monkeypatch.setattr(search, "EXACT_ROWS", 2_000)
