"""What a forwarder fetches for its sink, and what it reports back.

Forwarders in rank 0 fetch these from the hub, so they work when the disk does not.
"""

from __future__ import annotations

import msgspec

from trackmerge.model.findings import Finding
from trackmerge.model.records import SeriesRow


class Page(msgspec.Struct):
    """A stretch of the journal for a forwarder. `end` is the position to read from next."""

    rows: list[SeriesRow]
    findings: list[Finding]
    end: int


class DeliveryStatus(msgspec.Struct):
    """How one forwarder is doing."""

    position: int = 0
    dropped: int = 0  # Values that the sink refused for good.
    doubtful: int = 0  # Values behind `position` that are still being retried.
    first_doubt: int | None = None  # The position of the oldest of those.
    error: str = ""  # Why the last write failed, if it did.
    lasting: bool = False  # That error will not pass by itself.
    severed: bool = False  # Only reopening the run will help.

    @property
    def safe(self) -> int:
        """Where a successor would have to start."""
        return self.position if self.first_doubt is None else self.first_doubt
