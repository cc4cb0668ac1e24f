import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.cuda import cards
from tests.support import inside
from tests.support.jobs import Job

for name in list(os.environ):
    if name.startswith(("TRACKMERGE_", "SLURM_", "WANDB_", "MLFLOW_")) or name in ("RANK", "WORLD_SIZE"):
        del os.environ[name]
os.environ.update(inside.ENVIRONMENT)


def pytest_collection_modifyitems(items):
    for item in items:
        if {"job", "shared_job"} & set(item.fixturenames):
            item.add_marker(pytest.mark.ranks)


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulated") and not cards.are_simulated():
        pytest.skip("`tox -e cuda` runs it")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    @functools.cache
    def create():
        from mlflow import MlflowClient

        folder = tmp_path_factory.mktemp("store")
        before = os.getcwd()
        os.chdir(folder)  # The store's default artifact folder is relative to this.
        try:
            MlflowClient(f"sqlite:///{folder}/mlflow.db").search_experiments()
        finally:
            os.chdir(before)
        return folder / "mlflow.db"

    return create


@pytest.fixture
def store(tmp_path, empty_store):
    """The URI of an empty MLflow store, for a test that starts no job."""
    (tmp_path / "mlflow.db").write_bytes(empty_store().read_bytes())
    return f"sqlite:///{tmp_path}/mlflow.db"


@pytest.fixture
def job(tmp_path, empty_store):
    job = Job(tmp_path, empty_store)
    yield job
    job.clean_up()


@pytest.fixture(scope="module")
def shared_job(tmp_path_factory, empty_store):
    """For one job whose result a module's tests all read."""
    job = Job(tmp_path_factory.mktemp("job"), empty_store)
    yield job
    job.clean_up()


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """The environment in which a process finds the stand-in instead of NVIDIA's library."""
    if not (compiler := shutil.which("cc") or shutil.which("gcc")):
        pytest.skip("no C compiler for the stand-in libnvidia-ml.so.1")
    folder = tmp_path_factory.mktemp("nvml")
    source, library = Path(__file__).parent / "probes" / "nvml.c", folder / "libnvidia-ml.so.1"
    subprocess.run([compiler, "-shared", "-fPIC", "-Wall", "-o", library, source], check=True)
    paths = filter(None, (str(folder), os.environ.get("LD_LIBRARY_PATH")))
    return {"LD_LIBRARY_PATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": None}


@pytest.fixture
def timed_job(tmp_path, monkeypatch):
    """Makes ranks with real timers in this process, on a clock that pauses move without sleeping.

    `finish()` gives the run that a sink would see.
    """
    from tests.support.simulation import Simulation
    from tests.timing import models
    from trackmerge.timing.timers import Timers

    made = []

    def make(ranks=1, **settings):
        job = Simulation(tmp_path / str(len(made)), ranks, **settings)
        monkeypatch.setattr(models.Pauses, "now", staticmethod(job.clock.precise))
        monkeypatch.setattr(models.Pauses, "sleep", staticmethod(job.clock.sleep))
        job.timers = [Timers(rank.context) for rank in job.ranks]
        for timers in job.timers:
            timers.start()
        job.finish = lambda: ([timers.stop() for timers in job.timers], job.close())[1]
        made.append(job)
        return job

    yield make
    for timers in (timers for job in made for timers in job.timers):
        timers.stop()


@pytest.fixture(scope="module")
def browser():
    from tests.support.browser import chromium

    with chromium() as opened:
        yield opened


@pytest.fixture
def show(browser):
    """Opens the report of a run."""
    from tests.support.browser import new_page
    from tests.support.report_page import open_report

    pages = []

    def show(run, **options):
        pages.append(page := new_page(browser, **options))
        return open_report(page, run)

    yield show
    for page in pages:
        assert not page.errors
        assert len(page.requests) == 1, "the report must need nothing but itself"
        page.close()


@pytest.fixture
def synced(monkeypatch):
    """What `trackmerge sync` sends to any MLflow run, without MLflow."""
    from tests.support.runs import Run
    from tests.support.simulation import add_rows
    from trackmerge.backends import registry
    from trackmerge.backends.writer import Writer

    class Recording(Writer):
        def write(self, rows):
            add_rows(run, rows)

    run = Run()
    monkeypatch.setattr(
        registry.backend_named("mlflow"), "writer", lambda address, *_, **__: Recording(address)
    )
    monkeypatch.setattr(registry.backend_named("mlflow"), "view", lambda *_, **__: None)
    monkeypatch.setattr("trackmerge.cli.sync.require", lambda library: None)
    return run
