"""Abilities that only some trackers have. A backend inherits those that it has, and callers ask by `isinstance`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from trackmerge.backends.base import Backend
from trackmerge.backends.handle import RunHandle
from trackmerge.backends.writer import Writer
from trackmerge.model.config import Config
from trackmerge.model.manifest import Address, Manifest


class SideRuns(Backend):
    """It can write to runs of ours beside the user's, as the `runs` layout and `trackmerge run` need."""

    def address_of(self, thing: Any, config: Config) -> Address | None:
        """Where the user's run is. Unlike `open`, it leaves the object alone."""
        raise NotImplementedError

    def beside(self, own: Any, manifest: Manifest, *, live: bool) -> Writer:
        """A writer for the runs beside that of the writer `own`. It adds no curve to the user's run."""
        raise NotImplementedError


class GlobalRun(Backend):
    """The library keeps a current run for its module-level functions, and reads a run id from the environment."""

    # Its handles have a `follower`, which must see the user's first call on the run.
    intercepts_calls = False

    def current_run(self) -> Any:
        """The run to which the library's module-level functions write, or None."""
        raise NotImplementedError

    def resume_variables(self, address: Address) -> dict[str, str]:
        """The environment in which the user's callable opens this run again."""
        raise NotImplementedError

    def take_over(self, run: Any, maker: Callable[[], Any]) -> Any:
        """Calls the user's callable, although `run` has become the current one since they gave it to `wrap`."""
        return maker()


class DoctorCheck(Backend):
    """`trackmerge doctor` can test the connection to the tracker."""

    def is_configured(self) -> bool:
        """Whether the environment names this tracker. Only then is `check` called."""
        raise NotImplementedError

    def check(self) -> str:
        """Returns a sentence that says that the tracker answers, or raises. It creates no run."""
        raise NotImplementedError


class Framework(NamedTuple):
    """What an adapter knows about the stage for which a logger's run is needed."""

    config: Config
    set_up: Callable[[], object] = lambda: None  # Opens the run of a logger that would wait for training.
    earlier: Any = None  # The `wrapped` of the last stage's run, if this stage continues it.


class StockLoggers(Backend):
    """Lightning, Transformers or Accelerate ships a logger for this tracker."""

    loggers: tuple[str, ...] = ()  # The names of those classes.

    def run_under(self, logger: Any, framework: Framework) -> RunHandle | None:
        """The run to which such a logger writes."""
        raise NotImplementedError

    def logged_name(self, logger: Any, key: str) -> str:
        """The name under which the logger would store a key, after any prefix of the framework's."""
        return key

    def before_spawn(self, logger: Any) -> None:
        """Called before the logger is copied into new processes."""
