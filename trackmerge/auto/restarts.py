"""What shows that this start of a script continues an earlier one, and at which step."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from trackmerge.journal import lineage
from trackmerge.model.frames import Lineage
from trackmerge.tracker.targets import launcher_process

_LOOKS = 2
_TAIL = 4_096  # The end of torch's archive has a checksum of each part, and an id for each save.


class Restarts:
    """A start continues another if a launcher says so, or if it restores the optimizer from that one's checkpoint."""

    def __init__(self, root: Path) -> None:
        self.first_step: int | None = 0  # None if the optimizer was restored to a step that is not known.
        self._root = root
        self._follows: list[str] = []
        self._latest: list[tuple[Any, Path, int]] = []  # The last save, once for each look that is still due.

    def names(self, group: int, runs: Sequence[str]) -> Lineage:
        """For the process's nth tracker, whose script logs to these runs."""
        env, claims, follows = os.environ, list(runs), list(runs)
        if job := env.get("TORCHELASTIC_RUN_ID"):
            claims += [agent := f"agent {group} {launcher_process()}", named := f"torchrun {group} {job}"]
            is_restart = job != "none" and env.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
            follows += [agent, *[named] * is_restart]
        if job := env.get("SLURM_JOB_ID"):  # One job may run several commands.
            command = hashlib.sha256(os.fsencode(" ".join(sys.argv))).hexdigest()
            claims.append(named := f"slurm {group} {job} {command}")
            follows += [named] * (env.get("SLURM_RESTART_COUNT", "0") != "0")
        return Lineage(claims, [*follows, *self._follows])

    def saved(self, file: Any, attempt: Path, next_step: int) -> None:
        if name := _fingerprint(file):
            lineage.claim(attempt, name, next_step)
            self._latest = [
                (getattr(file, "name", file) if hasattr(file, "write") else file, attempt, next_step)
            ] * _LOOKS

    def look_again(self) -> None:
        """Call it after each update. Some scripts save on every rank, to one path, and the last writer wins."""
        if self._latest:
            path, attempt, next_step = self._latest.pop()
            if name := _fingerprint(path):
                lineage.claim(attempt, name, next_step)

    def restored(self, optimizer: Any, loaded: Iterable[Any]) -> None:
        """`loaded` has the files that torch has read, the latest first."""
        for name in filter(None, map(_fingerprint, loaded)):
            if (step := lineage.step_after(self._root, name)) is not None:
                self.first_step, self._follows = step, [name]
                return
        if not self._follows:
            # Adam and its like count their steps. Reading a count on a GPU would wait for the card.
            counts = (state.get("step") for state in optimizer.state.values() if isinstance(state, dict))
            count = next(
                (each for each in counts if each is not None and not getattr(each, "is_cuda", False)), None
            )
            self.first_step = None if count is None else int(count)


def _fingerprint(file: Any) -> str:
    """It stays the same when the file is renamed or copied."""
    path = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    with contextlib.suppress(OSError, ValueError):
        if isinstance(path, str | os.PathLike) and os.path.isfile(path):
            getattr(file, "flush", bool)()
            with open(path, "rb") as opened:
                size = opened.seek(0, os.SEEK_END)
                opened.seek(max(size - _TAIL, 0))
                return f"{lineage.OF_A_CHECKPOINT}{size} {hashlib.sha256(opened.read()).hexdigest()}"
    return ""
