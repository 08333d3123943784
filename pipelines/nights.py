"""Run a job on a growing table for thirty simulated nights, and check each promotion decision.

    python pipelines/nights.py [--validation] [--seed N]

Each night adds a file of rows and a file of labels. Some nights also correct labels, or add a class
or a column. On a broken night the export is wrong, and the next night it is right again. Every good
night must publish, no broken night may, and every night must have predictions for all of its rows.
"""

import argparse
import io
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from dsemiboost import cli
from dsemiboost.jobs.outcomes import ExitCode

# The event of each night that has one. The other nights only append rows and labels.
SCHEDULE = {
    4: "corrections",
    6: "shuffled labels",
    9: "new class",
    11: "zero features",
    13: "corrections",
    15: "new column",
    18: "unit change",
    21: "class missing",
    23: "corrections",
    26: "rows gone",
    28: "empty features",
}
BROKEN_EVENTS = (
    "shuffled labels",
    "zero features",
    "empty features",
    "unit change",
    "class missing",
    "rows gone",
)
CLASSES = np.array(["normal", "worn", "leaking", "blocked"])  # The last is the new class.
CLASS_SHARES = np.array([0.55, 0.3, 0.15, 0.15])
SENSORS = ["pressure", "flow", "temperature", "vibration", "current", "noise"]
INITIAL_ROWS, INITIAL_LABELS, NIGHTLY_ROWS, NIGHTLY_LABELS = 1500, 90, 100, 6
WRONG_LABEL_FRACTION = 0.04
JOB = """
out = "out"
data = { path = "rows", labels = "labels", id = "reading", label = "state" }
publish = { report = false }
"""


class Night(NamedTuple):
    number: int
    event: str
    is_published: bool
    has_predictions: bool
    message: str

    @property
    def is_correct(self) -> bool:
        return self.has_predictions and self.is_published == (self.event not in BROKEN_EVENTS)


