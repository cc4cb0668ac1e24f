"""Finds out whether the job's scheduler will leave the hub any time to finish."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import signal
from collections.abc import Iterator
from pathlib import Path


def hazards() -> Iterator[str]:
    """Nothing can be said at the end, so each is pointed out at the start."""
    if task := _hasty_task():
        yield (
            f"SIGTERM ends {'the batch script' if task == 'slurm_script' else task}, which SLURM started, at once. "
            "So on scancel or a time limit SLURM may kill this job before its last values are sent, and leave them "
            "to `trackmerge sync`. Put `srun` or `exec` before the command."
        )


def _hasty_task() -> str | None:
    """The name of the process above this one that SLURM started, if SIGTERM ends it at once.

    Where SLURM tracks a job by its cgroup, it signals only the process that it started, such as the batch
    script's shell, and kills the rest as soon as that has gone.
    """
    if "SLURM_JOB_ID" not in os.environ:
        return None
    import psutil

    with contextlib.suppress(psutil.Error, OSError):
        for task, parent in itertools.pairwise(psutil.Process().parents()):
            if parent.name() == "slurmstepd":
                return None if task.name() == "slurmstepd" or _outlives_sigterm(task.pid) else task.name()
    return None


def _outlives_sigterm(pid: int) -> bool:
    masks = re.findall(r"^Sig(?:Blk|Ign|Cgt):\s*(\w+)", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE)
    return any(int(mask, 16) >> (signal.SIGTERM - 1) & 1 for mask in masks)
