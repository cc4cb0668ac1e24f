"""The entry point of the hub process."""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import resource
import signal
import sys
import time
import traceback

from trackmerge.hub.server import Hub
from trackmerge.model import notices
from trackmerge.model.clock import Clock
from trackmerge.model.redaction import brief
from trackmerge.wire import resources
from trackmerge.wire.launch import UNDER_RAY, Launch, Life

_POLL = 0.05


def main() -> None:
    # A scheduler signals every process of the job. The hub leaves when rank 0 has, with the data delivered.
    # It was started with this mask, unless a wrapper around the interpreter has cleared it.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with contextlib.suppress(OSError, ValueError):  # Each rank takes a descriptor.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    resources.fill_standard_descriptors()
    life = Life()
    try:
        launch = Launch.decode(sys.stdin.buffer.read())
        if UNDER_RAY in os.environ:
            launch.parent = _leave_a_stand_in(launch.parent)
        notices.log_to_stderr(logging.WARNING if launch.manifest.config.quiet else logging.INFO)
        hub = Hub(launch, Clock())
        # Each frame is a dozen objects that are gone a turn later, and no cycle. Collecting often would only cost.
        gc.freeze()
        gc.set_threshold(100_000)
        life.serving_since = time.monotonic()
        _report(life)
        hub.run()
        life.finished, life.continues = not hub.continues, hub.continues
    except Exception as error:
        life.error = brief(error)
        if life.serving_since is not None:  # Rank 0 reports a failed start, once for all its tries.
            traceback.print_exc()
    finally:
        _report(life)
        notices.drain_stderr()
        # A forwarder may be stuck in a request, and the trackers' exit hooks must not end the user's run.
        os._exit(0 if life.finished else 1)


def _leave_a_stand_in(rank_zero: int) -> int:
    """Ray kills a worker's children with it, but not theirs. So the hub goes on as the child of this process.

    Returns the id of that parent, which ends as soon as rank 0 or the hub has.
    """
    stand_in = os.getpid()
    if hub := os.fork():
        with contextlib.suppress(ChildProcessError):
            while os.getppid() == rank_zero and not os.waitpid(hub, os.WNOHANG)[0]:
                time.sleep(_POLL)
        os._exit(0)
    return stand_in


def _report(life: Life) -> None:
    with contextlib.suppress(OSError, ValueError):  # Rank 0 may be gone.
        os.write(0, life.encode())
