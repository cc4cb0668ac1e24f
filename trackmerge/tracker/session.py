"""What a tracker runs in one process, from binding until it closes. A session is never reopened.

Every rank runs a sender. Rank 0 also opens the user's runs, and runs the hub's supervisor. In two cases a session
has neither sender nor hub, and only opens and ends the runs:

- trackmerge is disabled. Rank 0 then logs straight to the runs.
- The process lacks the threads or descriptors. Values are then dropped with one warning, and training goes on.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trackmerge.backends.handle import CallFollower, Ending, FrameworkCall, RunHandle
from trackmerge.model.records import Key, Outcome, Series, SeriesRow
from trackmerge.model.redaction import brief
from trackmerge.rank.calls import Call
from trackmerge.rank.context import RankContext
from trackmerge.rank.identity import Identity
from trackmerge.rank.link import HubLink
from trackmerge.rank.recorder import Recorder, op_named
from trackmerge.rank.sender import Sender
from trackmerge.rank.values import Observed, Reader, Unreadable, flatten, read_step
from trackmerge.tracker.exits import SIGNAL_FLUSH, end_for_stall
from trackmerge.tracker.media import leave_to_rank_zero
from trackmerge.tracker.supervisor import WAIT_AFTER_FAILURE, HubSupervisor
from trackmerge.tracker.targets import OpenedRuns, journal_root
from trackmerge.wire import resources, sockets
from trackmerge.wire.rendezvous import Rendezvous

logger = logging.getLogger(__name__)

# What a rank opens while it starts and closes, with a few to spare for the user's own code.
_DESCRIPTORS, _DESCRIPTORS_OF_RANK_ZERO = 16, 32
_DISCARD_TIMEOUT = 0.3


class _CannotStart(Exception):
    """The process lacks a thread or a descriptor that logging needs."""


@contextlib.contextmanager
def _starting() -> Iterator[None]:
    """For steps that run none of the user's code. A thread that cannot start gives a RuntimeError."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise _CannotStart(brief(error)) from error


