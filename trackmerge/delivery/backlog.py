"""Says whether a journal holds anything that a tracker lacks."""

from __future__ import annotations

from trackmerge.journal.attempt import Attempt
from trackmerge.model.manifest import Address


def has_unsent(attempt: Attempt, cursor: int | str, address: Address) -> bool:
    unsent = attempt.entries(attempt.sent(cursor), points=False, rationed=address.volume is not None)
    return not attempt.cursor(cursor).released and any(entry.series_rows for entry in unsent)
