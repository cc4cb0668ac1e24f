"""A tracker's working state in one process, from the moment that its rank is known until it closes."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

from trackmerge.backends.handle import CallFollower, Ending, FrameworkCall, RunHandle
from trackmerge.model.frames import AxisNote
from trackmerge.model.records import Key, Outcome, Series, SeriesRow
from trackmerge.rank.calls import Call
from trackmerge.rank.context import RankContext
from trackmerge.rank.identity import Identity
from trackmerge.rank.link import HubLink
from trackmerge.rank.recorder import op_named
from trackmerge.rank.sender import Sender
from trackmerge.rank.values import Observed, Reader, Unreadable, flatten, read_step
from trackmerge.tracker.exits import SIGNAL_FLUSH
from trackmerge.tracker.idle import starting
from trackmerge.tracker.media import leave_to_rank_zero
from trackmerge.tracker.opening import OpenedRuns
from trackmerge.tracker.supervisor import WAIT_AFTER_FAILURE, HubSupervisor
from trackmerge.wire import resources, sockets
from trackmerge.wire.rendezvous import Rendezvous

# What a rank takes while it starts and closes, with a little to spare for the user's own code.
_DESCRIPTORS, _THREADS = 16, 5
_DESCRIPTORS_OF_RANK_ZERO, _THREADS_OF_RANK_ZERO = 32, 8
_FAREWELL = 0.3


class HubBinding:
    """The usual one: a sender on every rank, and on rank 0 the hub's supervisor as well."""

    def __init__(
        self,
        given: Any,
        context: RankContext,
        who: Identity,
        name: str,
        on_finish: Callable[[RunHandle, Outcome], None],
        training_thread: int | None = None,
    ) -> None:
        self.who = who
        self.record = context.recorder.record
        self._recorder = context.recorder
        self._followers: list[CallFollower] = []
        self.opened: OpenedRuns | None = None
        self._config = config = context.config
        self._supervisor: HubSupervisor | None = None
        with starting():
            if who.rank:
                resources.require(_DESCRIPTORS, _THREADS)
            else:
                resources.require(_DESCRIPTORS_OF_RANK_ZERO, _THREADS_OF_RANK_ZERO)
            sockets.start()
        rendezvous = Rendezvous(name) if who.world_size > 1 else None
        on_found = rendezvous.leave if rendezvous else lambda: None
        with contextlib.ExitStack() as undo:
            if who.rank and rendezvous:
                context.recorder.send_media_to(functools.partial(leave_to_rank_zero, context.remarks))
                self._link = HubLink(rendezvous.look, on_found, who.world_size)
            else:
                with starting():
                    supervisor = self._supervisor = HubSupervisor(config, who.world_size, rendezvous)
                undo.callback(supervisor.abort)
                self.opened = OpenedRuns(given, config, name)
                with starting(self.opened):
                    supervisor.start(self.opened, context.remarks, on_finish)
                context.recorder.send_media_to(supervisor.media.offer)
                self._followers = [
                    h.follower
                    for h in self.opened.handles
                    if h.follower and h.follower.follow_logs(context.recorder.correct_axes)
                ]
                if self._followers:
                    context.recorder.listen(self._observe_log)
                    undo.callback(context.recorder.stop_listening, self._observe_log)
                self._link = HubLink(lambda: supervisor.hub.endpoint, on_found, who.world_size)
            self._sender = Sender(context, who, self._link, training_thread)
            undo.callback(self._sender.begin_close, time.monotonic())  # It stops the sampler.
            with starting(self.opened):
                self._sender.start()
            undo.pop_all()

    def observe_framework(self, call: FrameworkCall) -> AxisNote | None:
        notes = [handle.observe_framework(call) for handle in self._followers]
        return next(filter(None, notes), None)

    def flush(self) -> None:
        self._sender.flush()

    def interrupt(self) -> None:
        """A signal may end the process at any moment, or the job may go on. So: deliver, but stay open."""
        deadline = time.monotonic() + min(self._config.close_timeout, SIGNAL_FLUSH)
        self._sender.push(deadline)
        if self._supervisor:
            self._supervisor.drain(deadline, wait=min(1.0, self._config.close_timeout / 3))

    def finish_run(self, handle: RunHandle, outcome: Outcome) -> None:
        """The user is ending one of several runs."""
        deadline = time.monotonic() + self._config.close_timeout
        self._sender.push(deadline)
        if self._supervisor:
            self._supervisor.drain(deadline, self._supervisor.wait_for_ranks(outcome), release=handle)

    def close(self, outcome: Outcome, at_exit: bool, longest_wait: float | None) -> None:
        deadline = time.monotonic() + self._config.close_timeout
        self._recorder.stop_listening(self._observe_log)
        self._sender.begin_close(deadline)
        try:
            progress = self._supervisor.close(outcome, deadline, longest_wait) if self._supervisor else None
        except BaseException:
            self._sender.end_close(0.0)
            raise
        if outcome != "finished" and not self._link.found:  # Rank 0 may have failed before it had one.
            deadline = min(deadline, time.monotonic() + WAIT_AFTER_FAILURE)
        self._sender.end_close(0.0 if self._supervisor else deadline)
        if self._supervisor and progress:
            self._supervisor.release(outcome, progress, at_exit)

    def discard(self) -> None:
        """Ends without a trace. Another rank says goodbye if it can, so that it is not taken for lost."""
        self._recorder.stop_listening(self._observe_log)
        deadline = time.monotonic() + (0.0 if self._supervisor else _FAREWELL)
        self._sender.begin_close(deadline)
        self._sender.end_close(deadline)
        if self._supervisor:
            self._supervisor.discard()

    def disown(self) -> None:
        """In a forked child, whose copy of the listening socket would keep the port busy."""
        if self._supervisor:
            self._supervisor.hub.forget()

    def _observe_log(self, call: Call) -> None:
        if not call.whole:  # A framework's call has been observed as a whole already.
            step = call.step if isinstance(call.step, int) else None
            for handle in self._followers:
                note = handle.observe_log(call.layout.names, call.values, step)
                call.axes = call.axes or note


