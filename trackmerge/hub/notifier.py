"""Sends findings to a person through Apprise, and to a command. Neither can hold the hub up."""

from __future__ import annotations

import functools
import logging
import re
import shlex
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

from trackmerge.model.config import Config
from trackmerge.model.findings import Found
from trackmerge.model.notices import Once
from trackmerge.model.redaction import keep_secret

_RETRIES = (1.0, 3.0)  # The pauses between tries.
_BURST, _INTERVAL = 10, 60.0  # So many go out at once, and then one in each interval.
_MAX_WAITING = 50
_TIMEOUT = 30.0
_MAX_TEXT = 1_800  # Discord takes 2,000 characters.
_URGENT = ("crash", "lost", "stall", "failed")
# What begins a mention in Slack, Discord, Teams and the like.
_MENTION = re.compile(r"@(?=\S)|<(?=[!#]|at\b)")


class Message(Found, kw_only=True):
    """What the command reads."""

    title: str
    run: str
    hosts: list[str]  # Of the ranks that it blames.


class Undelivered(Exception):
    """Its text holds no secret."""


Deliver = Callable[[Message], None]


def channels(config: Config) -> dict[str, Deliver]:
    """By the name that a warning gives each."""
    keep_secret(config.notify)
    found: dict[str, Deliver] = {}
    for number, url in enumerate(config.notify, 1):
        name = f"URL {number} of TRACKMERGE_NOTIFY ({url.partition(':')[0]})"
        found[name] = functools.partial(_notify, url)
    if config.on_finding:
        found["TRACKMERGE_ON_FINDING"] = functools.partial(_run, shlex.split(config.on_finding))
    return found


def service(url: str) -> Any:
    try:
        import apprise
    except ImportError:
        raise Undelivered("Apprise is not installed. Install it with: pip install apprise") from None
    logging.getLogger("apprise").disabled = True  # It would print the URL.
    if not (found := apprise.Apprise(url)):
        raise Undelivered("Apprise does not know such a URL")
    return found


def _notify(url: str, message: Message) -> None:
    title, body = (
        _MENTION.sub("\\g<0>\u200b", text) for text in (f"{message.run}: {message.title}", message.text)
    )
    kind = "failure" if message.kind in _URGENT else "warning"
    if not service(url).notify(body[:_MAX_TEXT], title, notify_type=kind, body_format="text"):
        raise Undelivered("the service did not take it")


def _run(command: list[str], message: Message) -> None:
    unblock = functools.partial(signal.pthread_sigmask, signal.SIG_SETMASK, [])  # The hub blocks all signals.
    line = msgspec.json.encode(message) + b"\n"
    try:
        code = subprocess.run(
            command, input=line, stdout=subprocess.DEVNULL, timeout=_TIMEOUT, preexec_fn=unblock
        ).returncode
    except subprocess.TimeoutExpired:
        raise Undelivered(f"it took over {_TIMEOUT:.0f} s") from None
    except OSError as error:
        raise Undelivered(f"it cannot be run: {error.strerror}") from None
    if code:
        raise Undelivered(f"it exited with {code}")


class Notifier:
    """Each channel has a thread and a queue of its own."""

    def __init__(self, config: Config) -> None:
        self._queues = [_Queue(name, deliver) for name, deliver in channels(config).items()]

    @property
    def is_idle(self) -> bool:
        return not any(queue.is_busy for queue in self._queues)

    def send(self, message: Message) -> None:
        for queue in self._queues:
            queue.put(message)

    def hurry(self) -> None:
        """The job is ending, so what the rate has held back goes out now."""
        for queue in self._queues:
            queue.hurry()


class _Queue:
    """What has ended or stopped the job goes first, and has an allowance of its own."""

    def __init__(self, name: str, deliver: Deliver) -> None:
        self._name, self._deliver = name, deliver
        self._waiting: dict[bool, deque[Message]] = {
            urgent: deque(maxlen=_MAX_WAITING) for urgent in (True, False)
        }
        self._allowed = dict.fromkeys(self._waiting, time.monotonic() - _BURST * _INTERVAL)
        self._is_sending = self._is_hurried = False
        self._wake, self._once = threading.Event(), Once()
        threading.Thread(target=self._serve, name="trackmerge-notifier", daemon=True).start()

    @property
    def is_busy(self) -> bool:
        return any(self._waiting.values()) or self._is_sending

    def put(self, message: Message) -> None:
        self._waiting[message.kind in _URGENT].append(message)
        self._wake.set()

    def hurry(self) -> None:
        self._is_hurried = True
        self._wake.set()

    def _serve(self) -> None:
        while True:
            self._wake.clear()
            now = time.monotonic()
            due = (
                each for each in self._waiting if self._is_hurried or self._allowed[each] + _INTERVAL <= now
            )
            if (urgent := next((each for each in due if self._waiting[each]), None)) is None:
                self._wake.wait(1.0)
                continue
            self._allowed[urgent] = max(self._allowed[urgent], now - _BURST * _INTERVAL) + _INTERVAL
            self._is_sending = True
            self._try(self._waiting[urgent].popleft())
            self._is_sending = False

    def _try(self, message: Message) -> None:
        for pause in (*_RETRIES, None):
            try:
                return self._deliver(message)
            except Exception as error:
                if pause is None:
                    why = error if isinstance(error, Undelivered) else type(error).__name__
                    self._once.warn("a finding did not reach %s, because %s.", self._name, why)
                else:
                    time.sleep(pause)
        return None
