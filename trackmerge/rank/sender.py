"""The thread that sends a rank's frames to the hub, one at a time, each until it is acknowledged.

Larger jobs send frames less often, since the hub pays for each frame, whatever it holds.
"""

from __future__ import annotations

import contextlib
import math
import os
import socket
import threading
import time
from pathlib import Path

from trackmerge.journal.spool import Spool
from trackmerge.model.frames import SMALL_JOB, Crash, Frame, Origin, frame_interval
from trackmerge.model.notices import FailOpen
from trackmerge.rank import aborts, crash, identity
from trackmerge.rank.black_box import Watch
from trackmerge.rank.context import RankContext
from trackmerge.rank.framing import FrameMaker
from trackmerge.rank.identity import Identity
from trackmerge.rank.link import HubLink, LossWarnings
from trackmerge.rank.unstored import UnstoredFrames
from trackmerge.wire import messages
from trackmerge.wire.messages import Ack

_POLL = 0.05
_WATCH_INTERVAL = 2.0
_UNREACHABLE = 60.0
_DEVICE_WAIT = 5.0
_DISK_WAIT = 5.0
# How long an abort is held up. The report of an error is worth waiting for a hub that is still starting.
_HOLD, _HOLD_FOR_ERROR = 1.0, aborts.LONGEST_HOLD - 2.0
# Thousands of ranks must not make files on a shared disk whenever the hub is a little late.
_SPOOL_AFTER, _SPOOL_AFTER_IN_LARGE_JOB = 0.3, 5.0
_SPOOL_BYTES = 32 * 2**20  # Past it most frames in the file have been answered, so it is begun anew.


