"""`trackmerge demo`."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

import click

from trackmerge.cli._extras import require

_PACKAGE = Path(__file__).parents[1]


@click.command()
def demo() -> None:
    """Train a small model on two ranks, logging to mlflow.db in this folder."""
    require("mlflow")
    # A wheel carries a copy of the example. A clone has the original.
    places = (_PACKAGE / "_examples", _PACKAGE.parent / "examples")
    example = next(path for place in places if (path := place / "ddp_mlflow.py").exists())
    raise SystemExit(subprocess.call([sys.executable, str(example)]))
