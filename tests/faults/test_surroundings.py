"""The hub and the ranks work in whatever a scheduler or a container hands them."""

import math
import os
import subprocess
import sys

import psutil
import pytest

import trackmerge
from tests.support import inside

HISTORY = [(step, step) for step in range(5)]


def in_the_hub(job, statement):
    """The environment in which each hub runs this statement as its interpreter starts."""
    (folder := job.folder / "site").mkdir()
    condition = "'trackmerge.hub.process' in ' '.join(sys.orig_argv)"
    (folder / "sitecustomize.py").write_text(f"import os, sys, time\nif {condition}:\n    {statement}\n")
    return {"PYTHONPATH": f"{folder}{os.pathsep}{job.env['PYTHONPATH']}"}


# A hub that dies


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("os.abort()", "Aborted"),
        ("os._exit(3)", "exit code 3"),
        ("os.kill(os.getpid(), 9)", "Killed"),
        ("import zmq; zmq.Context = None", "TypeError"),
    ],
)
def test_a_hub_that_dies_at_each_start_is_given_up(job, failure, cause):
    def program(rank):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with trackmerge.wrap(None, close_timeout=600) as tracker:
            tracker.log({"loss": 1})

    job.run(program, env=in_the_hub(job, failure))
    *earlier, given_up, total = job.warnings()
    assert len(earlier) == (cause == "Killed")  # A kill from outside is worth a word at once.
    assert "given up" in given_up and cause in given_up
    assert "1 values of rank 0 are lost" in total
    assert "Traceback" not in job.output()


@pytest.mark.parametrize("sigchld", ["SIG_DFL", "SIG_IGN"])
def test_a_hub_that_is_killed_again_and_again_is_restarted(job, sigchld):
    def program(rank, sigchld):
        import signal

        import psutil

        signal.signal(signal.SIGCHLD, getattr(signal, sigchld))  # If it is ignored, every exit code reads 0.
        with trackmerge.wrap(inside.FileSink()) as tracker:
            for step in range(10):
                tracker.log({"loss": step}, step=step)
                os.kill(pid := inside.hub_pid(), signal.SIGKILL)
                inside.until(lambda pid=pid: not psutil.pid_exists(pid))

    job.run(program, sigchld=sigchld)
    assert job.sink().history("loss") == [(step, step) for step in range(10)]
    assert ["hub died" in line for line in job.warnings()] == [True]


# The working folder


def test_files_beside_the_script_hide_no_module_from_the_hub(job):
    def program(rank):
        with trackmerge.wrap(inside.FileSink(), sample_interval="off") as tracker:
            tracker.log({"loss": 1})

    for name in ("resource", "html", "csv", "psutil", "trackmerge"):
        hub_only = "import sys\nassert 'trackmerge.hub.process' not in ' '.join(sys.orig_argv)\n"
        if name == "trackmerge":
            (job.folder / name).mkdir()  # A folder of results, which could pass for a namespace package.
        else:
            (job.folder / f"{name}.py").write_text(hub_only)
    job.run(program)
    assert (job.sink().history("loss"), job.warnings()) == ([(0, 1)], [])


@pytest.mark.parametrize("absolute_dir", [False, True])
def test_a_deleted_working_folder(job, absolute_dir):
    def program(rank):
        sink = inside.FileSink()
        os.mkdir("gone")
        os.chdir("gone")
        os.rmdir("../gone")
        sys.path.insert(0, "")
        with trackmerge.wrap(sink) as tracker:
            tracker.log({"loss": 1})

    (job.folder / "tmp").mkdir()
    env = {"TMPDIR": job.folder / "tmp", "TRACKMERGE_DIR": job.folder / "kept" if absolute_dir else None}
    job.run(program, env=env)
    assert job.sink().history("loss") == [(0, 1)]
    (report,) = job.folder.rglob("*.html")
    assert report.is_relative_to(job.folder / ("kept" if absolute_dir else "tmp"))
    assert [str(job.folder / "tmp") in line for line in job.warnings()] == [True] * (not absolute_dir)


def test_a_folder_whose_name_is_not_utf_8_is_refused_only_if_results_go_there(job):
    def program(rank):
        import pytest
        from torch.utils.tensorboard import SummaryWriter

        sink, elsewhere = inside.FileSink(), os.path.abspath("journals")
        os.mkdir(b"caf\xe9")
        os.chdir(b"caf\xe9")
        sys.path.insert(0, os.getcwd())
        with pytest.raises(ValueError, match=r"caf.*is not UTF-8.*TRACKMERGE_DIR"):
            trackmerge.wrap(sink)
        with pytest.raises(ValueError, match=r"caf.*is not UTF-8. Give TensorBoard another folder"):
            trackmerge.wrap(SummaryWriter("runs"), dir=elsewhere)
        with trackmerge.wrap(sink, dir=elsewhere) as tracker:
            tracker.log({"loss": 1})

    job.run(program, 1)
    assert (job.sink().history("loss"), job.warnings()) == ([(0, 1)], [])


# Values


def test_a_weight_that_no_float_can_hold_raises_at_the_call(job):
    def program(rank):
        import pytest

        with trackmerge.wrap(inside.FileSink()) as tracker:
            for step in range(5):  # From the second on, the key is known.
                for weight in (10**400, -(10**400), 10**5000):
                    with pytest.raises(ValueError, match="weight must be finite"):
                        tracker.log({"loss": 9}, step=step, weight=weight)
                tracker.log({"loss": step}, step=step)

    job.run(program)
    assert (job.sink().history("loss"), job.warnings()) == (HISTORY, [])


# Signals


