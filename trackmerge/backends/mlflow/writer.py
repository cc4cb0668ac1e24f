"""MLflow, through a client and a run id. The fluent API would start a new run on another thread."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import re
import threading
import time
from collections import Counter
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec

from trackmerge.backends.mlflow import credentials
from trackmerge.backends.mlflow.faults import fault_of
from trackmerge.backends.mlflow.limits import SMALLEST_BATCH, Limits, Room, is_limit, limits_of, names_allowed
from trackmerge.backends.mlflow.models import LoggedModels
from trackmerge.backends.mlflow.names import Names
from trackmerge.backends.writer import Fault, Writer, step_or_sample_number
from trackmerge.model import keys
from trackmerge.model.findings import Finding
from trackmerge.model.manifest import Address
from trackmerge.model.notices import Once
from trackmerge.model.records import Outcome, Scope, Series, SeriesRow
from trackmerge.model.redaction import brief

WORKSPACE = "MLFLOW_WORKSPACE"
STATUS = {"finished": "FINISHED", "failed": "FAILED", "killed": "KILLED"}
_TOO_MANY = re.compile(r"too many 429|error code 429")
_SPEAKS_OF_NAMES = re.compile(
    r"(metric|distinct|unique)s? (name|key)|(number of|many|most \d+) metrics", re.I
)
_USERS_HEAD_START = 30.0
_REFUSALS_IN_A_ROW = 3
_PROBES = 5
_loading = threading.Lock()


class _NamesRefused(Exception):
    """The server takes values under the names that the run has, and refuses these."""


class _Value(NamedTuple):
    """MLflow's `Metric`, and the series that it belongs to."""

    series: Series
    metric: Any


def _countable(values: list[_Value]) -> int:
    """The count of dropped values does not count its own, or it would rise for ever."""
    return sum(value.series.key != keys.DROPPED_KEY for value in values)


def sample_key(key: str) -> str:
    """Where a sampled stat goes, so that it shows in the System metrics tab."""
    return f"system/{key}"


