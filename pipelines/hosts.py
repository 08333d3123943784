"""Run dsemiboost on separate hosts, made of network namespaces on one Linux machine.

    sudo python pipelines/hosts.py --rows 200000

A scheduler, two workers, a driver and an S3 server (moto) each get a network namespace, a host
name and a private directory, and are joined by veth pairs to one bridge. No namespace has a route
to anything else. Each case must give the predictions of the same fit on one machine, bit for bit.
Requires root, iproute2 and the `test` extra.
"""

import argparse
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any
from uuid import uuid4

import botocore.session
import numpy as np
import pandas as pd
from botocore.config import Config
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits
lazy from distributed import Client

import dsemiboost
from dsemiboost import cli

HOSTS = ("scheduler", "worker1", "worker2", "driver", "s3")
WORKERS = ("worker1", "worker2")
ADDRESSES = {host: f"10.77.0.{index}" for index, host in enumerate(HOSTS, start=1)}
SCHEDULER = f"tcp://{ADDRESSES['scheduler']}:8786"
S3_ENDPOINT = f"http://{ADDRESSES['s3']}:9000"
BUCKET = "jobs"
TIMEOUT_SECONDS = 900
# The number of BLAS threads can change the last bit of a float32 product.
INHERITED_VARIABLES = ("PATH", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
JOB = """
out = "{root}/out"
data = {{ path = "{root}/rows", label = "label", id = "id" }}
model.learner = "sklearn.linear_model.LogisticRegression"
publish.report = false
"""
# Runs in new mount and UTS namespaces. Binding the host's directory over its parent hides the
# other hosts' files, and gives every host the same path with different contents.
ENTER_HOST = 'hostname "$1" && mount --bind "$0/$1" "$0" && cd "$0" && shift && exec "$@"'
PHASE_END = re.compile(r"\S+ \S+ (.+?) finished")


class Network:
    """The namespaces and the processes in them. `stack` ends and removes them."""

    def __init__(self, stack: ExitStack, directory: Path, rate: str | None) -> None:
        self.directory, self._stack = directory, stack
        self._prefix = f"dsemiboost-{uuid4().hex[:8]}"
        self._add_namespace("switch")
        self.run_ip("switch", "link add bridge0 up type bridge")
        for host, address in ADDRESSES.items():
            namespace = self._add_namespace(host)
            self.run_ip("switch", f"link add {host} type veth peer name eth0 netns {namespace}")
            self.run_ip("switch", f"link set {host} master bridge0 up")
            self.run_ip(host, f"address add {address}/24 dev eth0")
            self.run_ip(host, "link set eth0 up")
            self.run_ip(host, "link set lo up")
            if rate:
                self._limit_rate(host, "eth0", rate)
                self._limit_rate("switch", host, rate)

    def get_namespace(self, host: str) -> str:
        return f"{self._prefix}-{host}"

    def run_ip(self, host: str, command: str) -> bytes:
        return subprocess.check_output(["ip", "-n", self.get_namespace(host), *command.split()])

    def set_link(self, host: str, is_connected: bool) -> None:
        """Detach the host's port from the bridge, so that packets vanish without any error."""
        self.run_ip("switch", f"link set {host} {'master bridge0' if is_connected else 'nomaster'}")

    def count_sent_bytes(self) -> Counter[str]:
        """Return the bytes that each host has sent so far, with all headers."""
        links = json.loads(self.run_ip("switch", "-json -statistics link"))
        received = {link["ifname"]: link["stats64"]["rx"]["bytes"] for link in links}
        return Counter({host: received[host] for host in HOSTS})

    def start_python(self, host: str, *arguments: str, **options: Any) -> subprocess.Popen[str]:
        """Start Python on the host. Its output goes to the host's log unless `options` say."""
        environment = {
            **{name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ},
            "PYTHONPATH": str(Path(dsemiboost.__file__).parents[1]),
            "HOME": str(self.directory),
            "TMPDIR": str(self.directory),
            "AWS_ACCESS_KEY_ID": "dummy-access-key",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
            "AWS_ENDPOINT_URL": S3_ENDPOINT,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        enter = ["ip", "netns", "exec", self.get_namespace(host), "unshare", "--mount", "--uts"]
        command = [*enter, "sh", "-c", ENTER_HOST, str(self.directory), host, sys.executable]
        with (self.directory / f"{host}.log").open("a") as log:
            options = {"stdout": log, "stderr": log, "env": environment, "text": True} | options
            process = self._stack.enter_context(subprocess.Popen([*command, *arguments], **options))
        self._stack.callback(process.kill)
        return process

    def call_on_host[T](self, host: str, function: Callable[[], T]) -> T:
        """Call `function` on a thread whose sockets belong to the host."""
        with (
            Path("/run/netns", self.get_namespace(host)).open() as namespace,
            ThreadPoolExecutor(1, initializer=os.setns, initargs=(namespace,)) as pool,
        ):
            return pool.submit(function).result()

    def _add_namespace(self, host: str) -> str:
        namespace = self.get_namespace(host)
        subprocess.run(["ip", "netns", "add", namespace], check=True)
        self._stack.callback(subprocess.run, ["ip", "netns", "delete", namespace], check=True)
        (self.directory / host).mkdir()
        return namespace

    def _limit_rate(self, host: str, device: str, rate: str) -> None:
        shaping = f"qdisc add dev {device} root tbf rate {rate} burst 1mb latency 50ms"
        subprocess.run(["tc", "-n", self.get_namespace(host), *shaping.split()], check=True)


class Deployment:
    """A Dask cluster and an S3 server on a `Network`, with a job and its table in a bucket."""

    def __init__(self, network: Network, rows: pd.DataFrame) -> None:
        self.network, self.rows = network, rows
        network.start_python("s3", "-m", "moto.server", "-H", ADDRESSES["s3"], "-p", "9000")
        self._start_dask("scheduler", "scheduler")
        self._started_worker_count = 0
        self.workers = {host: self._start_worker(host) for host in WORKERS}
        self._s3 = botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=S3_ENDPOINT,
            aws_access_key_id="dummy-access-key",
            aws_secret_access_key="dummy-secret-key",
            config=Config(retries={"max_attempts": 10}, proxies={}),  # the server is starting
        )
        (network.directory / "driver/job.toml").write_text(JOB.format(root=f"s3://{BUCKET}"))
        self.local_directory = network.directory / "one-machine"
        (self.local_directory / "rows").mkdir(parents=True)
        (self.local_directory / "job.toml").write_text(JOB.format(root="."))
        self._call_s3("create_bucket")
        self.add_file("part-0.parquet", rows)
        self._wait_for_workers()

    def restart_worker(self, host: str) -> None:
        """Reconnect the host, and replace its worker, which the scheduler may have dropped."""
        self.network.set_link(host, is_connected=True)
        self.workers[host].kill()
        self.workers[host] = self._start_worker(host)
        self._wait_for_workers()

    def add_file(self, name: str, rows: pd.DataFrame) -> None:
        """Add a file to the table, in the bucket and in the one-machine copy."""
        rows.to_parquet(path := self.local_directory / "rows" / name)
        self._call_s3("put_object", Key=f"rows/{name}", Body=path.read_bytes())

    def start_command(self, *arguments: str) -> subprocess.Popen[str]:
        """Start a dsemiboost command on the driver's host."""
        command = ("-m", "dsemiboost", *arguments, "--scheduler", SCHEDULER)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return self.network.start_python("driver", *command, **pipes)

    def start_job(self, output_name: str, command: str = "run") -> subprocess.Popen[str]:
        return self.start_command(command, "job.toml", "--out", f"s3://{BUCKET}/{output_name}")

    def check_predictions(self, output_name: str) -> None:
        """Compare the published predictions with those of the job on one machine."""
        with redirect_stdout(sys.stderr):
            exit_code = cli.main(["run", str(self.local_directory / "job.toml"), "--quiet"])
        assert exit_code == 0, f"the job on one machine exited with {exit_code}"
        expected = read_predictions(lambda key: (self.local_directory / "out" / key).read_bytes())
        actual = read_predictions(
            lambda key: self._call_s3("get_object", Key=f"{output_name}/{key}")["Body"].read()
        )
        pd.testing.assert_frame_equal(actual, expected, check_exact=True)

    def _start_worker(self, host: str) -> subprocess.Popen[str]:
        self._started_worker_count += 1
        return self._start_dask(host, "worker", SCHEDULER, "--nthreads=1", "--no-nanny")

    def _wait_for_workers(self) -> None:
        log, deadline = self.network.directory / "scheduler.log", time.monotonic() + TIMEOUT_SECONDS
        while log.read_text().count("Starting worker compute stream") < self._started_worker_count:
            assert time.monotonic() < deadline, f"a worker did not start; see {log}"
            time.sleep(0.1)

    def _start_dask(self, host: str, role: str, *arguments: str) -> subprocess.Popen[str]:
        options = ("--host", ADDRESSES[host], "--no-dashboard")
        return self.network.start_python(host, "-m", "dask", role, *arguments, *options)

    def _call_s3(self, operation: str, **parameters: Any) -> Any:
        method = getattr(self._s3, operation)
        return self.network.call_on_host("driver", lambda: method(Bucket=BUCKET, **parameters))


def find_missing_requirement() -> str | None:
    """Return why this machine cannot make the hosts, or None if it can."""
    if not all(map(shutil.which, ("ip", "unshare", "hostname"))):
        return "separate hosts require Linux with ip (iproute2), unshare and hostname"
    probe = "ip link add bridge0 type bridge && ip link add type veth"
    command = ["unshare", "--net", "--mount", "--uts", "sh", "-c", probe]
    result = subprocess.run(command, capture_output=True, text=True)
    return f"cannot create namespaces: {result.stderr.strip()}" if result.returncode else None


@contextmanager
def deploy_hosts(directory: Path, row_count: int, rate: str | None = None) -> Iterator[Deployment]:
    """Start the hosts, with their private directories and their logs in `directory`."""
    with ExitStack() as stack:
        yield Deployment(Network(stack, directory, rate), generate_rows(row_count))


def generate_rows(row_count: int) -> pd.DataFrame:
    """Return rows of 32 features and 10 classes, of which the first 100 are labeled."""
    X, y = make_classification(
        row_count, 32, n_informative=16, n_classes=10, class_sep=2, random_state=0
    )
    rows = pd.DataFrame(X / X.std(axis=0), dtype=np.float32).add_prefix("x")
    return rows.assign(id=rows.index, label=pd.Series(y, dtype="Int64").where(rows.index < 100))


def read_predictions(read_file: Callable[[str], bytes]) -> pd.DataFrame:
    run_id = json.loads(read_file("current.json"))["current"]
    return pd.read_parquet(io.BytesIO(read_file(f"runs/{run_id}/predictions.parquet")))


def wait_for_exit(process: subprocess.Popen[str], allowed_codes: tuple[int, ...] = (0,)) -> str:
    """Return the process's standard output, once it has ended with an allowed exit code."""
    output, log = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode in allowed_codes, f"exit code {process.returncode}\n{output}\n{log}"
    return output


def measure_run(deployment: Deployment) -> pd.DataFrame:
    """Run the job, and return the bytes sent, with a row for each phase and a column by host."""
    network = deployment.network
    previous, traffic = network.count_sent_bytes(), dict[str, Counter[str]]()
    process = deployment.start_job("run")
    assert process.stderr
    for line in process.stderr:
        print(line, end="", file=sys.stderr)
        if match := PHASE_END.match(line):
            current = network.count_sent_bytes()
            traffic.setdefault(match[1], Counter()).update(current - previous)
            previous = current
    wait_for_exit(process)
    return pd.DataFrame(traffic.values(), list(traffic), list(HOSTS)).fillna(0)


def check_run(deployment: Deployment) -> str:
    started = time.monotonic()
    table = measure_run(deployment) / 1e6
    seconds = time.monotonic() - started
    deployment.check_predictions("run")
    table.loc["Total"] = table.sum()
    return f"{seconds:.1f} s. MB sent, by phase and host:\n{table.to_string(float_format='%.1f')}"


def check_submit(deployment: Deployment) -> str:
    run_id = wait_for_exit(deployment.start_job("submit", "submit")).strip()
    wait_for_exit(deployment.start_command("status", run_id, "--wait"))
    deployment.check_predictions("submit")
    return "a worker drove the run"


def check_python(deployment: Deployment) -> str:
    row_count = len(deployment.rows)
    arguments = (str(Path(__file__).absolute()), "--fit-on-driver", f"--rows={row_count}")
    wait_for_exit(deployment.network.start_python("driver", *arguments))
    actual = np.load(deployment.network.directory / "driver/probabilities.npy")
    np.testing.assert_array_equal(actual, fit_and_predict(deployment.rows))
    return "a data frame in the driver's memory, and no store"


def fit_and_predict(rows: pd.DataFrame) -> np.ndarray:
    X = rows.drop(columns=["id", "label"])
    model = dsemiboost.SemiBoostClassifier(LogisticRegression(), verbose=False, random_state=0)
    model.fit(X, rows["label"])
    with threadpool_limits(1):  # BLAS rounds the rows at the boundaries between threads differently
        return np.asarray(model.predict_proba(X))


def check_cut_link(deployment: Deployment) -> str:
    def cut_link() -> None:
        deployment.network.set_link("worker2", is_connected=False)
        time.sleep(30)
        deployment.network.set_link("worker2", is_connected=True)

    return run_with_fault(deployment, "cut-link", cut_link)


def check_lost_host(deployment: Deployment) -> str:
    def lose_host() -> None:
        deployment.network.set_link("worker2", is_connected=False)
        deployment.workers["worker2"].kill()

    return run_with_fault(deployment, "lost-host", lose_host)


def run_with_fault(deployment: Deployment, output_name: str, inject: Callable[[], None]) -> str:
    """Inject a fault as the rounds start. The run must succeed, or exit with 4 and then resume."""
    process = deployment.start_job(output_name)
    assert process.stderr
    next(line for line in process.stderr if "Rounds" in line)
    started = time.monotonic()
    inject()
    wait_for_exit(process, allowed_codes=(0, 4))
    result = f"exit code {process.returncode}, {time.monotonic() - started:.0f} s after the fault"
    if process.returncode:
        wait_for_exit(deployment.start_job(output_name))
        result += ", then resumed"
    deployment.check_predictions(output_name)
    deployment.restart_worker("worker2")
    return result


def check_appended_rows(deployment: Deployment) -> str:
    """Add 2% more rows between two runs. This changes the table, so it is the last case."""
    wait_for_exit(deployment.start_job("append"))
    deployment.check_predictions("append")
    rows = deployment.rows.tail(len(deployment.rows) // 50)
    features = rows.columns.drop(["id", "label"])
    new_rows = rows.assign(id=rows["id"] + len(deployment.rows), **(rows[features] * 1.01))
    deployment.add_file("part-1.parquet", new_rows)
    wait_for_exit(deployment.start_job("append"))
    deployment.check_predictions("append")
    return f"{len(new_rows):,} rows added"


CASES = {
    "run": check_run,
    "submit": check_submit,
    "python": check_python,
    "cut-link": check_cut_link,
    "lost-host": check_lost_host,
    "append": check_appended_rows,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--rate", default="1gbit", help="of each link, as tc writes it")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--keep", type=Path, help="a new directory for the hosts' files and logs")
    parser.add_argument("--fit-on-driver", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.fit_on_driver:
        with Client(SCHEDULER):
            np.save("probabilities.npy", fit_and_predict(generate_rows(arguments.rows)))
        return
    if reason := find_missing_requirement():
        sys.exit(reason)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (arguments.keep or Path(temporary_directory, "hosts")).absolute()
        directory.mkdir()
        with deploy_hosts(directory, arguments.rows, arguments.rate) as deployment:
            for name in filter(arguments.cases.__contains__, CASES):
                print(f"{name}: same predictions; {CASES[name](deployment)}", flush=True)


if __name__ == "__main__":
    main()
