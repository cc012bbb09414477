"""A real Dask scheduler and its workers on loopback, each a process in an empty folder."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

PATIENCE_S = 300


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


@contextmanager
def process(*words, folder=None):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    words = [sys.executable, "-m", *map(str, words)]
    with subprocess.Popen(words, cwd=folder, env=environment, **quiet) as child:
        try:
            yield child
        finally:
            child.kill()


@contextmanager
def cluster(count):
    """The scheduler's address, and the workers' processes."""
    from distributed import Client

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        file = Path(folder, "scheduler.json")
        local = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
        start = "dask", "scheduler", *local, "--port", 0, "--scheduler-file", file
        stack.enter_context(process(*start, folder=folder))
        until(lambda: file.is_file() and file.read_text().rstrip().endswith("}"))
        address = json.loads(file.read_text())["address"]
        start = "dask", "worker", address, *local, "--nthreads", 1, "--no-nanny"
        start += "--memory-limit", 0, "--local-directory", folder
        workers = [stack.enter_context(process(*start, folder=folder)) for _ in range(count)]
        with Client(address, set_as_default=False) as client:
            client.wait_for_workers(count, PATIENCE_S)
        yield address, workers
