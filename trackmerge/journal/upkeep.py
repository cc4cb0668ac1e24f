"""The hub's work on its journal beside appending: following it in an overview, and keeping it within its limit."""

from __future__ import annotations

import contextlib
import threading

from trackmerge.journal import files, overview
from trackmerge.journal.attempt import Attempt
from trackmerge.journal.overview import CACHE, Era, Summariser
from trackmerge.journal.recordlog import RecordLog, segment_size, segments
from trackmerge.journal.retention import Retention
from trackmerge.model.config import Config
from trackmerge.model.notices import FailOpen

_INTERVAL = 0.5
_RECORDS_PER_CACHE = 24  # The cache is saved once there are new records of so many times its size.
# The cache leaves out the windows unless the records are so many times as large. A reader then draws them anew.
_RECORDS_PER_WINDOWS = 8


class Upkeep:
    """`run` may take seconds, so a hub calls `start` to have it done on a thread. No error leaves it."""

    def __init__(self, attempt: Attempt, config: Config, log: RecordLog) -> None:
        # The hub keeps these two up to date. See `Retention.enforce`.
        self.needed_from = 0
        self.untaken_from: float = 0
        self.position = 0  # Up to which the overview has read.
        self._attempt, self._config, self._log = attempt, config, log
        self._summariser: Summariser | None = None
        self._retention = Retention(attempt, config)
        self._saved_at = self._cache_size = 0  # In bytes.
        self._finishing = self._finished = False
        self._lock, self._wake = threading.RLock(), threading.Event()
        self._guards = FailOpen("the journal's overview"), FailOpen("folding the journal")

    def start(self) -> None:
        threading.Thread(target=self._loop, name="trackmerge-upkeep", daemon=True).start()

    def finish(self) -> bool:
        """Asks the thread for a last pass, after which no point is corrected, and says whether that is over."""
        self._finishing = True
        self._wake.set()
        return self._finished

    def run(self, *, last: bool = False) -> None:
        # The writer of the records reports a failing disk, and the next pass tries again.
        with self._guards[0], contextlib.suppress(OSError), self._lock:
            summariser = self.follow()
            if last:
                summariser.release()
            self._save_cache(summariser, last)
        with self._guards[1], contextlib.suppress(OSError):
            while self._retention.enforce(self.needed_from, self.untaken_from):
                pass

    def follow(self) -> Summariser:
        """Reads the new records. Use the result only inside `reading`."""
        with self._lock:
            if self._summariser is None:
                self._summariser = Summariser.resume(self._attempt, self._config, windows=True)
            for position in self._summariser.add(
                self._log.records(self._summariser.position, stored_only=True)
            ):
                self.position = position
            return self._summariser

    def reading(self) -> contextlib.AbstractContextManager[object]:
        """While it lasts, the overview does not change."""
        return self._lock

    def _loop(self) -> None:
        while not self._finished:
            self._wake.wait(_INTERVAL)
            self._wake.clear()
            last = self._finishing
            self.run(last=last)
            self._finished = last

    def _save_cache(self, summariser: Summariser, last: bool) -> None:
        limit, written = self._config.max_journal_size, self._log.appended_bytes
        gap = min(max(segment_size(limit), _RECORDS_PER_CACHE * self._cache_size), limit / 4)
        if (
            summariser.windows is None
            or not summariser.overview.position
            or not (last or written - self._saved_at > gap)
        ):
            return
        era = Era.of(
            sum(files.size(segment.path) for segment in segments(self._attempt.folder)), summariser.windows
        )
        worth_it = _RECORDS_PER_WINDOWS * len(era.windows) < era.size
        overview.save(self._attempt.folder / CACHE, summariser.overview, [era] if worth_it else [])
        self._saved_at, self._cache_size = written, len(era.windows)
