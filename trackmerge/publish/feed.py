"""Reads the journal for one sink, page by page, from wherever its cursor stands.

Live delivery, `trackmerge sync` and the rescue of a W&B run all read through this. The rows of a record depend on
the router's state, which depends only on the records before it. That state is saved now and then. To begin at a
cursor, the feed takes the last saved state and routes the records up to the cursor again without sending them. So a
value that is sent twice has the same step and time both times, and a tracker can tell the repeat.
"""

from __future__ import annotations

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from trackmerge.journal import codec, files
from trackmerge.journal.attempt import Attempt, attempts
from trackmerge.journal.blocks import JournalError
from trackmerge.journal.recordlog import segment_size
from trackmerge.model.manifest import Address, Manifest
from trackmerge.model.notices import Once
from trackmerge.model.pages import Page
from trackmerge.model.records import Record
from trackmerge.publish.router import Router, RouterState

_PAGE_VALUES, _PAGE_RECORDS = 1_000, 200
_RECORD_BYTES_PER_SAVE = 256 * 2**10
_RECORD_BYTES_PER_STATE_BYTE = 8
HUB, SYNC = "state", "sync-state"  # Each saves to a file of its own, and reads both.
_WHY_THINNED = {
    "minute": "to stay within TRACKMERGE_MAX_VALUES_PER_MINUTE",
    "day": "because too many values slow it down (a TRACKMERGE_MAX_VALUES_PER_MINUTE of 30000 or more lifts this)",
    "quota": "to stay within a fifth of the run's quota",
}


class _Saved(msgspec.Struct):
    """The router's state before the record at `position`."""

    position: int
    state: RouterState


class Counts(NamedTuple):
    """What lies before a position: so many curve points, and rank 0's calls up to this serial."""

    points: int
    calls: int


