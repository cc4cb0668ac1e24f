"""Delivers a journal when no hub is running."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from trackmerge.backends import registry
from trackmerge.backends.writer import Writer
from trackmerge.delivery.forwarder import Forwarder
from trackmerge.delivery.memory import WriterMemory
from trackmerge.journal import entries
from trackmerge.journal.attempt import Attempt, Cursor
from trackmerge.model.notices import log_to_stderr
from trackmerge.model.records import DeliveryStatus, Page


class Resender:
    """Sends one attempt's rows to one sink, from the cursor named `cursor` on."""

    def __init__(
        self, attempt: Attempt, cursor: int | str, writer: Writer, *, keeps_cursor: bool = True
    ) -> None:
        self.sent = 0
        self._keeps_cursor = keeps_cursor
        self._attempt, self._cursor = attempt, cursor
        self._position = self._saved = attempt.sent(cursor)
        self._rationed = writer.address.volume is not None
        self._heads = self._unsent()
        self._read_error = ""
        self._page = Page([], [], self._position)
        self._exhausted = False
        self._forwarder = Forwarder(writer, self._feed, 0.0, str(attempt.folder.parent), self._position)
        self._forwarder.silence_outages()

    def run(
        self, patience: float, on_progress: Callable[[int], None] = lambda position: None
    ) -> DeliveryStatus:
        """Gives up when the sink has failed for `patience` seconds. The status then has an error."""
        forwarder, status = self._forwarder, self._forwarder.status
        forwarder.hurry()
        forwarder.start()
        working = time.monotonic()
        while not (self._exhausted and not status.doubtful) and not forwarder.stopped:
            time.sleep(0.05)
            on_progress(self._position)
            working = working if status.error or self._read_error else time.monotonic()
            if status.lasting or time.monotonic() - working > patience:
                break
        forwarder.stop(1.0)
        if self._exhausted and not status.doubtful:
            self._feed(status)
            unsaved = self._keeps_cursor and self._saved != status.safe
            status.error = "the journal cannot be written, so a repeat may send some values twice" * unsaved
        else:
            status.error = status.error or self._read_error or "the delivery stopped"
        return status

    def _unsent(self) -> Iterator[tuple[int, entries.Head]]:
        for entry in self._attempt.entries(self._position, points=False, rationed=self._rationed):
            yield entry.end, entries.Head(entry.series_rows, entry.findings)

    def _feed(self, status: DeliveryStatus) -> Page | None:
        if status.position != self._page.end:
            return self._page
        if status.position != self._position:
            self._position = status.position
            self.sent += sum(len(row.values) for row in self._page.rows)
        safe = status.safe
        if self._keeps_cursor and safe != self._saved and self._attempt.save_sent(self._cursor, safe):
            self._saved = safe
        try:
            page, self._read_error = entries.page(self._position, self._heads), ""
        except OSError as error:
            self._heads, self._read_error = self._unsent(), f"the journal cannot be read: {error.strerror}"
            return None
        self._page, self._exhausted = page, page.end == self._position
        return page


def main() -> None:
    """Run by a hub whose rank 0 has died, for a sink that it cannot reopen itself."""
    log_to_stderr()
    attempt, number = Attempt(Path(sys.argv[1])), int(sys.argv[2])
    manifest = attempt.manifest()
    if attempt.superseded():
        return
    threading.Thread(target=_yield_to_successor, args=(attempt,), daemon=True).start()
    address = manifest.sinks[number]
    writer = registry.writer_for(address, manifest, live=False)
    WriterMemory(attempt, writer)
    status = Resender(attempt, number, writer, keeps_cursor=False).run(manifest.config.close_timeout)
    writer.close("killed")  # Only now is it certain that the tracker has stored the rows.
    attempt.save_cursor(number, Cursor(status.safe))


def _yield_to_successor(attempt: Attempt) -> None:
    """Two writers would overwrite each other's rows, and ending the run would end the new attempt's."""
    while not attempt.superseded():
        time.sleep(0.02)
    os.killpg(os.getpid(), signal.SIGKILL)  # The hub gave this process a group of its own.
