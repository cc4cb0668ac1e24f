"""The settings of a job. Each is declared here once, with its default and the values that it accepts.

This module does not import pydantic, which would double the time that `import trackmerge` takes. When the user
gives a setting, `settings.py` builds a pydantic model from these declarations and checks the value with it.
"""

from __future__ import annotations

from typing import Annotated, Literal, NamedTuple

import msgspec

Layout = Literal["keys", "runs"]
Syntax = Literal[
    "plain",
    "duration",
    "duration or off",
    "count",
    "size",
    "path",
    "globs",
    "checks",
    "word",
    "urls",
    "command",
]

CHECKS = (
    *("straggler", "imbalance", "heavy_stage", "input_bound", "stall", "crash", "divergence", "lost"),
    *("nonfinite", "traceback", "waiting", "host_bound", "stacks", "slowdown", "memory"),
)
SECRETS = ("notify", "on_finding")
_A_YEAR = 365 * 86400


class Accepts(NamedTuple):
    """The values that a setting accepts. The limits have pydantic's names, and apply to the parsed value."""

    syntax: Syntax  # Chooses the parser in `settings.py`.
    description: str  # Completes "Give ..." in the error for a bad value.
    gt: float | None = None
    ge: float | None = None
    le: float | None = None
    pattern: str | None = None


_A_DURATION = "a duration such as 5s, 500ms or 2min, where a bare number is seconds"
_Duration = Annotated[float, Accepts("duration", _A_DURATION, gt=0, le=_A_YEAR)]
_Switch = Annotated[bool, Accepts("plain", "true or false (also 1, 0, yes, no, on, off)")]


class Config(msgspec.Struct, frozen=True):
    """Checked settings, in seconds and bytes. Journals store it, so a new field needs a default."""

    flush_interval: _Duration = 5.0
    sample_interval: Annotated[
        float | None,
        Accepts(
            "duration or off", "a duration from 50ms up, such as 1s or 200ms, or off", ge=0.05, le=_A_YEAR
        ),
    ] = 1.0
    every_n_steps: Annotated[int, Accepts("count", "a whole number from 1 up", ge=1)] = 1
    per_rank: Annotated[tuple[str, ...], Accepts("globs", "globs separated by commas, or none")] = ("*",)
    max_rank_series: Annotated[int, Accepts("count", "a whole number from 0 up", ge=0)] = 64
    max_values_per_minute: Annotated[
        int, Accepts("count", "a whole number from 1 up, such as 30000", ge=1)
    ] = 30_000
    stall_timeout: _Duration = 120.0
    close_timeout: Annotated[float, Accepts("duration", _A_DURATION, ge=0, le=_A_YEAR)] = 30.0
    dir: Annotated[str, Accepts("path", "the path of a folder")] = ".trackmerge"
    disabled: _Switch = False
    hub_host: Annotated[
        str | None, Accepts("plain", "an address, host name or network interface", pattern=r"^[\w.:%-]+$")
    ] = None
    hub_port: Annotated[int | None, Accepts("count", "a port from 1 to 65535", ge=1, le=65535)] = None
    max_buffered_values: Annotated[int, Accepts("count", "a whole number from 100 up", ge=100)] = 4_000_000
    max_journal_size: Annotated[
        int, Accepts("size", "a size from 1kB up, such as 500MB or 10GiB", ge=1000)
    ] = 10 * 2**30
    instrument: _Switch = True
    extra_stats: Annotated[tuple[str, ...], Accepts("globs", "globs separated by commas, all, or none")] = ()
    layout: Annotated[Layout, Accepts("word", "keys or runs")] = "keys"
    disabled_checks: Annotated[
        tuple[str, ...], Accepts("checks", f"all, none, or some of {', '.join(CHECKS)}")
    ] = ()

    # These two may hold secrets, so they are never stored or printed.
    notify: Annotated[
        tuple[str, ...], Accepts("urls", "Apprise URLs such as slack://..., separated by spaces or commas")
    ] = ()
    on_finding: Annotated[
        str,
        Accepts("command", "a command and its arguments, quoted as for a shell, with no pipe or redirection"),
    ] = ""
    exit_on_stall: Annotated[
        float | None, Accepts("duration or off", f"{_A_DURATION}, or off", gt=0, le=_A_YEAR)
    ] = None

    # These two are not settings, so they have no `Accepts`.
    chosen: tuple[str, ...] = ()  # The settings that the user has given, even if with the default value.
    quiet: bool = False  # Print no links to the results. `trackmerge doctor` sets it for its trial run.

    @property
    def stall_patience(self) -> float:
        """A stall must be found before the job can be ended for it."""
        return min(self.stall_timeout, self.exit_on_stall or self.stall_timeout)

    def without_secrets(self) -> Config:
        return msgspec.structs.replace(self, notify=(), on_finding="")
