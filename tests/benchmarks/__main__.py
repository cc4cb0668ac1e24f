"""Runs the benchmarks that are named, or all of them, one after the other."""

import subprocess
import sys

RUNS = {
    "calls": [[]],
    "training": [[]],
    "hooks": [[]],
    "throughput": [[]],
    "scale": [
        *(["--ranks", str(ranks), "--seconds", "70", "--json"] for ranks in (64, 1024, 4096)),
        ["--ranks", "16384", "--steps-per-second", "1", "--seconds", "70", "--json"],
    ],
    "endurance": [[]],
    "storage": [["--json", "--log-model"]],
    "stragglers": [[]],
    "report_size": [[]],
    "serving": [[]],
    "long_jobs": [[]],
    "summary": [[]],
    "retention": [[]],
    "gpu": [[]],
}

if unknown := set(sys.argv[1:]) - RUNS.keys():
    sys.exit(f"No benchmark {unknown.pop()!r}. Choose from: {', '.join(RUNS)}")
codes = []
for name in sys.argv[1:] or RUNS:
    for arguments in RUNS[name]:
        print(f"== {name}", *arguments, flush=True)
        codes.append(subprocess.call([sys.executable, "-m", f"tests.benchmarks.{name}", *arguments]))
sys.exit(any(codes))
