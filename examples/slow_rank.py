"""Trains with DDP on two ranks, one of which has a slow data loader, and lets trackmerge find it.

Run it with `python examples/slow_rank.py`. It needs no GPU, no account and no tracker.
"""

import statistics
import tempfile
import time
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import nn

import trackmerge

RANKS, STEPS, PLANTED = 2, 80, 1
PHASES = ("data", "forward", "backward", "sync", "optimizer", "step")


class History:
    """A sink that keeps every value. Pass `wrap` a W&B or MLflow run to get the same keys there."""

    def __init__(self):
        self.values = defaultdict(list)

    def write(self, rows):
        for row in rows:
            for key, value in row.values.items():
                self.values[key].append(value)


def load_batch(rank):
    time.sleep(0.05 if rank == PLANTED else 0.01)
    inputs = torch.randn(64, 32)
    return inputs, inputs.sin().sum(dim=1, keepdim=True)


def train(rank, meeting_place):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", meeting_place, rank=rank, world_size=RANKS)
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 1))
    )
    optimizer = torch.optim.Adam(model.parameters())

    with trackmerge.wrap(History) as tracker:
        tracker.instrument(model, optimizer)
        history = tracker.target
        for step in range(STEPS):
            with tracker.timed("data"):  # A DataLoader would need no block.
                inputs, targets = load_batch(rank)
            loss = nn.functional.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            tracker.log({"train/loss": loss}, step=step)

    dist.destroy_process_group()
    if rank == 0:
        show(history.values)


def show(values):
    print("\nmedian ms" + "".join(f"{phase:>11}" for phase in PHASES))
    for rank in range(RANKS):
        medians = (statistics.median(values[f"ranks/time/{phase}_ms/rank_{rank}"]) for phase in PHASES)
        print(f"rank {rank:<4}" + "".join(f"{median:11.1f}" for median in medians))
    print("\nSteps take equally long on both ranks, because one waits for the other in sync.")
    named = values["health/straggler_rank"]
    print(f"The slow rank is rank {named[0]:.0f}." if named else "No rank was named.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (f"file://{folder}/store",), RANKS)
