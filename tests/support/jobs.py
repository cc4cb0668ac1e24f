"""Runs a function from a test as a real job.

Only the function's source reaches the ranks. It may use `math`, `os`, `sys`, `time`, `trackmerge` and `inside`, and
must import anything else itself. It is called with the rank from `RANK` (else 0) and the given keywords.
"""

import contextlib
import inspect
import os
import socket
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

import psutil

from tests.support import inside, runs

ROOT = Path(__file__).parents[2]
_SCRIPT = """\
import math, os, sys, time
import trackmerge
from tests.support import inside

{sources}

if __name__ == "__main__":
    {name}(int(os.environ.get("RANK", 0)), **{arguments!r})
"""


def free_port():
    """A closed connection lingers on the port, so for a minute the kernel picks it for no other test's job."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()
        return listener.getsockname()[1]


class Job:
    """A folder in which jobs run, and the processes that they start."""

    def __init__(self, folder, empty_store):
        self.folder = Path(folder)
        self.processes = []
        self._empty_store = empty_store
        self._mark = uuid.uuid4().hex
        self._logs = []
        self.env = {
            "PYTHONPATH": os.pathsep.join(map(str, (ROOT, Path(__file__).with_name("site")))),
            "MLFLOW_TRACKING_URI": f"sqlite:///{self.folder}/mlflow.db",
            "WANDB_DIR": str(self.folder),
            "WANDB_CACHE_DIR": str(self.folder / "wandb-cache"),
            "WANDB_DATA_DIR": str(self.folder / "wandb-data"),
            "WANDB_CONFIG_DIR": str(self.folder / "wandb-config"),
            "STARTED_BY_TEST": self._mark,
        }

    def with_mlflow(self):
        """Provides an empty SQLite store, which saves each test from creating one."""
        (self.folder / "mlflow.db").write_bytes(self._empty_store().read_bytes())
        return self

    def script(self, program, *, beside=(), **arguments):
        """`beside` lists functions and classes that must stand at the top of the script, as for spawn."""
        sources = "\n\n".join(textwrap.dedent(inspect.getsource(part)) for part in (*beside, program))
        path = self.folder / f"{program.__name__}_script.py"
        path.write_text(_SCRIPT.format(sources=sources, name=program.__name__, arguments=arguments))
        return path

    def spawn(self, command, env=None):
        self._logs.append(log := self.folder / f"output-{len(self._logs)}.log")
        full = {**os.environ, **self.env, **(env or {})}
        with log.open("w") as output:
            process = subprocess.Popen(
                [str(part) for part in command],
                cwd=self.folder,
                env={name: str(value) for name, value in full.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        process.log = log
        self.processes.append(process)
        return process

    def start(self, program, ranks=None, *, torchrun=None, env=None, beside=(), **arguments):
        """With no `ranks`, one process without a rank. `env` may be a function of the rank.

        `torchrun` is True, or a list of further flags for it. Otherwise the ranks are started directly.
        """
        command = [sys.executable, self.script(program, beside=beside, **arguments)]
        env_of = env if callable(env) else lambda rank: env or {}
        if ranks is None:
            return [self.spawn(command, env_of(0))]
        port = free_port()
        if torchrun:
            flags = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
            flags += [] if torchrun is True else torchrun
            return [
                self.spawn([sys.executable, "-m", "torch.distributed.run", *flags, command[1]], env_of(0))
            ]
        shared = {"WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        return [
            self.spawn(command, {**shared, "RANK": r, "LOCAL_RANK": r, **env_of(r)}) for r in range(ranks)
        ]

    def wait(self, processes, *, check=True, timeout=200):
        """Waits for these processes, and then for every other one that they started."""
        try:
            codes = [process.wait(timeout) for process in processes]
        except subprocess.TimeoutExpired:
            raise AssertionError(f"the job did not end:\n{self.output()}") from None
        others = {process.pid for process in self.processes if process.poll() is None}
        inside.until(lambda: not self.survivors(others), 60, "the job's helpers to exit")
        assert not check or not any(codes), f"exit codes {codes}:\n{self.output()}"
        return codes

    def run(self, program, ranks=None, *, check=True, **options):
        """Returns the exit codes."""
        return self.wait(self.start(program, ranks, **options), check=check)

    def command(self, *arguments, check=True, env=None):
        """Runs the `trackmerge` command. Returns its exit code and output."""
        process = self.spawn([sys.executable, "-m", "trackmerge", *arguments], env)
        return self.wait([process], check=check)[0], process.log.read_text()

    def output(self):
        return "".join(log.read_text(errors="replace") for log in self._logs)

    def messages(self):
        return [line for line in self.output().splitlines() if line.startswith("trackmerge:")]

    def warnings(self):
        """Messages, apart from those about the results. Whether a run is long enough for the last depends on load."""
        routine = ("report is in", "charts are at", "For the rest: trackmerge summary")
        return [line for line in self.messages() if not any(words in line for words in routine)]

    def tell(self, name, value=True):
        inside.tell(name, value, self.folder)

    def hear(self, name):
        try:
            return inside.hear(name, self.folder)
        except AssertionError as error:
            raise AssertionError(f"{error}:\n{self.output()}") from None

    def sink(self, name="rows.jsonl"):
        return runs.read_sink(self.folder / name)

    def mlflow(self):
        (run,) = self.mlflow_runs()
        return run

    def mlflow_runs(self):
        return runs.read_mlflow(self.env["MLFLOW_TRACKING_URI"])

    def wandb(self):
        return runs.read_wandb(self.folder)

    def journal(self):
        (folder,) = {path.parent.parent for path in self.folder.glob(".trackmerge/*/*/manifest.json")}
        return folder

    def survivors(self, apart_from=()):
        """Processes that descend from this job, found by the mark that they inherit."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("STARTED_BY_TEST") == self._mark:
                    family = {process.pid, *(parent.pid for parent in process.parents())}
                    found += [] if family & set(apart_from) else [process]
        return found

    def clean_up(self):
        for _ in range(3):  # A rank may be restarting its hub just now.
            for process in self.survivors():
                with contextlib.suppress(psutil.Error):
                    process.kill()
        for process in self.processes:
            process.kill()
            process.wait()
