"""The objects through which a rank's training thread and its background threads meet."""

from __future__ import annotations

from trackmerge.model.clock import Clock
from trackmerge.model.config import Config
from trackmerge.model.frames import Remarks
from trackmerge.probes.cuda import Devices
from trackmerge.rank.activity import Activity
from trackmerge.rank.facts import Facts
from trackmerge.rank.recorder import Recorder
from trackmerge.rank.reports import Reports


class RankContext:
    """Made once for each tracker and process. Its members are never replaced."""

    def __init__(self, config: Config, clock: Clock | None = None) -> None:
        self.config = config
        self.clock = clock or Clock()
        self.activity = Activity(self.clock)
        self.remarks = Remarks()
        self.facts = Facts()
        self.reports = Reports()
        self.devices = Devices()
        self.recorder = Recorder(config.max_buffered_values, self.clock, self.activity, self.devices)
