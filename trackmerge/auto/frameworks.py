"""Does for each framework what its one line would.

The trainers are wrapped as training begins. Fabric and Accelerate have no such moment, so the script may still
call `wrap` afterwards, and their functions return a way to undo it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trackmerge.model.config import Config


def lightning(host: Any, config: Config) -> None:
    from trackmerge.integrations.lightning import callbacks
    from trackmerge.integrations.lightning.logger import wrap_logger

    host.loggers = [wrap_logger(logger, config) for logger in host.loggers]
    callbacks.expect(host)


def fabric(host: Any, config: Config) -> Callable[[], None]:
    from trackmerge.integrations.lightning import callbacks
    from trackmerge.integrations.lightning.logger import wrap_logger

    own = list(host.loggers)
    host.loggers[:] = wrapped = [wrap_logger(logger, config) for logger in own]
    if not any(isinstance(each, callbacks.TrackmergeFabricCallback) for each in host._callbacks):
        host._callbacks += callbacks.for_fabric()

    def undo() -> None:
        host.loggers[:] = own
        for logger in wrapped:
            logger._self_adapter.stand_down()

    return undo


def trainer(host: Any, config: Config) -> None:
    from trackmerge.integrations.transformers.adapter import wrap_trainer

    wrap_trainer(host, config)


def accelerator(host: Any, config: Config) -> Callable[[], None] | None:
    from trackmerge.integrations.accelerate import AcceleratorAdapter, adapter_of

    return None if adapter_of(host) else AcceleratorAdapter(host, config).stand_down
