"""A real SLURM of one node, whose daemons, keys and state are all in one folder."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.cluster.network import PATH, need_programs
from tests.support import inside

# A requeued job waits for its credential to expire, which takes two minutes by default.
_CONFIG = """\
ClusterName=tests
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={sockets}/munge,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={sockets}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/{tracking}
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=localhost CPUs=16
PartitionName=all Nodes=localhost Default=YES
"""
_FREEZER = "/sys/fs/cgroup/freezer"
_ENDED = ("COMPLETED", "CANCELLED", "TIMEOUT", "FAILED")


class Slurm:
    """With `linuxproc` tracking it signals all of a job's processes, and with `cgroup` only its own children."""

    def __init__(self, folder, network, tracking="linuxproc"):
        self._folder, self._network, self._tracking = folder, network, tracking
        self.enter = network.enter  # What runs a command in its network.
        self.env = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": PATH}
        self.env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}  # No other job shares this network.

    def __enter__(self):
        programs = ("munged", "slurmctld", "slurmd", "sbatch")
        need_programs(*programs, package="munge slurmctld slurmd slurm-client")
        with contextlib.ExitStack() as self._undo:
            sockets = Path(tempfile.mkdtemp())  # A socket's path must be short.
            self._undo.callback(shutil.rmtree, sockets)
            config = _CONFIG.format(folder=self._folder, sockets=sockets, tracking=self._tracking)
            (self._folder / "slurm.conf").write_text(config)
            if self._tracking == "cgroup":
                self._confine_cgroups()
            (key := sockets / "key").write_bytes(os.urandom(128))
            key.chmod(0o600)
            sockets.chmod(0o755)
            files = [f"--{name}-file={sockets}/{name}" for name in ("key", "pid", "seed")]
            self._start("munged", "--foreground", f"--socket={sockets}/munge", *files)
            inside.until((sockets / "munge").exists, 30, "munged")
            self._start("slurmctld", "-D")
            self._start("slurmd", "-D")
            inside.until(lambda: self.call("sinfo", "-ho%t", check=False) == "idle", 60, "SLURM's node")
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *_):
        with self._undo:
            self.call("scancel", "--me")
            inside.until(lambda: not self.call("squeue", "-h"), 90, "SLURM's jobs to end")

    def call(self, *command, check=True):
        command = [*self._network.enter, *command]
        done = subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=90)
        assert not check or not done.returncode, done.stderr
        return done.stdout.strip()

    def submit(self, job, script, *flags, env=None):
        """Runs `sbatch`, and returns the job's number. Its output joins that of `job`."""
        (path := job.folder / "job.sh").write_text(f"#!/bin/bash\n{script}\n")
        log = job.folder / "output-0.log"
        command = ["sbatch", "--parsable", f"--output={log}", "--open-mode=append", *flags, path]
        assert job.spawn(command, {**self.env, **(env or {})}).wait(60) == 0, job.output()
        return re.search(r"^\d+$", job.output(), re.MULTILINE)[0]

    def state(self, number):
        return re.search(r"JobState=(\w+)", self.call("scontrol", "show", "job", number))[1]

    def wait(self, number, timeout=200):
        """The state in which the job has ended."""
        inside.until(lambda: self.state(number) in _ENDED, timeout, f"job {number} to end")
        return self.state(number)

    def _confine_cgroups(self):
        """SLURM sees one new group as its whole hierarchy. Version 2 would need systemd."""
        if not os.access(_FREEZER, os.W_OK):
            pytest.skip(f"tracking by cgroup needs version 1's freezer, at {_FREEZER}")
        group = Path(tempfile.mkdtemp(dir=_FREEZER))
        self._undo.callback(lambda: [os.rmdir(path) for path, *_ in os.walk(group, topdown=False)])
        (self._folder / "freezer").symlink_to(group)
        (self._folder / "cgroup.conf").write_text(
            f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={self._folder}\n"
        )

    def _start(self, *command):
        with (self._folder / f"{command[0]}.log").open("w") as log:
            daemon = subprocess.Popen(
                [*self._network.enter, *command], env=self.env, cwd=self._folder, stdout=log, stderr=log
            )
        self._undo.callback(_stop, daemon)


def _stop(daemon):
    family = psutil.Process(daemon.pid).children(recursive=True) if daemon.poll() is None else []
    daemon.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        daemon.wait(15)
    for process in (daemon, *family):
        with contextlib.suppress(psutil.Error):
            process.kill()
    daemon.wait()
