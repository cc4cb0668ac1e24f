"""TensorBoard, through a `SummaryWriter`."""

from __future__ import annotations

import os
import time
from typing import Any

from trackmerge.backends.base import is_a
from trackmerge.backends.handle import Ending, RunHandle
from trackmerge.backends.optional import Framework, StockLoggers
from trackmerge.backends.writer import Writer, step_or_sample_number
from trackmerge.model.config import Config
from trackmerge.model.findings import Finding
from trackmerge.model.manifest import Address, Manifest
from trackmerge.model.records import SeriesRow


class TensorBoardBackend(StockLoggers):
    """Rank 0 writes through the user's own `SummaryWriter`. Another process adds a file to its folder."""

    kind, label = "tensorboard", "TensorBoard"
    written_by_hub = False
    loggers = ("TensorBoardLogger", "TensorBoardTracker", "TensorBoardCallback")

    def recognises(self, thing: object) -> bool:
        return is_a(thing, "", "SummaryWriter")

    def open(self, thing: Any, config: Config) -> RunHandle:
        folder = str(getattr(thing, "log_dir", None) or thing.logdir)
        options = {"folder": folder if "://" in folder else os.path.abspath(folder)}
        address = Address(self.kind, self.label, options=options)
        return TensorBoardHandle(thing, address, TensorBoardWriter(address, time.time(), config, thing))

    def reopen(self, address: Address, config: Config) -> RunHandle:
        return self.open(_summary_writer(address), config)

    def writer(self, address: Address, manifest: Manifest, *, live: bool) -> Writer:
        return TensorBoardWriter(address, manifest.started, manifest.config)

    def run_under(self, logger: Any, framework: Framework) -> RunHandle:
        if is_a(logger, "transformers.", "TensorBoardCallback"):
            if logger.tb_writer is None:
                framework.set_up()
            return self.open(logger.tb_writer, framework.config)
        of_accelerate = is_a(logger, "accelerate.", "TensorBoardTracker")
        return self.open(logger.tracker if of_accelerate else logger.experiment, framework.config)

    def logged_name(self, logger: Any, key: str) -> str:
        return f"train/{key}" if is_a(logger, "transformers.", "TensorBoardCallback") else key


def _summary_writer(address: Address) -> Any:
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(address.options["folder"])


class TensorBoardWriter(Writer):
    """Without a `SummaryWriter` it opens one of its own."""

    def __init__(self, address: Address, started: float, config: Config, writer: Any = None) -> None:
        super().__init__(address)
        self._started, self._interval, self._writer = started, config.sample_interval or 1.0, writer

    def write(self, rows: list[SeriesRow]) -> None:
        if self._writer is None:
            self._writer = _summary_writer(self.address)
        for row in rows:
            step = step_or_sample_number(row, self._started, self._interval)
            for series, value in row.values.items():
                self._writer.add_scalar(self.name(series), value, step, walltime=row.time)
        self._writer.flush()

    def announce(self, finding: Finding) -> None:
        if finding.is_minor and finding.until_step is None:
            return
        if self._writer is not None:
            self._writer.add_text(f"health/{finding.kind}", finding.text, finding.step, walltime=finding.time)


class TensorBoardHandle(RunHandle):
    """Passes text to the `SummaryWriter`, and flushes it at the end."""

    def takes(self, value: object) -> bool:
        return isinstance(value, str)

    def pass_through(self, key: str, value: Any, step: int | None) -> None:
        self.wrapped.add_text(key, value, step)

    def release(self, ending: Ending) -> None:
        if self.address.owned:
            self.wrapped.close()
        else:
            self.wrapped.flush()
