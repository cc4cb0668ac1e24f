"""Under `trackmerge run` a framework gets what its one line gives."""

import os
import sys

import pytest

from tests.auto.launching import FRAMEWORK, PATIENT, results, run_tracked
from tests.integrations.starting import FORK, TRANSFORMERS
from tests.support.jobs import Job, free_port


def accelerate_launch():
    """On CPUs it starts several ranks only in the mode that it has for GPUs."""
    flags = [
        "--multi_gpu",
        "--num_processes=2",
        "--main_process_ip=127.0.0.1",
        f"--main_process_port={free_port()}",
    ]
    return [sys.executable, "-m", "accelerate.commands.launch", *flags]


LAUNCHERS = {
    "lightning": lambda: [sys.executable],
    "fabric": lambda: [sys.executable],
    "transformers": lambda: [*FORK, TRANSFORMERS],
    "accelerate": accelerate_launch,
}


def with_the_one_line(_, script, frameworks):
    """Imports all frameworks once, and forks two ranks for each, which run in the folder of its name."""
    import importlib
    import runpy

    from tests.integrations.starting import fork_ranks

    for module in ("lightning", "transformers.trainer", "mlflow"):
        importlib.import_module(module)
    for name in frameworks:
        if fork_ranks() is not None:
            os.chdir(name)
            os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{os.getcwd()}/mlflow.db"
            sys.argv = [script, name, "wrap"]
            runpy.run_path(script, run_name="__main__")
            return


@pytest.fixture(scope="module")
def wrapped(shared_job, empty_store):
    """For each framework, the results of the script when it calls `wrap` itself."""
    jobs = {name: Job(shared_job.folder / name, empty_store) for name in LAUNCHERS}
    for job in jobs.values():
        job.folder.mkdir()
        job.with_mlflow()
    shared_job.run(with_the_one_line, env=PATIENT, script=str(FRAMEWORK), frameworks=list(jobs))
    return jobs


@pytest.mark.timeout(600)  # The first one includes the fixture's four jobs.
@pytest.mark.parametrize("framework", LAUNCHERS)
def test_the_run_is_as_under_wrap(wrapped, job, framework):
    reference = wrapped[framework]
    run_tracked(job.with_mlflow(), [*LAUNCHERS[framework](), FRAMEWORK, framework])
    assert results(job) == results(reference) != []
    before, after = reference.mlflow(), job.mlflow()
    stepped = lambda run: {key for key in run.keys if not key.startswith("system/")}  # noqa: E731
    assert stepped(after) == stepped(before) >= {"ranks/loss/rank_1", "ranks/time/forward_ms/rank_1"}
    assert all(after.history(key) == before.history(key) for key in after.keys if "loss" in key)
    assert len(list(job.folder.glob(".trackmerge/*/*"))) == len(
        list(reference.folder.glob(".trackmerge/*/*"))
    )
