"""Says what a journal is known to lack."""

from __future__ import annotations

import math

from trackmerge.journal import overview
from trackmerge.journal.attempt import Attempt
from trackmerge.model.words import duration

_MOST_FOLDED_NOTES = 3


def gaps(attempts: list[Attempt]) -> list[str]:
    """A sentence or two for each gap."""
    notes = []
    for attempt in attempts:
        status = attempt.status()
        where = f" of attempt {attempt.folder.name}" if len(attempts) > 1 else ""
        if status.missing:
            notes.append(
                f"{status.missing:,} values{where} are missing, because the journal could not store them."
            )
        if status.dropped:
            notes.append(
                f"{status.dropped:,} values{where} were dropped, because a rank had no room for them or they came "
                "too late to be merged."
            )
        if status.unmerged:
            notes.append(
                f"{status.unmerged:,} values{where} were not merged before the job ended. "
                "`trackmerge report` includes them."
            )
        if attempt.remainder and status.outcome is None:
            notes.append(
                f"The journal{where} was not closed. What its hub had not stored is absent and uncounted."
            )
    return notes


def folded_notes(attempts: list[Attempt]) -> list[str]:
    """Says up to where each attempt has only windows in place of its values."""
    notes = []
    for attempt in attempts:
        folded, _ = overview.load(attempt, overview.FOLDED, windows=False)
        if folded.position and math.isfinite(span := folded.totals.last_time - folded.totals.first_time):
            where = f"attempt {attempt.folder.name}" if len(attempts) > 1 else "the run"
            step = "" if folded.step is None else f", in which the leading rank reached step {folded.step:,},"
            notes.append(
                f"The first {duration(span)} of {where}{step} are folded, because the journal reached its size limit. "
                "For that part it keeps each window's count, mean and extremes, but not every value."
            )
    if len(notes) > _MOST_FOLDED_NOTES:
        notes[: 1 - _MOST_FOLDED_NOTES] = [
            f"The beginnings of {len(notes) - _MOST_FOLDED_NOTES + 1} earlier attempts are folded."
        ]
    return notes
