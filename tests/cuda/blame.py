"""Plants a stuck host, a stuck card or a CUDA error on a random rank, and sees which ranks are named.

python -m tests.cuda.launch --cards 4 --alone -m tests.cuda.blame --trials 5
"""

import argparse
import contextlib
import itertools
import os
import random
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil

import trackmerge
from tests.support import inside
from tests.support.findings import findings_in
from tests.support.jobs import Job
from tests.timing import forked

RANKS = 4
LAYOUTS = ("ddp", "fsdp2", "tensor", "pipeline")
TIMING = {"TORCH_NCCL_ENABLE_TIMING": "1"}
_GRACE = 6  # From a launcher's SIGTERM to its SIGKILL.


class Trial(NamedTuple):
    name: str
    fault: str
    rank: int
    phase: str


def draw(faults, seed):
    chance = random.Random(seed)
    return [
        Trial(f"{fault}-{number}", fault, chance.randrange(RANKS), chance.choice(["forward", "backward"]))
        for number, fault in enumerate(faults)
    ]


def program(rank, layout, compiled, trials):
    import functools

    from tests.cuda import cards, layouts

    dist = layouts.join()
    training = layouts.build(layout, compiled)

    for _ in range(
        12
    ):  # Compiling would count as a long gap in progress, and DDP waits for its card at first.
        training.step().item()

    def stuck_in_my_own_code(name):
        inside.hear(name, timeout=280)

    for name, fault, culprit, phase in trials:
        faults = {
            "host": functools.partial(stuck_in_my_own_code, name),
            "card": functools.partial(cards.stop, f"{name}.told"),
            "error": cards.fail,
        }
        tracker = trackmerge.wrap(None, dir=name, stall_timeout=4)
        try:
            tracker.instrument(training.model)
            inside.hear(f"connected {name}", timeout=280)
            for step in range(8):
                if (rank, step) == (culprit, 4):
                    layouts.PLAN.planted[phase] = faults[fault]
                tracker.log({"loss": (loss := training.step())}, step=step)
                if step % 2:
                    loss.item()
            tracker.close()
        finally:
            if name == trials[-1][0]:
                dist.destroy_process_group()


def await_ranks(job, name):
    """A slow start must not count as a gap in progress."""
    from trackmerge.journal.attempt import attempts

    def connected():
        assert "Traceback" not in (output := job.output()), output
        statuses = [attempt.status() for run in (job.folder / name).glob("*") for attempt in attempts(run)]
        return statuses and statuses[0].ranks and all(rank.state == "live" for rank in statuses[0].ranks)

    inside.until(connected, 250, f"the ranks of {name}")
    job.tell(f"connected {name}")


def first_finding(job, name):
    return inside.until(lambda: findings_in(job.folder / name), 120, f"a finding in {name}")[0]


def tear_down_after(job, culprit):
    """As torchrun does when a rank has failed, but with less patience."""
    ranks = [psutil.Process(pid) for pid in job.hear("pids") if psutil.pid_exists(pid)]
    inside.until(lambda: not psutil.pid_exists(job.hear("pids")[culprit]), 120, "the failed rank to end")
    for number in (signal.SIGTERM, signal.SIGKILL):
        for rank in ranks:
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.send_signal(number)
        psutil.wait_procs(ranks, _GRACE)


def run(job, layout, compiled, trials, env=None):
    """One job for all the trials, of which only the last may be an error. Gives each trial's findings."""
    arguments = {"layout": layout, "compiled": compiled, "trials": [tuple(trial) for trial in trials]}
    parent = forked.start(job, program, RANKS, env=lambda rank: env or {}, **arguments)
    for trial in trials:
        await_ranks(job, trial.name)
        if trial.fault == "error":
            tear_down_after(job, trial.rank)
        else:
            first_finding(job, trial.name)
            job.tell(trial.name)
    job.wait([parent], check=trials[-1].fault != "error")
    return {trial: findings_in(job.folder / trial.name) for trial in trials}


def named(findings):
    return {rank for finding in findings for rank in finding.ranks}


def _one_job(layout, compiled, timing, seed):
    with tempfile.TemporaryDirectory() as folder:
        job = Job(folder, None)
        try:
            trials = draw(
                ["card"] if timing else ["host", "card", "error"], f"{layout} {compiled} {timing} {seed}"
            )
            return run(job, layout, compiled, trials, TIMING if timing else None)
        finally:
            job.clean_up()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    given, failed = parser.parse_args(), False
    os.environ.update(inside.ENVIRONMENT)
    for layout, compiled in itertools.product(LAYOUTS, (False, True)):
        counts = {}
        for timing in (False, True):
            seeds = range(given.seed, given.seed + given.trials)
            with ThreadPoolExecutor(3) as pool:
                jobs = list(pool.map(lambda seed: _one_job(layout, compiled, timing, seed), seeds))  # noqa: B023
            for trial, findings in (pair for results in jobs for pair in results.items()):
                told = trial.fault != "error" or any(
                    "illegal memory access" in each.text for each in findings
                )
                right, wrong = trial.rank in named(findings) and told, bool(named(findings) - {trial.rank})
                count = counts.setdefault(trial.fault + " with timing" * timing, [0, 0])
                count[:] = count[0] + right, count[1] + wrong
                if wrong or not (right or trial.fault == "card"):
                    failed = True
                    print(trial, *(finding.text for finding in findings), sep="\n")
        results = (f"{fault}: {right} named, {wrong} wrong" for fault, (right, wrong) in counts.items())
        print(f"{layout}, {'compiled' if compiled else 'eager'}; {'; '.join(results)}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
