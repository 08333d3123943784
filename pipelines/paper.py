"""Repeat the paper's experiments, beside the default method. See docs/accuracy.md.

python pipelines/paper.py                  # data from OpenML
python pipelines/paper.py --data FOLDER    # or from .npz files
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from matplotlib.figure import Figure
from public_data import DataSet, list_available_sets, load_data_set
from sklearn.ensemble import AdaBoostClassifier
from sklearn.preprocessing import scale
from sklearn.svm import SVC

from dsemiboost import SemiBoostClassifier

# Accuracy as Quách and Phạm report it, for the SVM alone and for their method.
PUBLISHED = {
    "isolet": (89.58, 95.12),
    "mfeat_fourier": (98.78, 99.85),
    "optdigits": (90.31, 96.35),
    "segment": (99.92, 99.95),
    "housevotes": (91.16, 90.65),
    "iris": (59.75, 55.42),
    "soybean_small": (52.45, 52.02),
    "new_thyroid": (78.28, 72.29),
}
COMPARABLE = list(PUBLISHED)[:5]  # on the others, the paper's SVM is far below a plain one
ROUNDS = 10
PERCENTILES = range(10, 101, 10)
RINGNORM_ROUNDS = 20
PLOTTED_ROUNDS = (1, 2, 3, 12)


class Split(NamedTuple):
    X: np.ndarray
    truth: np.ndarray
    known: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray
    seed: int

    def fit_boosted(self, learner: Any, **parameters: Any) -> SemiBoostClassifier:
        model = SemiBoostClassifier(learner, random_state=self.seed, verbose=False, **parameters)
        return model.fit(self.X, np.where(self.known, self.truth, -1))

    def fit_labels_alone(self, learner: Any) -> Any:
        return learner.fit(self.X[self.known], self.truth[self.known])

    def compute_accuracy(self, model: Any) -> float:
        return 100 * model.score(self.X_test, self.y_test)


def make_split(data: DataSet, per_class: int, seed: int, max_rows: int | None = None) -> Split:
    """The two largest classes, standardized and cut into halves of equal make-up."""
    largest = np.argsort(-np.bincount(data.y), kind="stable")[:2]
    rows = np.random.default_rng(seed).permutation(np.flatnonzero(np.isin(data.y, largest)))
    rows = rows[:max_rows]
    X, y = scale(data.X[rows].astype(np.float64)), (data.y[rows] == largest[1]).astype(int)
    rank = pd.Series(y).groupby(y).cumcount().to_numpy()
    train = rank % 2 == 0
    return Split(X[train], y[train], rank[train] < 2 * per_class, X[~train], y[~train], seed)


def compare_methods(split: Split) -> dict[str, float]:
    svm = SVC(kernel="linear")
    adaboost = AdaBoostClassifier(svm, n_estimators=ROUNDS, random_state=split.seed)
    return {
        "SVM": split.compute_accuracy(split.fit_labels_alone(svm)),
        "AdaBoost SVM": split.compute_accuracy(split.fit_labels_alone(adaboost)),
        "paper": split.compute_accuracy(split.fit_boosted(svm, method="paper", n_rounds=ROUNDS)),
        "auto": split.compute_accuracy(split.fit_boosted(svm)),
        "all labels": split.compute_accuracy(svm.fit(split.X, split.truth)),
    }


def sweep_percentiles(split: Split) -> dict[int, float]:
    svm, paper = SVC(kernel="linear"), {"method": "paper", "n_rounds": ROUNDS}
    return {
        p: split.compute_accuracy(split.fit_boosted(svm, sigma_percentile=p, **paper))
        for p in PERCENTILES
    }


def average_splits(trial: Any, names: list[str], directory: Path | None, n: int) -> pd.DataFrame:
    rows = {}
    for name in names:
        splits = (make_split(load_data_set(name, directory), 5, seed) for seed in range(n))
        rows[name] = pd.DataFrame(Parallel(n_jobs=-1)(map(delayed(trial), splits))).mean()
    return pd.DataFrame(rows).T


def measure_ringnorm(split: Split) -> tuple[dict[str, float], list[float], SemiBoostClassifier]:
    """Final accuracies, the paper's method's accuracy by round, and its model."""
    model = split.fit_boosted(SVC(), method="paper", n_rounds=RINGNORM_ROUNDS)
    staged = [
        100 * np.mean(predicted == split.y_test) for predicted in model.staged_predict(split.X_test)
    ]
    staged += staged[-1:] * (RINGNORM_ROUNDS - len(staged))
    others = {"SVM": split.fit_labels_alone(SVC()), "auto": split.fit_boosted(SVC())}
    return {name: split.compute_accuracy(other) for name, other in others.items()}, staged, model


def plot_boundaries(axes: Any, split: Split, model: SemiBoostClassifier) -> None:
    """Ringnorm is symmetric about the line through its class means, so two coordinates suffice.

    The model is not quite symmetric: its boundary is averaged over directions around that line.
    """
    line = split.X[split.truth == 1].mean(axis=0) - split.X[split.truth == 0].mean(axis=0)
    line /= np.linalg.norm(line)
    across = split.X_test - np.outer(split.X_test @ line, line)
    radii = np.linalg.norm(across, axis=1)
    along, out = np.meshgrid(np.linspace(-4, 4, 40), np.linspace(0, 9, 40))
    directions = (across / radii[:, None])[:20, None, None]
    grid = along[..., None] * line + out[..., None] * directions
    stages = list(model.staged_predict(grid.reshape(-1, len(line))))
    for panel, number in zip(axes, PLOTTED_ROUNDS, strict=True):
        votes = stages[min(number, len(stages)) - 1].reshape(grid.shape[:-1]).mean(axis=0)
        panel.scatter(split.X_test @ line, radii, 6, split.y_test, cmap="coolwarm", alpha=0.7)
        panel.contour(along, out, votes, [0.5], colors="black")
        panel.set(title=f"Round {number}", xlabel="along the class means", xlim=(-4, 4))
    axes[0].set_ylabel("distance from that line")


def run_ringnorm(directory: Path | None, n_splits: int, plot: Path) -> None:
    splits = [
        make_split(load_data_set("ringnorm", directory), 10, seed, 1000) for seed in range(n_splits)
    ]
    finals, staged, models = zip(
        *Parallel(n_jobs=-1)(map(delayed(measure_ringnorm), splits)), strict=True
    )
    final = pd.DataFrame(finals).mean()
    curve = pd.Series(np.mean(staged, axis=0), range(1, RINGNORM_ROUNDS + 1))
    print_table("Ringnorm", final.to_frame().T)
    print_table('Ringnorm, method="paper" by round', curve.to_frame().T)

    figure = Figure(figsize=(14, 3.2), layout="constrained")
    first, *panels = figure.subplots(1, 1 + len(PLOTTED_ROUNDS))
    first.plot(curve, "k.-", label='method="paper"')
    first.axhline(final["auto"], color="tab:green", label='method="auto"')
    first.axhline(final["SVM"], color="gray", linestyle="--", label="SVM alone")
    first.set(title=f"Mean of {n_splits} splits", xlabel="round", ylabel="test accuracy, %")
    first.set_xticks([1, 5, 10, 15, 20])
    first.legend()
    plot_boundaries(panels, splits[0], models[0])
    plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(plot, dpi=90)
    print(f"\nWrote {plot}")


def print_table(title: str, table: pd.DataFrame) -> None:
    print(f"\n{title}\n{table.round(2).to_string()}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a directory of .npz files, in place of OpenML")
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--plot", type=Path, default=Path(__file__).parent / "output/ringnorm.png")
    args = parser.parse_args()

    names = list_available_sets(list(PUBLISHED), args.data)
    comparable = [name for name in names if name in COMPARABLE]
    published = pd.DataFrame(PUBLISHED, ["published SVM", "published method"]).T.loc[names]
    table = published.join(average_splits(compare_methods, names, args.data, args.splits))
    table.loc[f"mean of the first {len(comparable)}"] = table.loc[comparable].mean()
    print_table("Test accuracy with ten labels", table)
    print_table(
        "By percentile of σ", average_splits(sweep_percentiles, comparable, args.data, args.splits)
    )
    if list_available_sets(["ringnorm"], args.data):
        run_ringnorm(args.data, args.splits, args.plot)


if __name__ == "__main__":
    main()
