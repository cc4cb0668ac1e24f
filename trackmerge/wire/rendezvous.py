"""Hands the hub's address and key from rank 0 to the other ranks.

It goes through the job's store, and through a private file on the node. The file serves jobs that have no
process group yet, or whose group ends before a rank has looked. Either may hold the address of an earlier
hub, so a rank keeps looking until one answers. No call here waits for a key to appear.

The job's store hands over only the hub's address and key, because a store client ignores its timeout when the host
is stopped.
"""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import importlib
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import msgspec

from trackmerge.wire.sockets import ANY_ADDRESS, Endpoint

_AGENT_DELAY = 2.0  # How long a job on several nodes may go without a group before torchrun's store is used.
_STORE_ERRORS = (RuntimeError, OSError, ValueError)


def group_store() -> Any:
    """The default process group's store, or None. torch has no public way to ask for it."""
    dist = sys.modules.get("torch.distributed")
    try:
        return dist.distributed_c10d._get_default_store() if dist and dist.is_initialized() else None
    except (AttributeError, *_STORE_ERRORS):
        return None


def _innermost(store: Any) -> Any:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def master_host() -> str | None:
    """The host of the job's store."""
    return getattr(_innermost(group_store()), "host", None) or os.environ.get("MASTER_ADDR") or None


def _private_folder() -> Path | None:
    """A folder on this node that no other user can read or write."""
    try:
        folder = Path(tempfile.gettempdir()) / f"trackmerge-{os.getuid()}"
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
    except OSError:
        return None
    return None if found.st_uid != os.getuid() or found.st_mode & 0o077 else folder


class Rendezvous:
    """Ranks that give the same `name` find each other."""

    def __init__(self, name: str) -> None:
        # Each node counts restarts for itself, so the count cannot be part of the key.
        self._key = f"trackmerge/{name}"
        self._store = group_store()
        self._master = master_host()
        self._started = time.monotonic()
        self._told_group = self._tried_agent = self._store_failed = False
        inner = _innermost(self._store)
        by_store = getattr(inner, "path", None) or getattr(inner, "port", None)
        by_launcher = os.environ.get("MASTER_PORT") or (None if by_store else f"parent {os.getppid()}")
        self._files = [path for job in (by_store, by_launcher) if job and (path := self._file(job))]

    def announce(self, endpoint: Endpoint) -> None:
        for path in self._files:
            with contextlib.suppress(OSError):
                draft = path.with_suffix(f".{os.getpid()}")
                draft.write_bytes(msgspec.json.encode(endpoint))
                draft.replace(path)
        # Holding on to the store would keep its server alive after the user has destroyed the group.
        self._store = None
        self.repeat(endpoint)

    def repeat(self, endpoint: Endpoint) -> None:
        """Tells the store, if there is one by now that has not been told."""
        if self._told_group:
            return
        group = group_store()
        if (store := group or self._agent_store()) is not None:
            self._told_group = group is not None
            with contextlib.suppress(*_STORE_ERRORS):
                store.set(self._key, msgspec.json.encode(endpoint))
                store.add(f"{self._key}/told", 1)

    def withdraw(self, endpoint: Endpoint) -> None:
        for path in self._files:
            if _read(path) == endpoint:
                path.unlink(missing_ok=True)

    def look(self) -> Endpoint | None:
        endpoint = self._look()
        if endpoint and endpoint.host in ANY_ADDRESS and self._master:
            return msgspec.structs.replace(endpoint, host=self._master.strip("[]"))
        return endpoint

    def leave(self) -> None:
        self._store = None

    def _look(self) -> Endpoint | None:
        self._master = master_host() or self._master  # The group may be gone by the next look.
        local = _read(self._files[0]) if self._files else None
        group = group_store()
        if self._store_failed or (group is None and local):
            return local
        self._store = group or self._store or self._agent_store()
        try:
            # `get` would wait for the key, and torch 2.2 has no `check`.
            if self._store is not None and self._store.add(f"{self._key}/told", 0):
                return msgspec.json.decode(self._store.get(self._key), type=Endpoint)
        except _STORE_ERRORS:
            self._store, self._store_failed = None, True  # Each further try would print a stack trace.
        return local

    def _agent_store(self) -> Any:
        env = os.environ
        if (
            self._tried_agent
            or env.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
            or env.get("LOCAL_WORLD_SIZE") == env.get("WORLD_SIZE")
            or time.monotonic() - self._started < _AGENT_DELAY
        ):
            return None
        self._tried_agent = True
        connect = importlib.import_module("torch.distributed").TCPStore

        try:
            return connect(env["MASTER_ADDR"], int(env["MASTER_PORT"]), timeout=datetime.timedelta(seconds=5))
        except (KeyError, *_STORE_ERRORS):
            return None

    def _file(self, job: object) -> Path | None:
        if (folder := _private_folder()) is None:  # The file holds the job's key.
            return None
        launch = [os.environ.get(name) for name in ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")]
        name = f"{os.environ.get('MASTER_ADDR') or master_host()} {job} {launch} {self._key}"
        return folder / hashlib.sha256(os.fsencode(name)).hexdigest()[:24]


def _read(path: Path) -> Endpoint | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Endpoint)
    except (OSError, ValueError):
        return None
