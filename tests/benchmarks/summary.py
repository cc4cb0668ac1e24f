"""The time and memory of `trackmerge summary`, for a journal of 1,024 ranks and 10,000 steps."""

import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.benchmarks.harness import in_child, run_command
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
        in_child(write, Path(folder, "run"))
        size = sum(path.stat().st_size for path in Path(folder).rglob("records-*"))
        _, seconds, megabytes = run_command("summary", folder)
    print(f"A journal of {size / 1e6:,.0f} MB: {seconds:.1f} s, and {megabytes:.0f} MB of memory.")
    sys.exit(seconds > MAX_SECONDS or megabytes > MAX_MEGABYTES)


if __name__ == "__main__":
    main()
