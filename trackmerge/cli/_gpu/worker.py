"""The process that makes the trials on one card. A crash or a hang here leaves `doctor` able to report it."""

from __future__ import annotations

import datetime
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch.distributed as dist

from trackmerge.cli._gpu import ddp, one_card, smi
from trackmerge.cli._gpu.plan import TOGETHER, Plan, Result
from trackmerge.cli._gpu.rig import Failed, Rig, Skipped
from trackmerge.model.redaction import brief

_GROUP_TIMEOUT = datetime.timedelta(seconds=90)
_TRIALS: dict[str, Callable[[Rig], str]] = {
    "readings": smi.readings,
    "tensors": one_card.tensors,
    "weights": one_card.weights,
    "graph": one_card.graph,
    "memory": one_card.memory,
    "event times": one_card.event_times,
    "DDP": ddp.job,
    "slow rank": ddp.slow_rank,
    "hang": ddp.hang,
}


def main() -> None:
    """The arguments are the plan, and the file to which each result is added as soon as it is known."""
    plan = msgspec.json.decode(sys.argv[1], type=Plan)
    rig = Rig(plan.card)
    for name in plan.trials:
        if name in TOGETHER and not dist.is_initialized():
            dist.init_process_group("nccl", plan.meeting, _GROUP_TIMEOUT, plan.world_size, plan.rank)
        with Path(sys.argv[2]).open("ab") as results:
            results.write(msgspec.json.encode(_attempt(name, rig, plan.rank)) + b"\n")
    if dist.is_initialized():
        dist.destroy_process_group()


def _attempt(name: str, rig: Rig, rank: int) -> Result:
    try:
        return Result(rank, name, "ok", _TRIALS[name](rig))
    except Skipped as reason:
        return Result(rank, name, "skip", str(reason))
    except Failed as reason:
        return Result(rank, name, "FAIL", str(reason))
    except Exception as error:
        traceback.print_exc()
        return Result(rank, name, "FAIL", f"it raised {brief(error)}")
