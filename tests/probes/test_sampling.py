"""Samples from real ranks, read back from a sink."""

import itertools
import math
import os
import time

import pytest

import trackmerge
from tests.support import inside
from tests.support.simulation import Simulation
from tests.timing import forked
from trackmerge.probes import stat


def two_nodes(rank):
    import psutil

    from tests.probes import machine

    psutil.PROCFS_PATH = machine.describe(os.path.abspath(f"machine-{rank}"), used_gib=[8, 12][rank // 2])
    os.symlink(f"/proc/{os.getpid()}", f"{psutil.PROCFS_PATH}/{os.getpid()}")
    sink = inside.FileSink()
    dist = inside.group()
    with trackmerge.wrap(sink, sample_interval="200ms", flush_interval="200ms") as tracker:
        for step in range(40):
            with tracker.timed("work"):
                time.sleep(0.06 if rank == 3 else 0.01)
            if step == 20 and rank == 0:
                inside.until(lambda: [v for _, v in sink.history("host/memory_used_gib/sum")].count(20) >= 3)
            dist.barrier()
            tracker.log({"loss": 1}, step=step)
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def nodes(shared_job, stand_in):
    def env(rank):
        cards = {"CUDA_VISIBLE_DEVICES": "3,1", "NVML_UTILIZATION": ["0,20,0,10", "0,40,0,30"][rank // 2]}
        faults = {"NVML_FAIL_POWER": 3, "NVML_REASONS": 0x20 * (rank == 3)}
        return {**stand_in, **cards, **faults, "GROUP_RANK": rank // 2, "LOCAL_RANK": rank % 2}

    forked.run(shared_job, two_nodes, 4, env=env, optimizers=False)
    return shared_job


def test_each_rank_reports_its_own_card(nodes):
    run = nodes.sink()
    assert [set(run.values(f"gpu/utilization_percent/rank_{r}")) for r in range(4)] == [
        {10},
        {20},
        {30},
        {40},
    ]
    assert 25 in run.values("gpu/utilization_percent/mean")
    assert 3 in run.values("gpu/utilization_percent/max_rank")
    assert max(run.values("gpu/memory_used_gib/sum")) == 12
    assert "gpu/utilization_percent/sum" not in run.keys


def test_each_node_reports_its_host_once(nodes):
    run = nodes.sink()
    series = {key: set(run.values(key)) for key in run.keys if key.startswith("host/memory_used_gib/node")}
    assert series == {"host/memory_used_gib/node_0": {8}, "host/memory_used_gib/node_1": {12}}
    assert max(run.values("host/memory_used_gib/sum")) == 20
    assert {"host/cpu_percent/node_1", "process/cpu_percent/rank_3", "process/memory_gib/rank_3"} <= run.keys


def test_unsupported_power_is_absent_without_noise(nodes):
    assert not [key for key in nodes.sink().keys if key.startswith("gpu/power")]
    assert [line for line in nodes.warnings() if "is slow" not in line] == []


def test_a_slow_rank_is_named_with_its_card_and_throttling(nodes):
    (message,) = nodes.warnings()
    assert all(part in message for part in ("rank 3 on", "Stand-in GPU-ab111111", "work phase", "by heat"))


def long_step(rank):
    sink, key = inside.FileSink(), "gpu/utilization_percent/rank_0"
    with trackmerge.wrap(sink, flush_interval="100ms") as tracker:
        tracker.log({"loss": 1}, step=0)
        inside.until(lambda: sink.history(key))
        os.environ["NVML_UTILIZATION"] = "100"
        inside.until(lambda: (None, 100) in sink.history(key))
        tracker.log({"loss": 1}, step=1)


def test_samples_go_on_during_a_long_step_once_a_second(job, stand_in):
    job.run(long_step, env={**stand_in, "NVML_UTILIZATION": 5})
    run, key = job.sink(), "gpu/utilization_percent/rank_0"
    began, ended = run.times("loss")
    assert any(value == 100 and began < moment < ended for _, value, moment in run.points[key])
    # A busy machine may skip a second, but not all of them.
    seconds = [math.floor(moment + 0.1) for moment in run.times(key)]
    assert min(later - earlier for earlier, later in itertools.pairwise(seconds)) == 1


def test_a_spike_in_a_long_step_survives_thinning(tmp_path):
    job = Simulation(tmp_path, 1, sample_interval=0.1, max_values_per_minute=2000)
    others = {stat(f"gpu/other_{index}"): 1 for index in range(20)}
    for tenth in range(100):
        job.ranks[0].sample({stat("gpu/utilization_percent"): 100 if 60 <= tenth < 70 else 5, **others})
        job.advance(0.1, interval=0.1)
    values = job.close().values("gpu/utilization_percent/rank_0")
    assert len(values) < 60 and 100 in values


def idle(rank):
    sink = inside.FileSink()
    with trackmerge.wrap(sink, flush_interval="100ms") as tracker:
        tracker.log({"loss": 1})
        if os.environ["TRACKMERGE_SAMPLE_INTERVAL"] != "off":
            inside.until(lambda: sink.history("host/cpu_percent/node_0"))


@pytest.mark.parametrize(("interval", "sections"), [("50ms", {"loss", "host", "process"}), ("off", {"loss"})])
def test_without_a_gpu_there_are_no_gpu_keys_and_no_noise(job, interval, sections):
    job.run(idle, env={"CUDA_VISIBLE_DEVICES": "", "TRACKMERGE_SAMPLE_INTERVAL": interval})
    assert {key.partition("/")[0] for key in job.sink().keys} == sections
    assert job.warnings() == []
