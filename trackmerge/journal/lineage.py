"""Finds the run that an unedited job continues.

Such a job's journal is begun before it has opened a tracker's run or loaded a checkpoint. So each start leaves a small
note for every name that a later start may know it by. They lie in `.lineage`, beside the runs.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import socket
from pathlib import Path

import msgspec

from trackmerge.journal import files
from trackmerge.journal.attempt import attempts

_FOLDER = ".lineage"
OF_A_CHECKPOINT = "start "  # How the names begin that are found through a checkpoint.


class Note(msgspec.Struct):
    """What a name leads to: a run's folder, or for a checkpoint the start that saved it, and its next step."""

    target: str
    step: int = 0


def leave(root: Path, name: str, note: Note) -> None:
    with contextlib.suppress(OSError):
        (root / _FOLDER).mkdir(parents=True, exist_ok=True)
        files.replace(_path(root, name), msgspec.json.encode(note))


def read(root: Path, name: str) -> Note | None:
    try:
        return msgspec.json.decode(_path(root, name).read_bytes(), type=Note)
    except (OSError, ValueError):
        return None


def continued(root: Path, names: list[str]) -> str:
    """The folder of the first run that one of these names leads to. A job that still trains has only been forked."""
    for name in names:
        note = read(root, name)
        if not (note and note.target == os.path.basename(note.target) and attempts(root / note.target)):
            continue
        if not (name.startswith(OF_A_CHECKPOINT) and _trains(root / note.target)):
            return note.target
    return ""


def _trains(run: Path) -> bool:
    latest = attempts(run)[-1]
    status = latest.status()
    is_gone = status.host == socket.gethostname() and not os.path.exists(f"/proc/{status.pid}")
    return latest.running() and not is_gone and all(rank.state != "lost" for rank in status.ranks)


def _path(root: Path, name: str) -> Path:
    return root / _FOLDER / hashlib.sha256(name.encode(errors="replace")).hexdigest()[:32]
