import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from dsemiboost.data.encoder import Encoder
from dsemiboost.data.features import Features
from dsemiboost.files import Source, read_table

ROW_COUNT = 60


def make_frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "color": rng.choice(["red", "green", None], ROW_COUNT),
            "day": pd.Timestamp("2024-01-13") + pd.to_timedelta(rng.integers(400, size=60), "D"),
            "mass": rng.normal(size=ROW_COUNT).round(3),
            "open": rng.random(ROW_COUNT) < 0.5,
        }
    )


def encode(frame):
    return Encoder.fit(frame).transform(frame)


def test_frame_of_strings_and_csv_file_encode_like_typed_frame(tmp_path):
    frame, path = make_frame(), tmp_path / "rows.csv"
    frame.to_csv(path, index=False, date_format="%d/%m/%Y", na_rep="?")
    strings = pd.read_csv(path, dtype=str, keep_default_na=False)
    np.testing.assert_array_equal(encode(strings), encode(frame))
    table = read_table(Source(path=path))
    np.testing.assert_array_equal(encode(table.features.compute()), encode(frame))


def test_parquet_file_encodes_like_its_frame(tmp_path):
    frame = make_frame().assign(
        vector=list(np.random.default_rng(0).random((ROW_COUNT, 3), np.float32)),
        price=[Decimal(n) / 4 for n in range(ROW_COUNT)],
        wait=pd.to_timedelta(np.arange(ROW_COUNT) % 7, "h"),
    )
    frame.to_parquet(tmp_path / "rows.parquet")
    table = read_table(Source(path=tmp_path))
    np.testing.assert_array_equal(encode(table.features.compute()), encode(frame))


def test_serialized_features_encode_identically():
    frame = make_frame().assign(vector=[[1.0, n] for n in range(ROW_COUNT)])
    features = Features(5, frame.columns.tolist(), None, Encoder.fit(frame))
    np.testing.assert_array_equal(Features.from_dict(features.to_dict())(frame), features(frame))


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
def test_format_1_encoder_keeps_its_output():
    others = [(1, "category", ["?", "7", "True"]), (2, "days", 1.0), (3, "vector", 2)]
    encoder = {"numbers": [0], "origins": np.array([10.0]), "others": others}
    features = Features.from_format_1(
        {"n_columns": 4, "names": [*"abcd"], "used": None, "encoder": encoder}
    )
    frame = pd.DataFrame(
        {
            "a": [10, 11, 13],
            "b": ["?", 7.0, True],
            "c": pd.to_timedelta([24, 36, None], "h"),
            "d": [[1, 2], None, [5, 6]],
        }
    )
    nan = np.nan
    expected = [[0, 1, 0, 0, 0, 1, 2], [1, 0, 1, 0, 0.5, nan, nan], [3, 0, 0, 1, nan, 5, 6]]
    np.testing.assert_array_equal(features(frame), expected)


def test_schema_modules_do_not_import_dask():
    code = (
        "import sys, pandas as pd; from dsemiboost.data import features, labels;"
        "frame = features.validate_table(pd.DataFrame({'a': ['x', 'y']}));"
        "features.Encoder.fit(frame).transform(frame); features.is_sparse(frame);"
        "labels.validate_column([1], 'y'); assert 'dask' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
