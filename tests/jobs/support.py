"""Tables, job files and in-process commands for the tests of jobs."""

import io
import json
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.datasets import make_moons
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeClassifier

from dsemiboost.cli import main

ROOT = Path(__file__).parents[2]
N_ROWS, N_LABELS, N_ROUNDS = 400, 20, 3
PAUSE_AT_ROUND = 3


class Result(NamedTuple):
    code: int
    out: str
    err: str


def run_cli(*arguments):
    """Run a command in this process."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        code = main([str(argument) for argument in arguments])
    return Result(code, out.getvalue(), err.getvalue())


def run_successfully(*arguments):
    result = run_cli(*arguments)
    assert result.code == 0, result.err + result.out
    return result


def make_moons_table(n_rows=N_ROWS, n_labels=N_LABELS, seed=0):
    """Two half moons, and the true class of each row."""
    X, y = make_moons(n_rows, noise=0.07, random_state=seed)
    truth = np.array(["upper", "lower"])[y]
    rows = pd.DataFrame(X.round(4), columns=["a", "b"])
    rows.insert(0, "key", [f"{row:05d}" for row in range(n_rows)])
    return rows.assign(kind=pd.Series(truth).where(np.arange(n_rows) < n_labels)), truth


def write_job(directory, pause=None):
    """A job file with its data. Its learner waits in one round for as long as `pause` exists."""
    make_moons_table()[0].to_csv(directory / "rows.csv", index=False)
    make_moons_table(200, 200, seed=1)[0].to_csv(directory / "validation.csv", index=False)
    learner = f'learner = "tests.jobs.support.PausingTree"\nparams.pause = "{pause}"'
    job = directory / "job.toml"
    job.write_text(f"""
        out = "out"
        data = {{ path = "rows.csv", label = "kind", id = "key" }}
        validation.path = "validation.csv"
        publish.report = false
        [model]
        n_rounds = {N_ROUNDS if pause else 1}
        {learner if pause else 'learner = "sklearn.tree.DecisionTreeClassifier"'}
    """)
    return job


class PausingTree(ClassifierMixin, BaseEstimator):
    """A tree that lets a test act at a known point: once two rounds are in the store."""

    def __init__(self, pause=None, random_state=None):
        self.pause = pause
        self.random_state = random_state

    def fit(self, X, y, sample_weight=None):
        pause = Path(self.pause)
        if len(list(pause.parent.glob("out/store/fits/*/rounds/*.zip"))) == PAUSE_AT_ROUND - 1:
            while pause.exists():
                pause.with_name("paused").touch()
                time.sleep(0.02)
        self.tree_ = DecisionTreeClassifier(random_state=self.random_state).fit(X, y, sample_weight)
        self.classes_ = self.tree_.classes_
        return self

    def predict(self, X):
        return self.tree_.predict(X)

    def predict_proba(self, X):
        return self.tree_.predict_proba(X)


def make_learner():
    return make_pipeline(FunctionTransformer(double_values), DecisionTreeClassifier())


def double_values(X):
    return 2 * X


def run_variant(job, number, *arguments):
    """Run the job with a tolerance near 1. Each `number` is a new run from the same checkpoints."""
    return run_cli("run", job, "--set", f"publish.tolerance={1 - number / 1000}", *arguments)


def read_index(out):
    return json.loads((out / "current.json").read_text())


def locate_current_run(out):
    return out / "runs" / read_index(out)["current"]


def read_summary(out, run=-1):
    return json.loads((out / "runs" / read_index(out)["runs"][run] / "summary.json").read_text())


def read_predictions(out):
    return pd.read_parquet(locate_current_run(out) / "predictions.parquet")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
