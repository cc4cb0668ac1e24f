"""From frames to blocks of rows and findings. It does no I/O, so a command can run it without a hub."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable

import numpy as np

from trackmerge.diagnosis.findings import Diagnosis
from trackmerge.diagnosis.rule import Evidence
from trackmerge.diagnosis.waiting import Surveys
from trackmerge.diagnosis.work import Windows
from trackmerge.hub.remarks import RemarkChecks
from trackmerge.hub.wait_cells import WaitCells
from trackmerge.journal.entries import Head
from trackmerge.merge.frame_keys import FrameKeys
from trackmerge.merge.merger import Merger
from trackmerge.merge.rationing import Rationer, strictest
from trackmerge.merge.roster import Roster
from trackmerge.merge.rows import RowMaker
from trackmerge.model import keys
from trackmerge.model.frames import Frame
from trackmerge.model.manifest import Manifest, Ration, Volume
from trackmerge.model.notices import Once
from trackmerge.model.records import MAX_KEYS_PER_JOB, Change, Finding, Points
from trackmerge.wire.messages import Refused

logger = logging.getLogger(__name__)

# Takes a block, and how many of its shares were in earlier blocks.
Emit = Callable[[Head, Points, int], None]

_HEALTH_INTERVAL = 5.0
_MAX_HEALTH_POINTS = 64


class Publisher:
    """Taking a frame is quick. The work is done in `merge`, which can be spread over many calls.

    `now` is the hub's own clock, in seconds from any start.
    """

    def __init__(self, manifest: Manifest, ration: Ration, emit: Emit, now: float) -> None:
        config = manifest.config
        self.roster = Roster(manifest.world_size, config.stall_timeout, now)
        self.merger = Merger(self.roster)
        self.findings: list[Finding] = []
        self.keys = FrameKeys(self.merger)
        self._emit = emit
        self._diagnosis = Diagnosis(self.roster, config)
        self._surveys, self._windows = Surveys(self.roster), Windows(self.roster)
        self._waits = WaitCells(self.merger, config.every_n_steps)
        self._maker = RowMaker(config, manifest.world_size, now)
        volumes = [address.volume for address in manifest.sinks if address.volume]
        # With no such sink it is done all the same, for `trackmerge sync --to`.
        self._rationer = Rationer(strictest(volumes or [Volume.of(config)]), ration, now)
        self._sinks = manifest.sinks
        self._remarks = RemarkChecks()
        self._reported, self._reported_at = 0, now
        self._once = Once()

    @property
    def ration(self) -> Ration:
        return self._rationer.ration

    @property
    def dropped(self) -> int:
        """By the hubs of this attempt, apart from what their journal has dropped."""
        return self.merger.dropped + self.roster.missing

    def recall(self, head: Head, *, visited: bool) -> None:
        """Takes back a block of an earlier hub. The findings of a `visited` one are in its checkpoint."""
        self._maker.recall(head.rows)
        self._reported = head.dropped
        self.findings += [] if visited else head.findings

    def resume(self) -> None:
        """Call it when all is recalled and restored, before the first frame."""
        self._diagnosis.recall(self.findings)
        self.keys.resume()

    def take(self, frame: Frame, now: float) -> bool:
        """Says whether the frame is new."""
        if not self.roster.admits(frame.origin):
            raise Refused(f"this job has no rank {frame.origin.rank}, or another process has it")
        numbers = self.keys.numbers(frame.keys)
        if new := self.roster.hear(frame, now, time.time()):
            self.merger.add(frame.origin.rank, numbers, frame.finished, frame.open, now)
            for note in frame.axes:
                self._maker.axes.add(note)
            if frame.remarks:
                self._remarks.hear(frame.origin.rank, frame.remarks, now)
            if frame.survey:
                self._surveys.hear(frame.origin.rank, frame.survey, now)
            if frame.crash or frame.checksums:
                self._diagnosis.examine(Evidence(now, time.time(), report=frame))
        return new

    def merge(self, now: float, *, everything: bool, until: float = math.inf) -> None:
        """Publishes what is ready. It starts no further batch after `until`, on `time.monotonic`."""
        steps = self._surveys.settle(now, everything=everything)
        self._waits.hold(steps)
        self._publish(now, everything, until)
        for work in self._windows.add(steps, self._surveys.stages):
            self._diagnosis.examine(Evidence(now, time.time(), work=work))
        if self._waits.release(now):
            self._publish(now, everything, until)

    def _publish(self, now: float, everything: bool, until: float) -> None:
        for points in self.merger.publish(now, everything=everything):
            if len(points.table):
                self._diagnosis.examine(Evidence(now, time.time(), points))
                self._remarks.observe(points)
                self._waits.observe(points)
                for name in self.keys.take_new_names():
                    self._maker.reserve(name)
                self._maker.add(points, points.changes != Change.SAME_VALUE)
                self._write(points, now, repeated=int(np.count_nonzero(points.changes)))
            if time.monotonic() > until:
                return

    def review(self, now: float, dropped_elsewhere: int, *, closing: bool) -> None:
        """Publishes what comes of time passing: findings, the count of dropped values, and thinned windows."""
        self._diagnosis.examine(Evidence(now, time.time(), closing=closing))
        self._remarks.check(now, closing=closing)
        self._report_dropped(dropped_elsewhere + self.dropped + self.roster.dropped(), now, urgent=closing)
        self._write(Points.empty(), now, closing=closing)

    def end(self) -> None:
        """Call it after a closing review. No more points will be published."""
        if left_out := self._maker.budget.give_up():
            self._once.warn(
                "the run ended before TRACKMERGE_MAX_VALUES_PER_MINUTE had room for the last per-rank values and "
                "extremes of %s keys, so the tracker lacks those. Merged curves are whole, and the report and "
                "`trackmerge export` have every value.",
                f"{left_out:,}",
                level=logging.INFO,
            )
        if self._maker.matched_nothing():
            self._once.warn(
                "TRACKMERGE_PER_RANK matched no key, so the tracker has no per-rank series. "
                "It takes globs separated by commas, such as train/*,gpu/*. The report has every rank."
            )

    def _write(self, points: Points, now: float, *, repeated: int = 0, closing: bool = False) -> None:
        findings = self._diagnosis.take()
        for finding in findings:
            if finding.text:
                logger.warning("trackmerge: %s", finding.text)
            for rank in finding.ranks[:_MAX_HEALTH_POINTS] if finding.kind in keys.HEALTH else ():
                step = self.roster.last_step if finding.step is None else finding.step
                self._maker.add_health(keys.HEALTH[finding.kind], rank, step, finding.time)
        self.findings += findings
        rows = self._maker.take(now, closing=closing)
        rationed = self._rationer.take(rows, now, closing=closing)
        if rows or rationed or findings or len(points.table):
            said = [finding for finding in findings if finding.text]
            self._emit(Head(rows, said, self._reported, rationed), points, repeated)
        for address in [each for each in self._sinks if each.volume] if self._rationer.thinning else ():
            has_quota = address.volume and address.volume.quota is not None
            self._once.warn(
                "from here on %s gets only each window's extremes of the series that trackmerge adds, %s. Your own "
                "curves, the report and the journal keep every point.%s",
                address.label,
                "to stay within a fifth of the run's quota"
                if has_quota
                else "because too many values slow it down",
                "" if has_quota else " Set TRACKMERGE_MAX_VALUES_PER_MINUTE to lift this.",
                level=logging.INFO,
            )
        if self._maker.budget.thinned:
            self._once.warn(
                "per-rank series are over TRACKMERGE_MAX_VALUES_PER_MINUTE, so the tracker gets each window's "
                "extremes. Merged curves and the journal keep every point.",
                level=logging.INFO,
            )

    def _report_dropped(self, total: int, now: float, *, urgent: bool) -> None:
        if total > self._reported and (urgent or now - self._reported_at > _HEALTH_INTERVAL):
            if self.merger.dropped and not self._reported:
                logger.warning(
                    "trackmerge: values came too long after their point was published, or the job has over "
                    "%s keys. health/dropped_values counts them.",
                    f"{MAX_KEYS_PER_JOB:,}",
                )
            self._reported, self._reported_at = total, now
            self._maker.add_health(keys.DROPPED_VALUES, total, self.roster.last_step, time.time())
