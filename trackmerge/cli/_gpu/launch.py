"""Starts one process a card, and collects their results.

In a child process, a CUDA error or an NCCL hang is only a line of the output.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from trackmerge.cli._gpu.plan import Plan, Result
from trackmerge.wire.interpreter import python_command

WORKER = "trackmerge.cli._gpu.worker"
TIME_LIMIT = 300.0
_AFTER_A_CRASH = 30.0  # The others finish the trials that they make alone, and then wait in vain.
_LAST_LINES = 25
# A worker is a job of its own at first. Of the settings, only those that concern the network apply to it.
_DROPPED = ("RANK", "WORLD_SIZE", "TORCHELASTIC_", "TRACKMERGE_")
_KEPT = "TRACKMERGE_HUB_"


class Outcome(msgspec.Struct):
    """`output` has the last lines of each process that had a failure."""

    results: list[Result] = []
    output: dict[int, list[str]] = {}


def run(plans: Sequence[Plan]) -> Outcome:
    """Every trial of every plan gets a result."""
    outcome = Outcome()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name, contextlib.ExitStack() as undo:
        folder, processes = Path(name), []
        for plan in plans:
            processes.append(process := _start(plan, folder, len(plans)))
            undo.callback(process.wait)
            undo.callback(process.kill)
        deadline = time.monotonic() + TIME_LIMIT
        while None in (codes := [process.poll() for process in processes]) and time.monotonic() < deadline:
            deadline = min(deadline, time.monotonic() + _AFTER_A_CRASH) if any(codes) else deadline
            time.sleep(0.1)
        for plan, code in zip(plans, codes, strict=True):
            outcome.results += (results := _results(plan, folder, code))
            if any(result.state == "FAIL" for result in results):
                text = (folder / f"{plan.rank}.log").read_text(errors="replace")
                lines = [line for line in text.splitlines() if name not in line]  # Its reports are gone.
                outcome.output[plan.rank] = lines[-_LAST_LINES:]
    return outcome


def _start(plan: Plan, folder: Path, count: int) -> subprocess.Popen[bytes]:
    env = {
        name: value
        for name, value in os.environ.items()
        if name.upper().startswith(_KEPT) or not name.upper().startswith(_DROPPED)
    }
    env |= {"LOCAL_RANK": str(plan.card), "TRACKMERGE_DIR": str(folder)}
    if count == plan.world_size:
        env["LOCAL_WORLD_SIZE"] = str(count)
    command = [*python_command(WORKER), msgspec.json.encode(plan).decode(), str(folder / f"{plan.rank}.json")]
    with (folder / f"{plan.rank}.log").open("wb") as log:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env)


def _results(plan: Plan, folder: Path, code: int | None) -> list[Result]:
    path = folder / f"{plan.rank}.json"
    lines = path.read_bytes().splitlines() if path.exists() else []
    results = [msgspec.json.decode(line, type=Result) for line in lines]
    if left := plan.trials[len(results) :]:
        why = "it did not end in time" if code is None else f"the process ended with exit code {code}"
        results.append(Result(plan.rank, left[0], "FAIL", why))
        results += [Result(plan.rank, name, "skip", "it was not reached") for name in left[1:]]
    return results
