"""`gather` and `reduce` on NCCL."""

import pytest

import trackmerge
from tests.support import inside
from tests.timing import forked

pytestmark = pytest.mark.simulated


def program(rank):
    import torch

    from trackmerge.collectives.team import device_for

    chosen = [device_for("cuda:nccl", None).index]
    torch.distributed.init_process_group("nccl")
    mine = torch.tensor([[rank, 10 * rank]] * (rank + 1), device=f"cuda:{rank}")
    results = {
        "uneven": trackmerge.gather(mine).tolist(),
        "numbers": trackmerge.gather([rank / 2]),
        "sum": trackmerge.reduce(mine[0], "sum").tolist(),
        "mean": trackmerge.reduce(float(rank), "mean", weight=rank + 1),
        "max": trackmerge.reduce({"score": mine[0, 1]}, "max")["score"].item(),
    }
    torch.distributed.destroy_process_group()
    held = torch.ones(1, device="cuda:0")
    chosen.append(device_for("cuda:nccl", None).index)
    torch.cuda.set_device(3)
    chosen.append(device_for("cuda:nccl", None).index)
    inside.tell(f"results {rank}", [results, chosen, held.item()])


@pytest.fixture(scope="module")
def results(shared_job):
    forked.run(shared_job, program, 3, optimizers=False)
    return [shared_job.hear(f"results {rank}") for rank in range(3)]


def test_every_rank_gets_the_exact_results(results):
    uneven = [[0, 0], *[[1, 10]] * 2, *[[2, 20]] * 3]
    expected = {"uneven": uneven, "numbers": [0, 0.5, 1], "sum": [3, 30], "mean": 8 / 6, "max": 20}
    assert [own[0] for own in results] == [expected] * 3


def test_plain_numbers_travel_through_the_card_that_the_rank_uses(results):
    """That is the local rank's at first, card 0 once it holds a tensor, and any other that has been chosen."""
    assert results[2][1] == [2, 0, 3]
