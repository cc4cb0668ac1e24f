"""What a test's program can use inside a rank. It runs in the job's folder, and loads nothing heavy."""

import json
import os
import time
from pathlib import Path

# Keeps tests on loopback, and quiet.
ENVIRONMENT = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
    "WANDB_CONSOLE": "off",
    "WANDB_DISABLE_GIT": "true",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB__DISABLE_STATS": "true",
    "WANDB__DISABLE_MACHINE_INFO": "true",
    "WANDB__DISABLE_META": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def until(condition, timeout=90, what=None):
    """Waits for a condition, and returns its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what or condition}"
        time.sleep(0.02)
    return value


def tell(name, value=True, folder="."):
    """Leaves a value for another rank, or for the test."""
    draft = Path(folder, f".{name}.{os.getpid()}")
    draft.write_text(json.dumps(value))
    draft.replace(Path(folder, f"{name}.told"))


def told(name, folder="."):
    return Path(folder, f"{name}.told").exists()


def hear(name, folder=".", timeout=90):
    until(lambda: told(name, folder), timeout, name)
    return json.loads(Path(folder, f"{name}.told").read_text())


class FileSink:
    """A user's own sink: one JSON line a row."""

    def __init__(self, path="rows.jsonl"):
        self.path = os.path.abspath(path)

    def write(self, rows):
        with open(self.path, "a") as file:
            file.write("".join(json.dumps([row.step, row.time, row.values]) + "\n" for row in rows))

    def history(self, key):
        lines = Path(self.path).read_text().splitlines(True) if os.path.exists(self.path) else []
        rows = [json.loads(line) for line in lines if line.endswith("\n")]
        return [(step, values[key]) for step, _, values in rows if key in values]


def open_mlflow():
    import mlflow

    return mlflow.start_run()


def open_wandb(**options):
    import wandb

    return wandb.init(project="tests", **options)


def group(**options):
    import torch.distributed as dist

    dist.init_process_group("gloo", **options)
    return dist


def records_gloo():
    """Whether this torch has a flight recorder for gloo."""
    import torch

    return hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json")


def leave_group():
    """torch can deadlock if DDP frees a gloo group right after backward. The barrier lets its threads finish."""
    import torch.distributed as dist

    dist.barrier()
    dist.destroy_process_group()


def hub_pid():
    """On rank 0, the hub's process id."""
    import psutil

    def find():
        for child in psutil.Process().children():
            try:
                if "trackmerge.hub.process" in " ".join(child.cmdline()):
                    return child.pid
            except psutil.Error:
                pass
        return None

    return until(find)
