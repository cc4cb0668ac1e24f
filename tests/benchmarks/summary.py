"""The time and memory of `trackmerge summary`, for a journal of 1,024 ranks and 10,000 steps."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.support.journals import Journal
from trackmerge.model import keys
from trackmerge.probes import stat

RANKS, STEPS, CHUNK = 1_024, 10_000, 25
MAX_SECONDS, MAX_MEGABYTES = 15, 500
PHASES = {"data": 10, "forward": 30, "backward": 50, "sync": 5, "optimizer": 5, "step": 100}


def write(run):
    journal, random = Journal(run, RANKS), np.random.default_rng(0)
    for start in range(0, STEPS, CHUNK):
        steps, noise = np.arange(start, start + CHUNK), random.uniform(0.9, 1.1, (CHUNK, RANKS))
        for key, level in {"loss": 1, **{keys.phase_key(name): ms for name, ms in PHASES.items()}}.items():
            journal.log(key, level * noise, steps)
        for name in ("utilization_percent", "memory_used_gib", "power_watts"):
            journal.log(stat(f"gpu/{name}"), 70 * noise[::10], steps[::10])
    journal.close()


def main():
    with tempfile.TemporaryDirectory() as folder:
        # A child inherits its parent's peak of memory, so this process must stay small.
        writer = multiprocessing.Process(target=write, args=(Path(folder, "run"),))
        writer.start()
        writer.join()
        size = sum(path.stat().st_size for path in Path(folder).rglob("records-*"))
        began = time.monotonic()
        command = subprocess.Popen([sys.executable, "-m", "trackmerge", "summary", folder])
        _, status, usage = os.wait4(command.pid, 0)
    seconds, megabytes = time.monotonic() - began, usage.ru_maxrss / 1000
    print(f"A journal of {size / 1e6:,.0f} MB: {seconds:.1f} s, and {megabytes:.0f} MB of memory.")
    sys.exit(bool(status) or seconds > MAX_SECONDS or megabytes > MAX_MEGABYTES)


if __name__ == "__main__":
    main()
