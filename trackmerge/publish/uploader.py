"""Carries the view, the report or the figures to one tracker, on a thread of its own, so a hang holds up no other.

It follows the sink's rows. While those are stuck the forwarder has said so, and the uploader keeps quiet.
"""

from __future__ import annotations

import contextlib
import logging
import shlex
import threading
import time
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from trackmerge.backends.view import Link, Unavailable, View, reason
from trackmerge.journal.attempt import Attempt
from trackmerge.model.manifest import Address
from trackmerge.model.notices import Once
from trackmerge.model.records import Chart, Series

logger = logging.getLogger(__name__)
T = TypeVar("T")

_POLL = 0.25
_FIRST_PAUSE = 5.0
_LONGEST_PAUSE = 600.0
# How long closing waits for a tracker that has taken all rows, but not yet the view or the report.
_GRACE = 5.0
_SLOWEST_UPLOAD = 2e6  # Bytes a second.


class Route(NamedTuple):
    """Where an upload goes, and whose rows it follows."""

    view: View
    address: Address
    attempt: Attempt
    sink: int


class Coverage(NamedTuple):
    """An upload describes the journal up to `position`. Someone is waiting for the `last` one."""

    position: int
    last: bool
    size: int = 0


class Uploader(Generic[T]):
    """A newer upload replaces one that has not gone yet."""

    def __init__(self, route: Route, what: str, advice: str) -> None:
        self.route = route
        self._what, self._advice = what, advice
        self._upload: tuple[T, Coverage] | None = None
        self._sent: tuple[T, Coverage] | None = None
        # With whether its rows had arrived by then.
        self._tried: tuple[Coverage | None, bool] = (None, False)
        self._error = ""
        self._delivered = 0
        self._waiting_since: float | None = None
        self._stopped, self._once = False, Once()
        self._wake = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="trackmerge-uploader", daemon=True).start()

    def hand(self, content: T, coverage: Coverage) -> None:
        self._upload, self._waiting_since = (content, coverage), None
        self._wake.set()

    def settled(self) -> bool:
        """Nothing more will come of waiting for the last upload."""
        if (upload := self._owed()) is None:
            return True
        coverage = upload[1]
        arrived = self._rows_arrived(coverage)
        if not self._worth_trying(coverage, arrived):
            return True
        if arrived and self._waiting_since is None:
            self._waiting_since = time.monotonic()
            self._wake.set()
        waited = time.monotonic() - (self._waiting_since or time.monotonic())
        return waited > _GRACE + coverage.size / _SLOWEST_UPLOAD

    def stop(self) -> None:
        upload, self._stopped = self._owed(), True
        self._wake.set()
        if upload and upload[1].last and self._rows_arrived(upload[1]):
            self._warn(self._error or "it did not answer in time")

    def _prepare(self) -> None:
        pass

    def _send(self, content: T, last: bool) -> None:
        raise NotImplementedError

    def _run(self) -> None:
        with contextlib.suppress(Exception):  # The first upload meets the same error, and deals with it.
            self._prepare()
        pause, retry_at, failed_at = _FIRST_PAUSE, 0.0, None
        while upload := self._next(retry_at):
            content, coverage = upload
            position = self._position()
            try:
                self._send(content, coverage.last)
            except Unavailable as error:
                self._warn(reason(error))
                self._stopped = True
            except Exception as error:
                self._error = reason(error)
                # Rows went through between two failures, so this is no outage.
                if failed_at is not None and position > failed_at and not coverage.last:
                    self._warn(self._error)
                failed_at, retry_at = self._position(), time.monotonic() + pause
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                self._sent, self._error = upload, ""
                pause, retry_at, failed_at = _FIRST_PAUSE, 0.0, None
            self._tried = coverage, position >= coverage.position

    def _next(self, retry_at: float) -> tuple[T, Coverage] | None:
        """Waits for a upload that is due. None means stop."""
        # In a busy run the newest rows have never arrived yet, so it waits for those of the oldest upload.
        oldest = None
        while not self._stopped:
            if upload := self._owed():
                coverage, oldest = upload[1], oldest or upload[1]
                if coverage.last and self._worth_trying(coverage, self._rows_arrived(coverage)):
                    return upload
                if not coverage.last and time.monotonic() > retry_at and self._rows_arrived(oldest):
                    return upload
            self._wake.wait(_POLL if upload else None)
            self._wake.clear()
        return None

    def _owed(self) -> tuple[T, Coverage] | None:
        upload = self._upload
        return None if self._stopped or upload is self._sent else upload

    def _worth_trying(self, coverage: Coverage, arrived: bool) -> bool:
        """The last upload is tried at once, and again when its rows have arrived."""
        tried, had_arrived = self._tried
        return tried is not coverage or (arrived and not had_arrived)

    def _rows_arrived(self, coverage: Coverage) -> bool:
        return self._position() >= coverage.position

    def _position(self) -> int:
        with contextlib.suppress(OSError):
            self._delivered = self.route.attempt.cursor(self.route.sink).position
        return self._delivered

    def _warn(self, why: str) -> None:
        message = "%s did not get the %s (%s). Logged values are not affected. %s"
        self._once.warn(message, self.route.address.label, self._what, why, self._advice)


class ReportUploader(Uploader[Path]):
    """Attaches the report to the run."""

    def __init__(self, route: Route, path: Path) -> None:
        super().__init__(route, "report", f"It is kept as {path}")
        self.was_tried = threading.Event()
        self.start()

    def _send(self, content: Path, last: bool) -> None:
        try:
            self.route.view.attach(content, last=last)
        finally:
            self.was_tried.set()


class FiguresUploader(Uploader[dict[str, float]]):
    """Stores the account's headline figures with the run."""

    def __init__(self, route: Route) -> None:
        later = f"trackmerge summary {shlex.quote(str(route.attempt.folder.parent))}"
        super().__init__(route, "run's goodput", f"See it with: {later}")
        self.start()

    def _send(self, content: dict[str, float], last: bool) -> None:
        self.route.view.record(content)


class ViewUploader(Uploader[tuple[list[Chart], list[Series]]]):
    """Keeps the saved view up to date, and says once where it is. It links to the report, so that goes first."""

    def __init__(self, route: Route, report: ReportUploader) -> None:
        later = f"trackmerge view {shlex.quote(str(route.attempt.folder.parent))}"
        super().__init__(route, "saved view", f"Try again with: {later}")
        self.link: Link | None = None
        self.announced, self._report = False, report
        if first := route.view.waits_for:
            self.link, self._stopped = Link(f"the link that this prints after `{first}`: {later}"), True
        else:
            self.start()

    def announce(self) -> None:
        if self.link and not self.announced:
            self.announced = True
            logger.info("trackmerge: the %s charts are at %s", self.route.address.label, self.link)

    def _prepare(self) -> None:
        self.route.view.prepare()

    def _send(self, content: tuple[list[Chart], list[Series]], last: bool) -> None:
        if not self.link:
            self._report.was_tried.wait(_GRACE / 2 if last else 2 * _GRACE)
        self.link = self.route.view.show(*content)
        if not last:  # At close it follows the report's path.
            self.announce()
