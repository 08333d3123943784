"""Time every feature through Python and the command line, for docs/performance.md.

    python pipelines/scaling.py [TABLE ...]

Each table but the first has ten times as much of one dimension. The commands run in this process,
so no time includes the imports.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.datasets import make_classification

import dsemiboost
from dsemiboost import cli


class Shape(NamedTuple):
    n_rows: int = 10_000
    n_columns: int = 20
    n_classes: int = 4
    n_labels: int = 400
    n_files: int = 10


SHAPES = {
    "usual": Shape(),
    "rows": Shape(n_rows=100_000),
    "columns": Shape(n_columns=200),
    "classes": Shape(n_classes=40),
    "labels": Shape(n_labels=4_000),
    "files": Shape(n_files=100),
}
EXPLAINED_FRACTION = 0.01  # of the rows


def make_table(shape: Shape) -> tuple[pd.DataFrame, pd.Series]:
    """Make numbers, a category and a date, with labels on the first rows."""
    values, classes = make_classification(
        shape.n_rows, shape.n_columns, n_informative=10, n_classes=shape.n_classes, random_state=0
    )
    X = pd.DataFrame(values.astype(np.float32)).add_prefix("x")
    X["x0"] = "level " + X["x0"].round().astype(str)
    X["x1"] = pd.Timestamp("2026-01-01") + pd.to_timedelta(X["x1"].round(2) * 30, unit="D")
    return X, pd.Series(classes, dtype="Int64", name="y").where(X.index < shape.n_labels)


def measure_seconds(function: Callable[[], Any]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def time_python(X: pd.DataFrame, y: pd.Series) -> dict[str, float]:
    model = dsemiboost.SemiBoostClassifier(random_state=0, verbose=False)
    explained = X.head(int(EXPLAINED_FRACTION * len(X)))
    calls = {
        "first suggestions": partial(dsemiboost.suggest_initial_labels, X),
        "fit": partial(model.fit, X, y),
        "predict": partial(model.predict_proba, X),
        "novelty": partial(model.score_novelty, X),
        "explain": partial(model.explain_predictions, explained),
        "later suggestions": partial(dsemiboost.suggest_labels, model, X, y),
        "audit": partial(dsemiboost.find_label_errors, model, X, y),
        "estimate": partial(dsemiboost.estimate_gain, model, X, y),
        "report": partial(dsemiboost.report, model, X, y),
    }
    return {name: measure_seconds(call) for name, call in calls.items()}


def run_command(*arguments: Any) -> None:
    with redirect_stdout(StringIO()):
        if code := cli.main([*map(str, arguments), "--quiet"]):
            raise RuntimeError(f"dsemiboost {arguments[0]} exited with {code}")


def time_commands(X: pd.DataFrame, y: pd.Series, n_files: int, directory: Path) -> dict[str, float]:
    data, out, explained = directory / "data", directory / "out", directory / "explained.parquet"
    data.mkdir()
    for index, part in X.join(y).groupby(X.index * n_files // len(X)):
        part.to_parquet(data / f"{index:04}.parquet", index=False)
    X.head(int(EXPLAINED_FRACTION * len(X))).to_parquet(explained)
    commands: dict[str, list[Any]] = {
        "check": ["check", data, "--label", "y"],
        "fit": ["fit", data, "--label", "y", "--out", out, "--no-report"],
    }
    writing_commands = {
        "first suggestions": ["suggest", data, "--ignore", "y"],
        "predict": ["predict", out, data],
        "novelty": ["predict", out, data, "--novelty"],
        "explain": ["predict", out, explained, "--explain"],
        "later suggestions": ["suggest", out, data],
        "audit": ["audit", out, data],
    }
    for name, arguments in writing_commands.items():
        commands[name] = [*arguments, "--out", directory / f"{name}.csv"]
    return {name: measure_seconds(partial(run_command, *line)) for name, line in commands.items()}


def time_shape(shape: Shape) -> pd.Series:
    X, y = make_table(shape)
    with tempfile.TemporaryDirectory() as directory:
        seconds = {
            "Python": time_python(X, y),
            "command": time_commands(X, y, shape.n_files, Path(directory)),
        }
    return pd.concat({interface: pd.Series(by_name) for interface, by_name in seconds.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", choices=SHAPES, help="default: all")
    names = parser.parse_args().tables or SHAPES
    time_shape(Shape(n_rows=500, n_labels=50))  # completes the lazy imports
    print(pd.DataFrame({name: time_shape(SHAPES[name]) for name in names}).round(2).to_string())


if __name__ == "__main__":
    main()
