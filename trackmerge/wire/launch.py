"""Starts the hub process, and starts it again if it dies."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import subprocess
import sys
import time

import msgspec
import zmq

from trackmerge.records import Config, Manifest
from trackmerge.wire import interface, rendezvous
from trackmerge.wire.sockets import Endpoint

logger = logging.getLogger(__name__)

_EARLY_DEATH = 5.0
_MAX_EARLY_DEATHS = 5


class Launch(msgspec.Struct):
    """All that a hub needs. It goes through a pipe, because it holds keys and may hold passwords."""

    folder: str
    manifest: Manifest
    endpoint: Endpoint
    secret: bytes
    descriptor: int
    parent: int


def python_command(module: str) -> list[str]:
    """Runs a module's `main` with this process's import path, whatever the working folder holds."""
    path = [os.path.abspath(entry) for entry in sys.path]
    return [sys.executable, "-c", f"import sys; sys.path[:] = {path!r}; from {module} import main; main()"]


class HubProcess:
    """Listens from the start, so ranks can connect while the run is opened and the hub is loading."""

    def __init__(self, config: Config, world_size: int) -> None:
        self._listener, host = interface.listen(config, world_size, rendezvous.master_host())
        key, self._secret = zmq.curve_keypair()
        self.endpoint = Endpoint(host, self._listener.getsockname()[1], key)
        self._process: subprocess.Popen[bytes] | None = None
        self._started = 0.0
        self._early_deaths = 0

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def abandoned(self) -> bool:
        return self._early_deaths > _MAX_EARLY_DEATHS

    def start(self, folder: str, manifest: Manifest) -> None:
        descriptor = self._listener.fileno()
        self._launch = Launch(folder, manifest, self.endpoint, self._secret, descriptor, os.getpid())
        self._environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        self._spawn()

    def revive(self) -> None:
        """Restarts a hub that has died. One that keeps dying at once is given up."""
        if self._process is None or not self._process.poll() or self.abandoned:
            return
        early = time.monotonic() - self._started < _EARLY_DEATH and self._process.returncode > 0
        self._early_deaths = self._early_deaths + 1 if early else 0
        if self.abandoned:
            logger.warning("trackmerge: the hub keeps failing. Training continues, but is no longer logged.")
            return
        if self._early_deaths <= 1:
            logger.warning(
                "trackmerge: the hub died (exit code %d). It is restarted from the journal.",
                self._process.returncode,
            )
        with contextlib.suppress(OSError):
            self._spawn()

    def ended(self) -> bool:
        return self._process is None or self._process.poll() == 0 or self.abandoned

    def stop(self, grace: float) -> bool:
        """Gives the hub time to exit, and says whether it did so in good order."""
        self.forget()
        if self._process is None:
            return True
        try:
            return self._process.wait(grace) == 0
        except subprocess.TimeoutExpired:
            self._process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            return False

    def forget(self) -> None:
        """Closes this process's copy of the listening socket."""
        self._listener.close()

    def _spawn(self) -> None:
        self._started = time.monotonic()
        # A socket's buffer takes the whole message, where a pipe's could make rank 0 wait for the hub.
        ours, theirs = socket.socketpair()
        with ours, theirs:
            # Out of the job's process group, the hub outlives the launcher's kill and finishes the upload.
            self._process = subprocess.Popen(
                python_command("trackmerge.hub.process"),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                pass_fds=[self._launch.descriptor],
                env=self._environment,
                start_new_session=True,
            )
            ours.sendall(msgspec.msgpack.encode(self._launch))
            ours.shutdown(socket.SHUT_WR)
