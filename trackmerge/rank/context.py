"""The objects that a rank's training thread shares with its background threads.

Logged values go through the recorder. `Facts` holds what is known about the size of a step, and `Reports` holds the
evidence that the hub's diagnosis needs.
"""

from __future__ import annotations

import logging
import numbers
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from trackmerge.model.clock import Clock
from trackmerge.model.code import Code
from trackmerge.model.config import Config
from trackmerge.model.frames import Checksum, Crash, FirstNonfinite, Lineage, Remarks, Survey
from trackmerge.model.manifest import Address
from trackmerge.model.notices import Once
from trackmerge.model.run_calls import CallQueue
from trackmerge.probes.cuda import Devices
from trackmerge.probes.peaks import peak_flops
from trackmerge.rank.crash import describe
from trackmerge.rank.heartbeat import Activity
from trackmerge.rank.link import HubClock
from trackmerge.rank.recorder import Recorder
from trackmerge.rank.values import unboxed

_MAX_CHECKSUMS = 64


class RankContext:
    """Made once for each tracker and process. Its members are never replaced."""

    def __init__(self, config: Config, clock: Clock | None = None) -> None:
        self.config = config
        self.clock = clock or Clock()
        self.activity = Activity(self.clock)
        self.on_exit_order: Callable[[], None] = lambda: None  # The hub has found a stall, and ends the job.
        self.journal_name = ""  # Names the folder of a run that has no id, so that its attempts share one.
        self.attempt: Path | None = None  # On rank 0, its folder in the journal.
        self.remarks = Remarks()
        self.facts = Facts()
        self.reports = Reports()
        self.call_queues: list[CallQueue] = []  # On rank 0, one for each run that counts its own steps.
        self.devices = Devices()
        self.recorder = Recorder(config.max_buffered_values, self.clock, self.activity, self.devices)

    def report_crash(self, error: BaseException) -> None:
        """The rank's next frame tells the hub of it."""
        if "crash" not in (off := self.config.disabled_checks):
            self.reports.crash = describe(error, self.clock.wall(), with_traceback="traceback" not in off)


class Facts:
    """What the user or a framework has said about this rank's steps, and the MFU that follows from it.

    The facts stay valid from one stage of a framework to the next.
    """

    def __init__(self) -> None:
        self.stage: int | None = None
        self.flops_per_step: float | None = None
        self.peak_flops: float | None = None
        self.peak_used = 0.0
        self.cards = ""  # As the sampler names them.
        self.prints_hints = False  # Only rank 0 does, so that a job prints each hint once.
        self.timed = False  # Hooks time the steps, and so give the MFU. Otherwise the logs do.
        self.logs_tokens = False  # The user counts tokens, so a framework's count is left out.
        self.counts_from_zero: bool | None = None  # No step is the user's own. The first logs settle it.
        self.sets_own_steps = False  # Those of an unedited loop are ours, whatever the calls say.
        self._once = Once()
        self._known: tuple[str, float | None] = ("", None)  # The last `cards`, and their peak FLOP/s.

    def describe(self, stage: Any, flops_per_step: Any, peak_flops: Any) -> None:
        stage = unboxed(stage)
        if stage is not None and (isinstance(stage, bool) or not isinstance(stage, numbers.Integral)):
            raise TypeError(f"trackmerge: stage must be a whole number, not {stage!r}")
        if stage is not None and not 0 <= int(stage) < 2**31:
            raise ValueError(f"trackmerge: stage must be from 0 to {2**31 - 1:,}, not {stage!r}")
        flops, peak = _positive("flops_per_step", flops_per_step), _positive("peak_flops", peak_flops)
        self.stage = self.stage if stage is None else int(stage)
        self.flops_per_step, self.peak_flops = flops or self.flops_per_step, peak or self.peak_flops

    def mfu(self, seconds: float, frameworks_flops: float = 0.0) -> float | None:
        """In percent, for a step of this length."""
        if not (flops := self.flops_per_step or frameworks_flops):
            return None
        if (cards := self.cards) != self._known[0]:
            self._known = cards, peak_flops(cards)
        if not (peak := self.peak_flops or self._known[1]):
            if cards:
                self._hint(f"the peak of {cards} is not known")
            return None
        if peak != self.peak_used:
            self.peak_used, source = (
                peak,
                "as given" if self.peak_flops else f"the dense bf16 peak of {cards}",
            )
            if self.prints_hints:
                message = "rate/mfu_percent is a share of %s TFLOP/s, %s."
                self._once.warn(message, f"{peak / 1e12:,.4g}", source, level=logging.INFO)
        return 100 * flops / seconds / peak

    def finish(self) -> None:
        if self.flops_per_step and not (self.peak_flops or self.cards):
            self._hint("no GPU was seen")

    def _hint(self, why: str) -> None:
        if self.prints_hints:
            message = "there is no rate/mfu_percent, because %s. Give the peak with describe(peak_flops=...)."
            self._once.warn(message, why, level=logging.INFO)


def _positive(name: str, value: Any) -> float | None:
    if (value := unboxed(value)) is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"trackmerge: {name} must be a number, such as 989e12, not {value!r}")
    if value <= 0 or not value < 1e100:
        raise ValueError(f"trackmerge: {name} must be above 0 and finite, not {value!r}")
    return float(value)


class Reports:
    """Surveys and checksums are finished on the sender's thread, to spare the one that trains."""

    def __init__(self) -> None:
        self.survey: deque[Callable[[HubClock], Survey | None]] = deque(maxlen=1)
        # Each gives None until its numbers have come from the device.
        self.checksums: deque[Callable[[], Checksum | None]] = deque(maxlen=_MAX_CHECKSUMS)
        # Each gives False until its losses have come from the device, and True if they are finite.
        self.nonfinite: deque[Callable[[], FirstNonfinite | bool]] = deque()
        self.has_nonfinite = False
        self.code: list[Code] | None = None  # The seconds of the largest functions so far, if there is news.
        self.crash: Crash | None = None
        self.beside: list[Address] = []
        self.lineage: Lineage | None = None

    def take_survey(self, clock: HubClock) -> Survey | None:
        return self.survey.pop()(clock)

    def take_nonfinite(self) -> FirstNonfinite | None:
        """Only the first is told."""
        first = None
        while self.nonfinite and (found := self.nonfinite[0]()):
            self.nonfinite.popleft()
            if isinstance(found, FirstNonfinite) and not self.has_nonfinite:
                first, self.has_nonfinite = found, True
        return first

    def take_code(self) -> list[Code] | None:
        code, self.code = self.code, None
        return code

    def take_checksums(self) -> list[Checksum]:
        """Those whose numbers have arrived. One that raises is not tried again."""
        finished = []
        while self.checksums:
            finish = self.checksums.popleft()
            if (checksum := finish()) is None:
                self.checksums.appendleft(finish)
                break
            finished.append(checksum)
        return finished

    def take_crash(self, clock: HubClock) -> Crash | None:
        """The crash, with its time on the hub's clock."""
        crash, self.crash = self.crash, None
        return crash and msgspec.structs.replace(crash, time=crash.time + clock.offset)
