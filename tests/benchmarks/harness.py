"""Runs a benchmark's program as a real job or command, and returns what it measured."""

import concurrent.futures
import contextlib
import os
import subprocess
import sys
import tempfile
import time

from tests.support import inside
from tests.support.jobs import ROOT, Job


@contextlib.contextmanager
def fresh_job():
    os.environ.update(inside.ENVIRONMENT)
    with tempfile.TemporaryDirectory() as folder:
        job = Job(folder, None)
        job.env["PYTHONPATH"] = str(ROOT)  # The garbage collector keeps its defaults.
        try:
            yield job
        finally:
            job.clean_up()


def result_of(program, ranks=None, **options):
    """The program leaves it with `inside.tell(f"result-{rank}", ...)`. Returns one for each rank."""
    with fresh_job() as job:
        job.wait(job.start(program, ranks, **options), timeout=900)
        return [job.hear(f"result-{rank}") for rank in range(ranks or 1)]


def in_child(function, *arguments):
    """A command inherits its parent's peak of memory, so the parent leaves its own large work to a child."""
    with concurrent.futures.ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def run_command(*arguments):
    """Gives the output of `trackmerge ...`, its seconds and its peak memory in MB."""
    began = time.monotonic()
    command = [sys.executable, "-m", "trackmerge", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    assert not status, output
    return output, time.monotonic() - began, usage.ru_maxrss / 1000
