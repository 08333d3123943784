import pytest

from dsemiboost.storage import Location
from tests.s3 import bucket, s3  # noqa: F401


@pytest.fixture(params=["local", "memory", "s3"])
def root(request, tmp_path):
    """An empty directory on each kind of file system."""
    if request.param == "s3":
        return Location(f"s3://{request.getfixturevalue('bucket')}/root")
    return Location(tmp_path if request.param == "local" else f"memory://{tmp_path}")
