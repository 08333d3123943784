"""Compare the defaults on raw tables with the best model on the labels alone, for docs/accuracy.md.

    pip install ".[benchmark]"
    python pipelines/whole_tables.py --data DIRECTORY [--sets NAME ...]

A set is NAME.parquet, with its classes in the column `label`, or as in public_data.py.
"""

import argparse
import warnings
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from accuracy import print_table
from joblib import Parallel, delayed
from lightgbm import LGBMClassifier
from public_data import list_available_sets, load_data_set
from sklearn.compose import make_column_transformer
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
lazy from skrub import TableVectorizer

from dsemiboost import SemiBoostClassifier
from dsemiboost.rows import Rows, take_rows

SETS = [
    *("mnist", "usps", "letter", "stackoverflow", "banking77"),
    *("flights", "adult", "covertype", "shuttle"),
]
MAX_TEST_ROWS = 10_000
MANY_LABELS = 2_000


def load_table(name: str, directory: Path | None) -> tuple[Rows, np.ndarray]:
    if directory and (file := directory / f"{name}.parquet").exists():
        X = pd.read_parquet(file)
        codes, _ = pd.factorize(X.pop("label"), sort=True)
        return X, codes
    data = load_data_set(name, directory)
    X = data.X.astype(np.float32)
    return X / X.std() if data.same_units else X, data.y


def make_peers(X: Rows) -> dict[str, Any]:
    """Return the models that a user would try on the labels alone."""
    linear = LogisticRegression(max_iter=300)
    peers = {
        "linear": linear,
        "scaled linear": make_pipeline(StandardScaler(), linear),
        "forest": ExtraTreesClassifier(200, random_state=0),
        "LightGBM": LGBMClassifier(min_child_samples=5, n_jobs=1, verbose=-1),
    }
    if not isinstance(X, pd.DataFrame):
        return peers
    for name, peer in peers.items():
        peers[name] = make_pipeline(TableVectorizer(), SimpleImputer(), peer)
    if X.shape[1] == 1:  # free text
        analyzers = {"word": (1, 1), "char_wb": (3, 5)}
        vectorizers = [
            (TfidfVectorizer(analyzer=name, ngram_range=lengths, sublinear_tf=True), X.columns[0])
            for name, lengths in analyzers.items()
        ]
        terms = make_column_transformer(*vectorizers)
        peers["TF-IDF"] = make_pipeline(terms, LogisticRegression(C=30))
    return peers


def measure_split(name: str, labels: str, seed: int, directory: Path | None) -> dict[str, Any]:
    """Return the test accuracy of dsemiboost and of each peer on one split."""
    warnings.simplefilter("ignore")
    X, y = load_table(name, directory)
    shuffled = np.random.default_rng(seed).permutation(len(y))
    n_test = min(len(y) // 5, MAX_TEST_ROWS)
    test, training = shuffled[:n_test], shuffled[n_test:]
    # One row of each class goes first, so that every class has a label.
    classes, required = np.unique(y[training], return_index=True)
    training = np.concatenate([training[required], np.delete(training, required)])
    n_labels = MANY_LABELS if labels == "many" else max(5 * len(classes), 50)

    def compute_accuracy(model: Any, rows: np.ndarray) -> float:
        model.fit(take_rows(X, rows), np.where(np.arange(len(rows)) < n_labels, y[rows], -1))
        return 100 * float(np.mean(model.predict(take_rows(X, test)) == y[test]))

    peers = make_peers(X).items()
    scores = {name: compute_accuracy(peer, training[:n_labels]) for name, peer in peers}
    model = SemiBoostClassifier(random_state=seed, verbose=False)
    return {"set": name, "labels": labels, "dsemiboost": compute_accuracy(model, training)} | scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a directory of sets, in place of OpenML")
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--seeds", type=int, default=3, help="splits of each set")
    args = parser.parse_args()
    sets = list_available_sets(args.sets, args.data, suffixes=(".npz", ".parquet"))
    cases = product(sets, ["few", "many"], range(args.seeds))
    splits = Parallel(n_jobs=-1)(delayed(measure_split)(*case, args.data) for case in cases)
    peers = pd.DataFrame(splits).groupby(["labels", "set"], sort=False).mean()
    ours, best = peers.pop("dsemiboost"), peers.max(axis=1)
    table = pd.DataFrame({"peer": best, "dsemiboost": ours, "lead": ours - best})
    for labels, part in table.assign(name=peers.idxmax(axis=1)).groupby("labels"):
        print_table(f"With {labels} labels, a mean lead of {part['lead'].mean():+.2f}", part)


if __name__ == "__main__":
    main()
