"""Public data sets for the accuracy scripts: from OpenML, or from a directory of .npz files.

Each file holds `X`, `y` and, if its columns share a scale as pixels do, `same_units=True`.
"""

from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.datasets import fetch_openml

OPENML_IDS = {
    "adult": 1590,
    "covertype": 1596,
    "housevotes": 56,
    "iris": 61,
    "isolet": 300,
    "letter": 6,
    "magic": 1120,
    "mfeat_fourier": 14,
    "mnist": 554,
    "new_thyroid": 40682,
    "optdigits": 28,
    "pendigits": 32,
    "ringnorm": 1496,
    "satimage": 182,
    "segment": 36,
    "shuttle": 40685,
    "spambase": 44,
    "usps": 41082,
    "waveform": 60,
}
SAME_UNITS = {"housevotes", "isolet", "mnist", "optdigits", "pendigits", "satimage", "usps"}


class DataSet(NamedTuple):
    X: np.ndarray
    y: np.ndarray  # classes from 0
    same_units: bool = False


def list_available_sets(
    names: list[str], directory: Path | None, suffixes: tuple[str, ...] = (".npz",)
) -> list[str]:
    """Return those of `names` that the source has, and report the others."""
    files = [] if directory is None else directory.iterdir()
    known = {file.stem for file in files if file.suffix in suffixes} if directory else OPENML_IDS
    if missing := [name for name in names if name not in known]:
        print(f"Not in {directory or 'the OpenML list'}, so left out: {', '.join(missing)}")
    return [name for name in names if name in known]


@lru_cache(maxsize=1)
def load_data_set(name: str, directory: Path | None) -> DataSet:
    if directory is not None:
        with np.load(directory / f"{name}.npz") as file:
            return DataSet(file["X"], file["y"].astype(int), bool(file.get("same_units", False)))
    X, y = fetch_openml(data_id=OPENML_IDS[name], as_frame=True, return_X_y=True)
    complete = X.notna().all(axis=1)
    codes = np.unique(y[complete].astype(str), return_inverse=True)[1]
    return DataSet(pd.get_dummies(X[complete]).to_numpy(np.float32), codes, name in SAME_UNITS)
