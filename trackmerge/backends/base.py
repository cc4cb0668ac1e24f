"""What every backend provides.

A `Backend` has no state. It makes a `RunHandle` around the user's object in rank 0, and a `Writer` that takes rows
in any process. Only `recognises`, `open` and `writer` have no default. `optional.py` has the abilities that only
some trackers have.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import msgspec

from trackmerge.backends.handle import RunHandle
from trackmerge.backends.view import View
from trackmerge.backends.writer import Writer
from trackmerge.model.config import Config, Layout
from trackmerge.model.manifest import Address, Manifest
from trackmerge.model.redaction import redact

_REMOTE = re.compile(r"(?!sqlite:|file:)[\w+.-]+://")


class UnsafeTail(NamedTuple):
    """The last rows that a tracker may lose when rank 0 is killed: those within either bound."""

    seconds: float = 0.0
    values: int = 0


class Backend:
    """One kind of tracker. No method imports the tracker's library until it is sure to be in use."""

    kind = ""  # Stored in journals, so it never changes.
    label = ""  # The tracker's name in messages.
    library = ""  # The module that writing from another process needs.
    written_by_hub = True  # If not, rank 0 writes the rows, through the handle's `writer`.
    reopens = True  # An address is enough to write to the run from another process.
    makes_runs = False  # It has `place_for_copy` and `make_run`, which `trackmerge sync --to` needs.

    def recognises(self, thing: object) -> bool:
        """Whether this object, which the user gave to `wrap`, is a run of this tracker."""
        raise NotImplementedError

    def open(self, thing: Any, config: Config) -> RunHandle | None:
        """Makes the handle for the user's run, in rank 0. Returns None for a run that records nothing."""
        raise NotImplementedError

    def reopen(self, address: Address, config: Config) -> RunHandle:
        """Like `open`, in a rank 0 that was spawned by the process which has the user's object."""
        return RunHandle(None, address)

    def writer(self, address: Address, manifest: Manifest, *, live: bool) -> Writer:
        """Makes a writer in the hub or in a command. `live` says that rank 0 is still running."""
        raise NotImplementedError

    def layout(self, address: Address, config: Config) -> Layout:
        """The layout that this run gets. Only a backend with `SideRuns` can give `runs`."""
        return "keys"

    def view(self, writer: Any, *, live: bool) -> View | None:
        """What shows the charts of the writer's run, if the tracker has a place for them."""
        return None

    def unsafe_tail(self, address: Address) -> UnsafeTail | None:
        """For a tracker whose connection dies with rank 0. Its run is then reopened, and the tail sent again."""
        return None

    def without_credentials(self, address: Address) -> Address:
        """The address as the journal may store it."""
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
        """With `makes_runs`: creates a run at that place, and returns its id."""
        raise NotImplementedError


def is_a(thing: object, packages: str | tuple[str, ...], *names: str) -> bool:
    """Like `isinstance`, but by name, so that no library is imported to find out that it is not in use."""
    return any(c.__name__ in names and c.__module__.startswith(packages) for c in thing.__class__.__mro__)