class Sender:
    """Decides when frames are made and sent. Deadlines are on `time.monotonic`."""

    def __init__(
        self, context: RankContext, who: Identity, link: HubLink, training_thread: int | None = None
    ) -> None:
        origin = Origin(who.rank, os.getpid(), socket.gethostname(), identity.node())
        self._frames, self._origin = FrameMaker(context, origin, training_thread), origin
        self._watch: Watch | None = None
        self._watched = -math.inf
        self._crash: Crash | None = None  # Until the hub has it.
        self._context, self._link, self._losses = context, link, LossWarnings(who.rank, link)
        self._training_thread = training_thread or threading.get_ident()
        self._on_nccl, self._holding = False, FailOpen("the watch for an abort by NCCL")
        self._unstored = UnstoredFrames()
        self._rank, self._interval = who.rank, frame_interval(who.world_size)
        self._spool: Spool | None = None
        self._folder = b""
        self._spool_after = _SPOOL_AFTER if who.world_size <= SMALL_JOB else _SPOOL_AFTER_IN_LARGE_JOB
        self._composed = 0.0
        self._patience = min(_UNREACHABLE, max(context.config.stall_timeout, 10.0))
        self._caught_up = 0  # The last frame that was acknowledged with nothing queued behind it.
        self._stopping = self._complete = False
        self._closing: float | None = None  # When to stop waiting for a device.
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="trackmerge-sender", daemon=True)

    def start(self) -> None:
        self._frames.sampler.start()
        if "lost" not in self._context.config.disabled_checks:
            # Without a witness, only the cause of a death is unknown.
            with contextlib.suppress(OSError, ValueError):
                self._call_witness()
        self._thread.start()

    def _call_witness(self) -> None:
        watch = self._watch = Watch(self._origin)
        self._frames.is_watched, self._context.activity.on_step = True, watch.box.note_step
        self._context.recorder.listen(watch.box.note)

    def flush(self) -> None:
        self._context.recorder.flush()
        self._wake.set()

    def push(self, deadline: float) -> None:
        """Waits until the hub has what was logged so far. Open steps stay open."""
        wanted = self._frames.sequence + 1
        while self._caught_up < wanted and self._thread.is_alive() and time.monotonic() < deadline:
            self._wake.set()
            time.sleep(0.01)

    def begin_close(self, deadline: float) -> None:
        """Sends the last values and the news that this rank has closed."""
        left = deadline - time.monotonic()
        self._frames.sampler.stop(min(left / 4, 1.0))
        self._closing = time.monotonic() + min(left / 2, _DEVICE_WAIT)
        self._wake.set()

    def end_close(self, deadline: float) -> None:
        self._thread.join(max(deadline - time.monotonic(), 0))
        self._stopping = True
        self._wake.set()
        # A thread that is inside a torch call when the interpreter exits aborts the process.
        self._thread.join(1.0)
        aborts.release(self._before_abort)
        if self._spool and not self._link.ended:
            self._frames.delivered(self._spool.sequence)
        left = self._frames.discard()
        crash = (self._crash or self._context.reports.crash) if not self._complete else None
        if self._watch:
            self._context.recorder.stop_listening(self._watch.box.note)
            self._watch.update(self._link.endpoint)
            self._watch.end(crash)
            self._watch = None
        if not self._complete:
            self._losses.total(left, has_failed=crash is not None)

    def _run(self) -> None:
        while not (self._stopping or self._complete or self._link.ended):
            self._wake.clear()
            self._compose()
            if self._send_due() and not self._newest.backlog:
                self._caught_up, self._complete = self._newest.sequence, self._newest.closed
            if not (self._newest.backlog or self._complete or self._link.ended):
                self._wake.wait(
                    _POLL if self._closing else self._composed + self._interval - time.monotonic()
                )
        self._await_disk()
        self._link.close()
        if self._spool:
            self._spool.remove() if self._link.ended else self._spool.close()
        if self._link.ended:
            self._frames.delivered(self._link.taken)
            self._discard()

    def _compose(self) -> None:
        self._composed, closing = time.monotonic(), self._closing
        self._newest = self._frames.compose(
            closing=bool(closing), wait_for_device=not closing or self._composed <= closing
        )
        self._unstored.add(self._newest)
        self._crash = self._crash or self._newest.crash
        self._on_nccl = self._on_nccl or self._newest.heartbeat.nccl_timeout > 0
        self._hold_aborts()

    def _hold_aborts(self) -> None:
        if self._on_nccl and not self._stopping:
            with self._holding:
                aborts.hold_for(self._before_abort)

    def _before_abort(self) -> None:
        """On the thread of torch's that is ending the process."""
        if error := crash.before_abort(self._training_thread):
            self._context.report_crash(error)
        self.push(time.monotonic() + (_HOLD_FOR_ERROR if error else _HOLD))

    def _await_disk(self) -> None:
        """Until the hub has stored this rank's last frames, a crash of the hub would lose them."""
        deadline = time.monotonic() + _DISK_WAIT
        while self._complete and self._unstored and time.monotonic() < deadline:
            time.sleep(_POLL)
            self._unstored.ask_again()
            if not self._send_due(deadline):
                return

    def _send_due(self, deadline: float = math.inf) -> bool:
        """Says whether the newest frame was answered."""
        while frame := self._unstored.due():
            sent = self._context.clock.wall()
            if (ack := self._exchange(frame, deadline)) is None:
                return False
            self._unstored.answer(ack)
            if not ack.lacking:
                self._frames.acknowledge(ack, sent)
            if ack.folder and ack.folder != self._folder:  # The journal of an unedited job may move once.
                if self._spool:
                    self._spool.close()
                self._folder, self._spool = ack.folder, Spool(Path(os.fsdecode(ack.folder)), self._rank)
            if self._spool and (not self._unstored or self._spool.size > _SPOOL_BYTES):
                self._spool.remove()
        return True

    def _exchange(self, frame: Frame, deadline: float) -> Ack | None:
        data, began = messages.encode(frame), time.monotonic()
        resend, more = 0.0, False
        while not (self._stopping or self._link.ended) and time.monotonic() < deadline:
            if time.monotonic() >= resend:
                resend = self._link.send(data) + time.monotonic()
                self._note_endpoint()
            if ack := self._link.answer(frame.sequence, 0 if more else _POLL):
                self._losses.answered()
                if ack.exit:
                    self._context.on_exit_order()
                return ack
            more = self._frames.gather()
            self._hold_aborts()
            if self._spool and (self._spool.sequence or time.monotonic() - began > self._spool_after):
                self._keep_on_disk(self._spool)
            if time.monotonic() - began > self._patience:
                self._losses.unreachable()
        return None

    def _note_endpoint(self) -> None:
        if (endpoint := self._link.endpoint) and time.monotonic() - self._watched > _WATCH_INTERVAL:
            self._watched, self._frames.monitor.stirring.hub_port = time.monotonic(), endpoint.port
            if watch := self._watch:
                watch.update(endpoint)

    def _keep_on_disk(self, spool: Spool) -> None:
        """With no answer, frames go on being made and wait in the spool, for as long as there is room."""
        due = time.monotonic() >= self._composed + (_POLL if self._closing else self._interval)
        room = self._unstored.has_room(self._context.config.max_buffered_values // 2)
        if due and room and spool.sequence == self._newest.sequence and not self._newest.closed:
            self._compose()
        for frame in self._unstored if spool.sequence < self._newest.sequence else ():
            if frame.sequence > spool.sequence and not spool.add(frame, messages.encode(frame)):
                return

    def _discard(self) -> None:
        """With the hub gone for good, values are only counted."""
        self._frames.sampler.stop(1.0)
        while True:
            closing = bool(self._closing or self._stopping)
            self._losses.too_late(self._frames.discard(), closing=closing)
            if closing:
                return
            self._wake.wait(1.0)
            self._wake.clear()
