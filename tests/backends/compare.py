"""Runs random programs twice, wrapped and not, and compares the two W&B runs.

python -m tests.backends.compare --programs 500
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.backends.programs import Author, Player
from tests.support import inside, runs
from tests.support.wandb_servers import ResumingServer

OURS = ("trackmerge/", "ranks/", "rate/", "time/", "process/", "host/", "gpu/", "_")


def leet(command, folder, *flags):
    """W&B's own reader. `wandb leet` runs the same program, after a second of imports."""
    from wandb.util import get_core_path

    (file,) = Path(folder).rglob("*.wandb")
    arguments = [get_core_path(), "leet", command, "--no-observability", *flags, file]
    return json.loads(subprocess.run(arguments, capture_output=True, check=True, timeout=60).stdout)


def has_leet():
    import importlib.util

    return importlib.util.find_spec("wandb.cli.leet") is not None


def theirs(name):
    return not name.startswith(OURS)


def as_seen(folder):
    """Each row with its `_step` and the user's keys, and each key's x axis and summary."""
    stored = runs.read_wandb(folder)
    rows = [{name: v for name, v in row.items() if theirs(name) or name == "_step"} for row in stored.rows]
    wanted = ",".join(filter(theirs, stored.keys))
    axes = leet("history", folder, "--keys", wanted, "--limit", "10000")["axes"] if wanted else {}
    summary = leet("summary", folder, "--keys", "*")["summary"]
    return {
        **{f"row {row['_step']}": row for row in rows},
        "number of rows": len(rows),
        **{f"axis of {name}": axis for name, axis in axes.items() if theirs(name)},
        **{f"summary of {name}": value for name, value in summary.items() if theirs(name)},
    }


def play(program, folder, *, wrapped):
    seen, lives = {}, program["lives"]
    with ResumingServer() if len(lives) > 1 else contextlib.nullcontext() as server:
        for number, life in enumerate(lives):
            player = Player(program["door"], life, f"{folder}/{number}", server)
            readings = player.play(wrapped=wrapped and life["wrapped"])
            found = {"readings": readings, **as_seen(player.folder)}
            seen |= {f"life {number}, {name}": value for name, value in found.items()}
    shutil.rmtree(folder)
    return seen


def differences(seed, root):
    program = Author(seed).program()
    plain, wrapped = (play(program, f"{root}/{side}", wrapped=side) for side in (False, True))
    return {
        name: [plain.get(name), wrapped.get(name)]
        for name in plain | wrapped
        if plain.get(name) != wrapped.get(name)
    }


def compare(seeds):
    """Returns the differences by seed."""
    with tempfile.TemporaryDirectory() as root:
        for seed in seeds:
            if found := differences(seed, root):
                yield seed, found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    arguments = parser.parse_args()
    os.environ.update(inside.ENVIRONMENT)
    different = 0
    for seed, found in compare(range(arguments.seed, arguments.seed + arguments.programs)):
        different += 1
        report = {"seed": seed, "differences": found, "program": Author(seed).program()}
        print(json.dumps(report, default=sorted), flush=True)
    print(json.dumps({"programs": arguments.programs, "different": different}))
    raise SystemExit(bool(different))


if __name__ == "__main__":
    main()
