"""Looks at other threads without risking a deadlock.

`sys._current_frames` holds the lock on the list of threads. In Python 3.11 it can start the garbage collector
meanwhile, and a finaliser that needs the same lock then stops the whole process for good.
"""

from __future__ import annotations

import gc
import itertools
import operator
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

T = TypeVar("T")


def without_collection(look: Callable[[], T]) -> T:
    """No Python code runs between the calls, so no other thread can see or change the collector's switch."""
    call = operator.methodcaller("__call__")
    turns: dict[bool, Any] = {True: (gc.disable, look, gc.enable), False: (bool, look, bool)}
    chosen = map(turns.__getitem__, map(call, [gc.isenabled]))
    return cast(T, list(map(call, itertools.chain.from_iterable(chosen)))[1])


def current_frames() -> dict[int, Any]:
    return without_collection(sys._current_frames)
