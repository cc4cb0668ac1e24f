"""Finds out which rank a tracker is in, when `wrap` comes before the process group."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable

from trackmerge.rank import identity
from trackmerge.rank.identity import Identity

_POLL = 0.02


class RankDiscovery:
    """A thread polls for the group: a rank that never logs must still join, and its group may be gone by `close`."""

    def __init__(self) -> None:
        self._seen: Identity | None = None
        self._thread: threading.Thread | None = None
        self._stop = threading.Event()

    @property
    def has_watched(self) -> bool:
        return self._thread is not None

    def known(self) -> Identity | None:
        return identity.current() or self._seen

    def watch(self, bind: Callable[[Identity, int], None]) -> None:
        """Call it on the training thread. `bind` gets the rank and that thread, unless the rank is 0."""
        arguments = (bind, threading.get_ident())
        self._thread = threading.Thread(
            target=self._run, args=arguments, name="trackmerge-watcher", daemon=True
        )
        with contextlib.suppress(RuntimeError):  # With no thread to spare, the first `log` finds the rank.
            self._thread.start()

    def settle(self, given: Identity | None) -> Identity:
        """Stops polling, and returns the best answer so far."""
        self._stop.set()
        return given or self.known() or identity.settled()

    def stop(self, *, wait: bool) -> None:
        self._stop.set()
        if self._thread and self._thread.is_alive() and wait:
            self._thread.join(1.0)

    def forget_thread(self) -> None:
        self._thread = None

    def _run(self, bind: Callable[[Identity, int], None], training_thread: int) -> None:
        while not self._stop.wait(_POLL):
            with contextlib.suppress(ValueError, RuntimeError, AttributeError):  # The group is just changing.
                self._seen = identity.current()
            if self._seen:
                # Rank 0 opens the user's run, which is for the user's own thread to do.
                if self._seen.rank:
                    bind(self._seen, training_thread)
                return
