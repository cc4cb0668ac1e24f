"""The data that passes between the stages.

A rank folds its calls into *cells*. The hub merges the cells of all ranks into *points*, and appends those to
the journal in *records*. Each sink reads the records, and gets them as *rows* of *series*. Structs here are stored or
sent by field name, so a new field needs a default.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from trackmerge.model import columns
from trackmerge.model.code import Code
from trackmerge.model.columns import Table as Table
from trackmerge.model.findings import Finding
from trackmerge.model.run_calls import Horizon, RunCall

MAX_KEY_LENGTH = 1_000
MAX_USER_KEYS_PER_RANK = 20_000
MAX_KEYS_PER_RANK = MAX_USER_KEYS_PER_RANK + 1_000  # With ours.
MAX_KEYS_PER_JOB = 200_000

Outcome = Literal["finished", "failed", "killed"]


class Row(msgspec.Struct, array_like=True):
    """Values that share a step and a moment.

    `step` is None for sampled GPU, process and host stats. `time` is in Unix seconds.
    """

    step: int | None
    time: float
    values: dict[str, float]


class Op(enum.IntEnum):
    """How the values of one key at one step combine."""

    MEAN = 0
    SUM = 1
    MIN = 2
    MAX = 3
    SAME = 4  # Already reduced across ranks, so it has no per-rank series.
    SHARE = 5  # A mean with per-rank series only, because a framework writes the merged curve itself.


WEIGHTED = (Op.MEAN, Op.SHARE)


class Scope(enum.IntEnum):
    """Who named a key, and what it describes."""

    USER = 0
    DERIVED = 1  # Phases and rates: ours, on the user's step axis.
    RANK_SAMPLE = 2
    NODE_SAMPLE = 3
    HEALTH = 4  # Made by the hub: findings and the count of dropped values.


ALONE = "rank 0"  # No other rank logs the key, so its points wait for none.


class Key(NamedTuple):
    """A named quantity. For a sample, `Op.SUM` means that adding over ranks makes sense."""

    name: str
    scope: Scope = Scope.USER
    op: Op = Op.MEAN
    # For a time its phase; for a sample "gpu", "process" or "host"; for a user's key, ALONE.
    subject: str = ""

    @property
    def sampled(self) -> bool:
        return self.scope in _SAMPLED

    @property
    def phase(self) -> str:
        """The phase that this key times, if it times one."""
        return self.subject if self.scope == Scope.DERIVED else ""

    @property
    def is_copy(self) -> bool:
        """Whether a framework has reduced and reported the values itself, so that only the journal lacks them."""
        return self.op == Op.SHARE and self.subject == ALONE

    def without_op(self) -> Key:
        """A name that is logged with two kinds of `reduce` is two keys, which share their series."""
        return Key(self.name, self.scope, subject="" if self.scope == Scope.USER else self.subject)


_SAMPLED = (Scope.RANK_SAMPLE, Scope.NODE_SAMPLE)


class Statistic(enum.IntEnum):
    """Which number of a point a series follows."""

    MERGED = 0
    MEMBER = 1  # One rank's, node's or GPU's own value.
    MIN = 2
    MAX = 3
    MIN_RANK = 4
    MAX_RANK = 5
    COUNT = 6
    MEAN = 7
    SUM = 8
    NONFINITE = 9


class Series(msgspec.Struct, frozen=True, cache_hash=True, array_like=True):
    """One line in a tracker. It has no name until a backend gives it one, usually with `keys.name_of`.

    Where the user has taken a name that would be ours, ours gets the prefix `trackmerge/`. `key_aside` counts
    such prefixes before the key's name, and `aside` those before the whole name.
    """

    key: Key
    statistic: Statistic = Statistic.MERGED
    member: int = 0
    key_aside: int = 0
    aside: int = 0

    @property
    def is_users(self) -> bool:
        """Whether it is a merged curve of the user's own. Every other series is one that we add."""
        return self.statistic == Statistic.MERGED and self.key.scope == Scope.USER


