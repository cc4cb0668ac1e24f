"""The real rank and merge stages, joined without sockets, on a clock that the test moves."""

import numpy as np

from tests.support.runs import Run
from trackmerge.hub.pipeline import Pipeline
from trackmerge.journal.attempt import Attempt
from trackmerge.model import keys
from trackmerge.model.clock import Clock
from trackmerge.model.config import Config
from trackmerge.model.frames import CALL, Origin
from trackmerge.model.manifest import Manifest
from trackmerge.model.records import CELL, Key, Series, SeriesRow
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
    def __init__(self, folder, world_size, *, sinks=(), **settings):
        self.clock = SetClock()
        self.manifest = Manifest(world_size, EPOCH, Config(**settings), list(sinks))
        self.attempt = Attempt(folder / "run" / "1")
        self.attempt.folder.mkdir(parents=True)
        self.attempt.save_manifest(self.manifest)
        self.ranks = [Rank(number, self.manifest.config, self.clock) for number in range(world_size)]
        self.pipeline = Pipeline(self.attempt, self.manifest, self.now)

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

    def crash_hub(self):
        self.pipeline = Pipeline(self.attempt, self.manifest, self.now)

    def close(self):
        for rank in self.ranks:
            self.receive(rank.frame(closed=True))
            while rank.backlog:
                self.receive(rank.frame(closed=True))
        self.pipeline.tick(self.now, everything=True)
        self.pipeline.close("finished")
        return self.run()

    def run(self):
        run, position = Run(), 0
        while (page := self.pipeline.rows.read(position)).end > position:
            position = page.end
            for named in map(keys.named, page.rows):
                for key, value in named.values.items():
                    run.points[key].append((named.step, value, named.time))
        return run
