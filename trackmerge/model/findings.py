"""What the diagnosis has found."""

from __future__ import annotations

from typing import Literal

import msgspec

FindingKind = Literal[
    "straggler",
    "imbalance",
    "heavy_stage",
    "input_bound",
    "host_bound",
    "stall",
    "resumed",  # A stall is over.
    "crash",
    "aftermath",  # Errors that came after a crash.
    "divergence",
    "lost",
    "cut_off",
    "nonfinite",
]


class Finding(msgspec.Struct, frozen=True):
    """Something that the user should hear about. A finding with no `rank` blames no one."""

    kind: FindingKind
    rank: int | None
    time: float
    step: int | None
    title: str
    text: str
    others: tuple[int, ...] = ()  # Further ranks that it blames.
    cost: float | None = None  # The share of a step that would be saved.

    @property
    def ranks(self) -> tuple[int, ...]:
        return () if self.rank is None else (self.rank, *self.others)
