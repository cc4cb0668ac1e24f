"""Each rank's own loss, taken before the Trainer averages it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from trackmerge.integrations.transformers.workload import Workload

_COUNT = "num_items_in_batch"
_PROBED_BATCHES = 16


class OwnLoss:
    """Follows the Trainer's arithmetic: micro-batches add up to a step, and a window is the mean of its steps.

    With `average_tokens_across_devices`, the Trainer divides a rank's summed loss by the mean number of tokens
    on a rank, so longer sequences look worse. That is undone here. All of it stays on the device.

    Much that accepts the Trainer's count ignores it, and is this rank's own mean already. So the count is given to the
    first batches as a number that requires a gradient. It gets one only if the loss depends on it.
    """

    def __init__(
        self, trainer: Any, workload: Workload, around: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._trainer, self._workload, self._around = trainer, workload, around
        self.is_in_step = False
        self._training_step, trainer.training_step = trainer.training_step, self.training_step
        if hasattr(trainer, "get_batch_samples"):
            self._get_batch_samples = trainer.get_batch_samples
            trainer.get_batch_samples = self.get_batch_samples
        self.reset()

    def reset(self) -> None:
        self._uses_count: Any = None  # A tensor, once the count has had a gradient.
        self._batches = 0
        self._step: Any = None
        self._share: Any = None  # This rank's tokens in the step, over the mean of all ranks.
        self._total: Any = 0.0
        self._steps: Any = 0

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self.is_in_step = True
        self._workload.add(args[1] if len(args) > 1 else kwargs.get("inputs"))
        if (probe := self._probe(args[2] if len(args) > 2 else kwargs.get(_COUNT))) is not None:
            args, kwargs = (
                ((*args[:2], probe, *args[3:]), kwargs) if len(args) > 2 else (args, kwargs | {_COUNT: probe})
            )
        try:
            with self._around():
                loss = self._training_step(*args, **kwargs)
        finally:
            self.is_in_step = False
        if probe is not None and probe.grad is not None:
            uses = probe.grad.ne(0).any().to(loss.device)  # FSDP gives zeros to an input that is not used.
            self._uses_count = uses if self._uses_count is None else self._uses_count | uses
        part = loss.detach().float().mean()
        self._step = part if self._step is None else self._step + part
        return loss

    def _probe(self, count: Any) -> Any:
        """A compiled model gets it in every step, since a change would compile it again."""
        self._batches += 1
        if (
            count is None
            or self._share is None
            or (self._batches > _PROBED_BATCHES and not self._trainer.args.torch_compile)
        ):
            return None
        count = torch.as_tensor(count).detach()
        return (count if count.is_floating_point() else count.float()).requires_grad_()

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Versions and models count tokens in different ways, so this watches the Trainer gather its count."""
        accelerator, counts = self._trainer.accelerator, []
        earlier, gather = vars(accelerator).get("gather"), accelerator.gather

        def watched(own: Any) -> Any:
            counts.append((own, gathered := gather(own)))
            return gathered

        accelerator.gather = watched
        try:
            return self._get_batch_samples(*args, **kwargs)
        finally:
            del accelerator.gather
            if earlier:
                accelerator.gather = earlier
            shares = [own.sum() / every.float().mean() for own, every in counts if _is_count(own)]
            self._share = shares[-1] if shares else None

    def end_step(self) -> None:
        loss, share, self._step = self._step, self._share, None
        if loss is None:
            return
        if share is None or self._uses_count is None:
            self._total, self._steps = self._total + loss, self._steps + 1
        else:
            share = torch.where(self._uses_count, share, 1.0)
            # A step in which this rank had no tokens says nothing about its loss.
            self._total = self._total + torch.where(share > 0, loss / share, 0.0)
            self._steps = self._steps + (share > 0).int()

    def take(self) -> tuple[Any, Any]:
        """The mean since the last call, and the number of steps behind it."""
        total, steps, self._total, self._steps = self._total, self._steps, 0.0, 0
        return (total / steps if torch.is_tensor(total) else None), steps


def _is_count(value: Any) -> bool:
    return torch.is_tensor(value) and value.numel() == 1 and not value.is_floating_point()
