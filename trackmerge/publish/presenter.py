"""Keeps the tracker's saved view and the report up to date, beside the hub's own work."""

from __future__ import annotations

import logging
import shlex
import threading
import time
from typing import Any

from trackmerge.backends import registry
from trackmerge.backends.view import reason
from trackmerge.backends.writer import Writer
from trackmerge.journal.attempt import Attempt, attempts
from trackmerge.journal.overview import Summariser
from trackmerge.journal.upkeep import Upkeep
from trackmerge.model.manifest import Manifest
from trackmerge.model.notices import Once
from trackmerge.model.records import Outcome
from trackmerge.publish.uploader import (
    Coverage,
    FiguresUploader,
    ReportUploader,
    Route,
    Uploader,
    ViewUploader,
)
from trackmerge.report import html
from trackmerge.report.account import words
from trackmerge.report.account.whole import headline
from trackmerge.report.contents import RunContents

logger = logging.getLogger(__name__)

_READ_INTERVAL = 1.0
_RETRY = 0.2
# Updates grow rarer: the gap is a share of the job's age, between these bounds in seconds.
_VIEW_GAP = (0.1, 2.0, 60.0)
_REPORT_GAP = (0.5, 15.0, 1800.0)
_AFTER_FINDING = 3.0  # The least gap before the report is written again for a finding.
# After this long at close it gives up, as when a job ends while a large earlier attempt is still being read.
_PATIENCE = 10.0
_LEAST_FOR_VERDICT = 60.0