class Session:
    """Sessions with the same `name` find each other across ranks. `on_finish` hears when the user ends a run."""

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
        self.runs: OpenedRuns | None = None  # On rank 0 only.
        self.record: Callable[[Mapping[str, Any], Any, Any, str], None] = context.recorder.record
        self._context, self._config = context, context.config
        self._sender: Sender | None = None
        self._supervisor: HubSupervisor | None = None
        self._followers: list[CallFollower] = []
        if self._config.disabled:
            self.runs = OpenedRuns(given, self._config, name) if who.rank == 0 else None
            self.record = _DirectRecorder(self.runs, context.recorder).record
            return
        try:
            self._connect(given, name, on_finish, training_thread)
        except _CannotStart as failure:
            self._sender, self._supervisor, self._followers = None, None, []
            if who.rank == 0 and self.runs is None:
                self.runs = OpenedRuns(given, self._config, name)
            context.recorder.drop_everything()
            logger.warning(
                "trackmerge: rank %d cannot start logging (%s). Training continues, but the values of %s are "
                "dropped. Raise the limits on open files and threads: ulimit -n, -u and -v, or the container's.",
                who.rank,
                failure,
                "this rank" if who.rank else "all ranks",
            )

    @property
    def is_connected(self) -> bool:
        """Whether values are sent to a hub."""
        return self._sender is not None

    def flush(self) -> None:
        if self._sender:
            self._sender.flush()

    def interrupt(self) -> None:
        """After a signal the process may end at any moment, or go on. So it delivers, but stays open."""
        self.deliver(SIGNAL_FLUSH)

    def deliver(self, longest: float = math.inf) -> None:
        """Waits until the runs have all that was logged so far, but no longer than closing would."""
        deadline = time.monotonic() + min(self._config.close_timeout, longest)
        self._push(deadline)
        if self._supervisor:
            self._supervisor.drain(deadline, wait=min(1.0, self._config.close_timeout / 3))

    def finish_run(self, handle: RunHandle, outcome: Outcome) -> None:
        """The user is ending one of several runs."""
        if self._sender and self._supervisor:
            deadline = time.monotonic() + self._config.close_timeout
            self._push(deadline)
            self._supervisor.drain(deadline, self._supervisor.wait_for_ranks(outcome), release=handle)

    def close(self, outcome: Outcome, at_exit: bool, longest_wait: float | None) -> None:
        """`longest_wait` caps rank 0's wait for the other ranks, for a session that they may not have joined."""
        sender, supervisor = self._sender, self._supervisor
        if sender is None:
            self._release_runs(Ending(outcome, at_exit=at_exit))
            return
        deadline = time.monotonic() + self._config.close_timeout
        self._context.recorder.stop_listening(self._queue_log)
        if supervisor:
            supervisor.media.drain(self._config.close_timeout / 2, queued_only=True)
        sender.begin_close(deadline)
        if supervisor:
            try:
                progress = supervisor.close(outcome, deadline, longest_wait)
            finally:
                sender.end_close(0.0)  # The hub has gone, so there is no answer to wait for.
            supervisor.release(outcome, progress, at_exit)
        else:
            if outcome != "finished" and not self._link.found:  # Rank 0 may have failed before it had a hub.
                deadline = min(deadline, time.monotonic() + WAIT_AFTER_FAILURE)
            sender.end_close(deadline)

    def discard(self) -> None:
        """Ends and removes the journal. A rank other than 0 tells the hub, so that it is not reported as lost."""
        if self._sender:
            self._context.recorder.stop_listening(self._queue_log)
            deadline = time.monotonic() + (0.0 if self._supervisor else _DISCARD_TIMEOUT)
            self._sender.begin_close(deadline)
            self._sender.end_close(deadline)
        if self._supervisor:
            self._supervisor.discard()

    def disown(self) -> None:
        """In a forked child, whose copy of the listening socket would keep the port busy."""
        if self._supervisor:
            self._supervisor.hub.forget()

    def _connect(
        self,
        given: Any,
        name: str,
        on_finish: Callable[[RunHandle, Outcome], None],
        training_thread: int | None,
    ) -> None:
        """Starts the sender, and on rank 0 the hub. If it raises, it has stopped all that it started."""
        who, context = self.who, self._context
        with _starting():
            resources.require_descriptors(_DESCRIPTORS if who.rank else _DESCRIPTORS_OF_RANK_ZERO)
            sockets.start()
        rendezvous = Rendezvous(name) if who.world_size > 1 else None
        on_found = rendezvous.leave if rendezvous else lambda: None
        with contextlib.ExitStack() as undo:
            if who.rank and rendezvous:
                context.recorder.send_media_to(functools.partial(leave_to_rank_zero, context.remarks))
                self._link = HubLink(rendezvous.look, on_found, who.world_size)
            else:
                _require_utf8(str(journal_root(self._config)), "Rename it, or set TRACKMERGE_DIR to another.")
                with _starting():
                    supervisor = self._supervisor = HubSupervisor(self._config, who.world_size, rendezvous)
                undo.callback(supervisor.abort)
                runs = self.runs = OpenedRuns(given, self._config, name)
                for handle in runs.handles:
                    for option in handle.address.options.values():
                        _require_utf8(option, f"Give {handle.address.label} another folder.")
                with _starting():
                    supervisor.start(runs, context, on_finish, self.deliver)
                context.recorder.send_media_to(supervisor.media.offer)
                self._followers = [handle.follower for handle in runs.handles if handle.follower]
                if self._followers:
                    context.recorder.listen(self._queue_log, catch_up=True)
                undo.callback(context.recorder.stop_listening, self._queue_log)
                self._link = HubLink(lambda: supervisor.hub.endpoint, on_found, who.world_size)
            context.on_exit_order = end_for_stall
            self._sender = Sender(context, who, self._link, training_thread)
            undo.callback(self._sender.begin_close, time.monotonic())  # It stops the sampler.
            with _starting():
                self._sender.start()
            undo.pop_all()

    def _push(self, deadline: float) -> None:
        """Waits until the hub has all that was logged so far."""
        if self._supervisor:
            self._supervisor.media.drain(max(deadline - time.monotonic(), 0) / 2)
        if self._sender:
            self._sender.push(deadline)

    def _queue_log(self, call: Call) -> None:
        """Gives a log its turn in each run that counts its own steps."""
        framework: FrameworkCall | None = call.origin
        if framework or not call.whole:  # Otherwise the framework writes the row itself.
            step = call.step if isinstance(call.step, int) else None
            for follower in self._followers:
                if queued := follower.queue_log(call.time, step, framework, has_numbers=bool(call.values)):
                    call.queued += (queued,)

    def _release_runs(self, ending: Ending) -> None:
        for handle in self.runs.handles if self.runs else []:
            try:
                handle.release(ending)
            except Exception as error:
                if self._config.disabled:
                    raise  # As it would without trackmerge.
                logger.warning("trackmerge: %s could not be closed: %s", handle.address.label, brief(error))


def _require_utf8(path: str, advice: str) -> None:
    """Paths go into messages and the journal, which hold only UTF-8."""
    try:
        path.encode()
    except UnicodeEncodeError:
        raise ValueError(f"trackmerge: the name of the folder {path!a} is not UTF-8. {advice}") from None


class _DirectRecorder:
    """With trackmerge disabled, rank 0 logs straight to its runs, and the other ranks log nothing."""

    def __init__(self, runs: OpenedRuns | None, recorder: Recorder) -> None:
        self._runs, self._recorder = runs, recorder
        self._last_steps: dict[str, int] = {}

    def record(self, metrics: Mapping[str, Any], step: Any, weight: Any, reduce: str) -> None:
        op, step = op_named(reduce), None if step is None else read_step(step)
        if self._runs is None:
            return
        reader = Reader(weight, op, wait=True)
        rows: dict[int, SeriesRow] = {}
        for key, value in flatten(metrics):
            try:
                read = reader.read(key, value)
            except Unreadable as reason:
                self._pass_through(self._runs.handles, key, value, step, str(reason))
                continue
            number, share = read if isinstance(read, Observed) else (read, 1.0)
            own_step = self._last_steps[key] = self._last_steps.get(key, -1) + 1 if step is None else step
            if float(share) * float(reader.weight):
                row = rows.setdefault(own_step, SeriesRow(own_step, time.time(), {}))
                row.values[Series(Key(key))] = float(number)
        for handle in self._runs.handles if rows else []:
            handle.log_directly(list(rows.values()), step)

    def _pass_through(
        self, handles: list[RunHandle], key: str, value: Any, step: int | None, reason: str
    ) -> None:
        takers = [handle for handle in handles if handle.takes(value)]
        for handle in takers:
            handle.pass_through(key, value, step)
        if not takers:
            self._recorder.skip(key, reason)
