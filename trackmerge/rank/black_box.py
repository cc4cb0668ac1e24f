"""What a rank leaves behind if it dies, and the witness that takes it to the hub.

The box is a file in memory. The training thread notes its step there, and Python's fault handler its stack. The witness
is a shell that sleeps on a pipe. If the pipe closes before the rank has, it starts `trackmerge.rank.witness`.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import math
import mmap
import os
import subprocess
import tempfile

import msgspec

from trackmerge.model.frames import Crash, Origin
from trackmerge.model.records import Key
from trackmerge.probes import cgroup
from trackmerge.rank.calls import Call
from trackmerge.wire import resources
from trackmerge.wire.interpreter import python_command
from trackmerge.wire.launch import signals_blocked
from trackmerge.wire.sockets import Endpoint

# The box has the step, the latest values that were not finite, the papers, and then the fault handler's text.
ODD_VALUES, PAPERS, FAULT = 8, 4_096, 32_768
NO_STEP = -1
# The kernel has the exit status only until the launcher asks for it, so the shell reads that at once.
_WITNESS = 'read word; [ "$word" = closed ] && exit; read status < /proc/$PPID/stat; exec "$@" "$status"'


class Papers(msgspec.Struct):
    """What the witness needs to know."""

    origin: Origin
    endpoint: Endpoint | None = None
    kills_for_memory: int = 0  # The kernel's count so far.
    crash: Crash | None = None  # An error of which the rank could not tell the hub itself.


class OddValues(msgspec.Struct):
    """Those of one log that were not finite."""

    time: float
    step: int
    values: list[tuple[Key, float]]


class BlackBox:
    """One serves the process, since the fault handler keeps its file for good."""

    def __init__(self) -> None:
        resources.fill_standard_descriptors()
        # conda's builds of Python lack `os.memfd_create`.
        self._file = tempfile.TemporaryFile(buffering=0, dir="/dev/shm")  # noqa: SIM115
        self._file.write(bytes(FAULT))
        self._memory = mmap.mmap(self._file.fileno(), FAULT)
        self.step = memoryview(self._memory)[:ODD_VALUES].cast("q")
        self.witnesses: set[subprocess.Popen[bytes]] = set()
        self._handles_faults = not faulthandler.is_enabled()
        if self._handles_faults:
            faulthandler.enable(self._file)
        os.register_at_fork(after_in_child=self._disown)

    def note(self, call: Call) -> None:
        """It sees each log. Values that are still on a card are passed over."""
        if type(call.step) is int and not call.copies:
            self.step[0] = call.step
            try:
                if not math.isfinite(sum(call.values)):
                    pairs = zip(call.layout.keys, call.values, strict=True)
                    odd = [(key, float(value)) for key, value in pairs if not math.isfinite(value)]
                    self._write(ODD_VALUES, PAPERS, OddValues(call.time, call.step, odd[:16]))
            except (TypeError, OverflowError):
                pass

    def note_step(self, step: int) -> None:
        self.step[0] = step

    def leave(self, papers: Papers) -> None:
        self._write(PAPERS, FAULT, papers)

    def call_witness(self) -> subprocess.Popen[bytes]:
        self.step[0] = NO_STEP
        self._memory[ODD_VALUES : ODD_VALUES + 4] = bytes(4)
        command = ["sh", "-c", _WITNESS, "trackmerge-witness", *python_command("trackmerge.rank.witness")]
        with signals_blocked():
            witness = subprocess.Popen(
                [*command, str(self._file.fileno())],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[self._file.fileno()],
                cwd=os.sep,
                start_new_session=True,  # A launcher kills the rank's whole group.
            )
        self.witnesses.add(witness)
        return witness

    def dismiss(self, witness: subprocess.Popen[bytes], *, with_errand: bool) -> None:
        """`with_errand`, it delivers the crash in the papers, however long this process lives."""
        self.witnesses.discard(witness)
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            witness.communicate(b"go\n" if with_errand else b"closed\n", 0 if with_errand else 1)

    def _write(self, start: int, stop: int, content: object) -> None:
        if len(data := msgspec.msgpack.encode(content)) + 4 <= stop - start:
            self._memory[start : start + 4 + len(data)] = len(data).to_bytes(4, "little") + data

    def _disown(self) -> None:
        """A forked child must neither keep the pipes open nor write to the box."""
        black_box.cache_clear()
        self.step, self._memory = memoryview(bytearray(ODD_VALUES)).cast("q"), mmap.mmap(-1, FAULT)
        if self._handles_faults:
            self._handles_faults = False
            faulthandler.disable()
        while self.witnesses:
            if pipe := self.witnesses.pop().stdin:
                pipe.close()


@functools.cache
def black_box() -> BlackBox:
    return BlackBox()


class Watch:
    """One session's witness."""

    def __init__(self, origin: Origin) -> None:
        self.box, self._papers = black_box(), Papers(origin)
        self._limits = cgroup.Limits()
        self._witness = self.box.call_witness()

    def update(self, endpoint: Endpoint | None) -> None:
        self._papers.endpoint, self._papers.kills_for_memory = endpoint, self._limits.kills_for_memory()
        self.box.leave(self._papers)

    def end(self, untold: Crash | None) -> None:
        self._papers.crash = untold
        self.box.leave(self._papers)
        self.box.dismiss(self._witness, with_errand=untold is not None)
