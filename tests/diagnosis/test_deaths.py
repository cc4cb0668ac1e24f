"""How real ranks end, and what is said of it."""

import math
import os
import signal
import time
from pathlib import Path

import pytest

import trackmerge
from tests.support import inside
from tests.support.commands import command, export, summary
from tests.support.findings import findings_in
from trackmerge.model.redaction import without_credentials


def dying(rank, how, victim):
    import ctypes
    import faulthandler

    def fall():
        {
            "segfault": lambda: ctypes.string_at(0),
            "own handler": os.abort,
            "abort": os.abort,
            "kill": lambda: os.kill(os.getpid(), 9),
        }[how]()

    if how == "own handler":
        faulthandler.enable(open("theirs", "a"))  # noqa: SIM115
    with trackmerge.wrap(inside.FileSink, sample_interval="100ms", flush_interval="100ms") as tracker:
        tracker.log({"early": 1}, 0)
        inside.until(lambda: inside.FileSink().history("process/memory_gib/rank_1"))
        for step in range(61):
            tracker.log({"loss": math.nan if (rank, step) == (victim, 60) else 1.0}, step)
        fall() if rank == victim else inside.hear("seen")


@pytest.mark.parametrize(
    ("how", "victim", "words"),
    [("segfault", 1, "SIGSEGV"), ("abort", 0, "SIGABRT"), ("own handler", 1, ""), ("kill", 1, "")],
)
def test_a_death_is_told_with_its_cause_its_step_and_its_last_nan(job, how, victim, words):
    processes = job.start(dying, 2, how=how, victim=victim)
    inside.until(lambda: any(each.kind == "lost" for each in findings_in(job.folder / ".trackmerge")))
    job.tell("seen")
    job.wait(processes, check=False)
    found = summary(job.journal())
    lost, nonfinite = found["findings"]
    assert (lost["ranks"], nonfinite["ranks"], nonfinite["since_step"]) == ([victim], [victim], 60)
    assert all(part in lost["text"] for part in ("after step 60", words, "GiB of host memory"))
    assert ("in fall" in lost["text"]) == bool(words)
    assert not words or found["outcome"] == "failed"
    assert how != "own handler" or "in fall" in (job.folder / "theirs").read_text()
    losses = [
        row["value"]
        for row in export(job.journal())
        if (row["key"], row["step"], row["rank"]) == ("loss", "60", str(victim))
    ]
    assert list(map(float, losses)) == [pytest.approx(math.nan, nan_ok=True)]


def leaking(rank, group):
    with open(f"{group}/cgroup.procs", "w") as members:
        members.write(str(os.getpid() * rank)) if rank else None
    kept = []
    with trackmerge.wrap(None, sample_interval="100ms") as tracker:
        for step in range(10**6):
            kept.append(b"x" * 2**20 * rank)
            tracker.log({"loss": 1}, step)
            time.sleep(0.04)
            if inside.told("seen"):
                break


