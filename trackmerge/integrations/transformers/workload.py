"""The FLOPs and tokens of each step, from what the Trainer counts anyway."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from trackmerge.integrations.relay import defining_class


class Workload:
    """Nothing here reads a tensor's values."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._flops = self._seen = self._tokens = 0
        self._counts_flops = False

    def begin_training(self) -> None:
        counter = defining_class(self._trainer, "floating_point_ops")
        is_users = counter is None or not counter.__module__.startswith("transformers.")
        self._counts_flops = is_users or _is_dense(self._trainer.model)

    def begin_step(self) -> None:
        self._flops, self._seen = self._counts()
        self._tokens = 0

    def add(self, inputs: Any) -> None:
        """Only ids are tokens. The main input of other models is, say, pixels."""
        ids = inputs.get("input_ids") if isinstance(inputs, Mapping) else None
        self._tokens += ids.numel() if isinstance(ids, torch.Tensor) else 0

    def end_step(self) -> tuple[float, float]:
        """This rank's FLOPs and tokens. Where the Trainer counts tokens itself, it has only their sum."""
        flops, seen = self._counts()
        if not self._tokens:
            return 0.0, 0.0  # Its formula for FLOPs holds for tokens only.
        return max(flops - self._flops, 0) * self._counts_flops, (
            seen - self._seen
        ) / self._trainer.args.world_size or self._tokens

    def _counts(self) -> tuple[int, int]:
        trainer = self._trainer
        return getattr(trainer, "current_flos", 0), getattr(trainer.state, "num_input_tokens_seen", 0)


def _is_dense(model: Any) -> bool:
    """The Trainer's formula takes every weight to be trained, and to be used once for each token."""
    tables = {id(part.weight) for part in model.modules() if isinstance(part, torch.nn.Embedding)}
    if any(not each.requires_grad or each.ndim > 2 for each in model.parameters() if id(each) not in tables):
        return False  # Frozen weights, as under LoRA, or a stack of experts.
    config = getattr(model, "config", None)
    settings = vars(config) if hasattr(config, "__dict__") else {}
    has_experts = any(
        "expert" in name and isinstance(value, int) and value > 1 for name, value in settings.items()
    )
    return not (has_experts or settings.get("is_encoder_decoder"))
