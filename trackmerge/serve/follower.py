"""Follows one run's journal, and keeps its page's data up to date."""

from __future__ import annotations

import copy
import threading
import time
from pathlib import Path
from typing import NamedTuple

from trackmerge.hub.recovery import merge_remainder
from trackmerge.journal.attempt import Attempt, attempts
from trackmerge.journal.blocks import JournalError
from trackmerge.journal.overview import Summariser
from trackmerge.report import html
from trackmerge.report.contents import RunContents

# The pause after an update is so many times its cost in CPU time, between these bounds in seconds.
_PACE, _SHORTEST_PAUSE, _LONGEST_PAUSE = 14, 1.0, 7.0


class Snapshot(NamedTuple):
    """A run at one moment. The `version` changes whenever the page would."""

    version: str
    contents: RunContents
    description: str


class Follower:
    """It reads only when a page asks, and each record once. Any thread may call it."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._earlier = RunContents(windows=True)  # All attempts but the last.
        self._last: tuple[Attempt, Summariser] | None = None
        self._snapshot: Snapshot | None = None
        self._due = 0.0
        self._lock = threading.Lock()

    def snapshot(self) -> Snapshot:
        with self._lock:
            if self._snapshot is None or time.monotonic() >= self._due:
                attempt, summariser = self._read()
                began, used = time.monotonic(), time.thread_time()
                version = (
                    f"{attempt.folder.name}-{summariser.position}-{attempt.status().time}-{attempt.running()}"
                )
                if self._snapshot is None or self._snapshot.version != version:
                    self._snapshot = None  # Its memory is better used for the next.
                    contents = self._earlier.followed_by(*_completed(attempt, summariser))
                    self._snapshot = Snapshot(version, contents, html.describe(contents))
                pause = _PACE * (time.thread_time() - used)
                self._due = began + min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            return self._snapshot

    def _read(self) -> tuple[Attempt, Summariser]:
        found = [each for each in attempts(self._run) if each.folder.resolve().parent == self._run.resolve()]
        if not found:
            raise JournalError(f"{self._run} holds no trackmerge journal.")
        if self._last is None or self._last[0].folder != found[-1].folder:
            self._last = None
            ended = found[len(self._earlier.attempts) : -1]
            for attempt in ended:
                merge_remainder(attempt)
            list(self._earlier.read(ended))
        attempt = found[-1]
        # A reader that has slept may find that the size limit has removed the records which it would read next.
        if self._last is None or attempt.first_position() > self._last[1].position:
            self._last = attempt, Summariser.resume(attempt, attempt.config(), windows=True)
        attempt, summariser = self._last
        for _ in summariser.add(attempt.records(summariser.position)):
            pass
        return self._last


def _completed(attempt: Attempt, summariser: Summariser) -> tuple[Attempt, Summariser]:
    """Copies, with what a hub that has stopped left unmerged. That hub may yet go on, so the originals lack it."""
    attempt, summariser = copy.copy(attempt), summariser.completed()
    if not attempt.running():
        merge_remainder(attempt)
        list(summariser.add(attempt.records(summariser.position)))
        summariser.release()
    return attempt, summariser