class GrowingTable:
    """Synthetic pump readings, as one frame of rows and one or more of labels for each night."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.centers = self.rng.normal(0, 1.3, (len(CLASSES), len(SENSORS)))
        self.class_count, self.has_new_column = len(CLASSES) - 1, False
        self.rows: list[pd.DataFrame] = []
        self.labels: list[pd.DataFrame] = []
        self.true_labels = pd.Series(dtype=str)

    def generate_rows(self, row_count: int, first_id: int) -> pd.DataFrame:
        shares = CLASS_SHARES[: self.class_count]
        codes = self.rng.choice(self.class_count, row_count, p=shares / shares.sum())
        values = self.centers[codes] + self.rng.normal(size=(row_count, len(SENSORS)))
        drift = 0.01 * len(self.rows)
        rows = pd.DataFrame(50 + 5 * (values + drift), columns=SENSORS).round(3)
        rows["site"] = self.rng.choice(["north", "south", "east"], row_count)
        if self.has_new_column:
            rows["humidity"] = self.rng.uniform(20, 90, row_count).round(1)
        ids = [f"r{first_id + index}" for index in range(row_count)]
        return rows.assign(reading=ids, state=CLASSES[codes])

    def append_night(self, event: str) -> None:
        self.class_count += event == "new class"
        self.has_new_column |= event == "new column"
        row_count, label_count = (
            (NIGHTLY_ROWS, NIGHTLY_LABELS) if self.rows else (INITIAL_ROWS, INITIAL_LABELS)
        )
        rows = self.generate_rows(row_count, len(self.true_labels))
        self.true_labels = pd.concat([self.true_labels, rows.set_index("reading")["state"]])
        self.rows.append(rows.drop(columns="state"))

        labels = rows[["reading", "state"]].head(label_count)
        is_wrong = self.rng.random(label_count) < WRONG_LABEL_FRACTION
        labels.loc[is_wrong, "state"] = self.rng.choice(CLASSES[:3], is_wrong.sum())
        if event == "new class":
            examples = rows.loc[rows["state"] == CLASSES[-1], ["reading", "state"]].head(4)
            labels = pd.concat([labels, examples]).drop_duplicates("reading", keep="last")
        if event == "corrections":
            given = pd.concat(self.labels).drop_duplicates("reading", keep="last")
            corrected = given.assign(state=given["reading"].map(self.true_labels))
            labels = pd.concat([labels, corrected[corrected["state"] != given["state"]]])
        self.labels.append(labels)

    def export_files(self, directory: Path, event: str) -> int:
        """Write the files, with the fault that `event` names. Return the number of rows."""
        rows, labels = self.rows, self.labels
        match event:
            case "shuffled labels":
                labels = [part.assign(state=self.rng.permutation(part["state"])) for part in labels]
            case "zero features":
                rows = [part.assign(**dict.fromkeys(SENSORS, 0.0)) for part in rows]
            case "empty features":
                rows = [part.assign(**dict.fromkeys(SENSORS, np.nan)) for part in rows]
            case "unit change":
                rows = [*rows[:-1], rows[-1].assign(pressure=rows[-1]["pressure"] * 100)]
            case "class missing":
                labels = [part[part["state"] != "leaking"] for part in labels]
            case "rows gone":
                rows = [part.head(len(part) // 10) for part in rows]
        for name, parts in (("rows", rows), ("labels", labels)):
            shutil.rmtree(directory / name, ignore_errors=True)
            (directory / name).mkdir()
            for number, part in enumerate(parts, start=1):
                part.to_parquet(directory / name / f"night-{number:02}.parquet", index=False)
        return sum(map(len, rows))


def simulate_nights(
    directory: Path,
    night_count: int = 30,
    schedule: Mapping[int, str] = SCHEDULE,
    *,
    seed: int = 0,
    has_validation: bool = False,
    flags: tuple[str, ...] = (),
) -> Iterator[Night]:
    """Run the job once for each night, with `flags`, and yield the results."""
    table, job, current = GrowingTable(seed), directory / "job.toml", None
    job.write_text(JOB + 'validation.path = "validation.parquet"' * has_validation)
    table.generate_rows(400, 10**6).to_parquet(directory / "validation.parquet")
    for number in range(1, night_count + 1):
        event = schedule.get(number, "growth")
        table.append_night(event)
        row_count = table.export_files(directory, event)
        with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
            code = cli.main(["run", str(job), "--quiet", *flags])
        if code in (ExitCode.INTERRUPTED, ExitCode.TERMINATED):
            sys.exit(code)
        lines = stdout.getvalue().splitlines() or stderr.getvalue().splitlines()[-1:]
        index = json.loads((directory / "out" / "current.json").read_text())
        is_published, current = index["current"] != current, index["current"]
        path = index["predictions"]
        has_predictions = bool(path) and len(pd.read_parquet(directory / "out" / path)) == row_count
        yield Night(number, event, is_published, has_predictions, lines[0 if code else -1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--validation", action="store_true", help="add 400 validation rows")
    options, flags = parser.parse_known_args()  # Other flags go to `dsemiboost run`.

    nights = []
    with tempfile.TemporaryDirectory() as directory:
        settings = {"seed": options.seed, "has_validation": options.validation}
        for night in simulate_nights(Path(directory), flags=tuple(flags), **settings):
            nights.append(night)
            result = "published" if night.is_published else "rejected"
            verdict = "" if night.is_correct else " WRONG"
            print(
                f"{night.number:2} {night.event:15} {result:9}{verdict} {night.message}", flush=True
            )
    good = [night for night in nights if night.event not in BROKEN_EVENTS]
    broken = [night for night in nights if night.event in BROKEN_EVENTS]
    print(
        f"Published on {sum(night.is_published for night in good)} of {len(good)} good nights and "
        f"{sum(night.is_published for night in broken)} of {len(broken)} broken nights. "
        f"{sum(night.has_predictions for night in nights)} of {len(nights)} have predictions."
    )
    return int(not all(night.is_correct for night in nights))


if __name__ == "__main__":
    sys.exit(main())
