"""Every use of Lightning's private names. Where one is missing, the answer is the neutral one."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from trackmerge.model.notices import Once
from trackmerge.model.records import Op
from trackmerge.tracker.adapter import Rule

_OPS = {"mean": Op.MEAN, "sum": Op.SUM, "min": Op.MIN, "max": Op.MAX}
_once = Once()


def rules(trainer: Any, earlier: Mapping[str, Rule]) -> dict[str, Rule]:
    """For the values of `self.log` that the Trainer is handing to its loggers at this moment.

    `earlier` has the `epoch_rules` of the loaders that the evaluation under way has finished.
    """
    with _unless_changed():
        if trainer._results is None or trainer.lightning_module._current_fx_name is not None:
            return {}  # Inside a hook, it is the user who calls the logger.
        on_step = trainer._logger_connector._first_loop_iter is not None
        found = _rules(trainer._results, on_step)
        if on_step:
            batches = trainer.accumulate_grad_batches if trainer.training else 1
            found = {key: rule._replace(batches=batches) for key, rule in found.items()}
        return {"epoch": Rule(Op.SAME), **({} if on_step else earlier), **found}
    return {}


def epoch_rules(trainer: Any) -> dict[str, Rule]:
    with _unless_changed():
        return _rules(trainer._results, on_step=False)
    return {}


def monitored(trainer: Any) -> dict[str, str]:
    """The keys on which each rank acts by itself, as its loggers get them, and what it is that acts."""
    watchers = [(callback, getattr(callback, "monitor", None)) for callback in trainer.callbacks]
    watchers += [(config.scheduler, config.monitor) for config in trainer.lr_scheduler_configs]
    names = {monitor: type(watcher).__name__ for watcher, monitor in watchers if isinstance(monitor, str)}
    # A key that is logged both by step and by epoch can be monitored without the ending.
    return {name + ending: watcher for name, watcher in names.items() for ending in ("_epoch", "")}


def _rules(results: Any, on_step: bool) -> dict[str, Rule]:
    return {
        results._forked_name(result, on_step)[1]: _rule(result, on_step)
        for result in results.values()
        if result.meta.logger
        and not result.has_reset
        and (result.meta.on_step if on_step else result.meta.on_epoch)
    }


@contextlib.contextmanager
def _unless_changed() -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError) as error:
        _once.warn(
            "this version of Lightning hides how self.log reduces (%r), so ranks merge by their plain mean. "
            "For exact values, use trackmerge.reduce.",
            error,
        )


def _rule(result: Any, on_step: bool) -> Rule:
    meta = result.meta
    if meta.sync.rank_zero_only:
        return Rule(_OPS[meta.reduce_fx.__name__], rank_zero_only=True)
    if not result.is_tensor:
        metric = result.value
        synced = metric.dist_sync_on_step if on_step else metric.sync_on_compute
        return Rule(Op.SAME if synced and metric.process_group is None else Op.MEAN)
    op = _OPS[meta.reduce_fx.__name__]
    if meta.sync.should:
        # Within a subgroup the ranks agree, but the groups may differ. A sum would count each group many times.
        return Rule(Op.SAME if meta.sync.group is None else Op.MEAN if op == Op.SUM else op)
    return Rule(op, float(result.cumulated_batch_size) if op == Op.MEAN and not on_step else 1.0)


def logging_step(trainer: Any) -> int:
    """The step that the Trainer gives its loggers. With several optimizers, `global_step` runs ahead of it."""
    return int(getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step))


def launcher_rank() -> int:
    """The rank by which the stock loggers decide whether to write, also before there is a process group."""
    module = sys.modules.get("lightning_utilities.core.rank_zero")
    return getattr(getattr(module, "rank_zero_only", None), "rank", 0)


def prefix(stock: Any) -> str:
    text = getattr(stock, "_prefix", "")
    return f"{text}{stock.LOGGER_JOIN_CHAR}" if text else ""
