"""Compares our readings of a card with those of `nvidia-smi`."""

from __future__ import annotations

import contextlib
import shutil
import subprocess
import time
from typing import NamedTuple

import torch

from trackmerge.cli._gpu.rig import Failed, Rig, Skipped, expect
from trackmerge.probes import cuda
from trackmerge.probes.gpu import GpuProbe

_LOAD_SECONDS = 4.0
_SETTLING_SECONDS = 1.5  # The driver averages utilization and power over up to a second.


class _Field(NamedTuple):
    """`slack` is in our unit, and allows for the change between two moments."""

    theirs: str
    slack: float
    scale: float = 1.0


_FIELDS = {
    "gpu/utilization_percent": _Field("utilization.gpu", 10),
    "gpu/memory_used_gib": _Field("memory.used", 0.1, 1 / 1024),
    "gpu/power_watts": _Field("power.draw", 15),
    "gpu/temperature_celsius": _Field("temperature.gpu", 3),
    "gpu/sm_clock_mhz": _Field("clocks.sm", 100),
}


def readings(rig: Rig) -> str:
    """Under a steady load, each of its figures must lie near ours from just before and after."""
    (devices := cuda.Devices()).begin()
    with contextlib.closing(GpuProbe(devices, 0)) as probe:
        expect(cards := probe.cards(), "the driver does not show the card that torch uses")
        label = cards[0].label
        if "MIG-" in label or torch.version.hip or not shutil.which("nvidia-smi"):
            ours = ", ".join(f"{name} {value:.4g}" for name, value in _read(probe).items())
            raise Skipped(f"no nvidia-smi reads this card. Compare by hand: {ours}")
        rig.occupy(_LOAD_SECONDS)
        time.sleep(_SETTLING_SECONDS)
        # It is asked for the card that torch names, so that it also tells whether we read the right one.
        uuid = f"GPU-{rig.uuid}" if rig.uuid else label.rpartition(" ")[2]
        before, (driver, *theirs), after = _read(probe), _ask(uuid), _read(probe)
        torch.cuda.synchronize()
    expect(label.endswith(uuid), f"we read {label}, but torch uses {uuid}")
    pairs, wrong = [], []
    for (name, field), text in zip(_FIELDS.items(), theirs, strict=True):
        try:
            value = float(text) * field.scale
        except ValueError:  # "[N/A]"
            continue
        seen = [each[name] for each in (before, after) if name in each]
        pairs.append(f"{name} {f'{seen[0]:.4g}' if seen else 'absent'} against {value:.4g}")
        if not (seen and min(seen) - field.slack <= value <= max(seen) + field.slack):
            wrong.append(pairs[-1])
    expect(pairs, "nvidia-smi gives no figure")
    expect(not wrong, f"ours differ from nvidia-smi's (driver {driver}): {', '.join(wrong)}")
    return f"ours match nvidia-smi's (driver {driver}): {', '.join(pairs)}"


def _read(probe: GpuProbe) -> dict[str, float]:
    return {key.name: value for part in probe.read().values() for key, value in part.items()}


def _ask(uuid: str) -> list[str]:
    query = ",".join(["driver_version", *(field.theirs for field in _FIELDS.values())])
    command = ["nvidia-smi", f"--id={uuid}", f"--query-gpu={query}", "--format=csv,noheader,nounits"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    if done.returncode:
        raise Failed(f"nvidia-smi fails: {(done.stdout + done.stderr).strip()}")
    return [text.strip() for text in done.stdout.split(",")]
