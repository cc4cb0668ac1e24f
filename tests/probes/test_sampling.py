"""Samples from real ranks, read back from a sink."""

import os
import time

import pytest

import trackmerge
from tests.support import inside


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

    shared_job.run(two_nodes, 4, env=env)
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


def holding(rank, mebibytes, current):
    """Stands in for torch's allocator. `mebibytes` and `current` have an entry for each rank."""
    import types

    from trackmerge.probes import cuda

    def stats(index):
        counters = {"all": dict.fromkeys(("current", "peak"), held[index] * 2**20)}
        return {"allocated_bytes": counters, "reserved_bytes": counters}

    held, sink = mebibytes[rank], inside.FileSink()
    api = types.SimpleNamespace(
        device_count=lambda: 4,
        get_device_properties=lambda index: None,
        is_current_stream_capturing=bool,
        current_device=lambda: current[rank],
        memory_stats_as_nested_dict=stats,
    )
    cuda.started = lambda: api
    with trackmerge.wrap(sink, sample_interval="100ms", flush_interval="100ms"):
        inside.until(lambda: len(sink.history("gpu/power_watts/sum")) >= 5)


@pytest.mark.parametrize(
    ("mebibytes", "current", "cards"),
    [
        ([[900, 0, 0, 0], [2, 900, 0, 0]], [0, 1], {"rank_0": 0, "rank_1": 1}),
        ([[900, 0, 0, 0], [2, 900, 0, 0]], [0, 0], {"rank_0": 0, "rank_1": 1}),
        ([[2, 2, 0, 0], [2, 2, 0, 0]], [0, 0], {"rank_0": 0, "rank_1": 1}),
        ([[900, 0, 0, 0], [2, 0, 0, 0]], [0, 1], {"rank_0": 0, "rank_1": 1}),
        (
            [[900, 200, 0, 0], [4000, 0, 900, 900]],
            [0, 2],
            {"rank_0_gpu_0": 0, "rank_0_gpu_1": 1, "rank_1_gpu_2": 2, "rank_1_gpu_3": 3},
        ),
    ],
    ids=["usual", "no set_device", "tiny model", "no model yet", "two cards and a checkpoint"],
)
def test_tensors_that_stray_onto_card_0_do_not_make_it_count_twice(job, stand_in, mebibytes, current, cards):
    job.run(holding, 2, env=stand_in, mebibytes=mebibytes, current=current)
    run, prefix = job.sink(), "gpu/utilization_percent/"
    series = {key.removeprefix(prefix): set(run.values(key)) for key in run.keys if f"{prefix}rank_" in key}
    assert series == {name: {5 + 10 * card} for name, card in cards.items()}
    assert max(run.values("gpu/power_watts/sum")) == 250.5 * len(cards)


def long_step(rank):
    tracker = trackmerge.wrap(inside.FileSink())
    # The same readings again, under a budget that cannot pay for them all.
    thinned = trackmerge.wrap(
        inside.FileSink("thin.jsonl"), sample_interval="100ms", max_values_per_minute=2000
    )
    tracker.log({"loss": 1}, step=0)
    thinned.log({"loss": 1}, step=0)
    began = time.time()
    time.sleep(6.5 - began % 1)
    os.environ["NVML_UTILIZATION"] = "100"
    time.sleep(1)
    os.environ["NVML_UTILIZATION"] = "5"
    time.sleep(began + 10 - time.time())
    tracker.log({"loss": 1}, step=1)
    inside.tell("span", [began, time.time()])
    tracker.close()
    thinned.close()


def test_samples_go_on_during_a_long_step_and_a_spike_survives_thinning(job, stand_in):
    job.run(long_step, env={**stand_in, "NVML_UTILIZATION": 5})
    key, (began, ended) = "gpu/utilization_percent/rank_0", job.hear("span")
    run, thinned = job.sink(), job.sink("thin.jsonl")
    assert 8 <= sum(began <= moment <= ended for moment in run.times(key)) <= 11
    assert run.values(key).count(100) in (1, 2)
    assert len(thinned.values(key)) < 60
    assert 100 in thinned.values(key)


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
