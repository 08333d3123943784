"""The benchmark's data."""

from pathlib import Path

import numpy as np
import pandas as pd
import zarr
from scipy import sparse
from sklearn.datasets import fetch_openml

LATENT = 6


def make_curved(
    n_rows: int, n_features: int = 32, n_classes: int = 10, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Shuffled rows of overlapping Gaussian classes in six dimensions, bent into `n_features`."""
    shape, rows = np.random.default_rng(0), np.random.default_rng([1, seed])
    centers = shape.normal(0, 2.2, (n_classes, LATENT))
    stretches = shape.normal(0, 0.4, (n_classes, LATENT, LATENT))
    waves, phases = (
        shape.normal(0, 0.35, (LATENT, n_features)),
        shape.uniform(0, 2 * np.pi, n_features),
    )
    truth = rows.integers(n_classes, size=n_rows)
    latent = centers[truth] + np.einsum(
        "ij,ijk->ik", rows.normal(size=(n_rows, LATENT)), stretches[truth]
    )
    X = np.sin(latent @ waves + phases, dtype=np.float32)
    X += 0.05 * rows.standard_normal(X.shape, np.float32)
    return X, truth


def keep_labels(truth: np.ndarray, n_labels: int) -> np.ndarray:
    """Labels for an equal number of random rows of each class, and -1 for the rest."""
    classes, rng, y = np.unique(truth), np.random.default_rng(0), np.full(len(truth), -1)
    for label in classes:
        y[rng.choice(np.flatnonzero(truth == label), n_labels // len(classes), False)] = label
    return y


def write_curved_zarr(n_rows: int, directory: Path) -> None:
    """X and y with 100 labels as zarr arrays, written chunk by chunk."""
    chunk = 100_000
    X = zarr.create_array(directory / "X", shape=(n_rows, 32), chunks=(chunk, 32), dtype="f4")
    y = zarr.create_array(
        directory / "y", shape=(n_rows,), chunks=(chunk,), dtype="i1", fill_value=-1
    )
    for start in range(0, n_rows, chunk):
        X[start : start + chunk], truth = make_curved(chunk, seed=start)
        if start == 0:
            y[:chunk] = keep_labels(truth, 100)


def write_curved_directory(n_rows: int, directory: Path) -> Path:
    """Parquet files of a million rows each. The first has all 100 labels."""
    directory.mkdir()
    for start in range(0, n_rows, 1_000_000):
        write_curved_file(1_000_000, directory / f"{start:010}.parquet", seed=start)
    return directory


def write_curved_file(n_rows: int, file: Path, seed: int = 0) -> Path:
    """One file, with 100 labels if `seed` is 0 and none otherwise."""
    X, truth = make_curved(n_rows, seed=seed)
    y = pd.Series(keep_labels(truth, 0 if seed else 100), dtype="Int64")
    frame = pd.DataFrame(X).add_prefix("x").assign(y=y.mask(y < 0))
    (frame.to_csv if file.suffix == ".csv" else frame.to_parquet)(file, index=False)
    return file


def split_file(file: Path, n_files: int) -> Path:
    """Write the rows of a Parquet file to a directory of smaller ones, and return that."""
    frame, directory = pd.read_parquet(file), file.with_suffix("")
    directory.mkdir()
    for index, part in frame.groupby(frame.index * n_files // len(frame)):
        part.to_parquet(directory / f"{index:05}.parquet", index=False)
    return directory


def make_text_columns(n_rows: int) -> tuple[pd.DataFrame, np.ndarray]:
    """text columns"""
    X, truth = make_curved(n_rows)
    frame = pd.DataFrame(X).add_prefix("x")
    for name in frame.columns[:8]:
        frame[name] = "level " + (frame[name] * 5).round().astype(str)
    return frame.assign(note="row " + frame.index.astype(str)), truth


def make_documents(n_rows: int) -> tuple[sparse.csr_array, np.ndarray]:
    """sparse, 100,000 columns"""
    X, truth = make_curved(n_rows)
    topical = np.arange(32) * 20 + np.rint(3 * X + 10).astype(int)
    words = np.c_[topical, np.random.default_rng(0).integers(100_000, size=(n_rows, 16))]
    starts = np.arange(n_rows + 1, dtype=np.int32) * words.shape[1]
    counts = np.ones(words.size, np.float32), words.ravel().astype(np.int32), starts
    return sparse.csr_array(counts, (n_rows, 100_000)), truth


def make_duplicates(n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """three quarters duplicates"""
    X, truth = make_curved(n_rows)
    rng = np.random.default_rng(0)
    rows = np.where(rng.random(n_rows) < 0.75, rng.integers(50, size=n_rows), np.arange(n_rows))
    return X[rows], truth[rows]


def make_sorted_by_class(n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """rows sorted by class"""
    X, truth = make_curved(n_rows)
    order = np.argsort(truth, kind="stable")
    return X[order], truth[order]


def load_mnist(directory: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """MNIST (LeCun, Cortes and Burges) scaled to [0, 1], from OpenML or from mnist.npz."""
    if directory:
        with np.load(directory / "mnist.npz") as data:
            X, truth = data["X"], data["y"]
    else:
        X, truth = fetch_openml("mnist_784", version=1, return_X_y=True, as_frame=False)
    return X.astype(np.float32) / 255, truth.astype(int)
