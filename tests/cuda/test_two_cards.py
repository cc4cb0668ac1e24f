"""What needs two cards, and runs on real ones as well as on simulated ones."""

import statistics

import pytest
import torch

import trackmerge
from tests.support import inside
from tests.support.findings import findings_in

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two cards")]


def two_cards(rank):
    import torch

    sink = inside.FileSink()
    with trackmerge.wrap(sink, sample_interval="50ms", flush_interval="100ms") as tracker:
        held = [torch.empty(2**30, dtype=torch.uint8, device=f"cuda:{index}") for index in (0, 1)]
        key = f"gpu/memory_allocated_gib/rank_0_gpu_{len(held) - 1}"
        inside.until(lambda: tracker.log({"loss": 1}) or (None, 1) in sink.history(key))


def test_a_rank_that_drives_two_cards_reports_each(job):
    job.run(two_cards)
    run = job.sink()
    assert {f"gpu/utilization_percent/rank_0_gpu_{index}" for index in (0, 1)} <= run.keys
    assert run.values("gpu/memory_used_gib/sum")[-1] > run.values("gpu/memory_reserved_gib/sum")[-1] >= 2


def on_cards(rank):
    import torch

    card = torch.device("cuda", rank)
    dist = torch.distributed
    dist.init_process_group("nccl")
    data = {"x": torch.ones(rank + 1, device=card), "y": torch.ones(2, device=card)}
    results = [*trackmerge.gather(data).values(), trackmerge.reduce(data["y"], "sum")]
    assert trackmerge.gather(["text"]) == ["text"] * dist.get_world_size()
    assert all(result.device == card for result in results)
    inside.tell(
        f"cards-{rank}", [i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)]
    )
    dist.destroy_process_group()


def test_no_rank_opens_a_context_on_another_card(job):
    job.run(on_cards, 2)
    assert [job.hear(f"cards-{rank}") for rank in range(2)] == [[0], [1]]


def slow_card(rank):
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


def test_a_slow_card_is_named_under_fsdp2_and_through_collectives_in_forward(job):
    job.run(slow_card, 2, env={"TORCH_NCCL_ENABLE_TIMING": "1", "NCCL_SOCKET_IFNAME": "lo"})
    for talks in (False, True):
        assert [finding.ranks for finding in findings_in(job.folder / str(talks))] == [(1,)]
    waits = [statistics.median(job.sink("True.jsonl").values(f"ranks/time/wait_ms/rank_{r}")) for r in (0, 1)]
    assert waits[0] > 5 * waits[1]
