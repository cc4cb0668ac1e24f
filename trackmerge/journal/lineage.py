"""Finds the run that an unedited job continues.

Such a job's journal is begun before it has opened a tracker's run or loaded a checkpoint. So each attempt's folder gets
a small file for every name that a later start may know it by.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import socket
from pathlib import Path

from trackmerge.journal import files
from trackmerge.journal.attempt import attempts

OF_A_CHECKPOINT = (
    "checkpoint "  # How such names begin. Their files hold the step that follows the checkpoint.
)


def claim(attempt: Path, name: str, step: int = 0) -> None:
    with contextlib.suppress(OSError):
        files.replace(attempt / _file(name), str(step).encode())


def step_after(root: Path, name: str) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        for path in _claims(root, name):
            return int(path.read_bytes())
    return None


def continued(root: Path, names: list[str], *, apart_from: str = "") -> str:
    """The folder of the first run that has one of these names. A job that still trains has only been forked."""
    for name in names:
        for run in (path.parents[1] for path in _claims(root, name)):
            is_fork = name.startswith(OF_A_CHECKPOINT) and _trains(run)
            if run.name != apart_from and attempts(run) and not is_fork:
                return run.name
    return ""


def _claims(root: Path, name: str) -> list[Path]:
    """The newest comes first."""
    with contextlib.suppress(OSError):
        return sorted(root.glob(f"*/*/{_file(name)}"), key=lambda path: -path.stat().st_mtime)
    return []


def _trains(run: Path) -> bool:
    for latest in attempts(run)[-1:]:
        status = latest.status()
        is_gone = status.host == socket.gethostname() and not os.path.exists(f"/proc/{status.pid}")
        return latest.running() and not is_gone and all(rank.state != "lost" for rank in status.ranks)
    return False


def _file(name: str) -> str:
    return f"name-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:24]}"
