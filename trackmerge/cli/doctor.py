"""`trackmerge doctor`."""

from __future__ import annotations

import datetime
import functools
import os
import socket
from pathlib import Path
from typing import TypeVar

import click
import msgspec

from trackmerge import settings
from trackmerge.cli import _checks
from trackmerge.cli._checks import Verdict
from trackmerge.cli._journal import configured
from trackmerge.model.config import SECRETS, Config
from trackmerge.rank import identity

_JOIN_TIMEOUT = datetime.timedelta(seconds=60)
_Shared = TypeVar("_Shared", bound=msgspec.Struct)


class _RankReport(msgspec.Struct):
    """What each rank tells rank 0."""

    host: str
    gpu: list[str]
    config: Config


@click.command()
@click.option("--gpu", is_flag=True, help="Also try all that needs a real GPU. It takes about a minute.")
@click.option(
    "--notify", is_flag=True, help="Send a test message to TRACKMERGE_NOTIFY and TRACKMERGE_ON_FINDING."
)
def doctor(gpu: bool, notify: bool) -> None:
    """Check the set-up: ranks, GPUs, the hub, the tracker and the settings.

    Run it alone, or on every rank under torchrun, srun or mpirun. It exits with 1 if something would lose data,
    or a trial on a GPU fails.
    """
    config = configured()
    rank, world_size = _join(config)
    report = _RankReport(socket.gethostname(), _checks.describe_gpu(rank, config), config.without_secrets())
    reports = _share(world_size, report, _JOIN_TIMEOUT.seconds)
    reached = _checks.reach_hub(config)
    verdicts = []
    if rank == 0:
        verdicts = [_checks.journal(config), *_checks.trackers(), _agreement(reports)]
        verdicts += _checks.notifications(config, send=notify)
        verdicts.append(_checks.hub(reached, world_size))
        _print(reports, reached, verdicts, config)
    passed = all(verdict.ok for verdict in verdicts)
    if gpu:
        from trackmerge.cli._gpu.examine import examine  # It imports torch.

        passed &= examine(rank, world_size, functools.partial(_share, world_size))
    _leave(world_size)
    if rank == 0 and not passed:
        raise SystemExit(1)


def _join(config: Config) -> tuple[int, int]:
    """Forms a group as a job would, so that the hub is found in the same way."""
    env = os.environ
    rank, world_size = identity.current() or identity.as_task()
    if world_size == 1:
        return 0, 1
    import torch.distributed as dist

    method = "env://"
    if not (env.get("MASTER_ADDR") and env.get("MASTER_PORT")):
        # srun and mpirun name no master, but their tasks share a file system.
        Path(config.dir).mkdir(parents=True, exist_ok=True)
        launch = [env.get(name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")]
        method = f"file://{Path(config.dir).absolute()}/.doctor-{'-'.join(filter(None, launch))}"
    try:
        dist.init_process_group("gloo", method, _JOIN_TIMEOUT, world_size, rank)
    except (RuntimeError, ValueError) as error:
        raise click.ClickException(f"rank {rank} could not join the other ranks: {error}") from None
    return rank, world_size


def _share(world_size: int, report: _Shared, timeout: float) -> list[_Shared]:
    if world_size == 1:
        return [report]
    from trackmerge.collectives import gather

    texts = gather([msgspec.json.encode(report).decode()], timeout=timeout)
    return [msgspec.json.decode(text, type=type(report)) for text in texts]


def _leave(world_size: int) -> None:
    if world_size > 1:
        import torch.distributed as dist

        dist.destroy_process_group()


def _agreement(reports: list[_RankReport]) -> Verdict:
    odd = [
        rank
        for rank, report in enumerate(reports)
        if report.config.every_n_steps != reports[0].config.every_n_steps
    ]
    if odd:
        return Verdict(
            False, f"TRACKMERGE_EVERY_N_STEPS on rank {odd[0]} differs from rank 0's: steps would not merge"
        )
    return Verdict(True, "the settings are valid")


def _print(reports: list[_RankReport], reached: set[int], verdicts: list[Verdict], config: Config) -> None:
    click.echo("Ranks")
    for rank, report in enumerate(reports):
        click.echo(
            f"  rank {rank} on {report.host}: {'reaches' if rank in reached else 'DOES NOT reach'} the hub"
        )
        for line in report.gpu:
            click.echo(f"    {line}")
    click.echo("Settings (durations in seconds)")
    for name, source in settings.sources().items():
        value = getattr(config, name)
        shown = (",".join(value) or "none") if isinstance(value, tuple) else value
        if value is None:
            shown = "automatic" if name.startswith("hub_") else "off"
        elif name in SECRETS:
            shown = "set" if value else "none"
        click.echo(
            f"  {settings.PREFIX + name.upper():<34}{shown!s:<16} {'default' if source == 'default' else 'environment'}"
        )
    click.echo("Checks")
    for verdict in verdicts:
        click.echo(f"  {'ok  ' if verdict.ok else 'FAIL'} {verdict.text}")
