"""What a backend provides.

A `Backend` has no state. It makes three things: a `RunHandle` around the user's object in rank 0, a `Writer` that
takes rows in any process, and a `View` that shows charts. Only `recognises`, `open`, `writer` and `Writer.write`
have no default.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from trackmerge.backends.handle import RunHandle
from trackmerge.backends.view import View
from trackmerge.backends.writer import Writer
from trackmerge.model.config import Config, Layout
from trackmerge.model.manifest import Address, Manifest
from trackmerge.model.redaction import redact

_REMOTE = re.compile(r"(?!sqlite:|file:)[\w+.-]+://")


class Framework(NamedTuple):
    """What an adapter knows about the stage for which a logger's run is needed."""

    config: Config
    set_up: Callable[[], object] = lambda: None  # Opens the run of a logger that would wait for training.
    earlier: Any = None  # The `wrapped` of the last stage's run, if this stage continues it.


class UnsafeTail(NamedTuple):
    """The last rows that a tracker may lose when rank 0 is killed: those within either bound."""

    seconds: float = 0.0
    values: int = 0


class Backend:
    """One kind of tracker. No method imports the tracker's library until it is sure to be in use."""

    kind = ""  # Stored in journals, so it never changes.
    label = ""
    library = ""  # The module that writing from another process needs.
    written_by_hub = True
    reopens = True  # An address is enough to write to the run from another process.
    makes_runs = False  # `trackmerge sync --to` can create a run.
    intercepts_calls = False  # Its handle must be watching before the user's own calls on the run.
    loggers: tuple[str, ...] = ()  # The frameworks' stock classes that write to this tracker.

    def recognises(self, thing: object) -> bool:
        raise NotImplementedError

    def open(self, thing: Any, config: Config) -> RunHandle | None:
        """None for a run that records nothing."""
        raise NotImplementedError

    def writer(self, address: Address, manifest: Manifest, *, live: bool) -> Writer:
        """For a process that is ours alone. `live` says that rank 0 is still running."""
        raise NotImplementedError

    def layout(self, address: Address, config: Config) -> Layout:
        """The layout that this run gets. Only a backend with `beside` can give `runs`."""
        return "keys"

    def address_of(self, thing: Any, config: Config) -> Address | None:
        """With `beside`: where the user's run is. Unlike `open`, it leaves the object alone."""
        return None

    def beside(self, own: Any, manifest: Manifest, *, live: bool) -> Writer:
        """A writer for runs of ours that stand beside the one of `own`, to which it writes nothing."""
        raise NotImplementedError

    def reopen(self, address: Address, config: Config) -> RunHandle:
        """In a rank 0 that was spawned by the process which has the run."""
        return RunHandle(None, address)

    def view(self, writer: Any, *, live: bool) -> View | None:
        return None

    def unsafe_tail(self, address: Address) -> UnsafeTail | None:
        """For a tracker whose connection dies with rank 0. Its run is then reopened, and the tail sent again."""
        return None

    def resume_variables(self, address: Address) -> dict[str, str]:
        """The environment in which the user's callable opens this run again."""
        return {}

    def without_credentials(self, address: Address) -> Address:
        """What the journal may hold."""
        options = {
            name: redact(text) if _REMOTE.match(text) else text for name, text in address.options.items()
        }
        return msgspec.structs.replace(address, options=options)

    def with_credentials(self, address: Address) -> Address:
        """Completes a stored address from the environment."""
        return address

    def place_for_copy(self, project: str | None, config: Config) -> Address:
        """With `makes_runs`: where the environment says that a new run belongs."""
        raise NotImplementedError

    def make_run(self, address: Address, started: float) -> str:
        """With `makes_runs`: creates a run there, and returns its id."""
        raise NotImplementedError

    def is_configured(self) -> bool:
        """Whether the environment names this tracker, so that `trackmerge doctor` calls `check`."""
        return False

    def check(self) -> str:
        """Says that the tracker answers, or raises. It creates no run."""
        raise NotImplementedError

    def run_under(self, logger: Any, framework: Framework) -> RunHandle | None:
        """With `loggers`: the run to which such a logger writes."""
        raise NotImplementedError

    def logged_name(self, logger: Any, key: str) -> str:
        """The name under which one of the `loggers` would store a key, after any prefix of the framework's."""
        return key

    def before_spawn(self, logger: Any) -> None:
        """One of the `loggers` is about to be copied into new processes."""

    def current_run(self) -> Any:
        """The run to which the library's module-level functions write."""
        return None

    def take_over(self, run: Any, maker: Callable[[], Any]) -> Any:
        """Calls the user's callable, although `run` has become the current one since they gave it to `wrap`."""
        return maker()


def is_a(thing: object, packages: str | tuple[str, ...], *names: str) -> bool:
    """By name, so that no library is imported to find out that it is not in use."""
    return any(c.__name__ in names and c.__module__.startswith(packages) for c in thing.__class__.__mro__)
