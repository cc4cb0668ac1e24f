"""The hub's loop: it answers ranks, ticks the pipeline, and winds the job up."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from trackmerge.backends import registry
from trackmerge.hub.alarm import Alarm
from trackmerge.hub.draining import MERGING_TURN, Draining, Stage
from trackmerge.hub.pipeline import Pipeline
from trackmerge.journal import files, lineage
from trackmerge.journal.attempt import HEARTBEAT, Attempt, attempts
from trackmerge.journal.blocks import JournalError
from trackmerge.model.clock import Clock
from trackmerge.model.frames import Frame, Lineage, Origin
from trackmerge.model.manifest import Address
from trackmerge.model.notices import Once
from trackmerge.model.records import Outcome
from trackmerge.publish.delivery import Delivery
from trackmerge.publish.presenter import Presenter
from trackmerge.wire import messages, sockets
from trackmerge.wire.launch import Launch
from trackmerge.wire.messages import (
    Ack,
    Configure,
    Drain,
    Fetch,
    Fetched,
    Progress,
    Refused,
    Reply,
    Testimony,
)

T = TypeVar("T")

_TICK, _LONGEST_TICK = 0.25, 1.0
_HURRIED_TICK = 0.02
_BATCH = 512
_RECONNECT_GRACE = 10.0  # How long a rank has to find a restarted hub.
_FIRST_FRAMES = 1.5  # Frames that were queued while the hub loaded arrive within this time.
_ORPHAN_WAIT = 5.0
_LAST_SAVES = 1.0
_LAST_ANSWERS = 2.0  # For this long after its deadline, rank 0 may still be asking.
_MAX_REFUSALS_SAID = 5
_LINEAGES_KEPT = 64


class Hub:
    """One thread does it all, so once it runs nothing here may wait."""

    def __init__(self, launch: Launch, clock: Clock) -> None:
        self.continues = ""  # The folder of the run that this attempt has turned out to belong to.
        self._clock, self._may_move = clock, launch.may_move
        self._lineages: list[Lineage] = []
        self._router = sockets.Router(launch.endpoint, launch.descriptor, launch.secret)
        self._parent, self._manifest = launch.parent, launch.manifest
        attempt = self._attempt = Attempt(Path(launch.folder))
        self._refusals = Once(_MAX_REFUSALS_SAID)
        self._now = self._status_saved = 0.0
        self._manifest_saved = False
        self._draining: Draining | None = None  # The latest.
        self._patiently(self._introduce)
        self._pipeline = self._patiently(lambda: Pipeline(attempt, self._manifest, clock, self._now))
        self._alarm = Alarm(self._manifest, attempt.folder.parent, self._pipeline.roster, launch.rank_zero)
        self._pipeline.tell_findings_to(self._alarm.tell)
        self._save_status()
        self._sinks = [
            self._patiently(
                functools.partial(
                    Delivery, number, attempt, self._manifest, self._pipeline.records, self._clock
                )
            )
            for number in range(len(self._manifest.sinks))
        ]
        writers = [sink.writer for sink in self._sinks if sink.writer]
        self._presenter = Presenter(attempt, self._manifest, self._pipeline.upkeep, writers)
        self._note_readers()
        self._pipeline.upkeep.start()
        # In a large job, waking for each frame would cost more than the frame does.
        self._gathering = min(self._manifest.world_size / 10_000, 0.08)
        # Much of a turn's work is for each rank, whether or not it has sent anything since.
        self._turn = min(max(_TICK, self._manifest.world_size / 4_096), _LONGEST_TICK)
        self._routes: dict[int, bytes] = {}
        self._orphaned = self._told_done = False
        self._clock_read = self._clock.monotonic()

    @property
    def _drain(self) -> Drain | None:
        return self._draining.drain if self._draining else None

    @property
    def _done(self) -> bool:
        return self._draining is not None and self._draining.stage is Stage.DONE

    @property
    def _continuing(self) -> bool:
        """Rank 0 need wait no longer, and the hub is still at work."""
        return self._draining is not None and self._draining.continuing and not self._done

    @property
    def _ended(self) -> bool:
        """The job is over, and no frame is taken any more."""
        return bool(self._draining and self._draining.drain.outcome and self._draining.stage > Stage.TAKING)

    def run(self) -> None:
        while not (self._over() or self.continues):
            draining = self._drain is not None and not self._done
            hurried = draining or self._ended or self._pipeline.merger.behind
            if (
                self._continuing
                and self._drain
                and self._clock.monotonic() > self._drain.deadline + _LAST_ANSWERS
            ):
                self._router.close()  # The job's next attempt may want the same port.
                time.sleep(_HURRIED_TICK)
            else:
                self._receive(self._clock.monotonic() + (_HURRIED_TICK if hurried else self._turn))
            if not self.continues:
                self._tick()
        if self.continues:
            self._save_status()

    def _patiently(self, read: Callable[[], T]) -> T:
        """To begin without what an earlier hub has left would overwrite it. Meanwhile the ranks keep their values."""
        while True:
            try:
                return read()
            except OSError as error:
                self._refusals.warn(
                    "the hub cannot read the journal %s (%s), and keeps trying. Training continues, and values "
                    "wait in the ranks.",
                    self._attempt.folder,
                    error.strerror,
                )
                if os.getppid() != self._parent:
                    raise
                time.sleep(_TICK)

    def _introduce(self) -> None:
        """A resumed run keeps the start time of its first attempt, and a restarted hub the runs that it was told of."""
        if not self._manifest.sinks and files.read(self._attempt.folder / "manifest.json"):
            with contextlib.suppress(JournalError):
                stored = self._attempt.manifest().sinks
                self._manifest.sinks = [registry.backend_of(each).with_credentials(each) for each in stored]
        for first in attempts(self._attempt.folder.parent)[:1]:
            self._manifest.started = first.started(self._manifest.started)
        self._save_manifest()

    def _save_manifest(self) -> None:
        sinks = [registry.backend_of(each).without_credentials(each) for each in self._manifest.sinks]
        self._manifest_saved = self._attempt.save_manifest(
            msgspec.structs.replace(
                self._manifest, sinks=sinks, config=self._manifest.config.without_secrets()
            )
        )

    def _save_status(self, outcome: Outcome | None = None) -> bool:
        self._status_saved = self._now
        if not self._manifest_saved:
            self._save_manifest()
        return self._pipeline.save_status(outcome, delivering=self._continuing) and self._manifest_saved

    def _over(self) -> bool:
        drain = self._drain
        waiting = drain is not None and self._clock.monotonic() < drain.deadline and not self._orphaned
        return self._ended and self._done and (self._told_done or not waiting)

    def _read_clock(self) -> None:
        # If the hub was stopped, that time does not count as silence of the ranks.
        read = self._clock.monotonic()
        self._now, self._clock_read = self._now + min(read - self._clock_read, 1.0), read

    def _receive(self, until: float) -> None:
        while (left := until - self._clock.monotonic()) > 0 and self._router.wait(left):
            self._read_clock()
            replies = []
            for envelope, data in self._router.receive(_BATCH):
                try:
                    replies.append((envelope, self._answer(envelope[0], data)))
                except Refused as reason:
                    self._refusals.warn("the hub refused a frame, because %s.", reason, topic=str(reason))
            self._pipeline.commit()
            for envelope, reply in replies:
                if reply is not None:
                    self._router.send(envelope, reply)
            if len(replies) < _BATCH:
                time.sleep(self._gathering)

    def _answer(self, route: bytes, data: bytes) -> Reply | None:
        message = messages.decode(data)
        if isinstance(message, Frame):
            # Ranks of a restarted job may find this hub's address, and must not mix in.
            stranger = self._orphaned and not self._pipeline.roster.has_met(message.origin)
            if self._ended or (stranger and self._now > _FIRST_FRAMES):
                return self._farewell(message.origin)
            if message.lineage and self._is_continuing(message.lineage):
                return None
            for address in message.beside:
                self._stand_beside(address)
            ack = self._pipeline.accept(message, data, self._now)
            self._routes[message.origin.rank] = route
            if ack:
                ack.exit = self._pipeline.roster.is_ending
            return ack
        if isinstance(message, Testimony):
            if not self._ended:
                self._pipeline.hear(message, self._now)
            return Ack()
        if isinstance(message, Fetch):
            if not 0 <= message.sink < len(self._sinks):
                raise Refused("it names no sink of this job")
            return Fetched(self._sinks[message.sink].feed(message.status))
        if isinstance(message, Configure):
            self._configure(message)
            return self._progress()
        if message != self._drain and not (self._drain and self._drain.outcome):
            self._begin(message)
        self._told_done = self._done or self._continuing
        return self._progress()

    def _progress(self) -> Progress:
        ended = [number for number, sink in enumerate(self._sinks) if sink.ended]
        refusing = [number for number, sink in enumerate(self._sinks) if sink.status.lasting]
        written = [sink.calls_written for sink in self._sinks]
        return Progress(self._told_done, ended, self._continuing, written, refusing)

    def _is_continuing(self, names: Lineage) -> bool:
        """If the job continues an earlier run, this hub exits. Rank 0 moves the journal there, and starts another."""
        run = self._attempt.folder.parent
        if not self.continues and names not in self._lineages:
            self._lineages = [*self._lineages[-_LINEAGES_KEPT:], names]
            may_move = self._may_move and not (self._sinks or self._orphaned) and len(attempts(run)) == 1
            self.continues = lineage.continued(run.parent, names.follows, apart_from=run.name) * may_move
            for name in names.claims:
                lineage.claim(self._attempt.folder, name)
        return bool(self.continues)

    def _stand_beside(self, address: Address) -> None:
        """The first run that any rank tells of in each tracker gets ours beside it, with all that came before."""
        sinks, backend = self._manifest.sinks, registry.backend_of(address)
        if not backend.reopens or address.layout != "beside" or backend in map(registry.backend_of, sinks):
            return
        sinks.append(backend.with_credentials(address))
        try:
            sink = Delivery(
                len(self._sinks), self._attempt, self._manifest, self._pipeline.records, self._clock
            )
        except OSError:  # The rank's next frame tells of it again.
            sinks.pop()
            return
        self._sinks.append(sink)
        sink.hurry(self._draining is not None and not self._done)
        if sink.writer:
            self._presenter.add(sink.writer)
        self._save_manifest()

    def _farewell(self, origin: Origin) -> Ack:
        roster = self._pipeline.roster
        return Ack(roster.ranks[origin.rank].sequence if roster.has_met(origin) else -1, ended=True)

    def _configure(self, message: Configure) -> None:
        for sink, address, credentials in zip(self._sinks, message.sinks, message.credentials, strict=False):
            sink.configure(address, credentials)
        if message.sinks:
            self._save_manifest()

    def _tick(self) -> None:
        self._read_clock()
        if self._ended and self._done:
            return
        self._watch_parent()
        pipeline = self._pipeline
        pipeline.refused_by_sinks = sum(sink.status.dropped for sink in self._sinks)
        self._note_readers()
        if not self._ended:
            self._find_lost()
            self._alarm.watch_stall(self._now)
        if self._draining and not self._done:
            self._advance(self._draining)
        else:
            pipeline.tick(self._now, until=self._clock.monotonic() + MERGING_TURN)
        if self._now - self._status_saved > HEARTBEAT and not (self._ended and self._done):
            self._save_status(self._drain.outcome if self._drain and self._continuing else None)

    def _note_readers(self) -> None:
        self._pipeline.note_readers([sink.owed_from for sink in self._sinks if not sink.cursor.released])

    def _advance(self, draining: Draining) -> None:
        was_open, was_continuing, drain = not self._ended, self._continuing, draining.drain
        draining.tick(self._now, orphaned=self._orphaned)
        if self._ended and was_open:
            for rank, route in self._routes.items():
                self._router.send([route], Ack(self._pipeline.roster.ranks[rank].sequence, ended=True))
        if self._continuing and not was_continuing:
            self._save_status(drain.outcome)
        if drain.outcome and self._done:
            self._save_ending(drain.outcome, min(drain.deadline, self._clock.monotonic() + _LAST_SAVES))

    def _find_lost(self) -> None:
        if lost := [rank for rank in self._pipeline.roster.quiet(self._now) if self._is_gone(rank)]:
            self._pipeline.lose(*lost)

    def _is_gone(self, rank: int) -> bool:
        route = self._routes.get(rank)
        return not self._router.send([route], Ack()) if route else self._now > _RECONNECT_GRACE

    def _watch_parent(self) -> None:
        if self._orphaned or self._continuing or os.getppid() == self._parent:
            return
        self._orphaned = True
        self._pipeline.roster.ranks[0].status.died = self._clock.wall()
        self._pipeline.lose(0)
        if self._drain is None or self._drain.outcome is None:
            now, timeout = self._clock.monotonic(), self._manifest.config.close_timeout
            outcome: Outcome = "failed" if 0 in self._pipeline.roster.crashes else "killed"
            self._begin(Drain(now + min(timeout / 3, _ORPHAN_WAIT), now + timeout * 0.9, outcome))

    def _begin(self, drain: Drain) -> None:
        self._draining = Draining(
            drain, self._pipeline, self._sinks, self._presenter, self._alarm, self._clock, self._now
        )

    def _save_ending(self, outcome: Outcome, deadline: float) -> None:
        """Without the outcome and the cursors, `trackmerge sync` would repeat rows and end the run as killed."""
        while not all([self._save_status(outcome), *(sink.save() for sink in self._sinks)]):
            if self._pipeline.journal.given_up or self._clock.monotonic() > deadline:
                return
            time.sleep(0.05)
