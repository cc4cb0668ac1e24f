"""Carries rows from the journal to one sink, through outages and refusals, in bounded memory."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from trackmerge.backends import registry
from trackmerge.backends.writer import Fault, Writer
from trackmerge.model import keys
from trackmerge.model.notices import Once
from trackmerge.model.pages import DeliveryStatus, Page
from trackmerge.model.records import Key, Series, SeriesRow
from trackmerge.model.redaction import brief

logger = logging.getLogger(__name__)

# Takes the forwarder's status, and returns the page at its position, or None if none can be had now.
NextPage = Callable[[DeliveryStatus], "Page | None"]

_BATCH_VALUES = 1_000
_LONGEST_PAUSE = 30.0
_HURRIED_PAUSE = 0.5
_UNFED_PAUSE = 0.5  # After a hub was too busy to give a page.
_WARNING_INTERVAL = 600.0
_TRIES_BEFORE_SPLITTING = 6
_STRIKES = 8
_STRIKE_INTERVAL = 0.2
_MAX_MISSES = 32
_MAX_SUSPECTS = 10_000
_MAX_HELD_BACK = 50_000


class _Stopped(Exception):
    """Ends the thread from wherever it is."""


@dataclass
class _Suspect:
    """A value that has failed by itself, for no known reason."""

    row: SeriesRow  # With one value.
    position: int
    strikes: int = 0


class Forwarder:
    """A batch that is refused is halved until the one value at fault is found and dropped.

    An error of unknown meaning may be an outage or a bad value. So there a single value that fails is only a
    suspect, and is dropped once it has failed several times while other values went through.
    """

    def __init__(
        self, writer: Writer, feed: NextPage, interval: float, folder: str, position: int = 0
    ) -> None:
        self.status = DeliveryStatus(position)
        self.answered = time.monotonic()  # When the sink last took a write, or had all that there was.
        self._writer, self._feed, self._interval, self._folder = writer, feed, interval, folder
        self._batch_values = _BATCH_VALUES
        self._suspects: list[_Suspect] = []
        self._held_back: list[SeriesRow] = []
        self._held_since = position
        self._picky = False  # Part of a failing page went through, so the sink is up.
        self._misses = 0  # Suspects made since the last success.
        self._warned = self._retried = -math.inf
        self._once = Once()
        self._hurried = self._complete = self._stopping = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="trackmerge-forwarder", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def hurry(self, hurried: bool = True, *, complete: bool = True) -> None:
        """While someone waits for delivery, the flush interval and long pauses do not apply.

        Once the feed is `complete`, no row waits for the user's keys any longer.
        """
        if hurried and not self._hurried:
            self._wake.set()
        self._hurried, self._complete = hurried, hurried and complete

    def try_again(self) -> None:
        """Something has changed that may cure even a lasting error."""
        if self.status.lasting and not self.status.severed:
            self.status.lasting = False
            self._wake.set()

    def silence_outages(self) -> None:
        """For a caller that reads `status` and reports failures itself."""
        self._warned = math.inf

    def stop(self, timeout: float = 0.0) -> None:
        self._stopping = True
        self._wake.set()
        self._thread.join(timeout)

    @property
    def stopped(self) -> bool:
        return not self._thread.is_alive()

    def _run(self) -> None:
        with contextlib.suppress(Exception):  # The first write meets the same error, and deals with it.
            self._writer.prepare()
        self.answered = time.monotonic()
        with contextlib.suppress(_Stopped):
            while True:
                began = time.monotonic()
                interval = self._interval if self._catch_up() else min(self._interval, _UNFED_PAUSE)
                self._pause(0.02 if self._hurried else began + interval - time.monotonic())

    def _catch_up(self) -> bool:
        """Says whether it has reached the end of the feed."""
        complete = self._complete
        while (page := self._feed(self.status)) and page.end != self.status.position:
            self._picky = False
            self._send_all(self._hold_back(page.rows))
            self._release_held_back(at_last=False)
            with contextlib.suppress(Exception):
                self._writer.after_page()
            for finding in page.findings:
                with contextlib.suppress(Exception):  # It is on stderr and in the journal as well.
                    self._writer.announce(finding)
            self._misses = 0 if self._picky else self._misses
            self.status.position = page.end
        self._release_held_back(at_last=complete and page is not None)
        self._retry_suspects()
        if not self._suspects:
            self.answered = time.monotonic()
        return page is not None

    def _send_all(self, rows: list[SeriesRow]) -> None:
        for batch in _split(rows, self._batch_values):
            self._send(batch, patient="refused" not in self._once)

    def _hold_back(self, rows: list[SeriesRow]) -> list[SeriesRow]:
        """Returns what is to be sent now."""
        if not (self._held_back or self._writer.awaits_users_keys()):
            return rows
        self._held_since = self._held_since if self._held_back else self.status.position
        self._held_back += _only(rows, users=False)
        self._count_doubts()
        return _only(rows, users=True)

    def _release_held_back(self, *, at_last: bool) -> None:
        held = self._held_back
        if held and (at_last or _size(held) > _MAX_HELD_BACK or not self._writer.awaits_users_keys()):
            self._send_all(held)
            self._held_back = []
            self._count_doubts()

    def _send(self, rows: list[SeriesRow], *, patient: bool) -> None:
        failures = 0
        while fault := self._write(rows):
            failures += 1
            suspicious = not patient or failures >= _TRIES_BEFORE_SPLITTING
            if fault is Fault.REFUSED or (
                fault is Fault.UNKNOWN and suspicious and self._misses < _MAX_MISSES
            ):
                self._isolate(rows, fault)
                return
            # A severed connection usually means that the job is ending, and then the hub reopens the run.
            if fault is not Fault.SEVERED or (failures > 1 and not self._hurried):
                self._warn(fault)
            self._feed(self.status)
            longest = _HURRIED_PAUSE if self._hurried else _LONGEST_PAUSE
            self._pause(
                longest
                if fault in (Fault.LASTING, Fault.SEVERED)
                else min(0.05 * 2 ** min(failures, 10), longest)
            )
            if self._misses and not self._write([self._suspects[-self._misses].row]):
                # It was an outage after all. The other misses follow in their order.
                del self._suspects[-self._misses]
                self._retry(self._misses - 1)
        self._picky |= not patient
        self._misses = 0

    def _isolate(self, rows: list[SeriesRow], fault: Fault) -> None:
        count = _size(rows)
        if count > 1:
            troubles = self.status.dropped + self.status.doubtful
            for half in _halves(rows):
                self._send(half, patient=False)
            if fault is Fault.REFUSED and troubles == self.status.dropped + self.status.doubtful:
                self._batch_values = min(self._batch_values, max(count // 2, 20))  # It was only too large.
        elif fault is Fault.REFUSED or len(self._suspects) >= _MAX_SUSPECTS:
            self._drop(rows[0])
        else:
            self._suspects.append(_Suspect(rows[0], self.status.position))
            self._misses += 1
            self._count_doubts()

    def _retry_suspects(self) -> None:
        if self._suspects and time.monotonic() - self._retried > _STRIKE_INTERVAL:
            self._retry(len(self._suspects))
            self._retried = time.monotonic()

    def _retry(self, count: int) -> None:
        """Tries the newest suspects again."""
        first = len(self._suspects) - count
        remaining = []
        for suspect in self._suspects[first:]:
            fault = self._write([suspect.row])
            # While nothing has gone through since the last miss, it may all be one outage.
            suspect.strikes += fault in (Fault.UNKNOWN, Fault.REFUSED) and not self._misses
            if not fault:
                self._misses = 0
            elif suspect.strikes < _STRIKES:
                remaining.append(suspect)
            else:
                self._drop(suspect.row)
        self._suspects[first:] = remaining
        self._misses = min(self._misses, len(remaining))
        self._count_doubts()

    def _count_doubts(self) -> None:
        positions = [suspect.position for suspect in self._suspects[:1]] + [self._held_since] * bool(
            self._held_back
        )
        self.status.doubtful = len(self._suspects) + _size(self._held_back)
        self.status.first_doubt = min(positions, default=None)

    def _write(self, rows: list[SeriesRow]) -> Fault | None:
        if self._stopping:
            raise _Stopped
        try:
            self._writer.write(rows)
        except Exception as error:
            fault = self._writer.judge(error)
            self.status.error = brief(error)
            self.status.lasting = fault is Fault.LASTING
            self.status.severed = fault is Fault.SEVERED
            return fault
        self.status.error, self.status.lasting, self.status.severed = "", False, False
        self.status.dropped += self._writer.take_refused()
        self.answered = time.monotonic()
        return None

    def _drop(self, row: SeriesRow) -> None:
        series = next(iter(row.values), Series(Key("a call of yours")))
        self.status.dropped += series.key != keys.DROPPED_KEY
        self._once.warn(
            "%s refuses %r at step %s (%s). Such values stay in the journal only, and health/dropped_values "
            "counts them.",
            self._writer.address.label,
            keys.name_of(series),
            row.step,
            self.status.error,
            topic="refused",
        )
        self.status.error = ""

    def _warn(self, fault: Fault) -> None:
        if time.monotonic() - self._warned > _WARNING_INTERVAL:
            self._warned = time.monotonic()
            logger.warning(
                "trackmerge: %s is not taking values%s (%s). Training continues, and they wait in %s.\n"
                "If the job ends first, send them with: %s",
                self._writer.address.label,
                ", and that will not pass by itself" if fault is Fault.LASTING else "",
                self.status.error,
                self._folder,
                registry.sync_command(self._writer.address, self._folder),
            )

    def _pause(self, seconds: float) -> None:
        if self._wake.wait(max(seconds, 0)):
            self._wake.clear()
        if self._stopping:
            raise _Stopped


def _size(rows: list[SeriesRow]) -> int:
    return sum(row.size for row in rows)


def _only(rows: list[SeriesRow], *, users: bool) -> list[SeriesRow]:
    parts = ((row, {s: value for s, value in row.values.items() if s.is_users == users}) for row in rows)
    return [SeriesRow(row.step, row.time, values, row.axes) for row, values in parts if values]


def _split(rows: list[SeriesRow], limit: int) -> list[list[SeriesRow]]:
    """Rows stay whole unless one alone is over the limit."""
    batches: list[list[SeriesRow]] = []
    room = 0
    for row in rows:
        for piece in _pieces(row, limit):
            if piece.size > room:
                batches.append([])
                room = limit
            batches[-1].append(piece)
            room -= piece.size
    return batches


def _pieces(row: SeriesRow, limit: int) -> list[SeriesRow]:
    """Only the first has the row's call, and only the last commits."""
    items, turn = list(row.values.items()), row.turn and msgspec.structs.replace(row.turn, commit=False)
    pieces = [
        msgspec.structs.replace(row, values=dict(items[start : start + limit]), turn=turn, call=None)
        for start in range(0, row.size, limit)
    ]
    pieces[0].call, pieces[-1].turn = row.call, row.turn
    return pieces


def _halves(rows: list[SeriesRow]) -> list[list[SeriesRow]]:
    if len(rows) > 1:
        return [rows[: len(rows) // 2], rows[len(rows) // 2 :]]
    return _split(rows, math.ceil(_size(rows) / 2))
