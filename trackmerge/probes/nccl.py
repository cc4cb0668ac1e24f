"""Where this rank stands in its NCCL groups, read without a CUDA call, so that any thread may ask.

torch has two backends for NCCL. The newer one's record is safe to read, and `collectives` reads it as it does gloo's.
The older one's record asks the driver about the unfinished operations, with Python's lock in hand. So there only the
counters that its watchdog keeps for each group are read. They say less: not which operation is unfinished, nor in
which group the rank began to wait first. All of it is private, so each call copes with its absence.
"""

from __future__ import annotations

import atexit
import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from trackmerge.model.frames import Pending, Queues
from trackmerge.probes import collectives, cuda
from trackmerge.probes.collectives import NCCL2, Group

_COUNTED = "nccl"  # The older backend.


class Status(msgspec.Struct, frozen=True, rename=lambda name: f"last_{name}_collective"):
    """The numbers of a group's latest operations, or -1. Only with NCCL's timing on does `started` move.

    Sends and receives are numbered apart from collectives, and a number does not say of which kind it is.
    """

    enqueued: int = -1
    started: int = -1
    completed: int = -1


class _Dump(msgspec.Struct):
    """Empty while torch's recorder is off."""

    pg_status: dict[int, Status] = {}


class Counters(NamedTuple):
    """Of one group. `begun` counts only collectives, and is kept even with the recorder off."""

    group: Group
    begun: int
    status: Status
    timeout: float  # After so many seconds in one operation, torch ends the process.

    @property
    def is_busy(self) -> bool:
        """False can be a coincidence of a send's number with a collective's, which `IdleCheck` rules out."""
        return self.status.enqueued != self.status.completed

    @property
    def ends_in_collective(self) -> bool:
        """Whether the numbers are those of a group in which only collectives are unfinished."""
        return self.status.completed < self.status.enqueued == self.begun


def _backends(*names: str) -> Iterator[tuple[Any, Any]]:
    """Each group that has such a backend, with it. No reference is kept, since the last one destroys the group."""
    for group in collectives.process_groups() if cuda.started() else ():
        with contextlib.suppress(AttributeError, RuntimeError):  # It has no backend for CUDA.
            backend = group._get_backend(sys.modules["torch"].device("cuda"))
            backend = getattr(backend, "wrapped_pg", backend)  # As under TORCH_DISTRIBUTED_DEBUG=DETAIL.
            if backend.name() in names and backend.size() > 1:
                yield group, backend


def timeouts() -> list[float]:
    """One for each NCCL group, in seconds."""
    return [backend.options._timeout.total_seconds() for _, backend in _backends(_COUNTED, NCCL2)]


def can_show_starts() -> bool:
    """Whether torch tells, if NCCL's timing is on, that the card has reached an unfinished operation."""
    return bool(list(_backends(_COUNTED)))


def busy_timeouts(counted: list[Counters]) -> list[float]:
    """The timeouts of the groups in which an operation is unfinished."""
    found = [each.timeout for each in counted if each.is_busy]
    if recorded := list(_backends(NCCL2)):
        dumps = collectives.dump(ask_device=False, only_unfinished=True)
        entries = collectives.read(dumps, collectives.groups()).entries
        busy = {entry.process_group[0] for entry in entries if entry.on_device and not entry.retired}
        found += [own.options._timeout.total_seconds() for group, own in recorded if group.group_name in busy]
    return found


def counters() -> list[Counters]:
    statuses: dict[int, Status] = {}
    with contextlib.suppress(AttributeError, KeyError):
        dump = sys.modules["torch._C._distributed_c10d"]._dump_nccl_trace_json(False, False)
        statuses = msgspec.json.decode(dump, type=_Dump, strict=False).pg_status
    found = []
    for group, backend in _backends(_COUNTED):
        with contextlib.suppress(KeyError, ValueError):  # Another thread is making or destroying it.
            status = statuses.get(getattr(backend, "uid", -1), Status())
            begun, timeout = backend._get_sequence_number_for_group(), backend.options._timeout
            found.append(Counters(collectives.describe(group), begun, status, timeout.total_seconds()))
    return found


def add_to(queues: Queues, groups: list[Counters]) -> None:
    """Adds what the counters show to what the other backends' record has shown."""
    for each in groups:
        group, begun, status, _ = each
        channel = collectives.channel_of("nccl", group)
        queues.begun[channel] = begun
        if each.ends_in_collective:
            queues.pending.append(Pending(group.key, channel, max(status.completed, 0) + 1, ""))
        else:
            queues.exchanging |= each.is_busy
    if used := [each for each in groups if each.begun or each.status != Status()]:
        queues.recorded = all(each.status != Status() for each in used)
    queues.timed = any(each.status.started >= 0 for each in groups)
    busy = [each for each in groups if each.is_busy]
    if any(each.status.started == max(each.status.completed, 0) + 1 for each in busy):
        queues.started = True
    # Sends and receives end in any order, so one that has started can hide behind a later one that has ended.
    elif queues.timed and busy and all(each.ends_in_collective for each in busy):
        queues.started = None if any(each.status.started > each.status.completed for each in busy) else False


class IdleCheck:
    """Makes sure that nothing is unfinished, also with the recorder off.

    torch can only be asked to wait until that is so. A thread does the waiting, and one that is still there is the
    answer.
    """

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        atexit.register(self._settle)

    @property
    def found_work(self) -> bool:
        """Ask a moment after `begin`."""
        return self._thread is not None and self._thread.is_alive()

    def begin(self) -> None:
        if not self.found_work:
            self._thread = threading.Thread(target=self._wait, name="trackmerge-idle-check", daemon=True)
            self._thread.start()

    def _wait(self) -> None:
        for _, backend in _backends(_COUNTED):
            with contextlib.suppress(AttributeError, RuntimeError):
                backend._wait_for_pending_works()

    def _settle(self) -> None:
        """A thread that comes back from torch while the interpreter exits aborts the process."""
        if self._thread:
            self._thread.join(1.0)


IDLE_CHECK = IdleCheck()
