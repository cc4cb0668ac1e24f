"""Keeps the tracker's saved view and the report up to date, beside the hub's own work."""

from __future__ import annotations

import logging
import threading
import time

from trackmerge.journal.attempt import Attempt, attempts
from trackmerge.records import Manifest
from trackmerge.sinks.base import Destination
from trackmerge.views import report
from trackmerge.views.base import reason
from trackmerge.views.catalog import display_for
from trackmerge.views.courier import Courier, Parcel
from trackmerge.views.digest import Digest

logger = logging.getLogger(__name__)

_READ_INTERVAL = 1.0
# Updates grow rarer: the gap is a share of the job's age, between these bounds in seconds.
_VIEW_GAP = (0.1, 2.0, 60.0)
_REPORT_GAP = (0.5, 60.0, 1800.0)


class Presenter:
    """The hub's loop calls these methods, so none of them may wait.

    One thread follows the journal and writes the report. Each tracker has a courier, with a thread of its own.
    """

    def __init__(self, attempt: Attempt, manifest: Manifest, destinations: list[Destination]) -> None:
        self._attempt = attempt
        self._path = attempt.folder.parent / report.FILE_NAME
        self._couriers = [
            Courier(
                display, destination.address, attempt, manifest.sinks.index(destination.address), self._path
            )
            for destination in destinations
            if (display := display_for(destination, live=True))
        ]
        self._parcel = Parcel()
        self._asked: float | None = None  # A last update is known by its deadline.
        self._answered: float | None = None
        self._closed = self._warned = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="trackmerge-presenter", daemon=True)
        self._thread.start()

    def withdraw(self, destination: Destination) -> None:
        """This sink can no longer be written to."""
        for courier in self._couriers:
            if courier.address is destination.address:
                courier.stop()

    def finish(self, deadline: float) -> bool:
        """Starts the last update, and says whether it is over. It is polled until the monotonic `deadline`."""
        if deadline != self._asked:
            self._asked = deadline
            self._wake.set()
        if not self._thread.is_alive():
            return True
        return self._answered == deadline and all([courier.settled() for courier in self._couriers])  # noqa: C419

    def close(self) -> None:
        """The hub exits next."""
        self._closed = True
        self._wake.set()
        for courier in self._couriers:
            courier.stop()
        if self._parcel.report:
            # A command that was printed early in the job has scrolled away by now.
            commands = [c.link.command for c in self._couriers if c.announced and c.link and c.link.command]
            opening = "".join(f"\nOpen the charts with: {command}" for command in commands)
            logger.info("trackmerge: the report is in %s%s", self._path, opening)
        for courier in self._couriers:
            courier.announce()

    def _run(self) -> None:
        try:
            earlier = [
                a for a in attempts(self._path.parent) if int(a.folder.name) < int(self._attempt.folder.name)
            ]
            self._follow(Digest([*earlier, self._attempt]))
        except Exception as error:
            self._warn("the charts and the report are no longer updated", error)

    def _follow(self, digest: Digest) -> None:
        began = viewed = reported = time.monotonic()
        version = 0
        while not self._closed:
            asked = self._asked
            for _ in digest.read():
                if self._closed:
                    return
            now, last, parcel = time.monotonic(), asked != self._answered, self._parcel
            if last or (digest.inventory.version != version and _due(viewed, now, began, _VIEW_GAP)):
                version, viewed = digest.inventory.version, now
                parcel = self._with_view(parcel, digest)
            if last or _due(reported, now, began, _REPORT_GAP):
                parcel, reported = self._with_report(parcel, digest), now
            if parcel is not self._parcel:
                self._parcel = parcel._replace(position=digest.positions[-1], last=last)
                for courier in self._couriers:
                    courier.hand(self._parcel)
            self._answered = asked
            self._wake.wait(_READ_INTERVAL)
            self._wake.clear()

    def _with_view(self, parcel: Parcel, digest: Digest) -> Parcel:
        if not self._couriers:
            return parcel
        charts, series = digest.inventory.charts(), digest.inventory.single_rank_series()
        return parcel._replace(charts=charts, single_rank_series=series, view=parcel.view + 1)

    def _with_report(self, parcel: Parcel, digest: Digest) -> Parcel:
        try:
            report.write(digest, self._path)
            return parcel._replace(report=parcel.report + 1, report_size=self._path.stat().st_size)
        except Exception as error:
            # If the journal has no rows on disk either, its writer has said so.
            if self._attempt.size():
                self._warn(f"{self._path} could not be written", error)
            return parcel

    def _warn(self, what: str, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            logger.warning("trackmerge: %s (%s). Logged values are not affected.", what, reason(error))


def _due(previous: float, now: float, began: float, gap: tuple[float, float, float]) -> bool:
    share, least, most = gap
    return now - previous >= min(max(share * (previous - began), least), most)