class Presenter:
    """The hub's loop calls these methods, so none of them may wait.

    One thread follows the journal's overview and writes the report. Uploaders take the results to the trackers.
    """

    def __init__(self, attempt: Attempt, manifest: Manifest, upkeep: Upkeep, writers: list[Writer]) -> None:
        self._attempt, self._upkeep = Attempt(attempt.folder), upkeep
        self._path = attempt.folder.parent / html.FILE_NAME
        self._manifest = manifest
        self._views: list[ViewUploader] = []
        self._reports: list[ReportUploader] = []
        self._figures: list[FiguresUploader] = []
        self._uploaders: list[Uploader[Any]] = []
        for writer in writers:
            self.add(writer)
        self._verdict = ""
        self._began = self._viewed = self._reported = time.monotonic()
        self._shown = (0, 0)  # The keys' version and the number of views, when the views were last updated.
        self._in_report: tuple[int, int] | None = None  # Likewise the count of findings, and of trackers.
        self._asked: float | None = None  # A last update is known by its deadline.
        self._answered: float | None = None
        self._asked_at = 0.0
        self._closed = self._written = False
        self._caught_up = False  # It has read the earlier attempts.
        self._once = Once()
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="trackmerge-presenter", daemon=True)
        self._thread.start()

    def add(self, writer: Writer) -> None:
        if view := registry.backend_of(writer.address).view(writer, live=True):
            route = Route(view, writer.address, self._attempt, self._manifest.sinks.index(writer.address))
            self._reports.append(ReportUploader(route, self._path))
            self._views.append(ViewUploader(route, self._reports[-1]))
            self._figures.append(FiguresUploader(route))
            self._uploaders += [self._views[-1], self._reports[-1], self._figures[-1]]

    def withdraw(self, writer: Writer) -> None:
        """This sink can no longer be written to."""
        for uploader in self._uploaders:
            if uploader.route.address is writer.address:
                uploader.stop()

    def finish(self, deadline: float, outcome: Outcome | None) -> bool:
        """Starts the last update, and says whether it is over. It is polled until the monotonic `deadline`."""
        if deadline != self._asked:
            self._attempt.ending = outcome
            self._asked, self._asked_at = deadline, time.monotonic()
            self._wake.set()
        if self._answered != deadline:
            return self._overdue() or not self._thread.is_alive()
        return all([uploader.settled() for uploader in self._uploaders])  # noqa: C419

    def close(self) -> None:
        """The hub exits next."""
        self._closed = True
        self._wake.set()
        for uploader in self._uploaders:
            uploader.stop()
        if self._verdict:
            logger.info("trackmerge: %s", self._verdict)
        if self._answered != self._asked:
            self._warn("the last report was not written", "closing had no time left for it")
        elif self._written:
            # A command that was printed early in the job has scrolled away by now.
            commands = [view.link.command for view in self._views if view.announced and view.link]
            opening = "".join(f"\nOpen the charts with: {command}" for command in commands if command)
            logger.info("trackmerge: the report is in %s%s", self._path, opening)
        for view in self._views:
            view.announce()

    def _overdue(self) -> bool:
        return not self._caught_up and time.monotonic() - self._asked_at > _PATIENCE

    def _run(self) -> None:
        try:
            earlier = self._read_earlier_attempts()
        except Exception as error:
            self._warn("the charts and the report are not updated", reason(error))
            return
        self._caught_up = True
        while not self._closed:
            asked = self._asked
            try:
                self._update(earlier, last=asked != self._answered)
            except OSError:  # The journal cannot be read just now.
                time.sleep(_RETRY)
                continue
            except Exception as error:
                self._warn("the charts and the report could not be updated", reason(error))
            self._answered = asked
            self._wake.wait(_READ_INTERVAL)
            self._wake.clear()

    def _read_earlier_attempts(self) -> RunContents:
        own, contents = int(self._attempt.folder.name), RunContents(windows=True)
        earlier = [attempt for attempt in attempts(self._path.parent) if int(attempt.folder.name) < own]
        while len(contents.attempts) < len(earlier) and not self._closed:
            try:
                any(self._closed for _ in contents.read(earlier[len(contents.attempts) :]))
            except OSError:
                time.sleep(_RETRY)
        return contents

    def _update(self, earlier: RunContents, *, last: bool) -> None:
        """Does what is due."""
        now, inventory, complete = time.monotonic(), None, None
        with self._upkeep.reading():
            summariser = self._upkeep.follow()
            coverage, current = (
                Coverage(summariser.position, last),
                (summariser.key_changes, len(self._views)),
            )
            if self._views and (
                last or (current != self._shown and _due(self._viewed, now, self._began, _VIEW_GAP))
            ):
                self._shown, self._viewed = current, now
                (inventory := earlier.inventory.copy()).add(self._attempt, summariser.overview)
            if last or self._is_report_due(summariser, now):
                self._reported, complete = now, summariser.completed()
                self._in_report = summariser.news, len(self._reports)
        contents = earlier.followed_by(self._attempt, complete) if complete else None
        if inventory and (charts := contents.charts() if contents and last else inventory.charts()):
            for view in self._views:
                view.hand((charts, inventory.single_rank_series()), coverage)
        if contents:
            self._update_report(contents, coverage)
            if last:
                self._update_figures(contents, coverage)

    def _is_report_due(self, summariser: Summariser, now: float) -> bool:
        if self._in_report is None or self._in_report[1] != len(self._reports):
            return summariser.position > 0
        has_news = self._in_report[0] != summariser.news and now - self._reported >= _AFTER_FINDING
        return has_news or _due(self._reported, now, self._began, _REPORT_GAP)

    def _update_figures(self, contents: RunContents, coverage: Coverage) -> None:
        try:
            account = contents.account()
        except OSError:  # The report has met the same, and said so.
            return
        for uploader in self._figures if (figures := headline(account)) else ():
            uploader.hand(figures, coverage)
        if account.seconds["wall"] > _LEAST_FOR_VERDICT:
            folder = shlex.quote(str(self._path.parent))
            self._verdict = f"{words.sentence(account)} For the rest: trackmerge summary {folder}"

    def _update_report(self, contents: RunContents, coverage: Coverage) -> None:
        try:
            html.write(contents, self._path)
            coverage = coverage._replace(size=self._path.stat().st_size)
        except Exception as error:
            # If the journal has no records on disk either, its writer has said so.
            if coverage.position or not isinstance(error, OSError):
                self._warn("the report could not be written", reason(error))
            return
        self._written = True
        for uploader in self._reports:
            uploader.hand(self._path, coverage)

    def _warn(self, what: str, why: str) -> None:
        message = "%s (%s). Logged values are not affected. Try again with: trackmerge report %s"
        self._once.warn(message, what, why, shlex.quote(str(self._path.parent)))


def _due(previous: float, now: float, began: float, gap: tuple[float, float, float]) -> bool:
    share, least, most = gap
    return now - previous >= min(max(share * (previous - began), least), most)
