"""The hub's diagnosis on its own, fed with surveys and heartbeats on a clock that the test moves."""

import numpy as np

from trackmerge.diagnosis.findings import Diagnosis
from trackmerge.diagnosis.rule import Evidence
from trackmerge.diagnosis.waiting import Surveys
from trackmerge.diagnosis.work import Windows
from trackmerge.merge.roster import Roster
from trackmerge.model.config import Config
from trackmerge.model.findings import latest
from trackmerge.model.frames import ARRIVAL, Channel, Frame, Heartbeat, Origin, Survey
from trackmerge.model.records import POINT, SHARE, Points


class Hub:
    def __init__(self, ranks, models=None, **settings):
        config = Config(**settings)
        self.now, self.findings, self.steps = 0.0, [], []
        self.roster = Roster(ranks, config.stall_timeout, self.now)
        self.diagnosis = Diagnosis(self.roster, config)
        self.surveys, self.windows = Surveys(self.roster), Windows(self.roster)
        for rank in range(ranks):
            self.hear(rank, Heartbeat(model=models[rank] if models else 1))

    def hear(self, rank, heartbeat, closed=False, **reports):
        origin, sequence = Origin(rank, 1, f"host-{rank}"), self.roster.ranks[rank].sequence + 1
        frame = Frame(origin, sequence, b"", heartbeat=heartbeat, closed=closed, **reports)
        self.roster.hear(frame, self.now, self.now)
        if reports:
            self.diagnosis.examine(Evidence(self.now, self.now, report=frame))

    def wait(self, seconds, heartbeats=None):
        """Those ranks report their fields twice a second. One with a stack has been idle since this call."""
        began = self.now
        for _ in range(round(seconds * 2)):
            self.now += 0.5
            for rank, fields in (heartbeats or {}).items():
                self.hear(
                    rank, Heartbeat(**{"idle": self.now - began if "stack" in fields else 0.0, **fields})
                )
            self.roster.expire(self.now)
            self.diagnosis.examine(Evidence(self.now, self.now))
        self.findings += self.diagnosis.take()

    def lose(self, rank):
        """The loss has been reported already."""
        self.roster.lose(rank, self.now)
        self.roster.take_lost()

    def show(self, points):
        self.diagnosis.examine(Evidence(self.now, self.now, points))

    def survey(self, surveys):
        for rank, survey in enumerate(surveys):
            self.surveys.hear(rank, survey, self.now)
        self.steps += (steps := self.surveys.settle(self.now, everything=False))
        for work in self.windows.add(steps, self.surveys, lambda step: step.number):
            self.diagnosis.examine(Evidence(self.now, self.now, work=work))
        self.findings += self.diagnosis.take()

    def observe(self, work, **options):
        """`work` holds milliseconds by phase, rank and step. Returns the kind and the ranks of each finding."""
        count = len(next(iter(work.values()))[0])
        for end in (*range(16, count, 16), count):
            self.survey(surveys_of(work, range(max(end - 48, 0), end), **options))
        self.told = [finding for finding in self.findings if finding.is_news]
        self.findings = [finding for finding in latest(self.findings) if not finding.is_withdrawn]
        return [(finding.kind, *finding.ranks) for finding in self.findings]


def surveys_of(work, steps, stages=None, collecting=None, skew=None, doubt=0.0, recorded=True, meeting=True):
    """Each step is the ranks' work, and then one collective at which they all meet."""
    times = np.array(list(work.values()), float).transpose(1, 2, 0)[:, steps]
    ranks, busy = len(times), times.sum(axis=2)
    length = np.broadcast_to(busy.max(axis=0), busy.shape) + 1 if meeting else busy + 1
    unknown = np.zeros((len(steps), len(work) + 1), bool)
    unknown[:, -1] = not recorded
    for rank in range(ranks):
        arrivals = np.zeros(len(steps) * (recorded and meeting), ARRIVAL)
        if len(arrivals):
            arrivals["number"], arrivals["step"], arrivals["part"] = steps, range(len(steps)), len(work)
            arrivals["time"] = (
                np.cumsum(length[rank]) - length[rank] + busy[rank] + (skew or {}).get(rank, 0)
            ) / 1000
        yield Survey(
            list(steps),
            [*work, "sync"],
            np.column_stack([times[rank], length[rank] - busy[rank]]).astype(np.float32).tobytes(),
            unknown.tobytes(),
            [0.0] * len(steps) if collecting is None else collecting[rank, steps].tolist(),
            slots=list(steps),
            counted=True,
            stage=stages and stages[rank],
            recorded=recorded,
            channels=[Channel("0@0 gloo", ranks)],
            arrivals=arrivals.tobytes(),
            doubt=doubt,
        )


def points(names, values, start=0):
    """`values` is indexed by step, key and rank. NaN is absent."""
    steps, _, ranks = values.shape
    table = np.zeros(steps * len(names), POINT)
    table["key"] = np.tile(np.arange(len(names)), steps)
    table["slot"] = table["step"] = np.repeat(np.arange(start, start + steps), len(names))
    table["count"] = np.isfinite(values).sum(axis=2).ravel()
    shares = np.ones(values.size, SHARE)
    shares["member"], shares["value"] = np.tile(np.arange(ranks), len(table)), values.ravel()
    shares = shares[np.isfinite(shares["value"])]
    return Points(names, table[table["count"] > 0], shares, np.zeros(len(shares), np.uint8))