@pytest.fixture
def memory_group():
    """A control group of 400 MiB."""
    limits = {Path("/sys/fs/cgroup/memory"): "memory.limit_in_bytes", Path("/sys/fs/cgroup"): "memory.max"}
    root = next((root for root in limits if list(root.glob(f"**/{limits[root]}"))), None)
    if root is None or not os.access(root, os.W_OK):
        pytest.skip("no control group with a limit on memory can be made here")
    (group := root / f"trackmerge-test-{os.getpid()}").mkdir()
    try:
        (group / limits[root]).write_text(str(400 * 2**20))
        yield str(group)
    finally:
        inside.until(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()


def test_a_leak_is_foreseen_and_the_kernels_kill_is_told(memory_group, job):
    # Rank 1 is a node of its own, so it reads the group's limit.
    processes = job.start(leaking, 2, env=lambda rank: {"GROUP_RANK": rank}, group=memory_group)
    inside.until(lambda: any(each.kind == "lost" for each in findings_in(job.folder / ".trackmerge")), 120)
    job.tell("seen")
    job.wait(processes, check=False)
    memory, lost = findings_in(job.folder / ".trackmerge")
    assert (memory.kind, memory.ranks, lost.ranks) == ("memory", (1,), (1,))
    assert "will run out in about" in memory.text and "the kernel killed it for lack of memory" in lost.text
    assert command("summary", job.journal()).partition("Findings:")[2].split()[0] == "lost:"


def early(rank):
    def open_slowly():
        inside.hear("failed")
        return inside.FileSink()

    with trackmerge.wrap(open_slowly) as tracker:
        tracker.log({"loss": 1})
        if rank:
            raise KeyError("a bad shard")


def test_an_error_while_rank_0_is_still_opening_its_run_fails_the_job(job):
    processes = job.start(early, 2)
    assert processes[1].wait(100) == 1
    job.tell("failed")
    job.wait(processes, check=False)
    found = summary(job.journal())
    assert found["outcome"] == "failed" and "port" not in "".join(job.warnings()).replace("import", "")
    assert [(each["ranks"], "a bad shard" in each["text"]) for each in found["findings"]] == [([1], True)]


def hanging(rank):
    import signal

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits none.
    dist = inside.group()
    with trackmerge.wrap(None, stall_timeout=3) as tracker:
        for step in range(3):
            with tracker.timed("work"):
                time.sleep(600 * (rank == 1 and step == 2))
                dist.barrier()
            tracker.log({"loss": 1}, step)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_hung_job_that_gets_a_signal_was_killed_while_hung(job, number):
    processes = job.start(hanging, 2)
    inside.until(lambda: findings_in(job.folder / ".trackmerge"))
    for process in processes:
        process.send_signal(number)
    job.wait(processes, check=False)
    stall = next(each for each in summary(job.journal())["findings"] if each["kind"] == "stall")
    assert "while hung" in stall["text"] and stall["until_step"] is None
    assert "stall is over" not in job.output()


def spreading(rank):
    import torch

    dist = inside.group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with trackmerge.wrap(None) as tracker:
        tracker.instrument(model)
        for step in range(1, 31):
            (loss := model(torch.full([2], math.nan if (rank, step) == (1, 13) else 1.0)).sum()).backward()
            optimizer.step()
            if step == 2:
                tracker.log({"grad_norm": math.inf}, step)
            if step % 10 == 0 and rank == 0:
                tracker.log({"loss": loss}, step)
    dist.destroy_process_group()


def test_a_nan_is_traced_to_where_it_began_and_a_skipped_step_blames_no_one(job):
    job.run(spreading, 2)
    found = [
        (each["ranks"], each["since_step"])
        for each in summary(job.journal())["findings"]
        if each["kind"] == "nonfinite"
    ]
    assert ([1], 13) in found and set(map(str, found)) <= {"([1], 13)", "([], 2)"}


SECRET = "s3cr3tV4lue9"


@pytest.mark.parametrize(
    "text",
    [
        f"aws sync --token {SECRET} .",
        f"mysql --password={SECRET} db",
        f"Command '['cli', '--api-key', '{SECRET}']' returned 1",
        f"curl -H 'Authorization: Bearer {SECRET}' host",
        f"{{'Authorization': 'Basic {SECRET}=='}}",
        f"MYSQL_PWD={SECRET} mysql",
        f"AccountName=a;AccountKey={SECRET}==;EndpointSuffix=b",
        f"POST https://hooks.slack.com/services/T0/B0/{SECRET} failed",
        f"https://discord.com/api/webhooks/123/{SECRET}",
        f"https://api.telegram.org/bot1:{SECRET}/sendMessage",
        f'{{"client_secret": "two {SECRET}"}}',
        f"curl -u me:{SECRET} host",
        f"login failed for hf_{SECRET}abcdefgh",
    ],
)
def test_a_credential_is_known_by_its_shape(text):
    assert SECRET not in without_credentials(text)


@pytest.mark.parametrize(
    "text",
    [
        "KeyError: 'token_ids'",
        "max_tokens=5 is too few",
        "if token == 3:",
        "unexpected token: EOF",
        "--key-file a.pem",
    ],
)
def test_other_text_stays(text):
    assert without_credentials(text) == text
