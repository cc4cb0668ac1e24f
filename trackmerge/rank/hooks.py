"""Hooks that leave no trace in a compiled graph, a copy or a pickle of the model."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

_hidden_call: Callable[..., Any] | None = None


def is_compiling() -> bool:
    # Until torch._dynamo is loaded nothing is compiled, and loading it takes seconds.
    if "torch._dynamo" not in sys.modules:
        return False
    import torch

    if "is_compiling" not in torch.compiler.__all__:  # torch 2.2, which cannot trace `hasattr` either.
        return bool(torch._dynamo.is_compiling())
    return torch.compiler.is_compiling()


def _call(action: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return action(*arguments)


class Hook:
    def __init__(self, action: Callable[..., Any]) -> None:
        self._action = action
        self.__name__ = "trackmerge_timer"

    def __call__(self, *arguments: Any) -> Any:
        global _hidden_call
        # Timing inside a graph would break it in two, which `fullgraph=True` forbids.
        if is_compiling() or sys.modules["torch"].jit.is_tracing():
            return None
        if _hidden_call is None and "torch._dynamo" in sys.modules:
            # Between the graphs of a compiled call, each function that runs would be compiled in its turn.
            _hidden_call = sys.modules["torch"].compiler.disable(_call)
        return (_hidden_call or _call)(self._action, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a method of the standard library that does nothing, so it loads without trackmerge."""
        return getattr, (contextlib.nullcontext(), "__exit__")
