"""What rank 0 does besides logging: it runs the hub, and feeds the sinks that live in its own process."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import logging
import math
import os
import re
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path

from trackmerge.backends.handle import CallFollower, Ending, RunHandle
from trackmerge.journal.attempt import Attempt, attempts
from trackmerge.model.config import Config
from trackmerge.model.manifest import Manifest
from trackmerge.model.notices import Once
from trackmerge.model.pages import DeliveryStatus, Page
from trackmerge.model.records import Outcome
from trackmerge.model.redaction import brief
from trackmerge.model.run_calls import CallQueue
from trackmerge.publish.forwarder import Forwarder
from trackmerge.rank.context import RankContext
from trackmerge.tracker import exits, schedulers
from trackmerge.tracker.media import MediaQueue
from trackmerge.tracker.targets import OpenedRuns, journal_root
from trackmerge.wire import messages
from trackmerge.wire.interpreter import working_folder
from trackmerge.wire.launch import HubProcess
from trackmerge.wire.messages import Configure, Drain, Fetch, Fetched, Progress
from trackmerge.wire.rendezvous import Rendezvous
from trackmerge.wire.sockets import HubClient

logger = logging.getLogger(__name__)

_SUPERVISE_INTERVAL = 0.2
_MARGIN = 0.2  # The hub's deadline is this much earlier than ours, so that it can say what is unsent.
_EXIT_GRACE = 1.0
_DELIVERY_RESERVE = 5.0
WAIT_AFTER_FAILURE = 5.0


class HubSupervisor:
    """Starts the hub, restarts it if it dies, and winds it up. Every wait has a deadline."""

    def __init__(self, config: Config, world_size: int, rendezvous: Rendezvous | None) -> None:
        self.hub = HubProcess(config, world_size)
        self._config, self._world_size, self._rendezvous = config, world_size, rendezvous
        self._forwarders: list[Forwarder] = []
        self._clients: list[HubClient] = []
        self._queues: dict[int, tuple[CallQueue, CallFollower]] = {}  # By sink.
        self._told: object = None
        self._telling = threading.Lock()
        self._once = Once()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._supervise, name="trackmerge-supervisor", daemon=True)
        if rendezvous:
            rendezvous.announce(self.hub.endpoint)

    def start(
        self,
        opened: OpenedRuns,
        context: RankContext,
        on_finish: Callable[[RunHandle, Outcome], None],
        drain: Callable[[], None],
    ) -> None:
        self.opened, self.media = opened, MediaQueue(opened.handles, context.remarks)
        self._addresses = [handle.address for handle in opened.handles]
        folder = _new_attempt(journal_root(self._config), _run_name(opened.handles, context.journal_name))
        opened.leave_note(folder)
        self._context, self._attempt, self.folder = context, folder, str(folder.parent)
        context.attempt = folder
        for number, handle in enumerate(opened.handles):
            if follower := handle.follower:
                follower.watch(functools.partial(on_finish, handle))
                queue = CallQueue(number, functools.partial(Attempt(folder).note_bypass, number))
                handle.address.order = follower.begin_queueing(queue, drain)
                self._queues[number] = queue, follower
        context.call_queues[:] = [queue for queue, _ in self._queues.values()]
        if not os.path.isabs(self._config.dir) and working_folder() is None:
            self._once.warn(
                "the working folder has been deleted, so the journal is in %s. "
                "Set TRACKMERGE_DIR to an absolute path to keep it elsewhere.",
                self.folder,
            )
        self.hub.start(str(folder), Manifest(self._world_size, time.time(), self._config, self._addresses))
        for number, handle in enumerate(opened.handles):
            if handle.writer:
                self._clients.append(client := HubClient(self.hub.endpoint))
                feed = functools.partial(_fetch, client, number)
                forwarder = Forwarder(handle.writer, feed, self._config.flush_interval, self.folder)
                forwarder.start()
                self._forwarders.append(forwarder)
        self._thread.start()

    def abort(self) -> None:
        """Undoes a start that failed at any point."""
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(_EXIT_GRACE)
        self.hub.stop(0)
        for forwarder in self._forwarders:
            forwarder.stop()
        for _, follower in self._queues.values():
            follower.end_queueing()
        self.withdraw()

    def discard(self) -> None:
        """Stops the hub, lets go of the runs, and removes this attempt's journal."""
        self.abort()
        for handle in self.opened.handles:
            handle.release(Ending("finished"))
        run = self._attempt.parent  # The hub may have written a report there.
        is_alone = all(attempt.folder == self._attempt for attempt in attempts(run))
        shutil.rmtree(run if is_alone else self._attempt, ignore_errors=True)
        with contextlib.suppress(OSError):  # It goes only if it is empty.
            run.parent.rmdir()

    def drain(self, deadline: float, wait: float, *, release: RunHandle | None = None) -> None:
        """Delivers all that has been logged so far, and carries on."""
        number = None if release is None else self.opened.handles.index(release)
        self._await(Drain(time.monotonic() + wait, deadline - _MARGIN, release=number), deadline)
        for forwarder in self._forwarders:
            forwarder.hurry(False)

    def wait_for_ranks(self, outcome: Outcome) -> float:
        """How much of the close timeout may go on the other ranks. The rest is for delivery."""
        timeout = self._config.close_timeout
        wait = timeout - min(timeout / 3, _DELIVERY_RESERVE)
        return wait if outcome == "finished" else min(wait, WAIT_AFTER_FAILURE)

    def close(self, outcome: Outcome, deadline: float, longest_wait: float | None) -> Progress:
        began = deadline - self._config.close_timeout
        wait = min(self.wait_for_ranks(outcome), math.inf if longest_wait is None else longest_wait)
        drain = Drain(began + wait, deadline - _MARGIN, outcome, all_expected=longest_wait is None)
        progress = self._await(drain, deadline)
        self.media.close(max(deadline - time.monotonic(), 0))
        self._stop.set()
        self._thread.join(_EXIT_GRACE)
        if progress.continuing:
            self.hub.leave()
        elif not self.hub.stop(_EXIT_GRACE):
            logger.warning(
                "trackmerge: the hub did not finish within the close timeout, so values may be unsent. "
                "Send what reached it with: trackmerge sync %s",
                self.folder,
            )
        for forwarder, client in zip(self._forwarders, self._clients, strict=True):
            forwarder.stop(0.3)
            if forwarder.stopped:
                client.close()
        self.withdraw()
        return progress

    def release(self, outcome: Outcome, progress: Progress, at_exit: bool) -> None:
        for number, handle in enumerate(self.opened.handles):
            if at_exit and handle.has_exit_hook:
                exits.let_exit_finish()
            try:
                handle.release(Ending(outcome, number in progress.ended, at_exit, exits.dying()))
            except Exception as error:
                logger.warning("trackmerge: %s could not be closed: %s", handle.address.label, brief(error))
        if outcome == "finished" and not at_exit:  # At exit, `sys.exit(1)` looks like success.
            self.opened.forget()

    def withdraw(self) -> None:
        self.hub.forget()
        if self._rendezvous:
            self._rendezvous.withdraw(self.hub.endpoint)

    def _await(self, drain: Drain, deadline: float) -> Progress:
        for forwarder in self._forwarders:
            forwarder.hurry()
        for handle in self.opened.handles:
            handle.credentials(fresh=True)  # They may have been renewed a moment ago.
        progress = Progress()
        with contextlib.closing(HubClient(self.hub.endpoint)) as client:
            while not (progress.done or self.hub.ended()):
                left = deadline - time.monotonic()
                patience = min(max(left, 0.1), 0.5)
                reply = client.ask(drain, patience) if self._tell(client, patience) else None
                if isinstance(reply, Progress):
                    self._confirm(progress := reply)
                if left <= 0:
                    break
                time.sleep(0 if progress.done else 0.02)
        return progress

    def _supervise(self) -> None:
        for hazard in schedulers.hazards():
            logger.warning("trackmerge: %s", hazard)
        with contextlib.closing(HubClient(self.hub.endpoint)) as client:
            while not self._stop.wait(_SUPERVISE_INTERVAL):
                self.hub.revive(self._move)
                if self._rendezvous:
                    self._rendezvous.repeat(self.hub.endpoint)
                self._tell(client, 0.5)
                self._watch_queues(client)

    def _move(self, run: str) -> str:
        """Makes this attempt the next of an earlier run, while no hub is running. Returns its folder."""
        own, moved = self._attempt, _new_attempt(self._attempt.parents[1], run)
        with contextlib.suppress(OSError):
            self._attempt = self._context.attempt = own.replace(moved)
            self.folder = str(moved.parent)
            shutil.rmtree(own.parent)
        return str(self._attempt)

    def _watch_queues(self, client: HubClient) -> None:
        """Learns which calls the hub has written. If it cannot write them, rank 0 does."""
        refusing = []
        asks = any(queue.has_unwritten for queue, _ in self._queues.values()) and not self.hub.abandoned
        if asks and isinstance(progress := client.ask(Configure([]), 0.5), Progress):
            self._confirm(progress)
            refusing = progress.refusing
        for number, (queue, follower) in self._queues.items():
            if not queue.closed and (self.hub.abandoned or queue.overfull or number in refusing):
                self._once.warn(
                    "the hub cannot write your own calls to %s, so from now on they go straight there. Merged "
                    "values whose step has passed by then go to the companion run.",
                    self._addresses[number].label,
                    level=logging.INFO if self.hub.abandoned else logging.WARNING,
                )
                queue.on_bypass()
                with contextlib.suppress(ConnectionError):  # The tracker's library says so itself.
                    follower.end_queueing()

    def _confirm(self, progress: Progress) -> None:
        for number, (queue, _) in self._queues.items():
            queue.confirm(progress.written[number])

    def _tell(self, client: HubClient, timeout: float) -> bool:
        """Passes on the runs' options and credentials if they have changed. Says whether the hub has them."""
        if not self._telling.acquire(timeout=timeout):
            return False
        try:
            news = Configure(self._addresses, [self._tend(handle) for handle in self.opened.handles])
            current = (self.hub.pid, messages.encode(news))
            if current != self._told and client.ask(news, timeout):
                self._told = current
            return current == self._told
        finally:
            self._telling.release()

    def _tend(self, handle: RunHandle) -> dict[str, str]:
        try:
            if handle.follower:
                handle.follower.tend()
        except Exception as error:
            self._once.warn("%s does not take your own calls (%s).", handle.address.label, brief(error))
        return handle.credentials()


def _fetch(client: HubClient, number: int, status: DeliveryStatus) -> Page | None:
    reply = client.ask(Fetch(number, status), 0.25 if status.position else 1.0)
    return reply.page if isinstance(reply, Fetched) else None


def _run_name(handles: list[RunHandle], otherwise: str) -> str:
    """The same for every attempt at one tracker run."""
    run = next(filter(None, (handle.address.run for handle in handles)), otherwise)
    if not run:
        return time.strftime("%Y%m%d-%H%M%S-") + os.urandom(3).hex()
    return (
        run
        if re.fullmatch(r"\w[\w-]{0,63}", run, re.ASCII)
        else hashlib.sha256(run.encode()).hexdigest()[:16]
    )


def _new_attempt(root: Path, run: str) -> Path:
    for number in itertools.count(1):
        folder = root / run / str(number)
        if not os.path.lexists(folder):
            try:
                folder.mkdir(parents=True)
            except OSError:
                if os.path.isdir(folder):
                    continue  # Another job took this number just now.
            break  # If the folder could not be made, the hub says so and works in memory.
    return folder
