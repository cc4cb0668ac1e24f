"""Runs a benchmark's program as a real job, and returns what it measured."""

import contextlib
import os
import tempfile

from tests.support import inside
from tests.support.jobs import Job


@contextlib.contextmanager
def fresh_job():
    os.environ.update(inside.ENVIRONMENT)
    with tempfile.TemporaryDirectory() as folder:
        job = Job(folder, None)
        try:
            yield job
        finally:
            job.clean_up()


def result_of(program, ranks=None, **options):
    """The program leaves it with `inside.tell(f"result-{rank}", ...)`. Returns one for each rank."""
    with fresh_job() as job:
        job.wait(job.start(program, ranks, **options), timeout=900)
        return [job.hear(f"result-{rank}") for rank in range(ranks or 1)]
