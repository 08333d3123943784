"""What is timed. Each function runs in a fresh process and returns its figures.

Imports are inside the functions, so that no contender's memory includes another's libraries.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from measuring import TrafficCounter, measure_seconds, start_cluster
from sklearn.linear_model import LogisticRegression
from workloads import keep_labels, make_curved

Figures = dict[str, Any]
Workload = Callable[[], tuple[Any, np.ndarray]]
SCORED_ROWS = 100_000
LINEAR_LEARNER = "--learner", "sklearn.linear_model.LogisticRegression"


def _score_fit(
    work: Callable[[Any, np.ndarray], Any], data: Workload, n_labels: int = 100
) -> Figures:
    """The time from raw features to a fitted model, and its accuracy on unlabeled rows."""
    X, truth = data()
    y = keep_labels(truth, n_labels)
    seconds, model = measure_seconds(lambda: work(X, y))
    rows = np.flatnonzero(y < 0)[:: 1 + len(y) // SCORED_ROWS]
    sample = X.iloc[rows] if hasattr(X, "iloc") else X[rows]
    return {"seconds": seconds, "accuracy": 100 * model.score(sample, truth[rows])}


def _make_model(**parameters: Any) -> Any:
    from dsemiboost import SemiBoostClassifier

    return SemiBoostClassifier(
        **{"estimator": LogisticRegression(), "random_state": 0, "verbose": False} | parameters
    )


def fit_dsemiboost(
    data: Workload, workers: int, n_labels: int = 100, limit: str = "auto", **parameters: Any
) -> Figures:
    with start_cluster(workers, limit):
        return _score_fit(_make_model(**parameters).fit, data, n_labels)


def fit_labels_only(data: Workload, n_labels: int = 100) -> Figures:
    return _score_fit(lambda X, y: LogisticRegression().fit(X[y >= 0], y[y >= 0]), data, n_labels)


def fit_poisson(data: Workload) -> Figures:
    import graphlearning as gl

    def fit(X: np.ndarray, y: np.ndarray) -> Any:
        labeled = np.flatnonzero(y >= 0)
        labels = gl.ssl.poisson(gl.weightmatrix.knn(X, 10)).fit_predict(labeled, y[labeled])
        return LogisticRegression().fit(X, labels)

    return _score_fit(fit, data)


def build_poisson_graph(data: Workload) -> Figures:
    import graphlearning as gl

    X, _ = data()
    return {"seconds": measure_seconds(lambda: gl.weightmatrix.knn(X, 10))[0]}


def fit_label_spreading(data: Workload) -> Figures:
    from sklearn.semi_supervised import LabelSpreading

    def fit(X: np.ndarray, y: np.ndarray) -> Any:
        return LogisticRegression().fit(X, LabelSpreading("knn").fit(X, y).transduction_)

    return _score_fit(fit, data)


def fit_from_zarr(directory: Path) -> Figures:
    import zarr

    X, y = zarr.open_array(directory / "X"), zarr.open_array(directory / "y")
    test, truth = make_curved(SCORED_ROWS, seed=1)
    with start_cluster(2, "1.5GB") as client:
        before, traffic = set(client.nthreads()), TrafficCounter(client)
        seconds, model = measure_seconds(lambda: _make_model().fit(X, y, progress=traffic))
        restarts = len(before - set(client.nthreads()))
    figures = {"seconds": seconds, "accuracy": 100 * model.score(test, truth), "restarts": restarts}
    return figures | traffic.get_round_means() | model.diagnostics_["seconds"]


def fit_from_parquet(directory: Path) -> Figures:
    """A whole `dsemiboost fit` on two workers, from its start to its predictions."""
    import dsemiboost

    out = directory.with_name(f"{directory.name}-out")
    options = "--label", "y", "--out", out, "--no-report", "--workers", 2, *LINEAR_LEARNER
    limit = "--set", "cluster.options.memory_limit=5GB"
    figures = run_command("-m", "dsemiboost", "fit", directory, *options, *limit)
    test, truth = make_curved(SCORED_ROWS, seed=1)
    accuracy = dsemiboost.load(out).score(pd.DataFrame(test).add_prefix("x"), truth)
    return figures | {"accuracy": 100 * accuracy}


def fit_and_predict_file(file: Path) -> Figures:
    """What `dsemiboost fit --no-report` does, through Python, with the default learner."""
    X = pd.read_parquet(file)
    y = X.pop("y")
    seconds, _ = measure_seconds(lambda: _make_model(estimator=None).fit(X, y).predict_proba(X))
    return {"seconds": seconds}


def measure_appended_rows(store: Path, n_rows: int, n_nights: int) -> Figures:
    """The last of `n_nights` fits that each add 2% more rows, over a fit on an empty store."""
    from dsemiboost import similarity_matrix

    sizes = [int(1.02**night * n_rows) for night in range(n_nights + 1)]
    X, truth = make_curved(sizes[-1])
    y = np.r_[keep_labels(truth[:n_rows], 100), np.full(len(X) - n_rows, -1)]
    test, expected = make_curved(SCORED_ROWS, seed=1)
    for size in sizes[:-1]:
        similarity_matrix(X[:size], store=store / "nightly", verbose=False)
    patched, cold = (_make_model(store=store / name).fit(X, y) for name in ("nightly", "cold"))
    warm_seconds, cold_seconds = (model.diagnostics_["seconds"] for model in (patched, cold))
    search = [seconds["Cells"] + seconds["Neighbors"] for seconds in (warm_seconds, cold_seconds)]
    return {
        "appended rows": patched.diagnostics_["similarity"]["appended_rows"],
        "cold seconds": cold_seconds["Total"],
        "fit ratio": warm_seconds["Total"] / cold_seconds["Total"],
        "search ratio": search[0] / search[1],
        "accuracy": 100 * patched.score(test, expected),
        "cold accuracy": 100 * cold.score(test, expected),
    }


def measure_search(n_rows: int, cell_rows: int) -> Figures:
    """The CPU time for each row of the neighbor search, and of its lookup of cells alone."""
    import dask
    import dask.array as da
    from dask.diagnostics import Profiler

    from dsemiboost.data.sizes import MAX_BLOCK_ROWS
    from dsemiboost.execution.session import Session
    from dsemiboost.similarity import cells, search

    # The probes are capped at the same number for every size, so that only the cells vary.
    cells.CELL_ROWS, cells.MAX_PROBES, cells.MAX_TOTAL_PROBES = cell_rows, 5, 0
    points = da.from_array(make_curved(n_rows)[0], (MAX_BLOCK_ROWS, -1))
    with dask.config.set(scheduler="synchronous"), Profiler() as profiler:
        started = time.process_time()
        seconds, result = measure_seconds(
            lambda: search.search_neighbors(Session(), points, 10, None, None)
        )
        microseconds = (time.process_time() - started) / n_rows * 1e6
    lookups = [task for task in profiler.results if "probe_cells" in str(task.key)]
    lookup_share = sum(task.end_time - task.start_time for task in lookups) / seconds
    return {
        "cells": result.facts["cells"],
        "µs a row": microseconds,
        "of which finding cells": lookup_share * microseconds,
    }


def count_exchange_tasks(n_blocks: int) -> Figures:
    """The size of the graph of one shuffle, and of one gather such as a product's halo exchange."""
    import dask.array as da

    from dsemiboost.execution.exchange import RowGather, shuffle_records
    from dsemiboost.execution.session import Session
    from dsemiboost.execution.tasks import get_blocks, merge_graphs

    rows = da.arange(n_blocks, chunks=1).persist()
    shuffle = merge_graphs(shuffle_records(get_blocks(rows), n_blocks))
    gather = merge_graphs([RowGather(Session(), rows, rows.chunks[0])(rows)])
    dependencies = sum(len(getattr(task, "dependencies", ())) for task in gather.values())
    return {"shuffle tasks": len(shuffle) - n_blocks, "gather dependencies": dependencies}


