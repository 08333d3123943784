"""Inject a fault at a random time of a job, many times, and compare with a fault-free run.

    python pipelines/soak.py --runs 60

A scheduler, two workers and an S3 server (moto, from the `test` extra) run on loopback. The runs
cycle through the faults in `Soak.FAULTS`.
"""

import argparse
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from threading import Thread

import numpy as np
import pandas as pd
import s3fs
from distributed import Client
from moto.server import DomainDispatcherApplication, create_backend_app
from sklearn.datasets import make_classification
from werkzeug import Request, Response
from werkzeug.serving import make_server

from dsemiboost.storage import Location

WORKER_COUNT = 2
TIMEOUT_SECONDS = 300
MAX_OUTAGE_SECONDS = 40  # longer than the lease of a lock
STORAGE_FAILURE = 5
JOB = """
out = "out"
data = { path = "rows.parquet", label = "label", id = "id" }
model = { learner = "sklearn.tree.DecisionTreeClassifier", params = { max_depth = 12 } }
publish = { report = false }
cluster = { scheduler_file = "scheduler.json" }
"""
SCHEDULER_FLAG = ("--scheduler-file", "scheduler.json")
DSEMIBOOST = ("-m", "dsemiboost")
DSEMIBOOST_ON_OTHER_HOST = (
    "-c",
    "import runpy, socket; socket.gethostname = lambda: 'other'; runpy.run_module('dsemiboost', "
    "run_name='__main__')",
)


class S3Server:
    """A moto server with one bucket, which answers 503 until the time `outage_end`."""

    def __init__(self, stack: ExitStack) -> None:
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.outage_end = 0.0
        self._moto = DomainDispatcherApplication(create_backend_app)
        server = make_server("127.0.0.1", 0, self._handle_request, threaded=True)
        Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.shutdown)
        os.environ.update(  # inherited by the workers and the commands
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.port}",
            AWS_ACCESS_KEY_ID="dummy",
            AWS_SECRET_ACCESS_KEY="dummy",
            AWS_EC2_METADATA_DISABLED="true",
        )
        s3fs.S3FileSystem().mkdir("soak")

    def _handle_request(self, environ, start_response):
        if time.monotonic() >= self.outage_end:
            return self._moto(environ, start_response)
        Request(environ).get_data()
        error = "<Error><Code>ServiceUnavailable</Code><Message>Outage</Message></Error>"
        return Response(error, 503)(environ, start_response)


