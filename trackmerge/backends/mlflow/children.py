"""Child runs: one for each rank, and one for all ranks. MLflow gives a colour to a run, and never to a key."""

from __future__ import annotations

import threading
from typing import Any

import msgspec

from trackmerge.backends.beside import RowSplitter
from trackmerge.backends.mlflow.limits import names_allowed_in_child
from trackmerge.backends.mlflow.writer import STATUS, MlflowWriter
from trackmerge.backends.writer import Fault, Writer
from trackmerge.model import keys
from trackmerge.model.findings import Finding
from trackmerge.model.manifest import Address
from trackmerge.model.notices import Once
from trackmerge.model.records import PART_SHIFT, RANK_MASK, Outcome, Scope, Series, SeriesRow, Statistic
from trackmerge.model.redaction import brief
from trackmerge.report.inventory import COLOURS, MAX_LINES

_PARENT, RANK_TAG, _COLOUR = "mlflow.parentRunId", "trackmerge.rank", "mlflow.runColor"
_ALL, _COLOUR_OF_ALL = "all", "#8a8f98"  # It shows on a light page and on a dark one.
ORDER_TAG = "trackmerge.order"  # Sorted as text, it puts the ranks in order.


class Children(Writer):
    """A child is made when it first has a value. Later writers find it by its tags.

    They go through the client, so none becomes the active run of any process.
    """

    def __init__(self, parent: MlflowWriter, world_size: int, *, live: bool) -> None:
        super().__init__(parent.address)
        self.parent, self._by_rank, self._live = parent, world_size <= MAX_LINES, live
        self._writers: dict[str, _ChildWriter] = {}
        self._found: dict[str, Any] | None = None
        self._splitter = RowSplitter(self._child_of, self._write)
        self._latest = parent  # The writer that an error comes from.
        self._passed_over = 0
        self._lock, self._once = threading.Lock(), Once()

    def holder(self, series: Series) -> Writer:
        return self._open(self._child_of(series))

    def name(self, series: Series) -> str:
        return self.holder(series).name(series)

    def write(self, rows: list[SeriesRow]) -> None:
        self._splitter.write(rows)

    def take_refused(self) -> int:
        count, self._passed_over = self._passed_over, 0
        return count + sum(writer.take_refused() for writer in list(self._writers.values()))

    def announce(self, finding: Finding) -> None:
        self.parent.announce(finding)

    def judge(self, error: Exception) -> Fault:
        return self._latest.judge(error)

    def end(self, outcome: Outcome) -> None:
        """They take their parent's status, if it has ended."""
        client = self.parent.client
        status = client.get_run(self.address.run).info.status
        for info in self._search().values():
            if info.status == "RUNNING":
                client.set_terminated(info.run_id, STATUS[outcome] if status == "RUNNING" else status)

    def _child_of(self, series: Series) -> str:
        of_a_rank = series.statistic == Statistic.MEMBER and series.key.scope != Scope.NODE_SAMPLE
        rank = series.member & RANK_MASK  # An earlier attempt may have had more ranks.
        return str(rank) if self._by_rank and of_a_rank and rank < MAX_LINES else _ALL

    def _write(self, child: str, rows: list[SeriesRow]) -> None:
        self._latest = self.parent
        try:
            self._latest = self._open(child)
            self._latest.write(rows)
        except Exception as error:
            if not self._is_childs_own(error):
                raise
            self._passed_over += sum(len(row.values) for row in rows)
            self._once.warn(
                "MLflow refuses a child run (%s). Its values stay in the journal and the report, and "
                "health/dropped_values counts them. Your own run is not affected.",
                brief(error),
            )

    def _is_childs_own(self, error: Exception) -> bool:
        """A child that was deleted, or may not be made, must not hold up the user's curves."""
        if self.judge(error) is not Fault.LASTING or getattr(error, "error_code", "") == "UNAUTHENTICATED":
            return False
        return bool(self.parent.client.get_run(self.address.run).info.lifecycle_stage == "active")

    def _open(self, child: str) -> _ChildWriter:
        with self._lock:
            if child not in self._writers:
                self.parent.prepare()
                address = Address(self.address.kind, self.address.label, self._run_id(child))
                address.options, address.aliases = self.address.options, self.address.aliases
                self._writers[child] = _ChildWriter(address, self.parent, plain=child != _ALL)
            return self._writers[child]

    def _run_id(self, child: str) -> str:
        client = self.parent.client
        parent = client.get_run(self.address.run).info
        # A request that fails may still have made the run, so the next try searches again.
        found, self._found = self._search() if self._found is None else self._found, None
        if child not in found:
            found[child] = self._create(child, parent)
        # A child resumes with its parent, and one that is made after its parent has ended must not look alive.
        if parent.status == "RUNNING" and self._live and found[child].status != "RUNNING":
            client.update_run(found[child].run_id, status="RUNNING")
        elif parent.status != "RUNNING" and found[child].status == "RUNNING":
            client.set_terminated(found[child].run_id, parent.status, parent.end_time)
        self._found = found
        return str(found[child].run_id)

    def _create(self, child: str, parent: Any) -> Any:
        place = MAX_LINES if child == _ALL else int(child)
        tags = {_PARENT: parent.run_id, RANK_TAG: child, _COLOUR: (*COLOURS, _COLOUR_OF_ALL)[place]}
        tags[ORDER_TAG] = f"{place:02}"
        # Lists show the newest run first. So the ranks come in order, and the user's run stays the latest.
        started = max((parent.start_time or 0) - 1 - place, 1)
        name = (
            f"{'all ranks' if child == _ALL else f'rank {child}'} of {parent.run_name or parent.run_id[:8]}"
        )
        return self.parent.client.create_run(parent.experiment_id, started, tags, name[:250]).info

    def _search(self) -> dict[str, Any]:
        """The `RunInfo` of each child. The user's own nested runs lack our tag."""
        client = self.parent.client
        experiment = client.get_run(self.address.run).info.experiment_id
        runs = client.search_runs([experiment], f"tags.`{_PARENT}` = '{self.address.run}'", max_results=1000)
        return {run.data.tags[RANK_TAG]: run.info for run in runs if RANK_TAG in run.data.tags}


def is_of_one_rank(writer: Writer) -> bool:
    return isinstance(writer, _ChildWriter) and writer.plain


class _ChildWriter(MlflowWriter):
    """With `plain`, the run is one rank's, so its names need not say which."""

    def __init__(self, address: Address, parent: MlflowWriter, *, plain: bool) -> None:
        super().__init__(address, parent.interval)
        self._parent, self.plain = parent, plain

    @property
    def client(self) -> Any:
        return self._parent.client

    def prepare(self) -> None:
        super().prepare()
        self.started = self._parent.started

    def _key(self, series: Series) -> str:
        if not self.plain:
            return super()._key(series)
        name = self.address.aliases.get(series.key.name, series.key.name)
        merged = msgspec.structs.replace(
            series, key=series.key._replace(name=name), statistic=Statistic.MERGED
        )
        part = series.member >> PART_SHIFT
        return keys.name_of(merged) + (f"/gpu_{part - 1}" if part else "")

    def _names_allowed(self, series: Series, limit: int) -> int:
        return names_allowed_in_child(series, limit, of_a_rank=self.plain)
