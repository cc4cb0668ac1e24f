"""Unedited scripts under the clusters' launchers, with and without `trackmerge run`."""

import sys

import pytest

from tests.auto.launching import PLAIN, assert_every_rank_is_charted, compare
from tests.cluster.engines import DEEPSPEED, MPIRUN
from tests.cluster.network import IsolatedJob, need_modules, need_programs
from tests.support.jobs import free_port


@pytest.fixture
def bare(tmp_path_factory, empty_store, network):
    job = IsolatedJob(tmp_path_factory.mktemp("bare"), empty_store, network)
    yield job
    job.clean_up()


def test_srun(bare, job, slurm):
    compare(bare, job, ["srun", "--ntasks=2", sys.executable, PLAIN], env=slurm.env)
    assert_every_rank_is_charted(job)


def test_mpirun(bare, job):
    need_programs("mpirun", package="openmpi-bin")
    compare(bare, job, [*MPIRUN, sys.executable, PLAIN])
    assert_every_rank_is_charted(job)


def test_deepspeed_with_zero(bare, job):
    need_modules("deepspeed")
    flags = ["--hostfile=/dev/null", "--num_gpus=2", "--master_addr=127.0.0.1"]
    first, second = (
        ["deepspeed", *flags, f"--master_port={free_port()}", PLAIN, "--model=zero"] for _ in range(2)
    )
    compare(bare, job, second, bare_command=first, env=DEEPSPEED)
    assert_every_rank_is_charted(job)
