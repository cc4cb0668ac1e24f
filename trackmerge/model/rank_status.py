"""What the hub says about each rank in the journal's status."""

from __future__ import annotations

from typing import Literal

import msgspec


class RankStatus(msgspec.Struct):
    """The hub's latest knowledge of one rank. `seen` is in Unix seconds."""

    rank: int
    state: Literal["awaited", "live", "silent", "lost", "closed", "cut off"] = "awaited"
    node: int = 0
    host: str = ""
    gpu: str = ""
    step: int | None = None
    phase: str = ""
    seen: float = 0.0
    died: float = 0.0  # For rank 0, whose end the hub sees at once.
    wrapped: float = 0.0  # These four are as in `Heartbeat`.
    startup: float | None = None
    loader: bool = False
    peak_flops: float = 0.0
    instrumented: bool = False
    counts_from_zero: bool = False
    raised: bool = False  # It has ended with an error.
