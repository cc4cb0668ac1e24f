"""Tells `trackmerge run` that the script has a tracker of its own, so that the automatic one stands down."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

claimed = False
listeners: list[Callable[[], None]] = []
_automatic = False


def claim() -> None:
    """A tracker is being made or unpickled."""
    global claimed
    if not (_automatic or claimed):
        claimed = True
        for listener in listeners:
            listener()


@contextlib.contextmanager
def automatic() -> Iterator[None]:
    """The trackers that are made within are not the script's."""
    global _automatic
    _automatic = True
    try:
        yield
    finally:
        _automatic = False
