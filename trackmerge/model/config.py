"""The settings of a job, as every part reads them."""

from __future__ import annotations

from typing import Literal

import msgspec

Layout = Literal["keys", "runs"]


class Config(msgspec.Struct, frozen=True):
    """Settings once they are checked, in seconds and bytes. The defaults are the product's."""

    flush_interval: float = 5.0
    sample_interval: float | None = 1.0
    every_n_steps: int = 1
    per_rank: tuple[str, ...] = ("*",)
    max_rank_series: int = 64
    max_values_per_minute: int = 30_000
    stall_timeout: float = 120.0
    close_timeout: float = 30.0
    dir: str = ".trackmerge"
    disabled: bool = False
    hub_host: str | None = None
    hub_port: int | None = None
    max_buffered_values: int = 4_000_000
    max_journal_size: int = 10 * 2**30
    instrument: bool = True
    extra_stats: tuple[str, ...] = ()
    layout: Layout = "keys"
    disabled_checks: tuple[str, ...] = ()
    chosen: tuple[str, ...] = ()  # No setting. It lists those that the user has set, even if to the default.
    quiet: bool = False  # No setting. `trackmerge doctor` has no use for links to its trial run.
