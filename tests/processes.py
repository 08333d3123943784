"""Real processes that start quickly: they are forked from a server that has done the imports."""

import json
import multiprocessing
import os
import runpy
import signal
import sys
import time
from multiprocessing import forkserver

import dask

_PRELOADED_MODULES = [
    "dsemiboost.boosting.fit",
    "dsemiboost.jobs.commands",
    "dsemiboost.jobs.run",
    "dsemiboost.persistence.model",
    "s3fs",
    "tests.jobs.support",
    __name__,
]


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.03)
    return value


def start_fork_server():
    multiprocessing.set_forkserver_preload(_PRELOADED_MODULES)
    forkserver.ensure_running()


class ModuleProcess:
    """The equivalent of `python -m module`, in the directory of its log."""

    def __init__(self, module, *arguments, log, env=None):
        start_fork_server()
        log.touch()
        options = [module, *map(str, arguments)], log, {**os.environ, **(env or {})}
        context = multiprocessing.get_context("forkserver")
        self._process = context.Process(target=_run_module, args=options)
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=90):
        """Return the exit code. Kill the process and fail if it runs for `timeout` seconds."""
        self._process.join(timeout)
        if self._process.exitcode is None:
            self.kill()
            raise TimeoutError(f"Process {self.pid} did not end in {timeout} s.")
        return self._process.exitcode


def _run_module(argv, log, env):
    with log.open("a") as stream:
        for descriptor in (1, 2):
            os.dup2(stream.fileno(), descriptor)
    os.chdir(log.parent)
    os.environ.clear()
    os.environ.update(env)
    dask.config.refresh()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT.
    sys.argv, sys.path = argv, [str(log.parent), *sys.path]
    runpy.run_module(argv[0], run_name="__main__")


class Cluster:
    """A `dask scheduler` and single-threaded `dask worker` processes, in their own directory."""

    def __init__(self, directory, protocol="tcp", env=None):
        self.file, self.log = directory / "scheduler.json", directory / "cluster.log"
        self._common = ["--protocol", protocol, "--host", "127.0.0.1", "--no-dashboard"]
        self._common += ["--dashboard-address", "127.0.0.1:0", "--scheduler-file", self.file]
        self._env = {
            "DASK_TEMPORARY_DIRECTORY": str(directory),
            "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
            **(env or {}),
        }
        self.processes = []
        self.scheduler = self._start_process("scheduler", "--port", 0)

    @property
    def address(self):
        text = wait_until(lambda: self.file.exists() and self.file.read_text())
        return json.loads(text)["address"]

    def add_worker(self):
        return self._start_process("worker", "--nthreads", 1, "--no-nanny")

    def _start_process(self, role, *arguments):
        process = ModuleProcess(
            "dask", role, *self._common, *arguments, log=self.log, env=self._env
        )
        self.processes.append(process)
        return process

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()