class DirectBinding:
    """With trackmerge disabled: rank 0 logs straight to the run, and the other ranks log nothing."""

    def __init__(self, given: Any, context: RankContext, who: Identity, name: str) -> None:
        self.who = who
        self.opened = OpenedRuns(given, context.config, name) if who.rank == 0 else None
        self._recorder = context.recorder
        self._steps: dict[str, int] = {}

    def record(self, metrics: Mapping[str, Any], step: Any, weight: Any, reduce: str) -> None:
        op, step = op_named(reduce), None if step is None else read_step(step)
        if self.opened is None:
            return
        reader = Reader(weight, op, wait=True)
        rows: dict[int, SeriesRow] = {}
        for key, value in flatten(metrics):
            try:
                read = reader.read(key, value)
            except Unreadable as reason:
                self._pass_through(self.opened.handles, key, value, step, str(reason))
                continue
            number, share = read if isinstance(read, Observed) else (read, 1.0)
            place = self._steps[key] = self._steps.get(key, -1) + 1 if step is None else step
            if float(share) * float(reader.weight):
                rows.setdefault(place, SeriesRow(place, time.time(), {})).values[Series(Key(key))] = float(
                    number
                )
        for handle in self.opened.handles if rows else []:
            handle.log_directly(list(rows.values()), step)

    def flush(self) -> None:
        pass

    def interrupt(self) -> None:
        pass

    def close(self, outcome: Outcome, at_exit: bool, longest_wait: float | None) -> None:
        for handle in self.opened.handles if self.opened else []:
            handle.release(Ending(outcome, at_exit=at_exit))

    def disown(self) -> None:
        pass

    def _pass_through(
        self, handles: list[RunHandle], key: str, value: Any, step: int | None, reason: str
    ) -> None:
        takers = [handle for handle in handles if handle.takes(value)]
        for handle in takers:
            handle.pass_through(key, value, step)
        if not takers:
            self._recorder.skip(key, reason)
