"""Runs a script on simulated cards, with one rank for each, under torchrun."""

import argparse
import math
import os
import sys

from tests.cuda import build
from tests.support import inside
from tests.support.jobs import ROOT, free_port

MOST_CARDS = 16


def environment(cards, slowdowns):
    """The variables with which a process finds the cards. `slowdowns` has a factor for some of their numbers."""

    def before(name, folder):
        return os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))

    return {
        "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", build.libraries()),
        "PYTHONPATH": before("PYTHONPATH", ROOT),
        "NVML_CARDS": str(cards),
        "SIMULATED_SLOWDOWNS": ",".join(str(slowdowns.get(card, 1)) for card in range(cards)),
    }


def slowdown(text):
    rank, _, factor = text.partition("=")
    try:
        if 0 < float(factor) < math.inf:
            return int(rank), float(factor)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not RANK=FACTOR with a factor above 0, such as 1=1.2")


def main():
    parser = argparse.ArgumentParser("python -m tests.cuda.launch", description=__doc__)
    parser.add_argument("--cards", type=int, required=True, metavar="N", choices=range(1, MOST_CARDS + 1))
    parser.add_argument(
        "--slow",
        type=slowdown,
        action="append",
        default=[],
        metavar="RANK=FACTOR",
        help="that rank's kernels take so many times as long; it may be repeated",
    )
    parser.add_argument("--alone", action="store_true", help="start one process, which sees all the cards")
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT is the name of a module")
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    if outside := [rank for rank, _ in given.slow if not 0 <= rank < given.cards]:
        parser.error(f"--slow names rank {outside[0]}, but the ranks are 0 to {given.cards - 1}")
    if not (given.module or os.path.isfile(given.script)):
        parser.error(f"there is no file {given.script}")
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={given.cards}", "--master-addr=127.0.0.1"]
    launcher = [] if given.alone else [*torchrun, f"--master-port={free_port()}"]
    command = [sys.executable, *launcher, *["-m"] * given.module, given.script, *given.arguments]
    env = {**inside.ENVIRONMENT, **os.environ, **environment(given.cards, dict(given.slow))}
    env.pop("CUDA_VISIBLE_DEVICES", None)  # It was meant for the machine's real cards.
    os.execve(sys.executable, command, env)


if __name__ == "__main__":
    main()
