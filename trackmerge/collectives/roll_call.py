"""Finds out, through the job's store, whether all ranks have arrived.

A collective that one rank never joins cannot be called off, and does not say who is missing. So the ranks
count themselves first. The last to arrive, or the first to lose patience, writes a verdict that binds all.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from collections.abc import Callable
from typing import Any

from trackmerge.wire.rendezvous import group_store

_ALL_HERE = "all here"
_LONGEST_PAUSE = 0.02
_TIME_TO_READ = 1.0


def await_ranks(call: str, rank: int, ranks: list[int], timeout: float) -> None:
    if (store := group_store()) is None:
        return  # The group's own timeout is all that is left.
    try:
        verdict = _RollCall(store, rank, ranks).hold(call, timeout)
    except RuntimeError as error:
        raise RuntimeError(
            f"trackmerge: {call} lost the job's store while it waited for the other ranks. Most likely rank 0, "
            "which hosts the store, has exited without making the call."
        ) from error
    if verdict != _ALL_HERE:
        raise TimeoutError(verdict)


class _RollCall:
    def __init__(self, store: Any, rank: int, ranks: list[int]) -> None:
        self._store, self._rank, self._ranks = store, rank, ranks
        # torchrun's store keeps its keys across a restart.
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        self._prefix = f"trackmerge/{restart}/ranks-{hashlib.sha256(str(ranks).encode()).hexdigest()[:16]}"
        self._round = store.add(f"{self._prefix}/calls/{rank}", 1)

    def hold(self, call: str, timeout: float) -> str:
        store = self._store
        if store.add(self._key("arrived"), 1) == len(self._ranks):
            self._propose(_ALL_HERE)
        # A blocking wait would hold up everyone else who uses this client.
        elif not _poll(lambda: store.add(self._key("proposals"), 0) > 0, timeout):
            self._propose(self._judge(call, timeout))
        text: str = store.get(self._key("verdict")).decode()
        if text != _ALL_HERE:
            self._let_others_read()
        elif self._rank == self._ranks[0]:
            self._forget_last_round()
        return text

    def _propose(self, verdict: str) -> None:
        """The first proposal stands. In torch 2.2 the store has no `check`, and its `compare_set` crashes."""
        if self._store.add(self._key("proposals"), 1) == 1:
            self._store.set(self._key("verdict"), verdict)

    def _key(self, name: str, rounds_ago: int = 0) -> str:
        return f"{self._prefix}/{self._round - rounds_ago}/{name}"

    def _judge(self, call: str, timeout: float) -> str:
        missing = [r for r in self._ranks if self._store.add(f"{self._prefix}/calls/{r}", 0) < self._round]
        if not missing:
            return _ALL_HERE
        return (
            f"trackmerge: {', '.join(f'rank {rank}' for rank in missing)} did not call {call} within {timeout:g} s. "
            "Every rank of the group must make the same calls in the same order, with empty data if it has none."
        )

    def _let_others_read(self) -> None:
        """The error will probably end this process, and the store may live in it."""
        with contextlib.suppress(RuntimeError):
            self._store.add(self._key("read"), 1)
            count = self._store.add
            _poll(lambda: count(self._key("read"), 0) >= count(self._key("arrived"), 0), _TIME_TO_READ)

    def _forget_last_round(self) -> None:
        with contextlib.suppress(RuntimeError):  # Not every store can delete.
            for name in ("arrived", "proposals", "verdict"):
                self._store.delete_key(self._key(name, rounds_ago=1))


def _poll(condition: Callable[[], bool], timeout: float) -> bool:
    began = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - began) >= timeout:
            return False
        time.sleep(min(0.0001 + waited / 10, _LONGEST_PAUSE))
    return True
