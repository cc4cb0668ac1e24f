"""All that `instrument` puts into torch, so that the timeline sees its spans."""

from __future__ import annotations

import contextlib
import importlib
import sys
import zlib
from collections.abc import Callable
from typing import Any

import torch

from trackmerge.model.by_id import ById
from trackmerge.rank.context import RankContext
from trackmerge.timing import models
from trackmerge.timing.hooks import Patch
from trackmerge.timing.optimizers import Optimizers
from trackmerge.timing.parts import LOADING, PAUSE, SAVING, Span
from trackmerge.timing.passes import Passes
from trackmerge.timing.replicas import CHECKED_EVERY, Replicas
from trackmerge.timing.works import Works

# Functions for which torch has no hook, by module. Those that are not loaded, or that a release lacks, are left out.
# Where users import a function by name, one that it calls is listed too.
_FSDP2 = [
    f"FSDPParamGroup.{name}"
    for name in ("pre_forward", "pre_backward", "post_backward", "unshard", "wait_for_unshard")
]
_WAITS = {
    "torch.nn.parallel.distributed": ["DistributedDataParallel._sync_buffers"],
    "torch.distributed.fsdp._fully_shard._fsdp_param_group": _FSDP2,
    "torch.distributed._composable.fsdp._fsdp_param_group": _FSDP2,
    "torch.distributed.fsdp.fully_sharded_data_parallel": ["_pre_forward"],
    "torch.distributed.fsdp._runtime_utils": ["_pre_backward_hook", "_post_backward_hook"],
}
_SAVES = {
    "torch": ["save"],
    "torch.serialization": ["_save"],
    "torch.distributed.checkpoint": ["save", "async_save"],
    "torch.distributed.checkpoint.state_dict_saver": ["_save_state_dict"],
    "safetensors": ["serialize_file"],
    "safetensors.torch": ["save_file", "serialize_file"],
}
# Making an iterator starts the workers.
_LOADS = {"torch.utils.data.dataloader": ["DataLoader.__iter__", "_BaseDataLoaderIter.__next__"]}
_SEARCHED_UPDATES = 3
_CALLER = 3  # How many frames lie between `_begin_loading` and the line that asks the loader.
_REFRESH_EARLY, _REFRESH_EVERY = 32, 64  # Updates.


class Instruments:
    """Those of one tracker. `remove` takes all of them out again."""

    def __init__(self, context: RankContext, works: Works) -> None:
        self._activity, self._works, self._timeline = context.activity, works, works.timeline
        self._guard = guard = works.guard
        self._replicas = None if "divergence" in context.config.disabled_checks else Replicas(context.reports)
        self._on_update: Callable[[int], None] | None = None
        self._search_until = 0
        self._models: ById[bool] = ById()
        self._likeness = 0  # Equal on ranks that run the same models.
        self._patches: dict[tuple[str, str], Patch] = {}
        self._optimizers = Optimizers(works.timeline, works.steps, self._stepped, guard)
        self.passes = Passes(works.timeline, works.steps, works.stacks.namer, context.activity, guard)
        self.passes.keeps_losses = "nonfinite" not in context.config.disabled_checks
        self.passes.recover = self._optimizers.recover
        works.stacks.is_in_model = self.passes.is_in_model
        with contextlib.suppress(ImportError):
            importlib.import_module("safetensors")  # It is small, and often loaded only by the first save.

    def add(self, model: torch.nn.Module, optimizers: list[Any]) -> None:
        self._optimizers.add(model, optimizers)
        if id(model) in self._models:
            return
        self._models.put(model, True)
        self._activity.model = self._likeness = zlib.crc32(models.likeness(model).encode(), self._likeness)
        if (first := next(model.parameters(), None)) is not None and first.is_cuda:
            self._works.stopwatch.use(first.device.index)
        self.passes.add(model)
        self._patch_what_is_loaded()
        if self._replicas and (wrapper := models.replicator(model)):
            self._replicas.add(wrapper)

    def take_any(self, on_update: Callable[[int], None]) -> None:
        """For a script that names no model. Each one is found when it is called, and every optimizer counts."""
        self._on_update, self._optimizers.takes_all = on_update, True
        self._optimizers.on_newcomer = self._search
        self.passes.adopt = lambda model: self.add(model, [])
        self._patch_what_is_loaded()
        self._search()

    def note_optimizer(self, optimizer: Any) -> None:
        """It has just been made, so a new model may follow."""
        self._optimizers.note_made(optimizer)
        self._search()

    def _search(self) -> None:
        self._search_until = self._works.steps.updates + _SEARCHED_UPDATES
        self.passes.search(True)

    def remove(self) -> None:
        removables: list[Any] = [self._optimizers, self.passes, *self._patches.values()]
        for removable in removables:
            with self._guard:
                removable.remove()

    def _patch_what_is_loaded(self) -> None:
        tables = (_WAITS, self.passes.begin_wait), (_SAVES, self._begin_saving), (_LOADS, self._begin_loading)
        for table, begin in tables:
            for module, paths in table.items():
                for path in paths if module in sys.modules else ():
                    if (module, path) not in self._patches:
                        self._patch(module, path, begin)

    def _patch(self, module: str, path: str, begin: Callable[[tuple[Any, ...]], Span | None]) -> None:
        holder, _, name = path.rpartition(".")
        owner = getattr(sys.modules[module], holder, None) if holder else sys.modules[module]
        if owner is not None and name in vars(owner):
            self._patches[module, path] = Patch(owner, name, begin, self._timeline.leave, self._guard)

    def _begin_saving(self, _: object) -> Span | None:
        timeline = self._timeline
        if not timeline.is_mine or timeline.part.pause == SAVING.name or timeline.part.phase == "data":
            return None
        timeline.enter(SAVING)
        return SAVING

    def _begin_loading(self, arguments: tuple[Any, ...]) -> Span | None:
        timeline = self._timeline
        if not timeline.is_mine or timeline.part.span is LOADING:  # One loader may draw from another.
            return None
        if timeline.part.kind == PAUSE:
            self._activity.advance()
            return None
        state = vars(arguments[0])
        timeline.enter(
            LOADING, (id(state.get("_dataset", state.get("dataset"))), sys._getframe(_CALLER).f_lineno)
        )
        return LOADING

    def _stepped(self) -> None:
        updates = self._works.steps.updates
        self.passes.awaits_backward = False
        if self._on_update:
            self.passes.search(updates < self._search_until)
            self._on_update(updates)
        if updates < _REFRESH_EARLY or updates % _REFRESH_EVERY == 0:
            self._works.books.give_rate()
            self._patch_what_is_loaded()
            self.passes.refresh()
        if self._replicas and (self._works.steps.is_split or updates % CHECKED_EVERY == 0):
            try:
                self._replicas.stepped(updates)
            except Exception:
                with self._guard.minor:
                    raise
