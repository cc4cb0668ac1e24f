"""The program that tells the hub how a rank has ended. `black_box.py` starts it, on the rank's own node."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import socket
import sys
import time
from typing import TypeVar

import msgspec

from trackmerge.model.frames import Death
from trackmerge.model.redaction import printable, without_credentials
from trackmerge.probes import cgroup
from trackmerge.rank.black_box import FAULT, NO_STEP, ODD_VALUES, PAPERS, OddValues, Papers
from trackmerge.wire.messages import Testimony
from trackmerge.wire.sockets import Endpoint, HubClient

T = TypeVar("T")

_PATIENCE, _PATIENCE_FOR_ERROR = 10.0, 300.0  # Rank 0 may be opening its run.
_EXIT_STATUS = 49  # Among the fields of /proc/PID/stat that follow the name.
_FAULTS = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating": signal.SIGFPE,
}
_FRAMES = 20


def main() -> None:
    box = os.pread(int(sys.argv[1]), 2**20, 0)
    papers, odd = _read(box[PAPERS:], Papers), _read(box[ODD_VALUES:], OddValues)
    if papers is None or papers.endpoint is None:
        return
    step = int.from_bytes(box[:ODD_VALUES], sys.byteorder, signed=True)
    death = None if papers.crash else _death(box[FAULT:].decode(errors="replace"), sys.argv[2], papers)
    testimony = Testimony(papers.origin, None if step == NO_STEP else step, death, papers.crash)
    if odd and death:
        testimony.odd_time, testimony.odd_step, testimony.odd_values = odd.time, odd.step, odd.values
    deadline = time.monotonic() + (_PATIENCE_FOR_ERROR if papers.crash else _PATIENCE)
    with contextlib.closing(HubClient(papers.endpoint)) as client:
        while not client.ask(testimony, 0.5) and time.monotonic() < deadline and _listens(papers.endpoint):
            pass


def _read(data: bytes, kind: type[T]) -> T | None:
    size = int.from_bytes(data[:4], "little")
    return msgspec.msgpack.decode(data[4 : 4 + size], type=kind) if size else None


def _death(fault: str, stat: str, papers: Papers) -> Death:
    fields, death = stat.rpartition(")")[2].split(), Death()
    # If the rank was quickly reaped, the shell has read its new parent's status, which is 0.
    status = int(fields[_EXIT_STATUS]) if len(fields) > _EXIT_STATUS else 0
    death.signal = next(
        (number for words, number in _FAULTS.items() if f"error: {words}" in fault), status & 0x7F
    )
    death.exit_code = status >> 8 or None
    has_killed = cgroup.Limits().kills_for_memory() > papers.kills_for_memory
    death.for_memory = has_killed and death.signal in (0, signal.SIGKILL) and not death.exit_code
    if thread := re.search(r"^Current thread.*\n((?:  File .*\n)+)", fault, re.MULTILINE):
        lines = thread[1].splitlines()[:_FRAMES][::-1]
        death.stack = "\n".join(printable(without_credentials(line)) for line in lines)
    return death


def _listens(endpoint: Endpoint) -> bool:
    try:
        socket.create_connection((endpoint.host, endpoint.port), 2).close()
    except ConnectionRefusedError:
        return False
    except OSError:
        pass
    return True