def _make_operands(n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    return make_curved(n_rows)[0], np.random.default_rng(0).random((n_rows, 4), np.float32)


def multiply_dsemiboost(n_rows: int, stored: bool) -> Figures:
    from dsemiboost import similarity_matrix

    X, V = _make_operands(n_rows)
    with tempfile.TemporaryDirectory() as directory, start_cluster(2):
        kept = {"tiles": "stored", "store": directory} if stored else {}
        built, S = measure_seconds(
            lambda: similarity_matrix(X, method="paper", sigma=2.0, verbose=False, **kept)
        )
        seconds, product = measure_seconds(lambda: (S @ V).compute(), repeats=5)
    return {"seconds": seconds, "to build": built, "sum": product.sum(dtype=float)}


def multiply_plain_dask(n_rows: int, stored: bool) -> Figures:
    """dask-ml's kernel on a Dask array, optionally through zarr, and Dask's matrix product."""
    import dask.array as da
    from dask_ml.metrics.pairwise import rbf_kernel

    X, V = _make_operands(n_rows)
    with tempfile.TemporaryDirectory() as directory, start_cluster(2):
        rows = da.from_array(X, (4_000, -1))
        S, built = rbf_kernel(rows, rows, gamma=1 / 2.0**2), 0.0
        if stored:
            built, _ = measure_seconds(lambda: S.to_zarr(f"{directory}/S"))
            S = da.from_zarr(f"{directory}/S")
        seconds, product = measure_seconds(lambda: (S @ V).compute())
    return {"seconds": seconds, "to build": built, "sum": product.sum(dtype=float)}


def measure_product_error(n_rows: int) -> Figures:
    """The largest relative error of S @ V in 200 rows, against SciPy in float64."""
    from scipy.spatial.distance import cdist

    from dsemiboost import similarity_matrix

    (X, V), rows = _make_operands(n_rows), slice(None, None, n_rows // 200)
    with start_cluster(2, "1.5GB"):
        product = (similarity_matrix(X, method="paper", sigma=2.0, verbose=False) @ V).compute()
    expected = np.exp(-cdist(X[rows], X, "sqeuclidean") / 2.0**2) @ V
    return {"error in millionths": 1e6 * np.abs(product[rows] / expected - 1).max()}


def multiply_bare_tiles(data: Workload, passes: int) -> Figures:
    """Only the product, exponential and two products of each tile of the upper triangle."""
    from concurrent.futures import ThreadPoolExecutor

    from threadpoolctl import threadpool_limits

    X, size = data()[0] / 10, 384
    V = np.ones((len(X), 4), np.float32)

    def multiply_strip(top: int) -> None:
        rows = slice(top, top + size)
        for left in range(top, len(X), size):
            tile = X[rows] @ X[left : left + size].T
            np.exp(tile, out=tile)
            _ = tile @ V[left : left + size], tile.T @ V[rows]

    with threadpool_limits(1), ThreadPoolExecutor(2) as pool:
        tops = list(range(0, len(X), size)) * passes
        return {"seconds": measure_seconds(lambda: list(pool.map(multiply_strip, tops)))[0]}


def fit_small_table(default_learner: bool) -> Figures:
    X, truth = make_curved(1_000)
    y, model = (
        keep_labels(truth, 100),
        _make_model(**{"estimator": None} if default_learner else {}),
    )
    with start_cluster(0):
        first, _ = measure_seconds(lambda: model.fit(X, y))
        return {
            "seconds": measure_seconds(lambda: model.fit(X, y), repeats=5)[0],
            "first call": first,
        }


def measure_prediction_ratio(n_rows: int, workers: int, default_learner: bool) -> Figures:
    """Our time over that of the members' own calls on the same rows, taking turns."""
    import dask.array as da

    X, truth = make_curved(n_rows)
    model = _make_model(**{"estimator": None} if default_learner else {})
    model.fit(X[:10_000], keep_labels(truth[:10_000], 100))

    def call_members(name: str, rows: Any) -> np.ndarray:
        call = partial(_call_members, model.estimators_, name)
        if not workers:
            return call(rows)
        example = call(X[:1])
        return rows.map_blocks(call, meta=example, drop_axis=[1] * (example.ndim == 1)).compute()

    def measure_ratio(name: str, rows: Any) -> float:
        seconds, _ = measure_seconds(lambda: np.asarray(getattr(model, name)(rows)))
        return seconds / measure_seconds(lambda: call_members(name, rows))[0]

    with start_cluster(workers):
        rows = da.from_array(X, (50_000, -1)).persist() if workers else X
        return {
            f"{name} ratio": np.median(
                [measure_ratio(name, rows) for _ in range(3 if default_learner else 9)]
            )
            for name in ("predict", "predict_proba")
        }


def _call_members(members: list[Any], name: str, rows: np.ndarray) -> np.ndarray:
    for member in members:
        output = getattr(member, name)(rows)
    return output


def run_command(*arguments: Any, repeats: int = 1) -> Figures:
    line = [sys.executable, *map(str, arguments)]
    return {
        "seconds": measure_seconds(
            lambda: subprocess.run(line, check=True, capture_output=True), repeats
        )[0]
    }