class Soak:
    """The job, its cluster, and one method for each fault.

    A fault method takes a unique name, a delay as a fraction of the fault-free duration, and a
    random generator. It returns whether the result is correct, or None if the work had finished
    before the fault.
    """

    FAULTS = (
        "kill_worker",
        "kill_driver",
        "kill_driving_worker",
        "kill_predict",
        "interrupt_storage",
        "expire_lock",
    )

    def __init__(self, directory: Path, row_count: int, stack: ExitStack) -> None:
        self.directory, self.stack = directory, stack
        self.log = stack.enter_context((directory / "processes.log").open("w"))
        self.s3 = S3Server(stack)
        write_job(directory, row_count)
        self.start_dask("scheduler", "--port", "0")
        wait_until((directory / "scheduler.json").exists)
        self.client = stack.enter_context(Client(scheduler_file=str(directory / "scheduler.json")))
        self.workers: dict[str, subprocess.Popen] = {}
        self.replace_dead_workers()

        wait_for_exit(self.start_run(self.get_local_url("warm-up")))
        self.local_seconds = measure_seconds(self.start_run(self.get_local_url("reference")))
        self.s3_seconds = measure_seconds(self.start_run("s3://soak/reference"))
        self.predict_seconds = measure_seconds(self.start_predict("rows.parquet", "predicted"))
        self.expected = read_published_predictions(self.get_local_url("reference"))

    # Faults

    def kill_worker(self, name: str, fraction: float, rng: random.Random) -> bool | None:
        run = self.start_run(url := self.get_local_url(name))
        time.sleep(fraction * self.local_seconds)
        kill_process(rng.choice(list(self.workers.values())))
        is_late = is_published(url)
        return self.verify_output(url, wait_for_exit(run) == 0, is_late)

    def kill_driver(self, name: str, fraction: float, rng: random.Random) -> bool | None:
        run = self.start_run(url := self.get_local_url(name))
        time.sleep(fraction * self.local_seconds)
        kill_process(run)
        is_late = is_published(url)
        return self.verify_output(url, wait_for_exit(self.start_run(url)) == 0, is_late)

    def kill_driving_worker(self, name: str, fraction: float, rng: random.Random) -> bool | None:
        url = self.get_local_url(name)
        submit = self.start_process(
            *DSEMIBOOST, "submit", "job.toml", "--out", url, stdout=subprocess.PIPE
        )
        run_id = submit.stdout.readline().strip()
        address = wait_until(lambda: self.find_driving_worker(run_id))
        time.sleep(fraction * self.local_seconds)
        kill_process(self.workers[address])
        is_late = is_published(url)
        status = self.start_process(*DSEMIBOOST, "status", run_id, "--wait", *SCHEDULER_FLAG)
        return self.verify_output(url, wait_for_exit(status) == 0, is_late)

    def kill_predict(self, name: str, fraction: float, rng: random.Random) -> bool | None:
        """Send SIGKILL or SIGTERM to `predict` while it replaces a directory."""
        wait_for_exit(self.start_predict("earlier.parquet", name))
        earlier = pd.read_parquet(self.directory / name)
        predict = self.start_predict("rows.parquet", name)
        time.sleep(fraction * self.predict_seconds)
        is_late = predict.poll() is not None
        predict.send_signal(rng.choice([signal.SIGKILL, signal.SIGTERM]))
        predict.communicate(timeout=TIMEOUT_SECONDS)
        actual = pd.read_parquet(self.directory / name)
        if not (actual.equals(earlier) or actual.equals(self.expected)):
            return False
        if wait_for_exit(self.start_predict("rows.parquet", name)) != 0:
            return False
        is_correct = self.expected.equals(pd.read_parquet(self.directory / name))
        return None if is_correct and is_late else is_correct

    def interrupt_storage(self, name: str, fraction: float, rng: random.Random) -> bool | None:
        """Make S3 unavailable. The run must succeed or exit with 5, and the next must succeed."""
        run = self.start_run(url := f"s3://soak/{name}")
        time.sleep(fraction * self.s3_seconds)
        is_late = is_published(url)
        self.s3.outage_end = time.monotonic() + rng.uniform(0, MAX_OUTAGE_SECONDS)
        first_code = wait_for_exit(run, STORAGE_FAILURE)
        time.sleep(max(0, self.s3.outage_end - time.monotonic()))
        codes = first_code, wait_for_exit(self.start_run(url))
        return self.verify_output(url, codes in [(0, 0), (STORAGE_FAILURE, 0)], is_late)

    def expire_lock(self, name: str, fraction: float, rng: random.Random) -> bool | None:
        """Suspend a run until another host has taken its lock and published, then resume it."""
        suspended = self.start_run(url := f"s3://soak/{name}")
        time.sleep(fraction * self.s3_seconds)
        suspended.send_signal(signal.SIGSTOP)
        is_late = is_published(url)
        second_code = wait_for_exit(self.start_run(url, DSEMIBOOST_ON_OTHER_HOST))
        index = Location(url) / "current.json"
        published = index.read_bytes()
        suspended.send_signal(signal.SIGCONT)
        first_code = wait_for_exit(suspended, STORAGE_FAILURE)
        is_fenced = (first_code == STORAGE_FAILURE or is_late) and index.read_bytes() == published
        return self.verify_output(url, second_code == 0 and is_fenced, is_late)

    def verify_output(self, url: str, has_expected_codes: bool, is_late: bool) -> bool | None:
        is_correct = has_expected_codes and self.expected.equals(read_published_predictions(url))
        return None if is_correct and is_late else is_correct

    # Processes

    def get_local_url(self, name: str) -> str:
        return str(self.directory / name)

    def start_process(self, *arguments: str, stdout=None, stderr=None) -> subprocess.Popen:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=self.directory,
            stdout=stdout or self.log,
            stderr=stderr or self.log,
            text=True,
        )
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def start_dask(self, *arguments: str) -> subprocess.Popen:
        loopback = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
        return self.start_process("-m", "dask", *arguments, *loopback, *SCHEDULER_FLAG)

    def start_run(self, url: str, program: tuple[str, ...] = DSEMIBOOST) -> subprocess.Popen:
        return self.start_command("Hashing", *program, "run", "job.toml", "--out", url)

    def start_predict(self, data: str, name: str) -> subprocess.Popen:
        arguments = ("predict", "reference", data, "--out", name, *SCHEDULER_FLAG)
        return self.start_command("Predicting", *DSEMIBOOST, *arguments)

    def start_command(self, first_phase: str, *arguments: str) -> subprocess.Popen:
        """Start a command, and return once it is past its imports and has logged `first_phase`."""
        process, lines = self.start_process(*arguments, stderr=subprocess.PIPE), []
        for line in process.stderr:
            if first_phase in line:
                return process
            lines.append(line)
        raise RuntimeError(f"{arguments} ended before {first_phase}: {''.join(lines)}")

    def replace_dead_workers(self) -> None:
        self.workers = {
            address: worker for address, worker in self.workers.items() if worker.poll() is None
        }
        while len(self.workers) < WORKER_COUNT:
            known_addresses = set(self.client.nthreads())
            worker = self.start_dask("worker", "--nthreads", "1", "--no-nanny")
            [address] = wait_until(
                lambda known=known_addresses: self.client.nthreads().keys() - known
            )
            self.workers[address] = worker

    def find_driving_worker(self, run_id: str) -> str | None:
        for address, keys in self.client.processing().items():
            if any(run_id in str(key) for key in keys):
                return address
        return None


