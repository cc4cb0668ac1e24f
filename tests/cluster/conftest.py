"""Jobs under real schedulers and engines. They are collected only when this folder, or a file in it, is named."""

from pathlib import Path

import pytest

from tests.cluster.network import IsolatedJob, Network
from tests.cluster.slurm import Slurm

HERE = Path(__file__).parent
ALWAYS = "test_slurm_cancel.py"


def pytest_ignore_collect(collection_path, config):
    named = [Path(config.invocation_params.dir, name.partition("::")[0]).resolve() for name in config.args]
    optional = collection_path.name.startswith("test_") and collection_path.name != ALWAYS
    return True if optional and not any(path.is_relative_to(HERE.resolve()) for path in named) else None


@pytest.fixture(scope="module")
def network():
    with Network() as network:
        yield network


@pytest.fixture
def job(tmp_path, empty_store, network):
    """As elsewhere, but all that it starts sees only loopback."""
    job = IsolatedJob(tmp_path, empty_store, network)
    yield job
    job.clean_up()


@pytest.fixture
def slurm(request, tmp_path_factory, network):
    """A test may choose how it tracks processes, through an indirect parameter."""
    with Slurm(tmp_path_factory.mktemp("slurm"), network, getattr(request, "param", "linuxproc")) as slurm:
        yield slurm
