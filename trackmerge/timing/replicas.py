"""Takes checksums of weights that DDP should keep equal on all ranks, with no collective and no device wait."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from trackmerge.model.frames import Checksum
from trackmerge.probes import collectives, cuda
from trackmerge.rank.context import Reports
from trackmerge.rank.staging import STAGING, Copy, PendingScalar

_EARLY = (10, 30, 100)
CHECKED_EVERY = 250
_PARAMETERS, _ELEMENTS = 4, 2_048
# Other communication hooks, such as that of post-local SGD, may let replicas differ on purpose.
_AVERAGING = ("default_hooks", "powerSGD_hook", "quantization_hooks")


class Replicas:
    """A model that is seen to train unequal replicas on purpose is not checked again."""

    def __init__(self, reports: Reports) -> None:
        self._reports = reports
        self._wrappers: dict[weakref.ref[DistributedDataParallel], int] = {}
        self._added = self._checked = 0

    def add(self, wrapper: DistributedDataParallel) -> None:
        if (reference := weakref.ref(wrapper)) not in self._wrappers:
            self._added += 1
            self._wrappers[reference] = self._added

    def stepped(self, updates: int) -> None:
        due, self._checked = (
            updates != self._checked and (updates in _EARLY or updates % CHECKED_EVERY == 0),
            updates,
        )
        for reference in tuple(self._wrappers):
            if (wrapper := reference()) is None or not wrapper.require_backward_grad_sync:
                del self._wrappers[reference]  # Local SGD steps under `no_sync`.
            elif due:
                # The group may be destroyed, or the device may have failed or lack an operation.
                with contextlib.suppress(KeyError, RuntimeError, TypeError):
                    self._check(wrapper, self._wrappers[reference], updates)

    def _check(self, wrapper: DistributedDataParallel, number: int, updates: int) -> None:
        api, parameters = cuda.started(), _replicated(wrapper)
        if not parameters or not _always_averages(wrapper) or (api and api.is_current_stream_capturing()):
            return
        group = collectives.describe(wrapper.process_group)
        chosen = {round(n * (len(parameters) - 1) / (_PARAMETERS - 1)) for n in range(_PARAMETERS)}
        with torch.no_grad():
            samples = [_sample(parameters[index]) for index in sorted(chosen)]
            waiting = [PendingScalar(value) for sample in samples for value in _sums(sample)]
        checksum = Checksum(f"{group.key} {number} {updates}", group.size, updates, [], [])
        self._reports.checksums.append(functools.partial(_finish, checksum, STAGING.copy(waiting), waiting))


def _replicated(wrapper: DistributedDataParallel) -> list[torch.Tensor]:
    ignored = set(wrapper.parameters_to_ignore)
    return [
        parameter
        for name, parameter in wrapper.module.named_parameters()
        if type(parameter) is torch.nn.Parameter
        and parameter.requires_grad
        and parameter.numel()
        and parameter.is_floating_point()
        and name not in ignored
    ]


def _always_averages(wrapper: Any) -> bool:
    """Under `join`, ranks make unequal numbers of updates, so that their optimizers part for good."""
    if not hasattr(wrapper, "_comm_hooks") and wrapper._get_ddp_logging_data().get("comm_hook"):
        return False  # An old torch says that there is a hook, but does not keep it.
    hooks = [getattr(hook, "func", hook) for hook, _ in getattr(wrapper, "_comm_hooks", ())]
    known = all(str(getattr(hook, "__module__", "")).rpartition(".")[2] in _AVERAGING for hook in hooks)
    return known and not wrapper._join_config.enable


def _sample(parameter: torch.Tensor) -> torch.Tensor:
    """Evenly spread elements, without a copy of the whole."""
    count = min(parameter.numel(), _ELEMENTS)
    places = torch.arange(count, device=parameter.device) * (parameter.numel() // count)
    return parameter.detach().take(places).double()


def _sums(sample: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each element has a factor of its own, so that changes do not cancel. The norm gives the scale."""
    factors = torch.arange(len(sample), dtype=sample.dtype, device=sample.device).square().cos()
    return (sample * factors).sum(), sample.square().sum().sqrt()


def _finish(checksum: Checksum, copies: list[Copy], waiting: list[PendingScalar]) -> Checksum | None:
    if not all(copy.landed() for copy in copies):
        return None
    values = list(map(float, waiting))
    checksum.sums, checksum.scales = values[::2], values[1::2]
    return checksum
