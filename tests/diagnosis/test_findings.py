"""Four real DDP ranks are slow, then stuck, then frozen. The test reads each finding while it is true."""

import os
import re
import signal
import sys

import pytest

import trackmerge
from tests.support import inside, jobs
from tests.timing import forked

STEPS = 32


def program(rank, steps):
    import torch

    from tests.timing import models

    dist = inside.group()
    pause = models.Pauses(forward=300 if rank == 1 else 100)
    model = torch.nn.parallel.DistributedDataParallel(models.Model(pause))
    optimizer = models.Optimizer(model.parameters(), pause)

    def sink(name, **settings):
        settings = {"flush_interval": "200ms", "close_timeout": 120, **settings}
        return trackmerge.wrap(lambda: inside.FileSink(f"{name}.jsonl"), **settings)

    def read_a_stuck_shard():
        inside.hear("read on", timeout=250)

    tracker = trackmerge.wrap(lambda: [inside.open_mlflow(), inside.open_wandb()], close_timeout=120)
    with tracker, sink("whole") as whole:
        tracker.instrument(model, optimizer)
        for step in range(steps):
            with whole.timed("step"):
                loss = models.train_step(model, optimizer, pause)
            for each in (tracker, whole):
                each.log({"loss": loss}, step=step)
                each.log({"tokens": 10 + rank}, step=step, reduce="sum")

    pause.milliseconds["forward"] = 20
    for case in ("stuck", "frozen"):
        dist.barrier()
        with sink(case, stall_timeout=2) as tracker:
            # Slow starts on a busy machine must not count as gaps in progress, nor as silence.
            if rank == 0:
                inside.until(lambda: inside.FileSink(f"{case}.jsonl").history("process/memory_gib/rank_3"))  # noqa: B023
            dist.barrier()
            tracker.instrument(model, optimizer)
            for step in range(10):
                if step == 8 and (case, rank) == ("stuck", 2):
                    read_a_stuck_shard()
                if step == 8 and (case, rank) == ("frozen", 3):
                    inside.tell("freeze me")
                    inside.hear("thawed", timeout=250)
                loss = models.train_step(model, optimizer, pause)
                if rank != 1:
                    tracker.log({"loss": loss}, step=step)
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(shared_job):
    job = shared_job.with_mlflow()
    parent = forked.start(job, program, 4, steps=STEPS)

    def finding(case):
        inside.until(lambda: job.sink(f"{case}.jsonl").values("health/stalled_rank"), 200, f"a {case} rank")

    finding("stuck")
    job.tell("read on")
    job.hear("freeze me")
    os.kill(frozen := job.hear("pids")[3], signal.SIGSTOP)
    try:
        finding("frozen")
    finally:
        os.kill(frozen, signal.SIGCONT)
    job.tell("thawed")
    job.wait([parent])
    return job


def test_the_slow_rank_is_named_once_with_its_phase(ranks):
    (message,) = [line for line in ranks.messages() if "is slow: its forward" in line]
    assert message.startswith("trackmerge: rank 1 on ")
    mlflow, wandb = ranks.mlflow(), ranks.wandb()
    told = int(re.search(r"its forward phase takes (\d+) ms", message)[1])
    assert 300 <= told <= max(wandb.values("ranks/time/forward_ms/rank_1")) + 1
    assert mlflow.values("health/straggler_rank") == wandb.values("health/straggler_rank") == [1]
    assert sum("is slow" in text for text in mlflow.data.tags.values()) == 1
    assert [record.alert.title for record in wandb.records if record.HasField("alert")] == ["Rank 1 is slow"]


def test_whole_steps_are_equal_so_only_their_waiting_can_name_the_rank(ranks):
    run = ranks.sink("whole.jsonl")
    assert all(sorted(run.values(f"ranks/time/step_ms/rank_{rank}"))[STEPS // 2] > 290 for rank in range(4))
    assert run.values("health/straggler_rank") == ([1] if "time/wait_ms" in run.keys else [])


def test_rates_match_the_steps(ranks):
    for run in (ranks.wandb(), ranks.sink("whole.jsonl")):
        middle = lambda key: sorted(run.values(key))[STEPS // 2]  # noqa: B023, E731
        steps = 1000 / middle("time/step_ms")
        assert len(run.values("rate/steps_per_second")) in (STEPS - 1, STEPS)
        assert middle("rate/steps_per_second") == pytest.approx(steps, rel=0.15)
        assert middle("rate/tokens_per_second") == pytest.approx(46 * steps, rel=0.15)
        assert middle("ranks/rate/tokens_per_second/rank_3") == pytest.approx(13 * steps, rel=0.15)


def test_the_stuck_rank_is_named_with_step_phase_and_stack(ranks):
    assert ranks.sink("stuck.jsonl").history("health/stalled_rank") == [(7, 2)]
    (message,) = [line for line in ranks.messages() if "odd one out" in line]
    assert "rank 2 on " in message
    assert "in phase other after step 7" in message
    assert "in read_a_stuck_shard" in ranks.output()


def test_the_frozen_rank_is_named_by_its_silence(ranks):
    assert ranks.sink("frozen.jsonl").values("health/stalled_rank") == [3]
    assert sum("rank 3 on" in line and "sent nothing" in line for line in ranks.messages()) == 1


def test_the_example_ends_by_naming_its_slow_rank(job):
    process = job.spawn([sys.executable, jobs.ROOT / "examples" / "slow_rank.py"])
    job.wait([process])
    assert job.output().splitlines()[-1] == "The slow rank is rank 1."
