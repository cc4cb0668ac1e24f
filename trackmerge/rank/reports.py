"""What a rank hands to its sender for the hub, apart from its values."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

import msgspec

from trackmerge.model.frames import Checksum, Crash, Frame, Survey
from trackmerge.model.manifest import Address
from trackmerge.rank.hub_clock import HubClock

_MAX_CHECKSUMS = 64


class Reports:
    """Surveys and checksums are finished on the sender's thread, to spare the one that trains."""

    def __init__(self) -> None:
        self.survey: deque[Callable[[HubClock], Survey | None]] = deque(maxlen=1)
        # Each gives None until its numbers have come from the device.
        self.checksums: deque[Callable[[], Checksum | None]] = deque(maxlen=_MAX_CHECKSUMS)
        self.crash: Crash | None = None
        self.beside: list[Address] = []

    def attach(self, frame: Frame, clock: HubClock) -> None:
        frame.beside = self.beside
        if self.survey:
            frame.survey = self.survey.pop()(clock)
        while self.checksums and (checksum := self.checksums[0]()):
            self.checksums.popleft()
            frame.checksums.append(checksum)
        if crash := self.crash:
            frame.crash, self.crash = msgspec.structs.replace(crash, time=crash.time + clock.offset), None
