"""A run beside the user's, for our series in the `runs` layout, and for values whose row W&B has closed."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from trackmerge.backends.wandb import private
from trackmerge.backends.wandb.axis_writer import AxisWriter
from trackmerge.backends.wandb.writer import EXIT_CODES, OF_THE_JOB
from trackmerge.model.manifest import Address
from trackmerge.model.notices import Once
from trackmerge.model.records import Outcome, Series, SeriesRow
from trackmerge.model.redaction import brief

# The user's rows wait meanwhile, and W&B would retry a refusal for a minute and a half.
_OPENING_TIMEOUT = 15
# In the folder of a companion that is fully open, with the address of the service that has it.
_OPEN_MARK = "trackmerge-service"
_REFUSAL = re.compile(r"\b(403|409|410)\b|PERMISSION_ERROR|created and deleted")


class Companion(AxisWriter):
    """Its id follows from the user's run's, so every attempt and every `trackmerge sync` resumes the same one.

    While rank 0 lives it uses rank 0's W&B service, and so is lost and rescued together with the user's run.
    """

    def __init__(self, address: Address, started: float, *, resume: bool) -> None:
        super().__init__(address, started, resume=resume)
        self._id = f"{address.run[:58]}-ranks"
        self._has_own_folder, self._opening = True, False
        self._passed_over, self._refused, self._once = 0, False, Once()
        # W&B reads these once, when this process first opens any run.
        for name in (*OF_THE_JOB, *[private.SERVICE] * resume):
            os.environ.pop(name, None)
        if not resume:
            os.environ.setdefault("WANDB_INIT_TIMEOUT", str(_OPENING_TIMEOUT))

    def prepare(self) -> None:
        """It is opened by its first value, so that a job which adds none leaves no empty run."""

    def write(self, rows: list[SeriesRow]) -> None:
        try:
            if not self._refused:
                super().write(rows)
        except Exception as error:
            if self._run is not None or not _REFUSAL.search(str(error)):
                raise
            self._refused = True
            self._once.warn(
                "W&B refuses the companion run (%s). Its values stay in the journal and the report, and "
                "health/dropped_values counts them. Your own run is not affected.",
                brief(error),
            )
        self._passed_over += sum(len(row.values) for row in rows) * self._refused

    def hide(self, series: Series) -> None:
        if self._run is not None:
            super().hide(series)

    def take_refused(self) -> int:
        count, self._passed_over = self._passed_over, 0
        return count

    def abandon(self) -> None:
        """Rank 0's service would go on trying to open it, and rank 0 cannot exit until that service has."""
        if self._opening:
            private.discard(self._id)

    def end(self, outcome: Outcome) -> None:
        run, self._run = self._run, None
        if run is not None:
            for mark in self._open_marks():
                mark.unlink(missing_ok=True)
            with private.keeping_resume_file(self.address.options.get("folder", ".")):
                run.finish(exit_code=EXIT_CODES[outcome])

    def close(self, outcome: Outcome) -> None:
        self.end(outcome)

    def _open(self) -> Any:
        self._opening = True
        try:
            return self._init_or_attach()
        except Exception:
            private.discard(self._id)
            raise
        finally:
            self._opening = False

    def _init_or_attach(self) -> Any:
        # An earlier hub may have left it open. If that hub died while opening it, attaching would hang.
        if not self._resume and self._open_marks():
            return private.attach(self._id, self.address.options["folder"])
        run = self._init(
            self._id,
            name=f"{self.address.name or self.address.run} (ranks)",
            job_type="trackmerge",
            config={"trackmerge_run": self.address.run},
            symlink=False,  # `wandb/latest-run` stays the user's.
        )
        if not self._resume:
            Path(run.dir).with_name(_OPEN_MARK).write_text(os.environ.get(private.SERVICE, ""))
        return run

    def _open_marks(self) -> list[Path]:
        marks = Path(self.address.options.get("folder", ".")).glob(f"*wandb/*run-*-ranks/{_OPEN_MARK}")
        own = [mark for mark in marks if mark.parent.name.endswith(self._id)]
        return [mark for mark in own if mark.read_text() == os.environ.get(private.SERVICE)]
