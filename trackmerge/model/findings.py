"""What the diagnosis has found."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

import msgspec

FindingKind = Literal[
    "straggler",
    "imbalance",
    "heavy_stage",
    "input_bound",
    "host_bound",
    "slowdown",
    "memory",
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
    """Something that the user should hear about. A finding with no `rank` blames no one.

    One with a `subject` is kept up to date: a later one with the same subject replaces it.
    """

    kind: FindingKind
    rank: int | None
    time: float
    step: int | None
    title: str
    text: str
    others: tuple[int, ...] = ()  # Further ranks that it blames, the costliest first.
    cost: float | None = None  # The share of a step that would be saved.
    phase: str | None = None
    since_step: int | None = None
    until_step: int | None = None  # None while it lasts.
    subject: str = ""
    key: str = ""  # Whose chart shows it best, if the kind and the phase do not say.
    is_minor: bool = False  # It has changed too little for anyone to be told again.
    is_withdrawn: bool = False  # It has turned out to be nothing.

    @property
    def ranks(self) -> tuple[int, ...]:
        return () if self.rank is None else (self.rank, *self.others)

    @property
    def is_lasting_stall(self) -> bool:
        return self.kind == "stall" and self.until_step is None

    @property
    def is_news(self) -> bool:
        """One without a text only names a further rank."""
        return bool(self.text) and not self.is_minor


class Found(msgspec.Struct):
    """A finding, as programs read it."""

    kind: str
    ranks: list[int]
    cost: float | None
    text: str
    phase: str | None = None
    since_step: int | None = None
    until_step: int | None = None
    attempt: int | None = None  # From 1.

    @classmethod
    def of(cls, finding: Finding, attempt: int) -> Found:
        kind = "lost" if finding.kind == "cut_off" else finding.kind
        span = finding.step if finding.since_step is None else finding.since_step, finding.until_step
        return cls(kind, list(finding.ranks), finding.cost, finding.text, finding.phase, *span, attempt)


def latest(findings: Iterable[Finding]) -> list[Finding]:
    """The last version of each, in the order in which they were first found."""
    return list({finding.subject or number: finding for number, finding in enumerate(findings)}.values())