class Turn(msgspec.Struct, omit_defaults=True):
    """Where values go in a run that counts its own steps. Several turns in a row may fill one row of that run."""

    number: int  # Of that row.
    explicit: bool = False  # The user gave the step. Otherwise it is whichever row the run is filling.
    commit: bool = False  # It ends the row.
    bindings: dict[str, str] = {}  # The axis of each key whose steps are not the numbers of its rows.
    aside: list[str] = []  # Keys of the payload that the row has already, and that move under `trackmerge/`.
    to_summary: bool = False  # The values go to the run's summary, and to no row.


class Seat(NamedTuple):
    """Where the card of a rank is: its node, and the driver's number for it there."""

    node: int
    card: int


class SeriesRow(msgspec.Struct, array_like=True):
    """A `Row` whose values have no names yet. Only a sink with an `Order` gets a `turn` or a `call`."""

    step: int | None
    time: float
    values: dict[Series, float]
    axes: dict[str, float] = {}  # Where it lies on further x axes.
    turn: Turn | None = None
    call: RunCall | None = None  # One of the user's own, whose payload is written before the values.
    seats: dict[int, Seat] | None = None  # By member. Samples that have them are the run's system metrics.

    @property
    def size(self) -> int:
        """Its number of values. A row that has only a call or a commit counts as one."""
        return len(self.values) or 1


# All that one rank has logged for one point so far; a later copy replaces an earlier one.
#   key    index into the frame's keys
#   part   0, or 1 + the device index when the rank drives several GPUs
#   slot   step // every_n_steps; for a sample, the Unix millisecond that it stands for
#   visit  how many times the rank had been at this slot before
#   value  the rank's own mean, sum, minimum or maximum
CELL = np.dtype(
    [
        ("key", "<u2"),
        ("part", "u1"),
        ("visit", "<u4"),
        ("slot", "<i8"),
        ("step", "<i8"),
        ("value", "<f8"),
        ("weight", "<f8"),
        ("time", "<f8"),
    ]
)

# Phases are merged by iteration, and a rank that logs nothing does not know the user's step for it. It sends
# the iteration plus this as its step, so that any other rank's real step is the higher and wins.
UNLABELLED = -(2**62)

# One member's contribution to a point. A member is a rank (a node, for host stats) plus `part << PART_SHIFT`.
SHARE = np.dtype([("member", "<u4"), ("value", "<f8"), ("weight", "<f8")])
PART_SHIFT = 24
RANK_MASK = (1 << PART_SHIFT) - 1

# A merged point. `revision` rises each time that a late value corrects it.
POINT = np.dtype(
    [
        ("key", "<u4"),
        ("visit", "<u4"),
        ("revision", "<u4"),
        ("count", "<u4"),
        ("nonfinite", "<u4"),
        ("min_member", "<u4"),
        ("max_member", "<u4"),
        ("slot", "<i8"),
        ("step", "<i8"),
        ("time", "<f8"),
        ("value", "<f8"),
        ("min", "<f8"),
        ("max", "<f8"),
    ]
)


class Change(enum.IntEnum):
    """How a share differs from the same member's share in the point's previous revision."""

    ADDED = 0  # The member had none. Every share of a first revision is of this kind.
    NEW_VALUE = 1
    SAME_VALUE = 2


