"""Measure what unlabeled rows add under the default settings, for docs/accuracy.md.

    python pipelines/accuracy.py                           # every experiment, on data from OpenML
    python pipelines/accuracy.py gains --data DIRECTORY    # one experiment, on .npz files

Poisson learning joins the peers if graphlearning is installed (the `benchmark` extra).
"""

import argparse
import warnings
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from public_data import DataSet, list_available_sets, load_data_set
from sklearn import datasets
from sklearn.decomposition import PCA
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.semi_supervised import LabelSpreading, SelfTrainingClassifier
lazy from graphlearning import ssl, weightmatrix

from dsemiboost import SemiBoostClassifier

MAX_ROWS = 6_000
PUBLIC_SETS = [
    *("mnist", "usps", "optdigits", "pendigits", "letter", "satimage", "segment", "mfeat_fourier"),
    *("isolet", "news_embeddings", "dry_bean", "waveform", "spambase", "magic", "ringnorm"),
    *("adult", "covertype"),
]
LEARNERS = ["linear", "forest"]
EXPERIMENTS = ["gains", "peers", "other-data", "wrong-labels", "one-label"]

type Scores = dict[str, float]


def make_misleading_clusters() -> DataSet:
    """Make six clear clusters, each of which holds both classes in equal parts."""
    clusters, _ = datasets.make_blobs(3000, 5, centers=6, random_state=0)
    signal = np.random.default_rng(0).normal(size=3000)
    return DataSet(np.column_stack([signal, clusters]), (signal > 0).astype(int))


def make_noise() -> DataSet:
    rng = np.random.default_rng(0)
    return DataSet(rng.normal(size=(3000, 20)), (rng.random(3000) < 0.3).astype(int))


BUILT_IN_SETS: dict[str, Callable[[], DataSet]] = {
    "digits": lambda: DataSet(*datasets.load_digits(return_X_y=True), same_units=True),
    "wine": lambda: DataSet(*datasets.load_wine(return_X_y=True)),
    "breast cancer": lambda: DataSet(*datasets.load_breast_cancer(return_X_y=True)),
    "moons": lambda: DataSet(*datasets.make_moons(3000, noise=0.1, random_state=0)),
    "two clusters a class": lambda: DataSet(
        *datasets.make_classification(3000, 30, n_informative=10, n_classes=5, random_state=0)
    ),
    "misleading clusters": make_misleading_clusters,
    "pure noise": make_noise,
    "blobs at 95:5": lambda: DataSet(
        *datasets.make_blobs([2850, 150], centers=[[0, 0], [8, 0]], random_state=0)
    ),
}


class Case(NamedTuple):
    data: str
    learner: str
    per_class: int  # the mean number of labels for each class
    seed: int
    wrong_fraction: float = 0.0  # of the labels


