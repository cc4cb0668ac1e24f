"""From frames to records. It does no I/O, so a command can run it without a hub."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable

import numpy as np

from trackmerge.diagnosis.findings import Diagnosis
from trackmerge.diagnosis.rule import Evidence
from trackmerge.diagnosis.waiting import Step, Surveys
from trackmerge.diagnosis.work import Windows
from trackmerge.hub.functions import Functions
from trackmerge.hub.remarks import RemarkChecks
from trackmerge.hub.wait_cells import WaitCells
from trackmerge.journal.recordlog import segment_size
from trackmerge.merge.frame_keys import FrameKeys
from trackmerge.merge.merger import Merger
from trackmerge.merge.roster import Roster
from trackmerge.model import columns, keys
from trackmerge.model.clock import Clock
from trackmerge.model.code import Code
from trackmerge.model.findings import Finding, latest
from trackmerge.model.frames import Frame
from trackmerge.model.manifest import Manifest
from trackmerge.model.notices import FailOpen
from trackmerge.model.records import MAX_KEYS_PER_JOB, UNLABELLED, Points, Record, Seat
from trackmerge.model.run_calls import Horizon, RunCall
from trackmerge.wire.messages import Refused

logger = logging.getLogger(__name__)

_DROPPED_INTERVAL = 5.0
_HORIZON_INTERVAL = 1.0
_SEATS_INTERVAL = 600.0  # They are repeated, since the record that had them may be folded.
_BYTES_PER_SHARE = 16  # With its part of the point, in a small job.


class Ingest:
    """Taking a frame is quick. The work is done in `merge`, which can be spread over many calls.

    `now` is the hub's running time, in seconds from any start. It stands still while the hub is suspended.
    """

    def __init__(self, manifest: Manifest, emit: Callable[[Record], None], clock: Clock, now: float) -> None:
        config = manifest.config
        self.roster = Roster(manifest.world_size, config.stall_timeout, now)
        self.merger = Merger(self.roster)
        self.keys = FrameKeys(self.merger)
        self.findings: list[Finding] = []
        self.on_finding: Callable[[Finding], None] = lambda finding: None
        self._emit, self._clock = emit, clock
        self._shares_per_record = segment_size(config.max_journal_size) // _BYTES_PER_SHARE
        self._calls: list[RunCall] = []  # For the next record.
        self._has_ordered_sink = any(address.order for address in manifest.sinks)
        self._horizon_at, self._is_complete = now, False
        self._has_rank_series = manifest.world_size <= config.max_rank_series
        self._seats: dict[int, Seat] = {}
        self._seats_at = now
        self._diagnosis = Diagnosis(self.roster, config)
        self._surveys, self._windows = Surveys(self.roster), Windows(self.roster)
        self._waits = WaitCells(self.merger, config.every_n_steps)
        self._functions = Functions(now)
        self._code: list[Code] = []  # For the next record.
        self._remarks = RemarkChecks()
        self._measuring, self._comparing = FailOpen("measuring who waits"), FailOpen("comparing the ranks")
        self._dropped, self._dropped_at = 0, now  # As in the last record.

    @property
    def dropped(self) -> int:
        """By the hubs of this attempt, apart from what their journal has dropped."""
        return self.merger.dropped + self.roster.missing

    def restore(self, record: Record, now: float, *, visited: bool) -> None:
        """Takes back a record of an earlier hub. The findings and visits of a `visited` one are in its checkpoint."""
        self._dropped = record.dropped
        self.findings += [] if visited else record.findings
        self.merger.restore(record.points, now, visited=visited)

    def resume(self) -> None:
        """Call it when all is restored, before the first frame."""
        self._diagnosis.recall(self.findings)
        self.keys.resume()

    def take(self, frame: Frame, now: float) -> bool:
        """Says whether the frame is new."""
        rank = frame.origin.rank
        if not self.roster.admits(frame.origin):
            raise Refused(f"this job has no rank {rank}, or another process has it")
        numbers, wall = self.keys.numbers(frame.keys), self._clock.wall()
        if not self.roster.hear(frame, now, wall):
            return False
        if frame.death or (frame.crash and frame.closed):  # A witness knows nothing of the rank's open cells.
            self.merger.seal(rank)
        self.merger.add(rank, numbers, frame.finished, frame.open, now)
        self._calls += frame.calls
        if frame.remarks:
            with self._comparing:
                self._remarks.hear(rank, frame.remarks, now)
        if frame.code is not None:
            self._functions.hear(rank, frame.code)
        if frame.survey:
            with self._measuring:
                self._surveys.hear(rank, frame.survey, now)
        if frame.checksums or frame.nonfinite:
            self._diagnosis.examine(Evidence(now, wall, report=frame))
        return True

    def merge(self, now: float, *, everything: bool, until: float = math.inf) -> None:
        """Emits what is ready. It starts no further batch after `until`, on the monotonic clock."""
        steps: list[Step] = []
        with self._measuring:
            steps = self._surveys.settle(now, everything=everything)
            self._waits.hold(steps)
        self._publish(now, everything, until)
        has_waits = False
        with self._measuring:
            for work in self._windows.add(steps, self._surveys, self._waits.step_of):
                self._diagnosis.examine(Evidence(now, self._clock.wall(), work=work))
            has_waits = self._waits.release(now)
        if has_waits:
            self._publish(now, everything, until)

    def review(self, now: float, dropped_elsewhere: int, *, closing: bool) -> None:
        """Emits what comes of time passing: findings, the count of dropped values, and how far merging has got."""
        self._code = self._functions.take(now, closing=closing)
        self._diagnosis.examine(Evidence(now, self._clock.wall(), closing=closing, code=self._code))
        with self._comparing:
            self._remarks.check(now, closing=closing)
        dropped = dropped_elsewhere + self.dropped + self.roster.dropped()
        if has_risen := dropped > self._dropped and (closing or now - self._dropped_at > _DROPPED_INTERVAL):
            if self.merger.dropped and not self._dropped:
                logger.warning(
                    "trackmerge: values came too long after their point was published, or the job has over "
                    "%s keys. health/dropped_values counts them.",
                    f"{MAX_KEYS_PER_JOB:,}",
                )
            self._dropped, self._dropped_at = dropped, now
        findings = self._take_findings()
        has_news = bool(findings or has_risen or self._calls or self._code)
        horizon = self._horizon(now, closing=closing, has_news=has_news)
        if has_news or horizon:
            self._record(Points.empty(), findings, self.roster.any_ended(), now, horizon)

    def _horizon(self, now: float, *, closing: bool, has_news: bool) -> Horizon | None:
        """Every journal ends with a complete one, so that `sync --to` can fill a run that counts its steps."""
        if closing and self.merger.idle:
            return Horizon(complete=True) if has_news or not self._is_complete else None
        if not self._has_ordered_sink or now - self._horizon_at < _HORIZON_INTERVAL or self.merger.behind:
            return None
        if self.roster.handing_over(now):
            return None
        self._horizon_at = now
        return Horizon(self.merger.lowest_step() if self.roster.is_heard() else UNLABELLED)

    def _publish(self, now: float, everything: bool, until: float) -> None:
        ranks_ended = self.roster.any_ended()
        for points in self.merger.publish(now, everything=everything):
            if len(points.table):
                self._diagnosis.examine(Evidence(now, self._clock.wall(), points))
                with self._comparing:
                    self._remarks.observe(points)
                with self._measuring:
                    self._waits.observe(points)
                for part in self._parts(points):
                    self._record(part, self._take_findings(), ranks_ended, now)
            if self._clock.monotonic() > until:
                return

    def _parts(self, points: Points) -> list[Points]:
        """No record may be much larger than a segment, or a small journal could not keep to its limit."""
        if len(points.shares) <= self._shares_per_record:
            return [points]
        starts = columns.firsts(columns.starts_of(points.counts) // self._shares_per_record)
        return [points.take(indices) for indices in np.split(np.arange(len(points.table)), starts[1:])]

    def _take_findings(self) -> list[Finding]:
        findings = self._diagnosis.take()
        for finding in findings:
            if finding.is_news:
                logger.warning("trackmerge: %s", finding.text)
            self.on_finding(finding)
        if findings:
            self.findings = latest([*self.findings, *findings])
        return findings

    def _record(
        self,
        points: Points,
        findings: list[Finding],
        ranks_ended: bool,
        now: float,
        horizon: Horizon | None = None,
    ) -> None:
        record = Record(self._clock.wall(), self.roster.last_step, points, findings, dropped=self._dropped)
        record.names = list(filter(keys.could_be_ours, self.keys.take_new_names()))
        record.ranks_ended, record.horizon = ranks_ended, horizon
        record.calls, record.code, self._calls, self._code = self._calls, self._code, [], []
        self._is_complete = bool(horizon and horizon.complete)
        seats = self.roster.seats
        if self._has_rank_series and (seats != self._seats or now - self._seats_at > _SEATS_INTERVAL):
            record.seats = self._seats = dict(seats)
            self._seats_at = now
        self._emit(record)
