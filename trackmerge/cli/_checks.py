"""The checks of `trackmerge doctor`. None of them creates a run."""

from __future__ import annotations

import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import click
import msgspec

from trackmerge.backends import registry
from trackmerge.backends.optional import DoctorCheck
from trackmerge.cli._extras import advice
from trackmerge.hub import notifier
from trackmerge.model.config import Config
from trackmerge.model.records import Row
from trackmerge.model.redaction import brief
from trackmerge.probes import GIB, cuda
from trackmerge.probes.gpu import GpuProbe
from trackmerge.rank import identity
from trackmerge.tracker.tracker import Tracker

_LEAST_FREE = 100 * 2**20


class Verdict(NamedTuple):
    """The result of one check."""

    ok: bool
    text: str


def describe_gpu(rank: int, config: Config) -> list[str]:
    probe = GpuProbe(cuda.Devices(), rank, config.extra_stats)
    working = sorted({key.name for readings in probe.read().values() for key in readings})
    cards = probe.cards()
    lines = [f"GPU: {card.label}" for card in cards] or ["GPU: none that NVIDIA's or AMD's driver shows"]
    lines += [f"GPU fields that work: {', '.join(working)}"] if working else []
    lines += [f"GPU field that fails: {name} ({why})" for card in cards for name, why in card.errors.items()]
    probe.close()
    return lines


class _Arrivals:
    """A sink that notes whose trial value has come through the hub."""

    def __init__(self) -> None:
        self.ranks: set[int] = set()

    def write(self, rows: Sequence[Row]) -> None:
        names = (key for row in rows for key in row.values)
        self.ranks.update(int(name.removeprefix("doctor/")) for name in names if name.startswith("doctor/"))


def reach_hub(config: Config) -> set[int]:
    """Logs through a real hub. On rank 0 it returns the ranks whose value arrived."""
    arrivals = _Arrivals()
    with tempfile.TemporaryDirectory() as folder:
        changes = {
            "dir": folder,
            "disabled": False,
            "sample_interval": None,
            "close_timeout": 20.0,
            "quiet": True,
        }
        try:
            with Tracker(arrivals, msgspec.structs.replace(config.without_secrets(), **changes)) as tracker:
                tracker.log({f"doctor/{identity.settled().rank}": 1})
        except ValueError as error:
            raise click.ClickException(str(error).removeprefix("trackmerge: ")) from None
    return arrivals.ranks


def hub(reached: set[int], world_size: int) -> Verdict:
    if len(reached) == world_size:
        return Verdict(True, "every rank reaches the hub")
    advice = "Open the port between the nodes, or set TRACKMERGE_HUB_HOST and TRACKMERGE_HUB_PORT"
    return Verdict(False, f"{world_size - len(reached)} of {world_size} ranks do not reach the hub. {advice}")


def journal(config: Config) -> Verdict:
    folder = Path(config.dir).absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryFile(dir=nearest):
            free = shutil.disk_usage(nearest).free
    except OSError as error:
        return Verdict(
            False, f"the journal cannot be written in {folder} ({error.strerror}). Set TRACKMERGE_DIR"
        )
    return Verdict(free >= _LEAST_FREE, f"the journal goes to {folder}, where {free / GIB:.1f} GiB are free")


def trackers() -> Iterator[Verdict]:
    checkable = [backend for backend in registry.BACKENDS if isinstance(backend, DoctorCheck)]
    configured = [backend for backend in checkable if backend.is_configured()]
    if not configured:
        yield Verdict(
            True, "no tracker is checked, because no MLFLOW_TRACKING_URI or WANDB_* variable names one"
        )
    for backend in configured:
        try:
            yield Verdict(True, backend.check())
        except ImportError:
            yield Verdict(False, advice(backend.library))
        except Exception as error:
            yield Verdict(False, f"{backend.label} does not answer: {brief(error)}")


def notifications(config: Config, *, send: bool) -> Iterator[Verdict]:
    channels = notifier.channels(config)
    if send and not channels:
        yield Verdict(
            False, "there is nowhere to send a test: set TRACKMERGE_NOTIFY or TRACKMERGE_ON_FINDING"
        )
    text = "this is a test by `trackmerge doctor`. Findings will arrive here."
    message = notifier.Message("test", [], None, text, title="A test", run="trackmerge", hosts=[])
    for (name, deliver), url in zip(channels.items(), [*config.notify, ""], strict=False):
        try:
            if send:
                deliver(message)
            elif url:
                notifier.service(url)
            elif not shutil.which(shlex.split(config.on_finding)[0]):
                raise notifier.Undelivered("its program is not found, or is not executable")
            yield Verdict(True, f"{name} {'has taken a test message' if send else 'is valid'}")
        except notifier.Undelivered as error:
            yield Verdict(False, f"{name} does not work, because {error}")
