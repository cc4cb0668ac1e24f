"""Jobs on several nodes."""

import os
import subprocess
import sys
import time

import psutil
import pytest

import trackmerge
from tests.support import inside
from tests.support.jobs import free_port
from trackmerge.model.config import Config
from trackmerge.wire import interface


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, timeout=30)


@pytest.fixture
def namespaces():
    """Two network namespaces, joined to each other and to nothing else."""
    names = [f"trackmerge-{os.getpid()}-{node}" for node in (0, 1)]
    try:
        try:
            for name in names:
                ip("netns", "add", name)
            ip("-n", names[0], "link", "add", "link0", "type", "veth", "peer", "link1", "netns", names[1])
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("network namespaces cannot be made here")
        for node, name in enumerate(names):
            ip("-n", name, "address", "add", f"10.77.0.{node + 1}/24", "dev", f"link{node}")
            ip("-n", name, "link", "set", f"link{node}", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in names:
            if os.path.exists(f"/run/netns/{name}"):
                ip("netns", "delete", name)


def test_two_torchrun_nodes_lose_nothing_in_a_cut(job, namespaces):
    def program(rank):
        tracker = trackmerge.wrap(inside.FileSink(), flush_interval=0.1)
        dist = inside.group()
        for step in range(30):
            inside.hear(f"part-{step // 10}")
            tracker.log({"loss": step + rank}, step=step)
        tracker.close()
        dist.destroy_process_group()

    processes = []
    for node, name in enumerate(namespaces):
        (job.folder / f"tmp{node}").mkdir()  # Nodes share no temporary folder.
        flags = ["--nnodes=2", f"--node-rank={node}", "--master-addr=10.77.0.1", "--master-port=29500"]
        command = ["ip", "netns", "exec", name, sys.executable, "-m", "torch.distributed.run", *flags]
        env = {"GLOO_SOCKET_IFNAME": f"link{node}", "TMPDIR": job.folder / f"tmp{node}"}
        processes.append(job.spawn([*command, job.script(program)], env))
    job.tell("part-0")
    inside.until(lambda: len(job.sink().history("loss")) == 9, 200)
    ip("-n", namespaces[1], "link", "set", "link1", "down")
    job.tell("part-1")
    time.sleep(11)  # The length of the cut.
    ip("-n", namespaces[1], "link", "set", "link1", "up")
    inside.until(lambda: len(job.sink().history("loss")) >= 19)
    job.tell("part-2")
    job.wait(processes)
    assert job.sink().history("loss") == [(step, step + 0.5) for step in range(30)]
    assert {"host/memory_used_gib/node_0", "host/memory_used_gib/node_1"} <= job.sink().keys
    assert job.warnings() == []


@pytest.mark.parametrize(
    ("master", "variables"),
    [
        ("localhost", {"LOCAL_WORLD_SIZE": 1}),
        ("0.0.0.0", {"SLURM_NNODES": 2}),
        ("127.0.0.1", {}),
        ("localhost", {"NCCL_SOCKET_IFNAME": "link"}),
        ("localhost", {"TRACKMERGE_HUB_HOST": "0.0.0.0"}),
    ],
    ids=["torchrun", "slurm", "by hand", "interface", "setting"],
)
def test_the_other_node_connects_when_rank_zero_calls_the_master_localhost(
    job, namespaces, master, variables
):
    def program(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = f"link{rank}"
        dist = inside.group()
        del os.environ["GLOO_SOCKET_IFNAME"]  # NCCL would need no such hint.
        with trackmerge.wrap(inside.FileSink()) as tracker:
            tracker.log({"loss": rank})
        dist.barrier()

    processes, script = [], job.script(program)
    for rank, name in enumerate(namespaces):
        (job.folder / f"tmp{rank}").mkdir()
        env = {"RANK": rank, "WORLD_SIZE": 2, "TMPDIR": job.folder / f"tmp{rank}", **variables}
        env |= {"MASTER_ADDR": "10.77.0.1" if rank else master, "MASTER_PORT": 29500}
        processes.append(job.spawn(["ip", "netns", "exec", name, sys.executable, script], env))
    job.wait(processes)
    assert (job.sink().history("loss"), job.warnings()) == ([(0, 0.5)], [])


def test_nodes_that_count_restarts_differently_still_meet(job):
    def program(rank):
        dist = inside.group()
        with trackmerge.wrap(inside.FileSink()) as tracker:
            tracker.log({"loss": rank})
        dist.barrier()

    for rank in (0, 1):
        (job.folder / f"tmp{rank}").mkdir()
    job.run(program, 2, env=lambda r: {"TORCHELASTIC_RESTART_COUNT": r, "TMPDIR": job.folder / f"tmp{r}"})
    assert job.sink().history("loss") == [(0, 0.5)]


def test_a_wrong_clock_does_not_shift_samples(job):
    def program(rank):
        clock = time.time
        time.time = lambda: clock() + [0, 3600.3, -77.7][rank]
        with trackmerge.wrap(inside.FileSink(), sample_interval=0.2, flush_interval=0.1) as tracker:
            tracker.log({"only": 1} if rank == 1 else {})
            inside.until(lambda: len(inside.FileSink().history("process/memory_gib/rank_1")) >= 10)

    began = time.time()
    job.run(program, 3)
    run = job.sink()
    times = [set(run.times(f"process/memory_gib/rank_{rank}")) for rank in range(3)]
    assert all(began - 1 < moment < time.time() for moment in [*set.union(*times), *run.times("only")])
    assert len(set.intersection(*times)) >= 3


def test_one_node_listens_on_loopback_at_the_given_port(job):
    def program(rank):
        with trackmerge.wrap(None):
            inside.tell(f"wrapped-{rank}")
            inside.hear("looked")

    port = free_port()
    processes = job.start(program, 2, env={"LOCAL_WORLD_SIZE": 2, "TRACKMERGE_HUB_PORT": port})
    job.hear("wrapped-0")
    process = psutil.Process(processes[0].pid)
    connections = (getattr(process, "net_connections", None) or process.connections)()
    listening = [connection.laddr for connection in connections if connection.status == "LISTEN"]
    job.tell("looked")
    job.wait(processes)
    assert listening == [("127.0.0.1", port)]


def test_the_host_setting_takes_an_interface_or_says_why_not():
    listener, host = interface.listen(Config(hub_host="lo"), 16, "elsewhere")
    listener.close()
    assert host == "127.0.0.1"
    with pytest.raises(ValueError, match="TRACKMERGE_HUB_HOST"):
        interface.listen(Config(hub_host="192.0.2.1"), 16, None)


def test_an_unreachable_hub_gives_one_message(job):
    def program(rank):
        if rank == 1:
            with trackmerge.wrap(None, close_timeout=1) as tracker:
                tracker.log({"loss": 1})

    job.run(program, 2)
    (warning,) = job.warnings()
    assert "1 values of rank 1 are lost" in warning and "Check that rank 0 calls wrap" in warning
