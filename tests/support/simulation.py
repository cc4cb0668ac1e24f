"""The real rank and merge stages, joined without sockets, on a clock that the test moves."""

import contextlib

import numpy as np

from tests.support.runs import Run
from trackmerge.hub.pipeline import Pipeline
from trackmerge.journal.attempt import Attempt
from trackmerge.model import keys
from trackmerge.model.clock import Clock
from trackmerge.model.config import Config
from trackmerge.model.frames import CALL, Origin
from trackmerge.model.manifest import Address, Manifest
from trackmerge.model.records import CELL, Key, Series, SeriesRow
from trackmerge.publish.router import Router
from trackmerge.rank.context import RankContext
from trackmerge.rank.framing import FrameMaker
from trackmerge.rank.sampler import Sample
from trackmerge.wire import messages

EPOCH = 1_700_000_000.0


class SetClock(Clock):
    """Stands still until a test changes `now`, the seconds since EPOCH."""

    def __init__(self):
        self.now = 0.0
        self.wall = lambda: EPOCH + self.now
        self.precise = self.monotonic = lambda: self.now

    def sleep(self, seconds):
        self.now += seconds + 1e-5  # No real sleep is exact, and none takes no time.


def any_sink(volume=None):
    """One that takes every value at its own step."""
    return Address("object", "the sink", volume=volume)


def row(step, time, values):
    """A row of the user's merged curves, as a writer takes it."""
    return SeriesRow(step, time, {Series(Key(name)): value for name, value in values.items()})


def unpacked(cells):
    """As CELL records."""
    calls, records = np.frombuffer(cells.calls, CALL), np.empty(len(cells), CELL)
    records["key"], records["value"] = np.frombuffer(cells.keys, "<u2"), np.frombuffer(cells.values, "<f8")
    for name in CALL.names[:-1]:
        records[name] = np.repeat(calls[name], calls["count"])
    return records


class Rank:
    """A rank whose every frame is answered at once."""

    def __init__(self, number, config, clock):
        self.number, self.clock = number, clock
        self.context = RankContext(config, clock)
        self.recorder = self.context.recorder
        self.frames = FrameMaker(self.context, Origin(number, 1, "host", 0))
        self._acknowledge()
        self.backlog = False

    def log(self, metrics, step=None, weight=1.0, reduce="mean"):
        self.recorder.record(metrics, step, weight, reduce)

    def sample(self, readings):
        self.frames.sampler.samples.append(Sample(self.clock.wall(), {0: readings}))

    def frame(self, closed=False):
        while self.frames.gather():
            pass
        frame = self.frames.compose(closing=closed)
        self.backlog = frame.backlog
        self._acknowledge()
        return messages.encode(frame)

    def _acknowledge(self):
        self.frames.acknowledge(messages.Ack(self.frames.sequence, self.clock.wall()), self.clock.wall())


class Simulation:
    def __init__(self, folder, world_size, *, sinks=(), attempt=1, now=0.0, **settings):
        self.clock = SetClock()
        self.clock.now = now
        self.manifest = Manifest(world_size, EPOCH, Config(**settings), list(sinks))
        self.attempt = Attempt(folder / "run" / str(attempt))
        self.attempt.folder.mkdir(parents=True)
        self.attempt.save_manifest(self.manifest)
        self.ranks = [Rank(number, self.manifest.config, self.clock) for number in range(world_size)]
        self.pipeline = Pipeline(self.attempt, self.manifest, self.clock, self.now)
        self._router, self._position, self._run = Router(self.manifest, any_sink()), 0, Run()

    @property
    def now(self):
        return self.clock.now

    @now.setter
    def now(self, seconds):
        self.clock.now = seconds

    def receive(self, data):
        ack = self.pipeline.accept(messages.decode(data), data, self.now)
        self.pipeline.commit()
        return ack

    def advance(self, seconds=0.5, ranks=None, interval=0.5):
        """Time passes, and these ranks send their frames."""
        for _ in range(round(seconds / interval)):
            self.now += interval
            for rank in self.ranks if ranks is None else [self.ranks[number] for number in ranks]:
                self.receive(rank.frame())
            self.pipeline.tick(self.now)

    def keep_up(self, owed_from=(), last=False):
        """What a hub's upkeep thread does. The job's own sink takes all that there is first."""
        self.run()
        self.pipeline.note_readers([self._position, *owed_from])
        self.pipeline.upkeep.run(last=last)

    def size(self):
        return sum(path.stat().st_size for path in self.attempt.folder.iterdir())

    def crash_hub(self):
        self.run()
        self.pipeline = Pipeline(self.attempt, self.manifest, self.clock, self.now)

    def close(self, outcome="finished", owed_from=()):
        for rank in self.ranks:
            self.receive(rank.frame(closed=True))
            while rank.backlog:
                self.receive(rank.frame(closed=True))
        self.pipeline.tick(self.now, everything=True)
        self.pipeline.end()
        self.keep_up(owed_from, last=True)
        self.pipeline.close(outcome)
        return self.run()

    def run(self):
        """What a sink has got that takes every record as soon as it can."""
        with contextlib.suppress(OSError):
            for record in self.pipeline.records.records(self._position):
                add_rows(self._run, self._router.rows(record))
                self._position = record.end
        return self._run


def replayed(attempt, volume=None):
    """What a new sink gets from the journal's files."""
    run, router = Run(), Router(attempt.manifest(), any_sink(volume))
    for record in attempt.records(rows=True):
        add_rows(run, router.rows(record))
    return run


def add_rows(run, rows):
    for named in map(keys.named, rows):
        for key, value in named.values.items():
            run.points[key].append((named.step, value, named.time))
