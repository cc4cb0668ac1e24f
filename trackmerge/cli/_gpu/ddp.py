"""The trials that all processes make together, in one process group. Rank 0 judges them."""

from __future__ import annotations

import time

import torch
import torch.distributed as dist

from trackmerge.cli._gpu.rig import Busy, Received, Rig, Skipped, expect, tracking
from trackmerge.collectives import gather, reduce
from trackmerge.model import keys
from trackmerge.tracker.tracker import Tracker

_STEP_SECONDS = 0.02
_ROUND, _MOST_ROUNDS = 40, 6
_STALL_TIMEOUT, _HANG_SECONDS = 4.0, 14.0


class _Training:
    """An instrumented DDP model, which logs its rank plus the step as its loss."""

    def __init__(self, rig: Rig, tracker: Tracker, seconds: float = _STEP_SECONDS) -> None:
        self.step = 0
        self._tracker, self._inputs = tracker, torch.ones(2, 4, device=rig.device)
        self._model = torch.nn.parallel.DistributedDataParallel(Busy(rig, seconds))
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=0.0)
        tracker.instrument(self._model, self._optimizer)

    def run(self, steps: int) -> None:
        """It ends as a real loop does now and then, by reading the loss."""
        for _ in range(steps):
            loss = self._model(self._inputs).sum()
            loss.backward()
            self._optimizer.step()
            self._tracker.log({"loss": torch.full_like(loss, dist.get_rank() + self.step)}, step=self.step)
            self.step += 1
        loss.item()


def job(rig: Rig) -> str:
    """With one card too."""
    rank, size = dist.get_rank(), dist.get_world_size()
    with tracking() as (tracker, received):
        _Training(rig, tracker).run(_ROUND)
        mine = torch.tensor([float(rank)], device=rig.device)
        gathered, total = gather(mine).tolist(), float(reduce(mine, "sum"))
    expect(
        gathered == list(range(size)) and total == sum(gathered), f"gather gave {gathered}, reduce {total}"
    )
    if rank == 0:
        means = [step + (size - 1) / 2 for step in range(_ROUND)]
        expect(received["loss"] == means, f"the merged loss is wrong: {received['loss']}")
        expect(steps := len(received["time/forward_ms"]), "no phase times arrived")
        expect(steps == _ROUND, f"only {steps} of {_ROUND} steps have phase times")
        expect(not _blamed(received), f"an even job got findings: {_blamed(received)}")
    return f"{_ROUND} steps on {size} rank{'s' * (size > 1)}: values, phases, gather and reduce are right"


def slow_rank(rig: Rig) -> str:
    """Only the card is slow. Its host launches kernels as fast as the others do."""
    culprit = _culprit()
    with tracking() as (tracker, received):
        training = _Training(rig, tracker, _STEP_SECONDS * (3 if dist.get_rank() == culprit else 1))
        for _ in range(_MOST_ROUNDS):
            training.run(_ROUND)
            if reduce(len(_blamed(received)), "max"):
                break
    _expect_blame(received, "straggler", culprit)
    return f"rank {culprit} was named within {training.step} steps"


def hang(rig: Rig) -> str:
    """One rank stops for a while, and the others wait for it in a collective."""
    culprit = _culprit()
    with tracking(stall_timeout=_STALL_TIMEOUT) as (tracker, received):
        (training := _Training(rig, tracker)).run(10)
        if dist.get_rank() == culprit:
            time.sleep(_HANG_SECONDS)
        training.run(1)
    _expect_blame(received, "stall", culprit)
    return f"rank {culprit} was named during a hang of {_HANG_SECONDS:.0f} s"


def _culprit() -> int:
    if dist.get_world_size() < 2:
        raise Skipped("it needs two cards")
    return dist.get_world_size() - 1


def _blamed(received: Received) -> dict[str, set[int]]:
    return {kind: set(map(int, received[key])) for kind, key in keys.HEALTH.items() if received[key]}


def _expect_blame(received: Received, kind: str, culprit: int) -> None:
    if dist.get_rank() == 0:
        found = _blamed(received)
        expect(
            found == {kind: {culprit}}, f"rank {culprit} was planted, but the findings are: {found or 'none'}"
        )
