"""Tells when a thread waits for a DataLoader. Torch has no hook for that, so two of its methods are wrapped."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch.utils.data import dataloader

from trackmerge.timing.guard import TimingGuard
from trackmerge.timing.hooks import Hook

# Making an iterator starts the workers.
_METHODS = ((dataloader.DataLoader, "__iter__"), (dataloader._BaseDataLoaderIter, "__next__"))
_listeners: list[Hook] = []
_wrappers: dict[str, Any] = {}


class LoaderWatch:
    """Until `remove`, `listener` is called with True before each wait and False after it, on whichever thread."""

    def __init__(self, listener: Callable[[bool], None], guard: TimingGuard) -> None:
        self._hook = Hook(listener, guard)
        _listeners.append(self._hook)
        for owner, name in _METHODS:
            if name not in _wrappers:
                _wrappers[name] = _watched(getattr(owner, name))
                setattr(owner, name, _wrappers[name])

    def remove(self) -> None:
        _listeners.remove(self._hook)
        for owner, name in () if _listeners else _METHODS:
            # If someone has wrapped it in their turn, ours stays beneath theirs, with nobody to tell.
            if getattr(owner, name) is _wrappers.get(name):
                setattr(owner, name, _wrappers.pop(name).__wrapped__)


def _watched(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def watched(*args: Any, **kwargs: Any) -> Any:
        listeners = tuple(_listeners)
        for listener in listeners:
            listener(True)
        try:
            return method(*args, **kwargs)
        finally:
            for listener in listeners:
                listener(False)

    return watched
