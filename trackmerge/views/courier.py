"""Carries charts and reports to one tracker, on a thread of its own, so that a tracker can only hold up itself.

It follows the sink's rows. While those are stuck the forwarder has said so, and the courier keeps quiet.
"""

from __future__ import annotations

import contextlib
import logging
import shlex
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from trackmerge.journal.attempt import Attempt
from trackmerge.records import Address
from trackmerge.views.base import Display, Link, Unavailable, reason
from trackmerge.views.inventory import Chart

logger = logging.getLogger(__name__)

_POLL = 0.25
_FIRST_PAUSE = 5.0
_LONGEST_PAUSE = 600.0
# How long closing waits for a tracker that has taken all rows, but not yet the view and the report.
_GRACE = 5.0
_SLOWEST_UPLOAD = 2e6  # Bytes a second.
_VIEW, _REPORT = "saved view", "report"


class Parcel(NamedTuple):
    """The state of the run at `position` in the journal. Each counter rises when its part changes."""

    position: int = 0
    charts: list[Chart] = []  # noqa: RUF012
    single_rank_series: list[str] = []  # noqa: RUF012
    view: int = 0
    report: int = 0
    report_size: int = 0
    last: bool = False


class Courier:
    def __init__(self, display: Display, address: Address, attempt: Attempt, sink: int, report: Path) -> None:
        self.address = address
        self.link: Link | None = None
        self.announced = False
        self._display, self._attempt, self._sink, self._report = display, attempt, sink, report
        self._later = f"trackmerge view {shlex.quote(str(report.parent))}"
        self._parcel = Parcel()
        self._done = {_VIEW: 0, _REPORT: 0}
        self._errors: dict[str, str] = {}
        self._given_up: set[str] = set()
        self._said: set[str] = set()
        self._tried: tuple[Parcel, bool] | None = None  # With whether its rows had been delivered by then.
        self._delivered_at: float | None = None
        self._stopped = False
        self._wake = threading.Event()
        if address.options.get("offline"):
            self._given_up.add(_VIEW)
            self.link = Link("the link that is printed", f"wandb sync --sync-all && {self._later}")
        threading.Thread(target=self._run, name="trackmerge-courier", daemon=True).start()

    def hand(self, parcel: Parcel) -> None:
        self._parcel, self._delivered_at = parcel, None
        self._wake.set()

    def settled(self) -> bool:
        """Nothing more will come of waiting for the last parcel."""
        parcel, tried = self._parcel, self._tried
        if self._stopped or not self._owed(parcel):
            return True
        delivered = self._delivered(parcel)
        if tried and tried[0] is parcel and (tried[1] or not delivered):
            return True
        if not delivered:
            return False
        if self._delivered_at is None:
            self._delivered_at = time.monotonic()
            self._wake.set()
        return time.monotonic() - self._delivered_at > _GRACE + parcel.report_size / _SLOWEST_UPLOAD

    def stop(self) -> None:
        if not self._stopped:
            self._stopped = True
            self._wake.set()
            if self._parcel.last and self._delivered(self._parcel):
                late = "it did not answer in time"
                self._warn({task: self._errors.get(task, late) for task in self._owed(self._parcel)})

    def _run(self) -> None:
        with contextlib.suppress(Exception):  # The first parcel meets the same error, and deals with it.
            self._display.prepare()
        pause, retry_at, failed_at = _FIRST_PAUSE, 0.0, None
        while not self._stopped:
            parcel = self._next(retry_at)
            if parcel is None:
                continue
            position = self._attempt.cursor(self._sink).position
            self._deliver(parcel)
            self._tried = parcel, position >= parcel.position
            if not self._owed(parcel):
                pause, retry_at, failed_at = _FIRST_PAUSE, 0.0, None
                continue
            # Rows went through between two failures, so this is no outage.
            if failed_at is not None and position > failed_at and not parcel.last:
                self._warn(self._errors)
            failed_at = self._attempt.cursor(self._sink).position
            pause, retry_at = min(2 * pause, _LONGEST_PAUSE), time.monotonic() + pause

    def _next(self, retry_at: float) -> Parcel | None:
        """Waits for a parcel that is due. The last one is tried at once, and again when its rows are in."""
        parcel = self._parcel
        while not self._stopped and self._owed(parcel):
            delivered = self._delivered(parcel)
            if parcel.last:
                if self._tried is None or self._tried[0] is not parcel or (delivered and not self._tried[1]):
                    return parcel
            elif delivered and time.monotonic() > retry_at:
                return parcel
            self._sleep(_POLL)
            # Only the last parcel jumps the queue. Behind a busy run, the newest rows are never delivered yet.
            parcel = self._parcel if self._parcel.last or delivered else parcel
        self._sleep(None if self._parcel is parcel else 0)
        return None

    def _sleep(self, seconds: float | None) -> None:
        self._wake.wait(seconds)
        self._wake.clear()

    def _deliver(self, parcel: Parcel) -> None:
        tasks: dict[str, tuple[int, Callable[[], None]]] = {
            _VIEW: (parcel.view, lambda: self._show(parcel)),
            _REPORT: (parcel.report, lambda: self._display.attach(self._report, last=parcel.last)),
        }
        for task in self._owed(parcel):
            if self._stopped:
                return
            version, perform = tasks[task]
            try:
                perform()
            except Unavailable as error:
                self._given_up.add(task)
                self._warn({task: reason(error)})
            except Exception as error:
                self._errors[task] = reason(error)
            else:
                self._done[task] = version
                self._errors.pop(task, None)

    def _show(self, parcel: Parcel) -> None:
        self.link = self._display.show(parcel.charts, parcel.single_rank_series)
        if not self._parcel.last:
            self.announce()

    def announce(self) -> None:
        if self.link and not self.announced:
            self.announced = True
            logger.info("trackmerge: the %s charts are at %s", self.address.label, self.link)

    def _owed(self, parcel: Parcel) -> list[str]:
        wanted = {_VIEW: parcel.view if parcel.charts else 0, _REPORT: parcel.report}
        return [task for task in wanted if wanted[task] > self._done[task] and task not in self._given_up]

    def _delivered(self, parcel: Parcel) -> bool:
        return self._attempt.cursor(self._sink).position >= parcel.position

    def _warn(self, errors: dict[str, str]) -> None:
        if new := [task for task in list(errors) if task not in self._said]:
            self._said.update(new)
            logger.warning(
                "trackmerge: %s did not get the %s (%s). Logged values are not affected. %s",
                self.address.label,
                " and the ".join(new),
                errors.get(new[0], ""),
                f"Try again with: {self._later}" if _VIEW in new else f"It is kept as {self._report}",
            )
