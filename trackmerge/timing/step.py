"""The record of one step, and the stretches of time that it is added up from."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import msgspec

from trackmerge.model import keys
from trackmerge.model.code import Place
from trackmerge.timing.parts import COMPUTING, OTHER, STEP, Part


class Sample(NamedTuple):
    """Where the training thread was at one moment."""

    time: float
    weight: float  # The seconds that it stands for.
    place: Place
    computes: bool  # It was in a model, in compiled code or in a collective.


class Stretch(msgspec.Struct, gc=False):
    """The time between two ends of spans. `began` and `ended` are on the host's clock."""

    part: Part
    began: float
    ended: float
    site: Any  # Of the loader or the inference that it lies in.
    ms: float  # On the device, if the rank uses one.
    host: float  # The milliseconds of that for which the device had nothing to do but wait for the host.
    issued: int = 0  # How many operations the rank's process groups began in it.
    event: Any = None  # At its end, until the device has passed it.
    samples: tuple[Sample, ...] = ()


class Inference(msgspec.Struct):
    """A call of a model without gradients, or in eval mode."""

    site: Hashable  # The model, and the line that called it.
    model: int
    is_trained: bool  # An optimizer of ours updates this very model.
    in_training_mode: bool
    has_gradients: bool
    in_training_step: bool = False  # A framework says that this is no evaluation.
    is_forward: bool = False  # A backward pass has shown it to be.


class Column(NamedTuple):
    """A part, as the ranks compare it. A gap is told from the step's other gaps by the span that follows it."""

    name: str
    phase: str
    kind: str


class Amount(msgspec.Struct):
    """What a step has in one column. The fields are sums of those of `Stretch`."""

    ms: float = 0.0
    host: float = 0.0
    issued: int = 0
    samples: tuple[Sample, ...] = ()


class Step(msgspec.Struct):
    """One turn of the training loop, in milliseconds. Until an optimizer is seen, that may be a micro-batch."""

    began: float
    is_split: bool  # Each phase is measured, and the step can be surveyed.
    ended: float = 0.0

    # Which step it is.
    number: int = 0
    counted: bool = False  # The number is the count of updates, which all ranks share.
    stepped: bool = False  # An optimizer has stepped in it.
    step: int | None = None  # The user's or the framework's.
    implied: bool = False  # Its log gave no step, so `step` is only the number of such logs.
    placed: int | None = None  # For one that is not counted, the step that its times went to.

    is_cut: bool = False  # The job ended before its optimizer stepped, perhaps after a long hang.
    is_rest: bool = False  # It is only what followed the last step, so its gaps belong to no step.
    hooked: bool = False  # Hooks saw training in it.
    has_block: bool = False  # It has a block named `step`. Gaps outside that block are not part of it.
    averaged: bool = False  # DDP averages its gradients, beside the backward pass.
    phases: dict[str, float] = {}
    host: float = 0.0  # So much of `other` held the step up on the host. The rest of it is compute.
    blocks: dict[str, float] = {}  # And pauses.
    paused: float = 0.0
    collecting: float = 0.0  # The garbage collector's.
    flops: float = 0.0
    tokens: float = 0.0
    losses: list[Any] = []  # The scalars on which `backward` was called.
    values: dict[str, Any] = {}  # To be logged at this step, once that is known.

    # Only for surveys.
    columns: dict[Column, Amount] = {}
    marks: list[tuple[float, float, Column]] = []  # The ends of the latest stretches, on the host's clock.
    is_marked: bool = True  # No stretch is missing there.

    def absorb(self, other: Step) -> None:
        """Adds the times of another turn that belongs to the same step."""
        for own, more in ((self.phases, other.phases), (self.blocks, other.blocks)):
            for name, value in more.items():
                own[name] = own.get(name, 0.0) + value
        self.host, self.paused = self.host + other.host, self.paused + other.paused
        self.flops, self.tokens = self.flops + other.flops, self.tokens + other.tokens
        self.stepped, self.hooked = self.stepped or other.stepped, self.hooked or other.hooked
        self.has_block, self.is_split = self.has_block or other.has_block, self.is_split and other.is_split
        self.losses += other.losses
        self.values |= other.values
        self.ended = max(self.ended, other.ended)
        if self.step is None:
            self.step = other.step

    def times(self) -> dict[str, float]:
        """By the names of the `time/` keys. Blocks alone do not say how long a step is."""
        phases = self.phases
        if self.is_cut:
            return dict(self.blocks)
        if not (self.hooked or self.has_block):
            return {name: ms for name, ms in phases.items() if name != OTHER} | self.blocks
        times = {STEP: sum(phases.values()), **self.blocks}
        if "data" in phases:
            times["data"] = phases["data"]
        if self.hooked or not phases.keys().isdisjoint(COMPUTING):
            times[keys.HOST] = self.host
            if self.is_split:
                times |= phases
        return times
