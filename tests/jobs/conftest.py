import shutil

import pytest
from distributed import Client

from tests.jobs.support import locate_current_run, read_predictions, run_successfully, write_job
from tests.processes import Cluster
from tests.s3 import bucket, s3  # noqa: F401


@pytest.fixture
def job(tmp_path):
    return write_job(tmp_path)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def first_output(tmp_path_factory):
    directory = tmp_path_factory.mktemp("first")
    run_successfully("run", write_job(directory))
    return directory / "out"


@pytest.fixture
def first_run(first_output, out):
    """Fill `out` as one run of `job` does, and return that run's directory."""
    shutil.copytree(first_output, out)
    return locate_current_run(out)


@pytest.fixture
def pause(tmp_path):
    file = tmp_path / "pause"
    file.touch()
    yield file
    file.unlink(missing_ok=True)


@pytest.fixture
def pausing_job(tmp_path, pause):
    return write_job(tmp_path, pause)


@pytest.fixture(scope="session")
def expected_predictions(tmp_path_factory):
    """The predictions of the pausing job, run in this process with no fault injected."""
    directory = tmp_path_factory.mktemp("expected")
    run_successfully("run", write_job(directory, directory / "pause"))
    return read_predictions(directory / "out")


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """One single-threaded worker, for tests that do not kill or restart it."""
    with Cluster(tmp_path_factory.mktemp("cluster")) as started:
        started.add_worker()
        # Until the worker has registered, commands warn that the cluster has none.
        with Client(started.address, set_as_default=False) as client:
            client.wait_for_workers(1)
        yield started
