import pytest

from dsemiboost.files import Source, partitions, read_table
from tests.s3 import bucket, s3  # noqa: F401


@pytest.fixture
def small_partitions(monkeypatch):
    """Split files every few rows, as large ones are split every few million."""
    monkeypatch.setattr(partitions, "PARTITION_BYTES", 200)
    monkeypatch.setattr(partitions, "SEQUENTIAL_PARTITION_BYTES", 400)


@pytest.fixture
def read_frame():
    """Compute a table as one frame, with the labels in column `y` and the ids in `key`."""

    def read_frame(path, schema=None, **options):
        table = read_table(Source(path=path, **options), schema)
        frame = table.features.compute().reset_index(drop=True)
        assert frame.dtypes.map(str).equals(table.features.dtypes.map(str))
        for name, series in (("y", table.labels), ("key", table.ids)):
            if series is not None:
                frame[name] = series.compute().reset_index(drop=True)
        return frame

    return read_frame


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="rows.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file
