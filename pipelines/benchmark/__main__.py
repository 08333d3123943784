"""dsemiboost and its peers side by side on the same cores: time, peak memory and accuracy.

pip install ".[benchmark]"
python pipelines/benchmark                  # every case
python pipelines/benchmark mnist million    # some of them
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import contenders as run
import workloads
from measuring import run_in_new_process
from workloads import make_curved

Contenders = Iterator[tuple[str, Callable[[], run.Figures]]]
MILLION = partial(make_curved, 1_000_000)


def list_mnist(scratch: Path, data: Path | None) -> Contenders:
    digits = partial(workloads.load_mnist, data)
    yield "dsemiboost", partial(run.fit_dsemiboost, digits, 0)
    yield "dsemiboost, two workers", partial(run.fit_dsemiboost, digits, 2)
    yield "dsemiboost, default learner", partial(run.fit_dsemiboost, digits, 0, estimator=None)
    yield "labels alone", partial(run.fit_labels_only, digits)
    yield "Poisson", partial(run.fit_poisson, digits)
    yield "LabelSpreading", partial(run.fit_label_spreading, digits)


def list_million(scratch: Path, data: Path | None) -> Contenders:
    yield "dsemiboost, two workers", partial(run.fit_dsemiboost, MILLION, 2)
    yield "dsemiboost, one worker", partial(run.fit_dsemiboost, MILLION, 1)
    yield "dsemiboost, no cluster", partial(run.fit_dsemiboost, MILLION, 0)
    yield "labels alone", partial(run.fit_labels_only, MILLION)
    yield "graphlearning, graph alone", partial(run.build_poisson_graph, MILLION)


def list_ten_million(scratch: Path, data: Path | None) -> Contenders:
    for n_rows in (1_000_000, 10_000_000):
        workloads.write_curved_zarr(n_rows, scratch / str(n_rows))
        yield f"{n_rows:,} rows", partial(run.fit_from_zarr, scratch / str(n_rows))


def list_product(scratch: Path, data: Path | None) -> Contenders:
    for stored, source in ((False, "recomputed"), (True, "from zarr")):
        yield f"dsemiboost, {source}", partial(run.multiply_dsemiboost, 40_000, stored)
        yield f"plain Dask, {source}", partial(run.multiply_plain_dask, 40_000, stored)


def list_paper(scratch: Path, data: Path | None) -> Contenders:
    small, large = partial(make_curved, 20_000, 50, 2), partial(make_curved, 200_000, 32, 2)
    method = {"method": "paper", "n_rounds": 10}
    yield "20,000 × 50", partial(run.fit_dsemiboost, small, 0, **method)
    yield (
        "its bare tiles",
        partial(run.multiply_bare_tiles, small, passes=11),
    )  # one for L, one a round
    yield (
        "200,000 × 32, 1.5 GB workers",
        partial(run.fit_dsemiboost, large, 2, limit="1.5GB", **method),
    )
    yield "its S @ V", partial(run.measure_product_error, 200_000)


def list_small(scratch: Path, data: Path | None) -> Contenders:
    for default, learner in ((False, "logistic"), (True, "default learner")):
        yield f"1,000 rows, {learner}", partial(run.fit_small_table, default)
        n_rows = 200_000 if default else 1_000_000
        yield f"predict, {learner}", partial(run.measure_prediction_ratio, n_rows, 0, default)
        yield (
            f"predict on Dask, {learner}",
            partial(run.measure_prediction_ratio, n_rows, 2, default),
        )
    yield "dsemiboost --help", partial(run.run_command, "-m", "dsemiboost", "--help", repeats=21)
    yield "bare Python", partial(run.run_command, "-c", "pass", repeats=21)


def list_everyday(scratch: Path, data: Path | None) -> Contenders:
    """200,000 rows in the forms that users bring, with the default learner and no cluster."""
    n_rows = 200_000
    plain, fit = (
        partial(make_curved, n_rows),
        partial(run.fit_dsemiboost, workers=0, estimator=None),
    )
    yield "32 columns", partial(fit, plain)
    yield "50,000 labels", partial(fit, plain, n_labels=50_000)
    yield "100 classes", partial(fit, partial(make_curved, n_rows, 32, 100), n_labels=1_000)
    yield "768 columns", partial(fit, partial(make_curved, n_rows, 768))
    for form in (
        workloads.make_text_columns,
        workloads.make_documents,
        workloads.make_duplicates,
        workloads.make_sorted_by_class,
    ):
        yield str(form.__doc__), partial(fit, partial(form, n_rows))
    for name in ("table.parquet", "table.csv"):
        file, out = workloads.write_curved_file(n_rows, scratch / name), scratch / f"{name}-run"
        line = partial(run.run_command, "-m", "dsemiboost")
        yield f"dsemiboost fit {name}", partial(line, "fit", file, "--label", "y", "--out", out)
        yield (
            f"dsemiboost predict {name}",
            partial(line, "predict", out, file, "--out", f"{out}-{name}"),
        )


def list_interfaces(scratch: Path, data: Path | None) -> Contenders:
    """A million rows with no cluster."""
    file = workloads.write_curved_file(1_000_000, scratch / "table.parquet")
    fit = partial(run.run_command, "-m", "dsemiboost", "fit", "--label", "y", "--no-report")
    yield "default learner, Python", partial(run.fit_and_predict_file, file)
    yield "default learner, command", partial(fit, file, "--out", scratch / "default")
    for name, path in (("one file", file), ("2,000 files", workloads.split_file(file, 2_000))):
        yield f"linear, {name}", partial(fit, path, "--out", scratch / name, *run.LINEAR_LEARNER)


def list_append(scratch: Path, data: Path | None) -> Contenders:
    """A nightly job on two million rows: from an empty store, and with 2% more rows each night."""
    yield "one night", partial(run.measure_appended_rows, scratch / "1", 2_000_000, 1)
    yield "twenty nights", partial(run.measure_appended_rows, scratch / "20", 2_000_000, 20)


def list_thirty_million(scratch: Path, data: Path | None) -> Contenders:
    for n_rows in (1_000_000, 30_000_000):
        directory = workloads.write_curved_directory(n_rows, scratch / str(n_rows))
        yield f"{n_rows:,} rows", partial(run.fit_from_parquet, directory)


def list_search_growth(scratch: Path, data: Path | None) -> Contenders:
    """Cells of 16 rows, which gives as many cells as 25 times the rows would have."""
    for n_rows in (40_000, 160_000, 640_000, 2_560_000):
        yield f"{n_rows:,} rows", partial(run.measure_search, n_rows, cell_rows=16)


def list_graph_size(scratch: Path, data: Path | None) -> Contenders:
    for n_blocks in (80, 800, 8_000):
        yield f"{n_blocks:,} blocks", partial(run.count_exchange_tasks, n_blocks)


CASES = {
    "mnist": list_mnist,
    "million": list_million,
    "ten_million": list_ten_million,
    "thirty_million": list_thirty_million,
    "product": list_product,
    "paper": list_paper,
    "small": list_small,
    "everyday": list_everyday,
    "interfaces": list_interfaces,
    "append": list_append,
    "search_growth": list_search_growth,
    "graph_size": list_graph_size,
}


def print_figures(name: str, figures: run.Figures) -> None:
    listed = ", ".join(f"{figure} {round(value, 3)}" for figure, value in figures.items())
    print(f"  {name:34}{listed}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; default: all")
    parser.add_argument("--only", default="", help="run only contenders whose name holds this text")
    parser.add_argument("--repeats", type=int, default=1, help="run each case this many times")
    parser.add_argument("--data", type=Path, help="a directory with mnist.npz, in place of OpenML")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    for case in options.cases or CASES:
        runs: dict[str, list[run.Figures]] = defaultdict(list)
        print(case)
        for _ in range(options.repeats):  # taking turns, so that a slow period affects all alike
            with tempfile.TemporaryDirectory() as scratch:
                for name, contender in CASES[case](Path(scratch), options.data):
                    if options.only in name:
                        runs[name].append(run_in_new_process(contender))
                        print_figures(name, runs[name][-1])
        if options.repeats > 1:
            print(f"{case}, medians")
            for name, figures in runs.items():
                print_figures(
                    name, {figure: median(one[figure] for one in figures) for figure in figures[0]}
                )


if __name__ == "__main__":
    main()
