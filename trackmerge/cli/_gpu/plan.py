"""What `doctor` tells a process that makes trials, and what it hears back. Neither needs torch."""

from __future__ import annotations

from typing import Literal

import msgspec

ALONE = ("readings", "tensors", "weights", "graph", "memory", "event times")
TOGETHER = ("DDP", "slow rank", "hang")


class Plan(msgspec.Struct):
    """One process's part. `meeting` is the address of its group's store."""

    card: int
    rank: int
    world_size: int
    meeting: str
    trials: tuple[str, ...] = (*ALONE, *TOGETHER)


class Result(msgspec.Struct):
    """How one trial went on one rank."""

    rank: int
    trial: str
    state: Literal["ok", "FAIL", "skip"]
    text: str
