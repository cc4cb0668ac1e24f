"""Starts the hub process, and starts it again if it dies.

Rank 0 binds the socket, so `wrap` need not wait for the hub to load, and a restarted hub keeps the address.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator

import msgspec
import zmq

from trackmerge.model.config import Config
from trackmerge.model.manifest import Manifest
from trackmerge.model.notices import Once
from trackmerge.wire import interface, rendezvous, resources
from trackmerge.wire.interpreter import python_command, working_folder
from trackmerge.wire.sockets import Endpoint

UNDER_RAY = "RAY_RAYLET_PID"  # The variable that its workers have.
_STEADY = 15.0  # A hub that has served for this long did not fail to start.
_MAX_CRASHES = 6
_MAX_KILLS = 30  # A kill comes from outside, and says little about the next start, unless memory is short.


class Launch(msgspec.Struct):
    """All that a hub needs. It goes through a pipe, because it holds keys and may hold passwords."""

    folder: str
    manifest: Manifest
    endpoint: Endpoint
    secret: bytes
    descriptor: int
    parent: int
    rank_zero: int  # The same process, unless the hub has put a stand-in between them.
    may_move: bool = True

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    @staticmethod
    def decode(data: bytes) -> Launch:
        return msgspec.json.decode(data, type=Launch)


class Life(msgspec.Struct):
    """A hub's status. At each change the hub writes it as one line to its stdin, which is a socket.

    The exit code would not do: where SIGCHLD is ignored, or another thread reaps children, it always reads 0.
    """

    serving_since: float | None = None  # On `time.monotonic`.
    finished: bool = False
    error: str = ""
    continues: str = ""  # It has exited so that its journal can be moved into this run's folder.

    def encode(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


class _Child:
    """One process that runs the hub."""

    def __init__(self, launch: Launch, environment: dict[str, str]) -> None:
        message = launch.encode()
        resources.fill_standard_descriptors()
        self._life: Life | None = None
        self._lock = threading.RLock()
        # A socket's buffer takes the whole message, where a pipe's could make rank 0 wait for the hub.
        self._channel, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_error:
            on_error.callback(self._channel.close)
            with signals_blocked():
                self.process = subprocess.Popen(
                    python_command("trackmerge.hub.process"),
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    # If stderr was closed at the start, number 2 may be any file of the user's by now.
                    stderr=None if sys.__stderr__ else subprocess.DEVNULL,
                    pass_fds=[launch.descriptor],
                    cwd=None if working_folder() else os.sep,
                    env=environment,
                    # Out of the job's process group, the hub outlives the launcher's kill and finishes the upload.
                    start_new_session=True,
                )
            self._channel.sendall(message)
            self._channel.shutdown(socket.SHUT_WR)
            self._channel.setblocking(False)
            on_error.pop_all()

    def life(self) -> Life | None:
        """None while the process runs."""
        with self._lock:
            if self._life is None and self.process.poll() is not None:
                self._life = Life()
                with self._channel, contextlib.suppress(OSError, ValueError, IndexError):
                    self._life = msgspec.json.decode(self._channel.recv(65536).splitlines()[-1], type=Life)
            return self._life


class HubProcess:
    """Listens from the start, so ranks can connect while the run is opened and the hub is loading."""

    def __init__(self, config: Config, world_size: int) -> None:
        resources.fill_standard_descriptors()
        self._listener, host = interface.listen(config, world_size, rendezvous.master_host())
        key, self._secret = zmq.curve_keypair()
        self.endpoint = Endpoint(host, self._listener.getsockname()[1], key)
        self._child: _Child | None = None
        self._crashes = self._kills = 0  # Since a hub last ran steadily.
        self._counted: _Child | None = None  # The last child whose death has been counted.
        self._once = Once()

    @property
    def pid(self) -> int | None:
        return self._child.process.pid if self._child else None

    @property
    def abandoned(self) -> bool:
        return self._crashes >= _MAX_CRASHES or self._kills >= _MAX_KILLS

    def start(self, folder: str, manifest: Manifest) -> None:
        descriptor = self._listener.fileno()
        self._launch = Launch(
            folder, manifest, self.endpoint, self._secret, descriptor, os.getpid(), os.getpid()
        )
        self._environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        self._environment["NUMPY_MADVISE_HUGEPAGE"] = "0"  # Huge pages swell a heap of short-lived arrays.
        self._child = _Child(self._launch, self._environment)

    def revive(self, move: Callable[[str], str]) -> None:
        """Restarts a hub that has died. One that keeps dying at its start is given up."""
        child = self._child
        if child is None or self.abandoned or (life := child.life()) is None or life.finished:
            return
        cause = life.error or _describe(child.process.returncode)
        if life.continues and self._launch.may_move:
            self._launch.folder, self._launch.may_move, self._counted = move(life.continues), False, child
        if child is not self._counted:
            self._counted = child
            # If the cause is unknown, it counts as a kill, of which more are allowed than of crashes.
            killed = child.process.returncode in (-signal.SIGKILL, 0) and not life.error
            self._count_death(life, cause, killed=killed)
        if not self.abandoned:
            try:
                self._child = _Child(self._launch, self._environment)
            except OSError as error:
                self._crashes, cause = self._crashes + 1, str(error)
        if self.abandoned:
            self._once.warn(
                "the hub keeps failing (%s), and is given up. Training continues, but is no longer logged. "
                "`trackmerge doctor` tests the set-up. Send what was logged before with: trackmerge sync %s",
                cause,
                shlex.quote(os.path.dirname(self._launch.folder)),
            )

    def ended(self) -> bool:
        return self._child is None or self.abandoned or (self._child.life() or Life()).finished

    def stop(self, grace: float) -> bool:
        """Gives the hub time to exit. False means that it did not finish, and that the user has yet to be told."""
        self.forget()
        if (child := self._child) is None:
            return True
        try:
            child.process.wait(grace)
        except subprocess.TimeoutExpired:
            if UNDER_RAY in os.environ:  # The hub is that process's child.
                with contextlib.suppress(OSError):
                    os.killpg(child.process.pid, signal.SIGKILL)
            child.process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(1)
        return (child.life() or Life()).finished or self.abandoned

    def leave(self) -> None:
        """Lets the hub finish by itself. A thread reaps it, if this process lives that long."""
        self.forget()
        if child := self._child:
            with contextlib.suppress(RuntimeError):  # No thread starts while the interpreter exits.
                threading.Thread(target=child.process.wait, name="trackmerge-reaper", daemon=True).start()

    def forget(self) -> None:
        """Closes this process's copy of the listening socket."""
        self._listener.close()

    def _count_death(self, life: Life, cause: str, *, killed: bool) -> None:
        steady = life.serving_since is not None and time.monotonic() - life.serving_since > _STEADY
        if steady:
            self._crashes = self._kills = 0
            self._once = Once()
        elif killed:
            self._kills += 1
        else:
            self._crashes += 1
        # A crash at the start is either over with the next try, or ends in the message that gives up.
        if steady or killed:
            self._once.warn("the hub died (%s). It is restarted from the journal.", cause)


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """A child inherits the mask, so no signal that is meant for the job can end the hub, even while it loads."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _describe(code: int) -> str:
    if code < 0:
        return f"signal {-code}, {signal.strsignal(-code)}"
    return f"exit code {code}" if code else "cause unknown"
