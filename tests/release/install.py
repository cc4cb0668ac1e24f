"""Installs trackmerge as a stranger would, into fresh environments outside the checkout. Run `tox -e install`.

It builds a wheel, tries it with no extra and with each extra alone, and installs from a git URL too.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import inside
from tests.support.jobs import ROOT

_LOG = "import trackmerge\nwith trackmerge.wrap({}) as tracker: tracker.log({{'loss': 1.5}})"
PROGRAMS = {
    "": _LOG.format("None"),
    "wandb": "import wandb\n" + _LOG.format("lambda: wandb.init(project='p')"),
    "lightning": """
import lightning, trackmerge
logger = trackmerge.wrap(lightning.pytorch.loggers.CSVLogger("logs"))
logger.log_metrics({"loss": 1.5}, 0)
logger.finalize("success")
""",
    "transformers": """
import torch, transformers, trackmerge
arguments = transformers.TrainingArguments("out", report_to=[], use_cpu=True)
trackmerge.wrap(transformers.Trainer(torch.nn.Linear(1, 1), arguments)).log({"loss": 1.5})
""",
}


def run(folder, *command, check=True):
    environment = {**os.environ, **inside.ENVIRONMENT, "PYTHONPATH": ""}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=1800)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done.stdout + done.stderr


def try_install(requirement, extra):
    with tempfile.TemporaryDirectory() as folder:
        run(folder, sys.executable, "-m", "venv", "env")
        tool = lambda name: f"{folder}/env/bin/{name}"  # noqa: E731
        run(folder, tool("pip"), "install", "--no-compile", "torch==2.13.0", requirement)
        if extra == "mlflow":
            assert "Report: " in run(folder, tool("trackmerge"), "demo")
        else:
            assert "pip install mlflow" in run(folder, tool("trackmerge"), "demo", check=False)
            run(folder, tool("python"), "-c", PROGRAMS[extra])
        assert "loss" in run(folder, tool("trackmerge"), "export")
        assert list(Path(folder).glob(".trackmerge/*/report.html"))
    print(f"ok: {requirement}", flush=True)


def main():
    with tempfile.TemporaryDirectory() as folder:
        run(folder, sys.executable, "-m", "build", "--outdir", folder, str(ROOT))
        (wheel,) = Path(folder).glob("*.whl")
        for extra in (*PROGRAMS, "mlflow"):
            try_install(f"{wheel}[{extra}]" if extra else str(wheel), extra)
    try_install(f"trackmerge-ml[mlflow] @ git+file://localhost{ROOT}", "mlflow")  # Older pips need a host.


if __name__ == "__main__":
    main()
