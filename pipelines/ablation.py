"""Remove each part of `method="auto"` in turn, for the table in docs/default-method.md.

    python pipelines/ablation.py [VARIANT ...] [--data DIRECTORY] [--sets NAME ...]

It patches constants inside the package, so it changes with them.
"""

import argparse
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pandas as pd
from accuracy import LEARNERS, PUBLIC_SETS, Scores, Split, measure_gain, print_table, run_cases
from public_data import list_available_sets

from dsemiboost.evidence import blend, feedback, views


def remove_views(*names: str) -> list[Any]:
    """Return patches under which the views `names` always have zero weight."""

    def fit_other_weights(held_out: blend.HeldOut, prior: blend.Weights) -> blend.Weights:
        others = {name: weight for name, weight in prior.items() if name not in names}
        return dict.fromkeys(names, 0.0) | blend.fit_weights(held_out, others)

    return [patch.object(views, "fit_weights", fit_other_weights)]


# Each variant is a function that returns patches, and the classifier's parameters.
VARIANTS: dict[str, tuple[Callable[[], list[Any]], dict[str, Any]]] = {
    "whole": (list, {}),
    "no-graph": (partial(remove_views, "graph", "clusters"), {}),
    "no-mixtures": (partial(remove_views, "tied", "spherical", "full"), {}),
    "no-second-stage": (partial(remove_views, "clusters", "full"), {}),
    "full-trust": (lambda: [patch.object(blend, "MIN_GAIN", -1e3)], {}),
    "no-feedback": (lambda: [patch.object(feedback, "MIN_FEEDBACK", 1)], {}),
    "one-fit": (list, {"n_rounds": 1, "draw_fraction": 1.0, "C": 1e-9}),
}


def measure_variant(variant: str, split: Split) -> Scores:
    make_patches, parameters = VARIANTS[variant]
    with ExitStack() as stack:
        for one_patch in make_patches():
            stack.enter_context(one_patch)
        return {variant: measure_gain(split, **parameters)["gain"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("variants", nargs="*", choices=VARIANTS, help="default: all")
    parser.add_argument("--data", type=Path, help="a directory of .npz files, in place of OpenML")
    parser.add_argument("--sets", nargs="+", default=PUBLIC_SETS)
    parser.add_argument("--labels", nargs="+", type=int, default=[5, 25], help="for each class")
    parser.add_argument("--seeds", type=int, default=2, help="splits of each set")
    args = parser.parse_args()
    sets = list_available_sets(args.sets, args.data)
    for variant in args.variants or VARIANTS:
        cases = product(sets, LEARNERS, args.labels, range(args.seeds))
        results = run_cases(partial(measure_variant, variant), cases, args.data)
        by_set = results.groupby("data", sort=False).mean()
        print_table(variant, pd.concat([results.agg(["mean", "min"]), by_set]).T)


if __name__ == "__main__":
    main()
