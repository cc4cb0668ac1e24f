"""Real ranks and a real merger, joined without a hub, so that a test can read the published points."""

from typing import NamedTuple

import numpy as np

from tests.support.simulation import Rank, SetClock
from trackmerge.merge.frame_keys import FrameKeys
from trackmerge.merge.merger import Merger
from trackmerge.merge.roster import Roster
from trackmerge.model.config import Config
from trackmerge.wire import messages


class Point(NamedTuple):
    step: int
    visit: int
    revision: int
    value: float
    shares: list  # The member, value and weight of each.


class Merging:
    def __init__(self, world_size, **settings):
        self.clock, self.config = SetClock(), Config(**settings)
        self.ranks = [Rank(number, self.config, self.clock) for number in range(world_size)]
        self.frames, self.published = [], []
        self.start_hub()

    def start_hub(self):
        self.roster = Roster(len(self.ranks), self.config.stall_timeout, self.clock.now)
        self.merger = Merger(self.roster)
        self.keys = FrameKeys(self.merger)

    def receive(self, data):
        frame = messages.decode(data)
        numbers = self.keys.numbers(frame.keys)
        if self.roster.hear(frame, self.clock.now, self.clock.wall()):
            self.merger.add(frame.origin.rank, numbers, frame.finished, frame.open, self.clock.now)

    def advance(self, seconds=1.0, ranks=None, closed=False):
        """Time passes, these ranks send all that they have, and the merger publishes what is ready."""
        self.clock.now += seconds
        for rank in self.ranks if ranks is None else [self.ranks[number] for number in ranks]:
            rank.backlog = True
            while rank.backlog:
                self.frames.append(rank.frame(closed))
                self.receive(self.frames[-1])
        self.roster.expire(self.clock.now)
        self.published += self.merger.publish(self.clock.now, everything=closed)

    def close(self):
        """The points of each key, in the order in which they were published."""
        self.advance(closed=True)
        found = {}
        for points in self.published:
            rows = points.table[["key", "step", "visit", "revision", "value"]].tolist()
            shares = np.split(points.shares, points.bounds()[1:-1])
            for (key, *fields), own in zip(rows, shares, strict=False):
                found.setdefault(points.keys[key].name, []).append(Point(*fields, own.tolist()))
        return found

    @property
    def dropped(self):
        return self.merger.dropped + self.roster.dropped()
