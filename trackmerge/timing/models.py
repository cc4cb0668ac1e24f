"""What can be read off a model: its wrappers, its optimizer, and its likeness to others."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import Optimizer

MAX_NESTING = 3
_CORE = 0.9  # Of the tensors.
_WRAPPED = ("module", "_orig_mod", "_fsdp_wrapped_module", "_forward_module")


def replicator(model: torch.nn.Module) -> DistributedDataParallel | None:
    return next((part for part in model.modules() if isinstance(part, DistributedDataParallel)), None)


def layers(model: Any) -> Iterator[torch.nn.Module]:
    """The model, and what it wraps if it is DDP's, FSDP's or torch.compile's wrapper, or the like."""
    for _ in range(MAX_NESTING + 1):
        yield model
        wrapped = (model._modules[name] for name in _WRAPPED if name in model._modules)
        if (model := next(wrapped, None)) is None:
            return


def cores(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The parts within parts that have nearly all of its weights. A task that adds a loss to a network has one."""
    sizes = {id(part): sum(1 for _ in part.parameters()) for part in model.children()}
    for part in model.children():
        if sizes[id(part)] > _CORE * sum(sizes.values()):
            yield from [part] * (not type(part).__module__.startswith("torch."))
            yield from cores(part)


def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """What calling a module does if it has no compiled call."""
    return module._call_impl(*args, **kwargs)


def likeness(model: torch.nn.Module) -> str:
    """Equal for ranks that do the same work."""
    if any(isinstance(part, _fsdp("FullyShardedDataParallel")) for part in model.modules()):
        # Its parameters are this rank's slices of a flat one.
        return repr([(name, type(part).__name__, part.extra_repr()) for name, part in model.named_modules()])
    return repr([(name, () if is_lazy(p) else tuple(p.shape)) for name, p in model.named_parameters()])


def engine_optimizer(model: torch.nn.Module) -> Any:
    """That of an engine such as DeepSpeed's, which steps torch's own once for each partition of the parameters."""
    found = vars(model).get("optimizer")
    wraps = isinstance(getattr(found, "optimizer", None), Optimizer) and not isinstance(found, Optimizer)
    return found if wraps and callable(getattr(found, "step", None)) else None


def unwrapped(optimizer: Any) -> Iterator[Optimizer]:
    """Frameworks wrap an optimizer, and keep the real one as `.optimizer`."""
    for _ in range(MAX_NESTING + 1):
        if isinstance(optimizer, Optimizer):
            yield optimizer
        optimizer = getattr(optimizer, "optimizer", None)


def _fsdp(name: str) -> Any:
    """Nothing is sharded before its package is imported."""
    packages = map(sys.modules.get, ("torch.distributed.fsdp", "torch.distributed._composable.fsdp"))
    return tuple(getattr(package, name) for package in packages if hasattr(package, name))