@dataclass(frozen=True)
class Points:
    """Merged points with every member's share.

    `table` has dtype POINT, and its `key` column indexes `keys`. `shares` has dtype SHARE: `count` entries
    for each point in turn, ordered by member. It is empty where the journal has kept only the merged values.
    `changes` has a `Change` for each share, as uint8.
    """

    keys: list[Key]
    table: Table
    shares: Table
    changes: Table

    @classmethod
    def empty(cls) -> Points:
        return cls([], np.empty(0, POINT), np.empty(0, SHARE), np.empty(0, np.uint8))

    @classmethod
    def joined(cls, batches: Sequence[Points]) -> Points:
        """Either all of the batches have shares, or none has."""
        if len(batches) == 1:
            return batches[0]
        numbers: dict[Key, int] = {}
        table = columns.concatenate([batch.table for batch in batches])
        table["key"] = np.concatenate(
            [
                np.array([numbers.setdefault(key, len(numbers)) for key in batch.keys]).take(
                    batch.table["key"]
                )
                for batch in batches
            ]
        )
        shares = columns.concatenate([batch.shares for batch in batches])
        return cls(list(numbers), table, shares, np.concatenate([batch.changes for batch in batches]))

    @property
    def counts(self) -> Table:
        """How many entries of `shares` each point owns."""
        return self.table["count"].astype(np.int64) * bool(len(self.shares))

    @property
    def curve_points(self) -> int:
        """How many of the points belong to a merged curve. A sample has none."""
        return int(np.count_nonzero(self.where_key(lambda key: not key.sampled)))

    def bounds(self) -> list[int]:
        """Point `i` owns `shares[bounds[i]:bounds[i + 1]]`."""
        return [0, *np.cumsum(self.counts).tolist()]

    def where_key(self, test: Callable[[Key], bool]) -> Table:
        """Marks the points whose key passes the test."""
        return np.fromiter(map(test, self.keys), bool, len(self.keys)).take(self.table["key"])

    def take(self, indices: Table) -> Points:
        """These points, with only their own keys."""
        table, counts = self.table.take(indices), self.counts
        numbers, table["key"] = np.unique(table["key"], return_inverse=True)
        owned = columns.ranges(columns.starts_of(counts)[indices], counts[indices])
        keys = [self.keys[number] for number in numbers.tolist()]
        return Points(keys, table, self.shares.take(owned), self.changes.take(owned))


def find_extremes(table: Table, shares: Table) -> None:
    """Fills in each point's extremes, their members and its number of non-finite values, from its shares."""
    counts = table["count"].astype(np.int64)
    starts, values = columns.starts_of(counts), np.ascontiguousarray(shares["value"])
    table["nonfinite"] = np.add.reduceat(~np.isfinite(values), starts, dtype=np.int64)
    for name, extreme in (("min", np.minimum), ("max", np.maximum)):
        with np.errstate(invalid="ignore"):
            table[name] = found = extreme.reduceat(values, starts)
        holders = np.flatnonzero((values == np.repeat(found, counts)) | np.isnan(values))
        table[f"{name}_member"] = shares["member"][holders[np.searchsorted(holders, starts)]]


@dataclass
class Record:
    """What the hub has learnt in one turn. The journal is a sequence of these."""

    time: float = 0.0  # In Unix seconds.
    step: int | None = None  # The highest that any rank has reached.
    points: Points = field(default_factory=Points.empty)
    findings: list[Finding] = field(default_factory=list)  # One with no text only names a further rank.
    # New keys of the user's that a series of ours could be named.
    names: list[str] = field(default_factory=list)
    dropped: int = 0  # How many values the attempt has lost so far.
    ranks_ended: bool = False  # Whether some rank has closed or been lost.
    calls: list[RunCall] = field(default_factory=list)  # A new hub may repeat some.
    horizon: Horizon | None = None
    seats: dict[int, Seat] = field(default_factory=dict)  # Of each member. Only some records repeat them.
    code: list[Code] = field(default_factory=list)  # Means over the ranks, since the attempt began.

    # The journal fills in the rest.
    end: int = 0  # The position from which to read the next record.
    size: int = 0  # In bytes.
    points_before: int = 0  # The `curve_points` of all earlier records, so that a reader can count a gap.
    # Formats 1 and 2 stored what was sent: the rows for every sink, and for one with a `Volume`.
    sent: tuple[list[SeriesRow], list[SeriesRow]] | None = None


class Chart(NamedTuple):
    """The series that share one chart in a tracker. `pattern` matches their names, and their like in other runs."""

    title: str
    section: str
    sampled: bool
    lines: tuple[Series, ...]
    pattern: str
    span: tuple[float, float] | None = None  # The lowest and highest value, once the job is over.
