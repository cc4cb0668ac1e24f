"""The loss of each step, from the script's calls of `backward`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from trackmerge.timing.guard import TimingGuard
from trackmerge.timing.hooks import Hook, Patch, never_compile


class Losses:
    """Adds up the scalars on which `backward` is called, without a GradScaler's factor. They stay on their device."""

    def __init__(self, on_backward: Callable[[], None]) -> None:
        self._on_backward = on_backward
        self._total: Any = None
        self._factor: Any = None
        self._depth = 0
        guard = TimingGuard()
        scaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
        self._scaling = Patch(scaler, "scale", lambda arguments: arguments[0], self._scaled, guard)
        own, note = torch.autograd.backward, Hook(self._note, guard)

        def backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
            self._depth += 1
            try:
                if self._depth == 1:  # A reentrant checkpoint calls it again.
                    note(tensors, grad_tensors)
                return own(tensors, grad_tensors, *args, **kwargs)
            finally:
                self._depth -= 1

        never_compile(backward.__code__)
        self._backward = torch.autograd.backward = functools.wraps(own)(
            backward
        )  # `Tensor.backward` calls it.

    def take(self) -> Any:
        """The sum since the last call, or None."""
        total, self._total = self._total, None
        return total

    def remove(self) -> None:
        self._scaling.remove()
        if torch.autograd.backward is self._backward:
            torch.autograd.backward = self._backward.__wrapped__

    def _scaled(self, scaler: Any) -> None:
        self._factor = getattr(scaler, "_scale", None)  # The public way to it waits for the card.

    def _note(self, tensors: Any, gradients: Any) -> None:
        self._on_backward()
        factor, self._factor = self._factor, None
        loss = tensors[0] if isinstance(tensors, list | tuple) and len(tensors) == 1 else tensors
        if gradients is not None or not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            return
        # Reading a distributed tensor whole would be a collective.
        loss = getattr(loss, "_local_tensor", loss).detach()
        if type(loss) is torch.Tensor and loss.numel() == 1 and loss.is_floating_point():
            loss = loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32), copy=True)
            loss = loss if factor is None else loss / factor.reshape(()).to(loss.device, non_blocking=True)
            self._total = loss if self._total is None else self._total + loss.to(self._total.device)