class Split:
    """A case's training and test rows. `y` is -1 where the label is hidden."""

    def __init__(self, case: Case, directory: Path | None) -> None:
        make_data = BUILT_IN_SETS.get(case.data)
        data = make_data() if make_data else load_data_set(case.data, directory)
        self.case, self.same_units = case, data.same_units
        rng = np.random.default_rng(case.seed)
        rows = rng.permutation(len(data.y))[:MAX_ROWS]
        X, n_training = data.X[rows].astype(np.float32), len(rows) * 3 // 4
        self.X, self.X_test = np.split(X / X.std() if data.same_units else X, [n_training])
        truth, self.y_test = np.split(data.y[rows], [n_training])

        classes, required = np.unique(truth, return_index=True)
        n_optional = min(len(classes) * (case.per_class - 1), n_training // 2)
        optional = np.delete(np.arange(n_training), required)[:n_optional]
        self.is_labeled = np.isin(np.arange(n_training), np.r_[required, optional])
        self.y = np.where(self.is_labeled, truth, -1)
        for row in optional[: round(case.wrong_fraction * self.is_labeled.sum())]:
            self.y[row] = rng.choice(classes[classes != truth[row]])

    def make_learner(self) -> Any:
        if self.case.learner == "forest":
            return ExtraTreesClassifier(30, random_state=0)
        linear = LogisticRegression()
        return linear if self.same_units else make_pipeline(StandardScaler(), linear)

    def fit_labels_alone(self) -> Any:
        return self.make_learner().fit(self.X[self.is_labeled], self.y[self.is_labeled])

    def fit_boosted(self, **parameters: Any) -> SemiBoostClassifier:
        model = SemiBoostClassifier(self.make_learner(), random_state=self.case.seed, verbose=False)
        return model.set_params(**parameters).fit(self.X, self.y)

    def compute_accuracy(self, model: Any) -> float:
        return 100 * float(np.mean(model.predict(self.X_test) == self.y_test))


def measure_gain(split: Split, **parameters: Any) -> Scores:
    alone = split.compute_accuracy(split.fit_labels_alone())
    return {"alone": alone, "gain": split.compute_accuracy(split.fit_boosted(**parameters)) - alone}


def measure_peers(split: Split) -> Scores:
    """Measure each peer's gain. The graph methods label every row for the learner."""
    points = split.X if split.same_units else StandardScaler().fit_transform(split.X)
    points = PCA(50, random_state=0).fit_transform(points) if points.shape[1] > 128 else points
    spreading = LabelSpreading("knn", n_neighbors=10, alpha=0.95, max_iter=100)
    inferred = {"label spreading": spreading.fit(points, split.y).transduction_}
    if find_spec("graphlearning"):
        distinct = points + np.random.default_rng(0).normal(0, 1e-4, points.shape)
        poisson = ssl.poisson(weightmatrix.knn(distinct, 10), solver="gradient_descent")
        labeled = np.flatnonzero(split.is_labeled)
        inferred["Poisson"] = poisson.fit_predict(labeled, split.y[labeled])
    models = {"self-training": SelfTrainingClassifier(split.make_learner()).fit(split.X, split.y)}
    for name, labels in inferred.items():
        y = np.where(split.is_labeled, split.y, labels)
        models[name] = split.make_learner().fit(split.X, y)
    alone = split.compute_accuracy(split.fit_labels_alone())
    return {name: split.compute_accuracy(model) - alone for name, model in models.items()}


def run_cases(
    measure: Callable[[Split], Scores], cases: Iterable[tuple[Any, ...]], directory: Path | None
) -> pd.DataFrame:
    """Return the scores of every case, averaged over the seeds."""

    def run_case(case: Case) -> dict[str, Any]:
        warnings.simplefilter("ignore")
        return case._asdict() | measure(Split(case, directory))

    results = pd.DataFrame(Parallel(n_jobs=-1)(delayed(run_case)(Case(*case)) for case in cases))
    scores = results.drop(columns=["seed", "wrong_fraction"])
    return scores.groupby(["data", "learner", "per_class"], sort=False).mean()


def print_table(title: str, table: pd.DataFrame) -> None:
    print(f"\n{title}\n{table.round(2).to_string()}", flush=True)


def run_experiment(name: str, directory: Path | None, seeds: range) -> None:
    sets = list_available_sets(PUBLIC_SETS, directory)
    if name == "other-data":
        names = ["iris", "new_thyroid", "housevotes", "mammography", "shuttle"]
        sets = [*list_available_sets(names, directory), *BUILT_IN_SETS]
    label_counts = {"wrong-labels": [10], "one-label": [1]}.get(name, [5, 25])
    cases = product(sets, LEARNERS, label_counts, seeds, [0.1 if name == "wrong-labels" else 0])
    results = run_cases(measure_peers if name == "peers" else measure_gain, cases, directory)
    print_table(f"{name}, by set", results.unstack(["learner", "per_class"], sort=False))
    print_table(f"{name}, by learner", results.groupby(["learner", "per_class"], sort=False).mean())
    print_table(f"{name}, in all", results.agg(["mean", "min"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("experiments", nargs="*", choices=EXPERIMENTS, help="default: all")
    parser.add_argument("--data", type=Path, help="a directory of .npz files, in place of OpenML")
    parser.add_argument("--seeds", type=int, default=5, help="splits of each set")
    args = parser.parse_args()
    for name in args.experiments or EXPERIMENTS:
        run_experiment(name, args.data, range(args.seeds))


if __name__ == "__main__":
    main()