class Feed:
    """`read` yields the records from a position on. `sink` names the cursor, and `saver` is `HUB` or `SYNC`."""

    def __init__(
        self,
        read: Callable[[int], Iterator[Record]],
        attempt: Attempt,
        manifest: Manifest,
        sink: int | str,
        address: Address,
        saver: str,
    ) -> None:
        self.error = ""  # Why the last page ended early, if it did.
        self._read, self._attempt, self._manifest = read, attempt, manifest
        self._sink, self._address, self._path = sink, address, attempt.folder / f"{saver}-{sink}"
        self._router: Router | None = None
        self._records: Iterator[Record] | None = None
        self._page_start, self._page = -1, Page([], [], -1)
        self._counts: dict[int, Counts] = {}  # By the position at which a page began or ended.
        self._unsaved: deque[tuple[int, bytes]] = deque()
        self._bytes_until_save = 0
        self._lost_said = 0  # The count in the last warning about lost values.
        self._once = Once()

    @property
    def lost(self) -> int:
        """The merged values that the journal no longer had when this sink came to them."""
        return self._router.state.lost if self._router else 0

    def page(self, position: int) -> Page:
        """The rows from `position` on. The page is empty, and ends there, if there are none just now."""
        if position == self._page_start != self._page.end:
            return self._page
        page, self.error = Page([], [], position), ""
        try:
            if self._router is None or position != self._page.end:
                self._router = self._records = None
                self._router = self._router_at(position)
            self._count(position, self._router.state)
            self._fill(page, self._router)
        except OSError as error:
            self._records, self.error = None, f"the journal cannot be read: {error.strerror}"
            self._once.warn("%s. Its values wait, and are sent once it can.", self.error, topic="unreadable")
        if self._router:
            self._page_start, self._page = position, page
            self._count(page.end, self._router.state)
            if any(row.call for row in page.rows) and self._attempt.was_bypassed(self._sink):
                page.rows[:] = [msgspec.structs.replace(row, call=None) for row in page.rows]
            self._say_what_is_left_out(self._router.state)
        return page

    def before(self, position: int) -> Counts | None:
        """For a position at which a recent page began or ended."""
        return self._counts.get(position)

    def settle(self, position: int, *, last: bool = False) -> None:
        """The sink will never go back before `position`, so any state up to there may be saved."""
        if last and self._router and self._page.end <= position:
            self._keep_state(self._page.end, self._router.state)
        state = None
        while self._unsaved and self._unsaved[0][0] <= position:
            _, state = self._unsaved.popleft()
        if state:
            with contextlib.suppress(OSError):  # Then an earlier state serves, with more to route again.
                files.replace(self._path, state)
        self._counts = {at: count for at, count in self._counts.items() if at >= position}

    def finish(self) -> None:
        """Says what can only be said when the job is over."""
        state = self._router.state if self._router else None
        if state and state.lost > self._lost_said:
            self._say_lost(state.lost)
        known = state.knowledge if state else None
        if known and self._manifest.config.per_rank and known.offered_members and not known.chose_members:
            self._once.warn(
                "TRACKMERGE_PER_RANK matched no key, so %s has no per-rank series. "
                "It takes globs separated by commas, such as train/*,gpu/*. The report has every rank.",
                self._address.label,
            )

    def _count(self, position: int, state: RouterState) -> None:
        self._counts[position] = Counts(state.points, state.calls_done)

    def _fill(self, page: Page, router: Router) -> None:
        self._records, values = self._records or self._read(page.end), 0
        for _ in range(_PAGE_RECORDS):
            if (record := next(self._records, None)) is None:
                self._records = None
                return
            rows = router.rows(record)
            page.rows += rows
            page.findings += [finding for finding in record.findings if finding.text]
            page.end, values = record.end, values + sum(row.size for row in rows)
            self._bytes_until_save -= record.size
            if self._bytes_until_save < 0:
                self._keep_state(page.end, router.state)
            if values >= _PAGE_VALUES:
                return

    def _keep_state(self, position: int, state: RouterState) -> None:
        self._unsaved.append((position, packed := codec.pack(_Saved(position, state))))
        usual = min(_RECORD_BYTES_PER_SAVE, segment_size(self._manifest.config.max_journal_size))
        self._bytes_until_save = max(usual, _RECORD_BYTES_PER_STATE_BYTE * len(packed))

    def _router_at(self, position: int) -> Router:
        usable = [saved for saved in _saved_states(self._attempt, self._sink) if saved.position <= position]
        saved = max(usable, key=lambda each: each.position) if usable else _Saved(0, self._first_state())
        self._unsaved.clear()
        self._keep_state(saved.position, saved.state)
        router, lost = Router(self._manifest, self._address, saved.state), saved.state.lost
        # The records of formats 1 and 2 come with their rows, and so leave no state.
        start = max(saved.position, min(position, files.size(self._attempt.old_rows.path)))
        for record in self._read(start) if start < position else ():
            if record.end > position:
                break
            router.rows(record)
        # What has been folded before the cursor is no loss, since the sink has it.
        cursor = self._attempt.cursor(self._sink)
        router.state.lost = lost
        router.state.points = max(router.state.points, cursor.points if cursor.position <= position else 0)
        return router

    def _first_state(self) -> RouterState:
        """A resumed run goes on with what its last attempt has left of the allowances that span a run."""
        sink = self._sink if isinstance(self._sink, int) else None
        state, last = RouterState.new(self._manifest, self._address, sink), self._earlier_state()
        for own, theirs in ((state.thinners, last.thinners), (state.system_thinners, last.system_thinners)):
            left = {thinner.allowance.name: thinner for thinner in theirs}
            for thinner in own:
                if thinner.allowance.name != "minute" and (earlier := left.get(thinner.allowance.name)):
                    thinner.tokens, thinner.age = earlier.tokens, earlier.age
        return state

    def _earlier_state(self) -> RouterState:
        own, run = int(self._attempt.folder.name), (self._address.kind, self._address.run)
        earlier = [each for each in attempts(self._attempt.folder.parent) if int(each.folder.name) < own]
        for attempt in reversed(earlier) if self._address.volume else ():
            with contextlib.suppress(JournalError):
                numbers = [
                    n for n, each in enumerate(attempt.manifest().sinks) if (each.kind, each.run) == run
                ]
                sinks = [self._sink] if isinstance(self._sink, str) else numbers
                if found := [saved for sink in sinks for saved in _saved_states(attempt, sink)]:
                    return max(found, key=lambda each: each.position).state
        return RouterState([])

    def _say_what_is_left_out(self, state: RouterState) -> None:
        for name in [
            each.allowance.name for each in (*state.thinners, *state.system_thinners) if each.thinned
        ]:
            self._once.warn(
                "from here on %s gets only some values of the series that trackmerge adds, among them their spikes, "
                "%s. Your own curves are not thinned, and the report and `trackmerge export` have the rest.",
                self._address.label,
                _WHY_THINNED[name],
                topic=name,
                level=logging.INFO,
            )
        if state.lost and not self._lost_said:
            self._say_lost(state.lost)

    def _say_lost(self, count: int) -> None:
        self._lost_said = count
        self._once.warn(
            "%s lacks %s values, which the journal no longer had when their turn came: it had reached "
            "TRACKMERGE_MAX_JOURNAL_SIZE, or its disk had failed. health/dropped_values counts them.",
            self._address.label,
            f"{count:,}",
            topic=("lost", count),
        )


def lost_to(attempt: Attempt, sink: int | str) -> int:
    """How many merged values a sink has missed, because the journal no longer had them."""
    return max((saved.state.lost for saved in _saved_states(attempt, sink)), default=0)


def _saved_states(attempt: Attempt, sink: int | str) -> Iterator[_Saved]:
    for saver in (HUB, SYNC):
        data = files.read(attempt.folder / f"{saver}-{sink}")
        try:
            saved = codec.unpack(data, _Saved)
        except codec.UNREADABLE:  # It is absent, or damaged.
            continue
        yield saved