def write_job(directory: Path, row_count: int) -> None:
    X, y = make_classification(
        row_count, 12, n_informative=8, n_classes=3, class_sep=2, random_state=0
    )
    ids = np.arange(row_count)
    rows = pd.DataFrame(X).add_prefix("x").assign(id=ids, label=np.where(ids < 60, y, -1))
    rows.to_parquet(directory / "rows.parquet")
    rows[row_count // 2 :].to_parquet(directory / "earlier.parquet", index=False)
    (directory / "job.toml").write_text(JOB)


def is_published(url: str) -> bool:
    return (Location(url) / "current.json").exists()


def read_published_predictions(url: str) -> pd.DataFrame | None:
    """Return the current run's predictions, or None unless that run is complete."""
    if not is_published(url):
        return None
    run = Location(url) / "runs" / (Location(url) / "current.json").read_json()["current"]
    if not all((run / name).exists() for name in ("model.skops", "predictions.parquet")):
        return None
    with (run / "predictions.parquet").open() as stream:
        return pd.read_parquet(stream)


def kill_process(process: subprocess.Popen) -> None:
    process.kill()
    process.wait()


def wait_for_exit(process: subprocess.Popen, allowed_code: int = 0) -> int:
    _, messages = process.communicate(timeout=TIMEOUT_SECONDS)
    if process.returncode not in (0, allowed_code):
        print(f"Exit code {process.returncode}. {messages or ''}", file=sys.stderr)
    return process.returncode


def measure_seconds(process: subprocess.Popen) -> float:
    start = time.monotonic()
    if wait_for_exit(process):
        raise RuntimeError(f"{process.args} failed without an injected fault.")
    return time.monotonic() - start


def wait_until(condition: Callable):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"The cluster did not respond in {TIMEOUT_SECONDS} s.")
        time.sleep(0.01)
    return value


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=60)
    parser.add_argument("--first", type=int, default=0, help="the index of the first run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rows", type=int, default=50_000)
    options = parser.parse_args()

    correct_count = 0
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        soak = Soak(Path(directory), options.rows, stack)
        print(
            f"A fault-free run takes {soak.local_seconds:.1f} s, or {soak.s3_seconds:.1f} s on S3."
        )
        for index in range(options.first, options.first + options.runs):
            rng = random.Random(f"{options.seed}-{index}")
            fault, fraction = Soak.FAULTS[index % len(Soak.FAULTS)], 1.0
            for attempt in count():  # A fault that comes too late is repeated earlier.
                fraction = rng.uniform(0, fraction)
                soak.replace_dead_workers()
                is_correct = getattr(soak, fault)(f"run-{index}-{attempt}", fraction, rng)
                if is_correct is not None:
                    break
            correct_count += is_correct
            result = "correct" if is_correct else "WRONG"
            print(f"{index:3} {fault:20} at {fraction:4.0%}: {result}", flush=True)
    print(f"{correct_count} of {options.runs} runs ended with the fault-free predictions.")
    return int(correct_count != options.runs)


if __name__ == "__main__":
    sys.exit(main())
