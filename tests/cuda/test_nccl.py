"""Waiting under NCCL: on a stand-in for its record, and on two real cards."""

import json
import statistics
import types

import pytest
import torch

import trackmerge
from tests.support import inside
from tests.support.findings import findings_in
from tests.timing import models
from trackmerge.probes import collectives


@pytest.mark.parametrize(("timing", "named"), [(True, [1]), (False, [])])
def test_only_durations_blame_a_rank_and_never_the_hosts_arrival(timed_job, monkeypatch, timing, named):
    """Rank 1 works 50 ms longer in forward, where rank 0's collective runs as much longer. Rank 0's host is late."""
    job, entries, ranks = timed_job(2), [[], []], []
    config = {"0": {"desc": "default_pg", "ranks": "[0, 1]"}}

    def dump(*_):
        return json.dumps({"entries": entries[rank], "pg_config": config}).encode()

    def collective(module, inputs, output):
        entry = {"process_group": ["0", ""], "profiling_name": "nccl:all_reduce"}
        entry["time_created_ns"] = round((job.clock.wall() + 0.045 * (1 - rank) + 0.001) * 1e9)
        entry["collective_seq_id"], entry["duration_ms"] = (
            len(entries[rank]),
            51 - 50 * rank if timing else None,
        )
        entries[rank].append(entry)

    bindings = types.SimpleNamespace(_dump_nccl_trace_json=dump)
    monkeypatch.setattr(
        collectives, "sys", types.SimpleNamespace(modules={"torch._C._distributed_c10d": bindings})
    )
    for timers in job.timers:
        timers.disown()
        timers.start(2)
        model = models.Model(pause := models.Pauses(forward=100))
        model.body.register_forward_hook(collective)
        ranks.append((model, models.Optimizer(model.parameters(), pause), pause))
    for rank, timers in enumerate(job.timers):
        job.now = 0.0
        timers.instrument(ranks[rank][0], None)
        for step in range(30):
            job.ranks[rank].log({"loss": models.train_step(*ranks[rank])}, step)
        timers.stop()
    run = job.close()
    assert run.values("health/straggler_rank") == named
    assert run.values("ranks/time/wait_ms/rank_0") == [pytest.approx(50)] * 30 * timing


def program(rank):
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    torch.cuda.set_device(rank)
    dist.init_process_group("nccl")

    class Block(torch.nn.Linear):
        def forward(self, inputs):
            torch.cuda._sleep(20_000_000 * (1 + 2 * rank))
            if talks:
                dist.all_reduce(torch.ones(1, device="cuda"))
            return super().forward(inputs)

    for talks in (False, True):
        model = torch.nn.Sequential(Block(8, 8), Block(8, 8)).cuda()
        for part in () if talks else (*model, model):
            fully_shard(part)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with trackmerge.wrap(lambda: inside.FileSink(f"{talks}.jsonl"), dir=str(talks)) as tracker:  # noqa: B023
            tracker.instrument(model)
            for step in range(40):
                (loss := model(torch.ones(4, 8, device="cuda")).mean()).backward()
                optimizer.step()
                tracker.log({"loss": loss.item()}, step)
    dist.destroy_process_group()


@pytest.mark.gpu
def test_a_slow_card_is_named_under_fsdp2_and_through_collectives_in_forward(job):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two cards")
    job.run(program, 2, env={"TORCH_NCCL_ENABLE_TIMING": "1", "NCCL_SOCKET_IFNAME": "lo"})
    for talks in (False, True):
        assert [finding.ranks for finding in findings_in(job.folder / str(talks))] == [(1,)]
    waits = [statistics.median(job.sink("True.jsonl").values(f"ranks/time/wait_ms/rank_{r}")) for r in (0, 1)]
    assert waits[0] > 5 * waits[1]