class MlflowWriter(Writer):
    """A batch that is written twice is stored once, except in the file store.

    A server may limit a run's names or points. So the user's keys go first, new names of ours go in a request
    of their own, and what the server has refused is not offered again.
    """

    def __init__(self, address: Address, interval: float, *, owns_process: bool = False) -> None:
        super().__init__(address)
        self._tags: dict[str, str] = {}
        self._owns_process, self._models = owns_process, LoggedModels()
        self._stored: Any = None  # A metric that the run has, which can be sent again to no effect.
        self.interval = interval
        self._client: Any = None
        self._names: Names | None = None
        self._user_system_keys: set[str] = set()
        self.started = 0.0
        self._limits, self._room = limits_of(address.options["uri"]), Room()
        self._in_run: set[str] = set()
        self._passed_over = self._refusals = 0
        self._tries: Counter[str] = Counter()  # Of names that the run lacks.
        self._in_hub = False
        has_server = address.options["uri"].startswith("http") and self._limits == Limits()
        self._head_start_ends = time.monotonic() + _USERS_HEAD_START * has_server
        self._once = Once()

    @property
    def client(self) -> Any:
        with _loading:
            if self._owns_process and (workspace := self.address.options.get("workspace")):
                os.environ[WORKSPACE] = workspace
            if self._client is None:
                from mlflow import MlflowClient

                self._client = MlflowClient(self.address.options["uri"])
            if self._in_hub:
                credentials.send_headers()
        return self._client

    def prepare(self) -> None:
        if self._names is None:
            run = self.client.get_run(self.address.run)
            self.started = (run.info.start_time or 0) / 1000
            files = urlsplit(self.address.options["uri"]).scheme in ("", "file")
            self._in_run.update(run.data.metrics)
            self._names = Names(files=files, existing=run.data.metrics)

    def name(self, series: Series) -> str:
        self.prepare()
        assert self._names is not None
        key, sampled = self._key(series), series.key.sampled
        if not sampled and key.startswith("system/"):
            self._user_system_keys.add(key.removeprefix("system/"))
        return self._names[sample_key(keys.yielding(key, self._user_system_keys)) if sampled else key]

    def write(self, rows: list[SeriesRow]) -> None:
        self.prepare()
        from mlflow.entities import Metric

        values = []
        for row in rows:
            step = step_or_sample_number(row, self.started, self.interval)
            if row.step is None:
                step = max(step, 1)  # A model takes the values of step 0 by default.
            # MLflow's primary key includes the timestamp, so a retry must reuse it or the point is stored twice.
            stamp = int(row.time * 1000)
            values += [
                _Value(each, Metric(self.name(each), v, stamp, step)) for each, v in row.values.items()
            ]
        try:
            self._write(values)
        except (NotADirectoryError, IsADirectoryError, FileExistsError):
            self._names = None  # The user has logged a name of their own that is in the way.
            raise

    def after_page(self) -> None:
        if self._models.has_unchecked:
            self._log(self._models.owed(self.client.get_run(self.address.run)))
            self._models.settle()

    def take_refused(self) -> int:
        count, self._passed_over = self._passed_over, 0
        return count

    def awaits_users_keys(self) -> bool:
        """Samples begin before the first step. On a server whose limits we do not know, they wait a little."""
        if not self._in_run and time.monotonic() < self._head_start_ends:
            with contextlib.suppress(Exception):  # A framework may be writing the user's keys itself.
                self._in_run.update(self.client.get_run(self.address.run).data.metrics)
            return not self._in_run
        return False

    def authorise(self, credentials_of_rank_zero: dict[str, str]) -> None:
        credentials.adopt(credentials_of_rank_zero)
        self._in_hub = True

    def memory(self) -> bytes:
        room = self._room
        return msgspec.json.encode(room) if room != Room() else b""

    def recall(self, memory: bytes) -> None:
        self._room = msgspec.json.decode(memory, type=Room)

    def _key(self, series: Series) -> str:
        """The series' name, before it is made legal."""
        return super().name(series)

    def _names_allowed(self, series: Series, limit: int) -> int:
        return names_allowed(series, limit)

    def _admits(self, value: _Value, coming: set[str]) -> bool:
        """Whether a value of ours stays within our share of the known limits, beside the names that are `coming`."""
        limits, name = self._limits, value.metric.key
        if limits.our_points is not None and self._room.points >= limits.our_points:
            return False
        if value.series.key.scope != Scope.HEALTH and not self._room.fits_model(value.metric.step, limits):
            return False
        if limits.names is None or name in self._in_run or name in coming:
            return True
        return len(self._in_run) + len(coming) < self._names_allowed(value.series, limits.names)

    def _write(self, values: list[_Value]) -> None:
        room, spent, refused = self._room, (self._room.points, dict(self._room.at_step)), 0
        known: list[_Value] = []
        new: list[_Value] = []
        coming: set[str] = set()
        try:
            for value in values:
                name, ours = value.metric.key, not value.series.is_users
                is_new = name not in self._in_run
                if name in room.refused or (
                    ours and (room.no_more_points or (is_new and room.no_more_names))
                ):
                    refused += value.series.key != keys.DROPPED_KEY
                elif ours and not self._admits(value, coming):
                    self._once.warn(
                        "MLflow services limit what a run or a logged model may hold, so this run gets only some of "
                        "the series that trackmerge adds. Your own curves come first, and the report has everything.",
                        level=logging.INFO,
                    )
                else:
                    room.points += ours and self._limits.points is not None
                    room.count(value.metric.step, self._limits)
                    coming.update([name] * is_new)
                    (new if ours and is_new else known).append(value)
            self._store(known)
            for start in range(0, len(new), SMALLEST_BATCH):
                refused += self._introduce(new[start : start + SMALLEST_BATCH])
        except Exception:
            room.points, room.at_step = spent
            raise
        self._passed_over += refused

    def _store(self, values: list[_Value]) -> None:
        try:
            if values:
                self._log([value.metric for value in values])
        except Exception as error:
            if len(values) == 1 and self.judge(error) is Fault.REFUSED:
                self._learn(values[0], error)
            raise
        self._in_run.update(value.metric.key for value in values)
        self._refusals = 0 if values else self._refusals
        self._models.note_written([value.metric for value in values if value.series.is_users])

    def _learn(self, value: _Value, error: Exception) -> None:
        """One value alone has been refused. That may be its own fault, so only a pattern or a limit says more."""
        name, self._refusals = value.metric.key, self._refusals + 1
        if name not in self._in_run:
            self._tries[name] += 1
            if is_limit(error) or self._tries[name] >= _REFUSALS_IN_A_ROW:
                self._room.refused.add(name)
                self._room.no_more_names |= is_limit(error)
        elif is_limit(error) and self._refusals >= _REFUSALS_IN_A_ROW:
            self._room.no_more_points = True

    def _introduce(self, values: list[_Value]) -> int:
        """Writes values of ours whose names the run lacks. Returns how many were refused."""
        # An earlier part of the same batch may have met the limit.
        room = self._room
        wanted = [v for v in values if v.metric.key in self._in_run or not room.refuses(v.metric.key)]
        refused = _countable(values) - _countable(wanted)
        if not wanted or (error := self._offer(wanted)) is None:
            return refused
        self._once.warn(
            "MLflow refuses names of the series that trackmerge adds (%s). They are not offered again, and "
            "health/dropped_values counts their values. Your own curves come first, and the report has everything.",
            brief(error),
        )
        by_name: dict[str, list[_Value]] = {}
        for value in wanted:
            by_name.setdefault(value.metric.key, []).append(value)
        for name, own in by_name.items():
            # Finding out how many names still fit would use them up.
            self._room.no_more_names |= error is not None and is_limit(error)
            if self._room.no_more_names or len(by_name) == 1 or (error := self._offer(own)):
                self._room.refused.add(name)
                refused += _countable(own)
        return refused

    def _offer(self, values: list[_Value]) -> Exception | None:
        """Returns a refusal that may be about the names. Any other error is the forwarder's to deal with."""
        try:
            self._log([value.metric for value in values])
        except Exception as error:
            about_values = "error code 413" in str(error) or not all(
                math.isfinite(v.metric.value) for v in values
            )
            if about_values or self.judge(error) is not Fault.REFUSED:
                raise
            return error
        self._in_run.update(value.metric.key for value in values)
        return None

    def _log(self, metrics: list[Any]) -> None:
        for start in range(0, len(metrics), self._limits.batch):
            batch = metrics[start : start + self._limits.batch]
            try:
                self._request(batch)
            except Exception as error:
                self._try_again(batch, error)
            self._stored = batch[-1]

    def _try_again(self, metrics: list[Any], error: Exception) -> None:
        """Raises, unless the values go through after all.

        A quota of names may have the same code as a limit on requests. Only the latter stops a known name too.
        """
        is_exhausted = getattr(error, "error_code", "") == "RESOURCE_EXHAUSTED" or _TOO_MANY.search(
            str(error)
        )
        if not is_exhausted or all(metric.key in self._in_run for metric in metrics):
            raise error
        # With no known name to compare, only the message can tell.
        if self._stored is None and not _SPEAKS_OF_NAMES.search(str(error)):
            raise error
        for _ in range(_PROBES if self._stored else 0):
            self._request([self._stored])
            with contextlib.suppress(Exception):
                return self._request(metrics)
        raise _NamesRefused(f"its quota of names is used up: {brief(error)}")

    def _request(self, metrics: list[Any]) -> None:
        try:
            self.client.log_batch(self.address.run, metrics, synchronous=True)
        except Exception as error:
            # Older SQL stores ignore every repeated value but a NaN, which fails its whole batch.
            nans = [metric for metric in metrics if math.isnan(metric.value)]
            if not nans or not re.search("IntegrityError|UniqueViolation", str(error)):
                raise
            if len(metrics) > 1:
                others = [metric for metric in metrics if not math.isnan(metric.value)]
                for batch in filter(None, [others, *([metric] for metric in nans)]):
                    self._request(batch)

    def judge(self, error: Exception) -> Fault:
        if isinstance(error, _NamesRefused):
            return Fault.REFUSED
        return fault_of(error, has_seen_values=self._names is not None) or super().judge(error)

    def announce(self, finding: Finding) -> None:
        suffix = "" if finding.rank is None else f".rank_{finding.rank}"
        # A finding that is kept up to date keeps its tag.
        tag = self._tags.setdefault(
            finding.subject or suffix + finding.kind, f"trackmerge.{finding.kind}{suffix}"
        )
        if finding.is_withdrawn:
            self.client.delete_tag(self.address.run, tag)
        else:  # MLflow shows only the beginning of a tag.
            self.client.set_tag(self.address.run, tag, f"{finding.title}: {finding.text}"[:5000])

    def end(self, outcome: Outcome) -> None:
        # If the user has ended the run already, their status stands.
        if self.client.get_run(self.address.run).info.status == "RUNNING":
            self.client.set_terminated(self.address.run, STATUS[outcome])
