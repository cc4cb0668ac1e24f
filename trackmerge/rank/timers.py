"""Phase timing."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from trackmerge.rank.recorder import Recorder
from trackmerge.records import Config


class Timers:
    """Records nothing before `start`, after `stop` or `disown`, or when trackmerge is disabled."""

    def __init__(self, recorder: Recorder, config: Config) -> None:
        self._recorder = recorder

    def start(self) -> None:
        """The tracker is bound. A framework may stop and start it again."""

    def stop(self) -> None:
        """Records what is pending, and removes all hooks. It may be called on any thread."""

    def disown(self) -> None:
        """In a forked child."""

    def timed(self, name: str) -> AbstractContextManager[None]:
        raise NotImplementedError

    def instrument(self, model: Any, optimizer: Any) -> None:
        raise NotImplementedError
