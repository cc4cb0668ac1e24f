"""Hooks that leave no trace in a compiled graph, a copy or a pickle of the model."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any


def is_compiling() -> bool:
    """Call it only once torch is loaded."""
    import torch

    if hasattr(torch.compiler, "is_compiling"):
        return torch.compiler.is_compiling()
    return bool(torch._dynamo.is_compiling())  # The only name that torch 2.2 has.


class _Hook:
    def __init__(self, action: Callable[..., Any]) -> None:
        self._action = action
        self._hidden: Callable[..., Any] | None = None
        self.__name__ = "trackmerge_timer"

    def __call__(self, *arguments: Any) -> Any:
        if "torch._dynamo" not in sys.modules:  # Then nothing is compiled, and importing it takes seconds.
            return self._action(*arguments)
        # Timing inside a graph would break it in two, which `fullgraph=True` forbids.
        if is_compiling():
            return None
        if self._hidden is None:
            # Between the graphs of a compiled call, each function that runs would be compiled in its turn.
            self._hidden = sys.modules["torch"].compiler.disable(self._act)
        return self._hidden(*arguments)

    def _act(self, *arguments: Any) -> Any:
        return self._action(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a method of the standard library that does nothing, so it loads without trackmerge."""
        return getattr, (contextlib.nullcontext(), "__exit__")


def untraced(action: Callable[..., Any]) -> Callable[..., Any]:
    return _Hook(action)
