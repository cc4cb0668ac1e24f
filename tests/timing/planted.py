"""Writes training loops with planted times, runs them on two real ranks, and holds their account to the plan.

python -m tests.timing.planted --loops 200

Each planted piece notes how long it really took, since a busy machine lengthens any sleep.
"""

import argparse
import collections
import json
import os
import random
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import inside
from tests.support.jobs import Job

RANKS, SECONDS = 2, 6.0
STYLES = ("plain", "plain", "automatic", "manual")
PHASES = ("data", "forward", "backward", "sync", "optimizer", "other")


def draw(seed):
    """Times are seconds for one call."""
    chance = random.Random(seed)
    style = STYLES[seed % len(STYLES)]

    def sometimes(share, low, high):
        return round(chance.uniform(low, high), 3) if chance.random() < share else 0.0

    plan = {
        "seed": seed,
        "style": style,
        "models": 1 if style == "automatic" else chance.choice([1, 1, 2]),
        "accumulation": chance.choice([1, 1, 2, 3]),
        "forward": sometimes(1, 0.01, 0.04),
        "backward": sometimes(1, 0.01, 0.05),
        "optimizer": sometimes(0.7, 0.002, 0.02),
        "load": sometimes(0.7, 0.01, 0.06),
        "prefetch": style == "plain" and chance.random() < 0.4,
        "encoder": sometimes(0.3, 0.02, 0.06),
        "get_batch": sometimes(0.5, 0.02, 0.1),
        "write_notes": sometimes(0.4, 0.02, 0.15),
        "spins": chance.random() < 0.25,  # The functions run Python, and do not sleep.
        "late_rank": sometimes(0.25, 0.02, 0.06),
        "evaluation": sometimes(0.7, 0.04, 0.15),
        "evaluated": chance.choice(["model", "copy", "average"]),
        "evaluators": chance.choice([1, RANKS]) if style == "plain" else RANKS,
        "checkpoint": sometimes(0.7, 0.3, 0.8),
        "savers": chance.choice([1, RANKS]) if style == "plain" else 1,
    }
    batch = plan["models"] * (plan["forward"] + plan["backward"] + plan["late_rank"])
    batch += plan["load"] + plan["encoder"] + plan["get_batch"]
    step = plan["accumulation"] * batch + plan["models"] * plan["optimizer"] + plan["write_notes"]
    plan["every"] = max(round(SECONDS / step / 3), 4)
    return plan | {"steps": 3 * plan["every"]}


def expected(job, plan):
    """The account's parts, and the seconds of each function, from what the ranks have noted."""
    notes = [job.hear(f"planted-{rank}") for rank in range(RANKS)]
    spent = [collections.Counter(each["spent"]) for each in notes]

    def mean(*names):
        return sum(own[name] for own in spent for name in names) / RANKS

    # Under Lightning the outermost function of the user's is the hook that calls them.
    names = (
        ("get_batch", "write_notes")
        if plan["style"] == "plain"
        else ("on_train_batch_start", "on_train_batch_end")
    )
    functions = dict(zip(names, (mean("get_batch"), mean("write_notes")), strict=True))
    compute = [own["compute"] for own in spent]
    parts = {
        "startup": sum(each["startup"] for each in notes) / RANKS,
        "compute": mean("compute"),
        "waiting": max(compute) - mean("compute"),
        "data": mean("data"),
        "other": sum(functions.values()),
        **{pause: max(own[pause] for own in spent) for pause in ("evaluation", "checkpoint")},
    }
    return parts | {"downtime": 0.0, "replayed": 0.0}, functions


def faults(job, plan):
    """Where the run's account departs from what was planted."""
    from tests.support.commands import summary
    from tests.support.simulation import replayed
    from trackmerge.journal.attempt import attempts

    account, (parts, functions) = summary(job.journal()), expected(job, plan)
    if "waiting" in account["unseen"] and not inside.records_gloo():
        parts["compute"] += parts.pop("waiting")
    found = [
        f"{part} is {account['seconds'][part]:.2f} s for {seconds:.2f}"
        for part, seconds in parts.items()
        if abs(account["seconds"][part] - seconds) > max(0.1 * seconds, 0.5)
    ]
    named = {code["function"] for code in account["code"] if code["file"].endswith("planted_loop.py")}
    large = {name for name, seconds in functions.items() if seconds > 0.1 * account["seconds"]["wall"]}
    found += [f"{name} is not named" for name in large - named]
    run = replayed(attempts(job.journal())[0])
    for rank in range(RANKS):
        times = {name: dict(run.history(f"ranks/time/{name}_ms/rank_{rank}")) for name in (*PHASES, "step")}
        found += [] if times["step"] else [f"rank {rank} has no steps"]
        found += [
            f"the phases of rank {rank} do not add up at step {step}"
            for step, whole in times["step"].items()
            if abs(sum(times[name].get(step, 0.0) for name in PHASES) - whole) > 1e-3
        ][:1]
    return found


_READING = threading.Lock()  # A command that runs in this process swaps its standard output meanwhile.


def run(folders, seeds):
    """Runs the loops in turn, each in a folder of its own. Gives the faults of each."""
    host = Job(folders, None)
    jobs = {seed: Job(Path(folders) / str(seed), None) for seed in seeds}
    try:
        plans = [draw(seed) for seed in seeds]
        server = host.spawn([sys.executable, "-m", "tests.timing.planted_loop", json.dumps(plans)])
        host.wait([server], timeout=120 * (len(seeds) + 1))
        with _READING:
            return {seed: faults(job, draw(seed)) for seed, job in jobs.items()}
    finally:
        host.clean_up()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loops", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the first loop")
    parser.add_argument("--at-once", type=int, default=2)
    given = parser.parse_args()
    os.environ.update(inside.ENVIRONMENT)
    seeds = range(given.seed, given.seed + given.loops)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(given.at_once) as pool:

        def share(number):
            (own := Path(folder) / str(number)).mkdir()
            return run(
                own, seeds[number * len(seeds) // given.at_once : (number + 1) * len(seeds) // given.at_once]
            )

        results = {
            seed: found for part in pool.map(share, range(given.at_once)) for seed, found in part.items()
        }
    for seed, found in results.items():
        if found:
            print("; ".join(found), draw(seed), sep="\n  ")
    print(f"{sum(not found for found in results.values())} of {len(results)} loops have a right account")
    sys.exit(any(results.values()))


if __name__ == "__main__":
    main()
