"""Learns how a script ends where Python's exit hooks cannot: by `sys.exit`, or in a worker of Ray's."""

from __future__ import annotations

import dis
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from trackmerge.rank.threads import current_frames
from trackmerge.tracker import exits

_RETURNS = ("RETURN_VALUE", "RETURN_CONST")


def watch_exit() -> None:
    """Libraries such as Hydra catch the script's error, print it, and call `sys.exit`."""
    own, latest = sys.exit, list[SystemExit]()
    outermost = current_frames()[threading.main_thread().ident or 0]
    while outermost.f_back:
        outermost = outermost.f_back

    @functools.wraps(own)
    def watched(*status: Any) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            latest[:] = [SystemExit(*status)]
            latest[0].__context__ = sys.exc_info()[1]
        own(*status)

    def ending() -> SystemExit | None:
        """A script that has caught the exit and run to its end has not failed."""
        has_returned = dis.opname[outermost.f_code.co_code[outermost.f_lasti]] in _RETURNS
        return latest[0] if latest and not has_returned else None

    sys.exit, exits.last_exit = watched, ending


def close_after(train: Callable[..., Any]) -> Callable[..., Any]:
    """Ray catches what the training function raises, and then kills the worker, so that no exit hook runs."""

    @functools.wraps(train)
    def tracked(*args: Any, **kwargs: Any) -> Any:
        from trackmerge.tracker.exits import close_all  # Ray sends this function by value.

        try:
            result = train(*args, **kwargs)
        except BaseException:
            close_all()
            raise
        close_all()
        return result

    return tracked