@pytest.mark.parametrize("wakeup_taken", [False, True])
def test_each_sigterm_delivers_and_counts_only_for_the_trackers_that_were_open(job, wakeup_taken):
    def program(rank, wakeup_taken):
        import json
        import pathlib
        import signal

        def terminate(name, value):
            trackers[name].log({"loss": value})
            os.kill(os.getpid(), signal.SIGTERM)

        def wrap(name):
            trackers[name] = trackmerge.wrap(inside.FileSink(name), dir=f"{name}-dir", flush_interval=600)

        if wakeup_taken:  # As by an event loop.
            os.set_blocking(write := os.pipe()[1], False)
            signal.set_wakeup_fd(write)
        trackers, seen = {}, []
        signal.signal(
            signal.SIGTERM, lambda *_: seen.append(len(inside.FileSink([*trackers][-1]).history("loss")))
        )
        wrap("first")
        terminate("first", 1)
        terminate("first", 2)
        wrap("beside")
        trackers["beside"].close()
        trackers["first"].close()
        wrap("after")
        trackers["after"].close()
        wrap("last")
        terminate("last", 3)
        trackers["last"].close()
        statuses = {name: next(pathlib.Path(f"{name}-dir").rglob("status.json")) for name in trackers}
        inside.tell(
            "outcomes", {name: json.loads(path.read_text())["outcome"] for name, path in statuses.items()}
        )
        inside.tell("seen", seen)

    job.run(program, wakeup_taken=wakeup_taken)
    assert job.hear("seen") == [1, 2, 1]
    assert job.hear("outcomes") == {
        "first": "killed",
        "beside": "finished",
        "after": "finished",
        "last": "killed",
    }


def test_a_containers_first_process_survives_sigterm_and_goes_on_logging(job):
    def program(rank):
        assert os.getpid() == 1
        sink = inside.FileSink()
        with trackmerge.wrap(sink, flush_interval=600) as tracker:
            tracker.log({"loss": 0}, step=0)
            inside.tell("logged")
            inside.until(lambda: sink.history("loss"))  # SIGKILL may follow, so the signal delivers.
            tracker.log({"loss": 1}, step=1)

    container = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    try:
        subprocess.run([*container, "true"], check=True, capture_output=True, timeout=30)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("a PID namespace cannot be made here")
    process = job.spawn([*container, sys.executable, job.script(program)])
    job.hear("logged")
    psutil.Process(process.pid).children()[0].terminate()
    job.wait([process])
    assert (job.sink().history("loss"), job.warnings()) == (HISTORY[:2], [])
    assert '"outcome":"finished"' in (job.journal() / "1" / "status.json").read_text()


def test_no_catchable_signal_ends_the_hub_even_while_it_starts(job):
    def program(rank):
        import signal

        numbers = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
        for number in numbers:
            signal.signal(number, lambda *_: None)
        with trackmerge.wrap(sink := inside.FileSink(), flush_interval=0.1) as tracker:
            assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
            hub = inside.hub_pid()
            for step in range(5):  # The first round meets a hub that has run none of its own code.
                for number in numbers:
                    os.kill(hub, number)
                inside.tell("signalled")
                for number in numbers:
                    os.kill(os.getpid(), number)
                tracker.log({"loss": step}, step=step)
                tracker.flush()
                inside.until(lambda step=step: len(sink.history("loss")) > step)
            assert inside.hub_pid() == hub

    job.run(program, 1, env=in_the_hub(job, "while not os.path.exists('signalled.told'): time.sleep(0.01)"))
    assert (job.sink().history("loss"), job.warnings()) == (HISTORY, [])


# The standard streams


def spoil(how):
    """Puts stdin, stdout and stderr into this state."""
    if how == "closed":
        return os.closerange(0, 3)
    read, write = os.pipe()
    if how == "full":
        write = os.open("/dev/full", os.O_WRONLY)
    elif how == "broken":
        os.close(read)
    else:
        os.set_inheritable(read, True)
        os.set_blocking(write, False)
        try:
            while True:
                os.write(write, bytes(4096))
        except BlockingIOError:
            os.set_blocking(write, True)
    for number in range(3):
        os.dup2(write, number)
    return None


@pytest.mark.parametrize("when", ["at the start", "before wrap", "after wrap"])
@pytest.mark.parametrize("how", ["closed", "full", "broken", "blocked"])
def test_any_state_of_the_standard_streams(job, how, when):
    def program(rank, how, when):
        import signal

        if when == "at the start" and len(sys.argv) == 1:
            spoil(how)
            os.execv(sys.executable, [sys.executable, sys.argv[0], "again"])
        if when == "before wrap":
            spoil(how)
        with trackmerge.wrap(sink := inside.FileSink(), flush_interval=0.1) as tracker:
            if when == "after wrap":
                spoil(how)
            elif how == "closed":
                assert {os.readlink(f"/proc/self/fd/{number}") for number in range(3)} == {os.devnull}
            # Each of these gives a message: from this thread, from the supervisor, and from the hub.
            tracker.log({"skipped": object()})
            os.kill(inside.hub_pid(), signal.SIGKILL)
            tracker.log({"diverged": math.nan}, step=0)
            for step in range(5):
                tracker.log({"loss": step}, step=step)
                tracker.flush()
                inside.until(lambda step=step: len(sink.history("loss")) > step, 30)

    job.run(program, 1, beside=[spoil], how=how, when=when, env={"PYTHONUNBUFFERED": None})
    assert job.sink().history("loss") == HISTORY
    assert '"outcome":"finished"' in (job.journal() / "1" / "status.json").read_text()
