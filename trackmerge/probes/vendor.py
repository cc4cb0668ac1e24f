"""What the code for one vendor's cards provides. None of it may touch CUDA, so that any thread can use it."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Protocol

from trackmerge.probes import Readings


class CardReader(Protocol):
    """Reads one of torch's devices."""

    label: str
    uuid: str  # Names the hardware that the readings describe, so that ranks which share it count it once.
    number: int | None  # The driver's own, which no visible-devices variable changes. A slice has none.
    memory_gib: float  # All that a program can have, or 0 if that is not known.
    errors: dict[str, str]  # Why each field that has failed did so.

    def read(self) -> Readings:
        """A field that fails is left out."""


class Vendor(Protocol):
    """It is made from the globs of the extra stats. Without a driver it has no cards, and says nothing."""

    default: frozenset[str]
    extra: frozenset[str]

    @property
    def has_driver(self) -> bool: ...

    @property
    def count(self) -> int:
        """How many devices the visible-devices variables leave."""

    def card(self, index: int, uuid: str) -> CardReader | None:
        """torch's device of this index. `uuid` is torch's own for it, and empty until CUDA has started."""

    def close(self) -> None: ...


def matching(names: Iterable[str], globs: Iterable[str]) -> frozenset[str]:
    """A glob may leave out the `gpu/`."""
    globs = [form for glob in globs for form in (glob, f"gpu/{glob}")]
    return frozenset(name for name in names if any(fnmatchcase(name, glob) for glob in globs))
