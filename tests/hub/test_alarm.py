"""Findings reach a person and a command, and a hung job can be ended."""

import json
import os
import shlex
import sys
import time

import pytest

import trackmerge
from tests.support import inside
from tests.support.commands import summary
from tests.support.webhook import Webhook
from trackmerge.hub import notifier
from trackmerge.model.config import Config

SECRET = "s3cr3t-p4th"
APPEND = shlex.join([sys.executable, "-c", "import sys; open('found', 'a').write(sys.stdin.read())"])


def failing(rank):
    with trackmerge.wrap(None) as tracker:
        tracker.log({"loss": 1}, 0)
        if rank:
            raise ValueError("@everyone <!channel> $(touch injected)")


def test_a_failure_reaches_a_webhook_and_a_command_as_text_and_the_url_is_kept_nowhere(job):
    with Webhook(failures=1) as webhook:
        env = {
            "TRACKMERGE_NOTIFY": f"{webhook.url}/{SECRET}, json://127.0.0.1:9/{SECRET}",
            "TRACKMERGE_ON_FINDING": APPEND,
        }
        job.run(failing, 2, env=env, check=False)
    (message,) = webhook.messages
    assert (
        "rank 1 on" in message["message"]
        and "@everyone" not in message["message"]
        and "<!" not in message["message"]
    )
    (line,) = map(json.loads, (job.folder / "found").read_text().splitlines())
    (finding,) = summary(job.journal())["findings"]
    assert (
        {name: line[name] for name in finding} == finding
        and line["hosts"]
        and line["run"] == job.journal().name
    )
    assert sum("did not reach URL 2" in line for line in job.warnings()) == 1
    assert not (job.folder / "injected").exists()
    assert [
        path for path in job.folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()
    ] == []


def stuck(rank, how):
    import signal
    import socket
    import threading

    def score():
        return sum(range(10**4))

    def drain(connection):
        while connection.recv(2**16):
            pass

    def work():
        until = time.monotonic() + 9
        if how == "uploads":
            listener = socket.create_server(("127.0.0.1", 0))
            connection = socket.create_connection(listener.getsockname())
            threading.Thread(target=drain, args=[listener.accept()[0]], daemon=True).start()
        while time.monotonic() < until:
            score() if how == "scores" else (connection.sendall(bytes(2**10)), time.sleep(0.05))

    class Sink(inside.FileSink):
        def close(self, *_):
            """Rank 1 exits meanwhile, which raises an error in rank 0's barrier."""
            time.sleep(3 * (how == "sleeps" and bool(dist)))

    dist = inside.group() if "RANK" in os.environ else None
    with trackmerge.wrap(Sink) as tracker:
        for step in range(6):
            tracker.log({"loss": step}, step)
            if step == 1:
                inside.until(lambda: inside.FileSink().history("loss"))
            if step == 3 and rank == bool(dist):
                {
                    "sleeps": lambda: time.sleep(600),
                    "freezes": lambda: os.kill(os.getpid(), signal.SIGSTOP),
                }.get(how, work)()
            dist.barrier() if dist else None


@pytest.mark.parametrize(("how", "ranks"), [("sleeps", 2), ("sleeps", None), ("freezes", 2)])
def test_a_stalled_job_exits_with_its_values_and_its_finding(job, how, ranks):
    env = {
        "TRACKMERGE_EXIT_ON_STALL": "4s",
        "TRACKMERGE_ON_FINDING": APPEND,
        "TRACKMERGE_FLUSH_INTERVAL": "200ms",
    }
    processes = job.start(stuck, ranks, env=env, how=how)
    assert processes[0].wait(100) == 75
    if how == "freezes":
        processes[1].kill()  # As its launcher would.
    assert job.wait(processes, check=False)[-1] in (75, -9)
    found = summary(job.journal())
    assert (found["outcome"], [(each["kind"], each["ranks"]) for each in found["findings"]]) == (
        "failed",
        [("stall", [1] * bool(ranks))],
    )
    assert [json.loads(line)["kind"] for line in (job.folder / "found").read_text().splitlines()] == [
        "stall",
        "failed",
    ]
    assert job.sink().values("loss")[-1] == 3
    assert '"state":"failed","step"' in (job.journal() / "report.html").read_text()


@pytest.mark.parametrize("how", ["scores", "uploads"])
def test_a_job_with_a_rank_at_work_is_not_ended(job, how):
    job.run(stuck, 2, env={"TRACKMERGE_EXIT_ON_STALL": "4s", "TRACKMERGE_FLUSH_INTERVAL": "200ms"}, how=how)
    assert summary(job.journal())["outcome"] == "finished"


def test_messages_are_limited_in_rate_but_not_what_ends_the_job(monkeypatch):
    got = []
    monkeypatch.setattr(notifier, "channels", lambda config: {"a list": got.append})
    sender = notifier.Notifier(Config())
    for kind in [*["straggler"] * 30, "crash"]:
        sender.send(notifier.Message(kind, [], None, "", title="", run="", hosts=[]))
    inside.until(lambda: len(got) == 11)
    assert "crash" in [message.kind for message in got] and not sender.is_idle
    sender.hurry()
    inside.until(lambda: len(got) == 31)


@pytest.mark.parametrize(
    ("text", "urls"),
    [
        ("json://a/b", ["json://a/b"]),
        (' "json://a/b", ntfy://c \r', ["json://a/b", "ntfy://c"]),
        ("json://a/b,ntfy://c,", ["json://a/b", "ntfy://c"]),
        ('["json://a/b","ntfy://c"]', ["json://a/b", "ntfy://c"]),
        ("mailto://u:p@h?to=a@b,c@d\njson://a", ["mailto://u:p@h?to=a@b,c@d", "json://a"]),
        ("off", []),
    ],
)
def test_urls_as_people_type_them(monkeypatch, text, urls):
    monkeypatch.setenv("TRACKMERGE_NOTIFY", text)
    assert list(trackmerge.Settings().notify) == urls and "://" not in repr(trackmerge.Settings())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("NOTIFY", f"hooks.example/{SECRET}"),
        ("ON_FINDING", f"a '{SECRET}"),
        ("ON_FINDING", f"a {SECRET} | b"),
    ],
)
def test_a_bad_value_is_refused_without_being_shown(monkeypatch, name, text):
    monkeypatch.setenv(f"TRACKMERGE_{name}", text)
    with pytest.raises(ValueError, match=f"TRACKMERGE_{name} is not valid") as raised:
        trackmerge.Settings()
    assert SECRET not in str(raised.value)


def test_doctor_checks_both_settings_and_sends_a_test(job):
    with Webhook() as webhook:
        env = {
            "TRACKMERGE_NOTIFY": f"{webhook.url}/{SECRET}",
            "TRACKMERGE_ON_FINDING": APPEND,
            "MLFLOW_TRACKING_URI": None,
        }
        assert job.command("doctor", env=env)[1].count("is valid") == 2 and webhook.messages == []
        job.command("doctor", "--notify", env=env)
    assert len(webhook.messages) == 1 and json.loads((job.folder / "found").read_text())["kind"] == "test"
    code, text = job.command(
        "doctor",
        env=env | {"TRACKMERGE_NOTIFY": f"nosuch://{SECRET}", "TRACKMERGE_ON_FINDING": "nosuch"},
        check=False,
    )
    assert (code, text.count("FAIL")) == (1, 2) and SECRET not in job.output()
