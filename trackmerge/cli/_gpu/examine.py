"""Decides which trials the cards allow, and prints how they went."""

from __future__ import annotations

import contextlib
import importlib.metadata
import platform
import socket
from collections.abc import Callable
from typing import Any

import click
import msgspec
import torch

from trackmerge.cli._gpu import launch
from trackmerge.cli._gpu.plan import ALONE, TOGETHER, Plan, Result
from trackmerge.probes import cuda
from trackmerge.probes.gpu import GpuProbe, local_rank
from trackmerge.wire import rendezvous

_MOST_CARDS = 8
# Takes this rank's struct and a timeout, and gives those of all ranks.
Share = Callable[[Any, float], list[Any]]


class _Seat(msgspec.Struct):
    """Where a rank is. `card` tells it from the node's others, and is empty if it has none."""

    host: str
    card: str
    meeting: str


def examine(rank: int, world_size: int, share: Share) -> bool:
    """Alone it tries each visible card, and under a launcher each rank's own. Says whether nothing failed."""
    say = click.echo if rank == 0 else lambda text: None
    say(f"GPU trials ({_versions()})")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    card = local_rank(rank) % max(count, 1)
    host = "127.0.0.1" if world_size == 1 else rendezvous.master_host() or socket.gethostname()
    seat = _Seat(socket.gethostname(), _label(card) if count else "", _meeting(host))
    seats: list[_Seat] = share(seat, launch.TIME_LIMIT)
    if without := [number for number, seat in enumerate(seats) if not seat.card]:
        where = f" on rank {', '.join(map(str, without))}" if world_size > 1 else ""
        built = torch.version.cuda or torch.version.hip
        why = "torch finds none" if built else "this torch is built without CUDA and ROCm"
        say(f"  No GPU{where}: {why}, so nothing was tried.")
        return True
    say("  This takes about a minute.")
    if world_size == 1:
        size = min(count, _MOST_CARDS)
        plans = [Plan(index, index, size, seat.meeting) for index in range(size)]
    else:
        plans = [Plan(card, rank, world_size, seats[0].meeting)]
    left_out = []
    if len({(seat.host, seat.card) for seat in seats}) < world_size:
        plans[0].trials = ALONE
        left_out = [Result(0, name, "skip", "ranks share a card, which NCCL refuses") for name in TOGETHER]
    outcomes: list[launch.Outcome] = share(launch.run(plans), launch.TIME_LIMIT + 60)
    results = [result for outcome in outcomes for result in outcome.results] + left_out
    for line in _lines(results):
        say(line)
    for number, lines in [pair for outcome in outcomes for pair in outcome.output.items() if pair[1]][:2]:
        say("\n    ".join([f"  The last output of rank {number}:", *lines]))
    return all(result.state != "FAIL" for result in results)


def _lines(results: list[Result]) -> list[str]:
    """Rank 0's result stands for every rank that has fared like it, but each failure is shown."""
    lines, size = [], len({result.rank for result in results})
    for name in (*ALONE, *TOGETHER):
        first, *others = [result for result in results if result.trial == name]
        for result in (
            first,
            *(each for each in others if each.state == "FAIL" or each.state != first.state),
        ):
            if name in ALONE or result is first or result.state == "FAIL":
                named = size > 1 and (name in ALONE or result.state == "FAIL")
                lines.append(f"  {result.state:<4} {name}{f', rank {result.rank}' * named}: {result.text}")
    return lines


def _label(index: int) -> str:
    (devices := cuda.Devices()).current = index
    with contextlib.closing(GpuProbe(devices, 0)) as probe:
        return next((card.label for card in probe.cards()), f"device {index}")


def _meeting(host: str) -> str:
    with socket.socket() as unused:
        unused.bind(("", 0))
        return f"tcp://{f'[{host}]' if ':' in host and host[0] != '[' else host}:{unused.getsockname()[1]}"


def _versions() -> str:
    versions = {
        "trackmerge": importlib.metadata.version("trackmerge-ml"),
        "torch": torch.__version__,
        "CUDA": torch.version.cuda,
        "ROCm": torch.version.hip,
        "Python": platform.python_version(),
        platform.system(): platform.release(),
    }
    with contextlib.suppress(AttributeError, RuntimeError):  # This build has no NCCL.
        versions["NCCL"] = ".".join(map(str, importlib.import_module("torch.cuda.nccl").version()))
    return ", ".join(f"{name} {version}" for name, version in versions.items() if version)
