"""An attempt that logs ten times its size limit, and a run of 100 such attempts: their truth, and the commands' cost.

The job is simulated, with 8 GPUs and 20 keys. The limit is scaled down to `LIMIT`.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.harness import in_child, run_command
from tests.support.long_run import LongRun, figures_of

LIMIT, ATTEMPTS = 4_000_000, 100
MAX_SECONDS, MAX_MEGABYTES, MAX_ERROR = 10, 300, 0.01


def write(folder):
    """The ledger, and the largest size that the attempt had."""
    job, largest = LongRun(folder, max_journal_size=LIMIT), 0
    while job.pipeline.records.appended_bytes < 10 * LIMIT:
        job.train(2)
        largest = max(largest, job.size())
    job.close()
    return job.ledger(), max(largest, job.size())


def within_bounds(label, run):
    """Prints what each command takes. Only `summary` has bounds."""
    costs = {name: run_command(name, run)[1:] for name in ("summary", "report", "top", "list")}
    print(f"{label}:", "; ".join(f"{name} {s:.1f} s, {mb:.0f} MB" for name, (s, mb) in costs.items()))
    return costs["summary"][0] < MAX_SECONDS and costs["summary"][1] < MAX_MEGABYTES


def main():
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        ledger, largest = in_child(write, Path(folder))
        found = figures_of(json.loads(run_command("summary", run, "--json")[0]))
        error = max(abs(found[name] / ledger[name] - 1) for name in ledger)
        print(
            f"{ledger['steps']:,} steps: at most {largest / LIMIT:.0%} of the limit, totals off by {error:.4%}"
        )
        passed = [largest <= LIMIT, error <= MAX_ERROR, within_bounds("one attempt", run)]
        for number in range(2, ATTEMPTS + 1):
            shutil.copytree(run / "1", run / str(number))
        passed.append(within_bounds(f"{ATTEMPTS} attempts", run))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
