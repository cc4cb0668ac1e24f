"""Which metrics a run has, and which of the tracker's series belong on one chart."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, Protocol, TypeVar

from trackmerge.journal.attempt import Attempt
from trackmerge.journal.overview import Overview
from trackmerge.model import keys
from trackmerge.model.records import PART_SHIFT, RANK_MASK, Chart, Key, Op, Scope, Series, Statistic

SECTIONS = ("Training", "Time", "GPU", "Host")
# A rank has the same colour in the report and in a tracker that lets us choose.
COLOURS = (
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#9467bd", "#17becf", "#d62728", "#8c564b", "#e377c2"),
    *("#bcbd22", "#6b6ecf", "#e7ba52", "#637939", "#7b4173", "#6baed6", "#ad494a", "#7f7f7f"),
)
MAX_LINES = len(COLOURS)
MEMBER = r"(rank|node)_\d+(_gpu_\d+)?"
# Numbered keys have no summaries to stand in for them.
_MAX_NUMBERED_LINES = 64
_SEVERAL = -1
_TRAINING_LOSS = re.compile(r"(train(ing)?[\W_])?loss([\W_](train|step))?", re.IGNORECASE)
_LOSS = re.compile(r"(?<![a-z])loss(es)?(?![a-z])", re.IGNORECASE)
_SUMMARIES = {"mean": Statistic.MEAN, "min": Statistic.MIN, "max": Statistic.MAX}


class Metric(NamedTuple):
    """What one chart shows: a key, or keys that differ only by the number of the rank that logged them."""

    title: str
    section: str
    keys: list[Key]
    parts: tuple[str, ...] = ()  # For numbered keys, the text around the number.


class Inventory:
    """Learns a run's keys from the overviews of its attempts, and works out which series a tracker has for them."""

    def __init__(self) -> None:
        self._loggers: dict[Key, int] = {}  # The one member that has logged a key, or _SEVERAL.
        self._user_names: set[str] = set()
        self._summarised: set[Key] = set()  # The keys that have series across their members.
        self._members: dict[Key, tuple[int, ...]] = {}  # The members that have a series of their own.

    def copy(self) -> Inventory:
        other = Inventory()
        other._loggers, other._user_names = dict(self._loggers), set(self._user_names)
        other._summarised, other._members = set(self._summarised), dict(self._members)
        return other

    def add(self, attempt: Attempt, overview: Overview) -> None:
        config, world_size = attempt.config(), attempt.world_size()
        self._user_names |= overview.names
        for key, members in overview.members.items():
            logger = members[0] if len(members) == 1 else _SEVERAL
            self._loggers[key] = logger if self._loggers.get(key, logger) == logger else _SEVERAL
            if keys.has_summaries(key, world_size):
                self._summarised.add(key)
                count = len(members) if key.scope == Scope.NODE_SAMPLE else world_size
                if count <= config.max_rank_series and keys.is_chosen(key, config.per_rank):
                    self._members[key] = tuple({*self._members.get(key, ()), *members})

    def name(self, key: Key) -> str:
        return key.name if key.scope == Scope.USER else keys.yielding(key.name, self._user_names)

    def metrics(self) -> list[Metric]:
        """In the order of the sections, and within one by name."""
        templates = {key: list(_templates(key, rank)) for key, rank in self._loggers.items()}
        sizes = Counter(itertools.chain.from_iterable(templates.values()))
        families: dict[tuple[str, ...] | Key, list[Key]] = {}
        for key, own in templates.items():
            families.setdefault(max(own, key=sizes.__getitem__) if own else key, []).append(key)
        metrics = [self._metric(template, family) for template, family in families.items()]
        return sorted(metrics, key=_metric_order)

    def charts(self) -> list[Chart]:
        charts = (
            _numbered_chart(metric) if metric.parts else _chart(metric, self._series(metric.keys[0]))
            for metric in self.metrics()
        )
        # A name that is logged with two kinds of `reduce` is two keys, but one set of series.
        return list(dict.fromkeys(chart for chart in charts if chart.lines))

    def single_rank_series(self) -> list[Series]:
        series = (each for key in self._members if not key.sampled for each in self._series(key))
        return [each for each in series if each.statistic == Statistic.MEMBER]

    def _series(self, key: Key) -> list[Series]:
        """Those that a chart may show."""
        lines = [(Statistic.MEMBER, member) for member in self._members.get(key, ())]
        if keys.has_curve(key):
            lines.append((Statistic.MERGED, 0))
        if key in self._summarised:
            lines += [(each, 0) for each in _SUMMARIES.values() if key.sampled or each != Statistic.MEAN]
        return [keys.series_of(key, statistic, member, self._user_names) for statistic, member in lines]

    def _metric(self, template: tuple[str, ...] | Key, family: list[Key]) -> Metric:
        first = family[0]
        if len(family) == 1 or isinstance(template, Key):
            return Metric(self.name(first), _section(first), family)
        family.sort(key=self._loggers.__getitem__)
        return Metric("<rank>".join(template), _section(first), family, template)


def _chart(metric: Metric, series: list[Series]) -> Chart:
    (key,) = metric.keys
    lines = sorted((s for s in series if s.statistic == Statistic.MEMBER), key=_member_order)
    if 0 < len(lines) <= MAX_LINES:
        pattern = f"^({keys.ASIDE})*{_escape(keys.prefix_of(lines[0]))}{MEMBER}$"
        return Chart(metric.title, metric.section, key.sampled, tuple(lines), pattern)
    by_statistic = {each.statistic: each for each in series}
    found = {
        label: by_statistic[statistic] for label, statistic in _SUMMARIES.items() if statistic in by_statistic
    }
    # A sum over many ranks would flatten the other lines.
    if (key.op == Op.MEAN or not found) and Statistic.MERGED in by_statistic:
        found = {"mean": by_statistic[Statistic.MERGED], **found}
    title = f"{metric.title} ({', '.join(found)})" if len(found) > 1 else metric.title
    pattern = f"^({'|'.join(_escape(keys.name_of(each)) for each in found.values())})$"
    return Chart(title, metric.section, key.sampled, tuple(found.values()), pattern)


class _InSection(Protocol):
    """A chart in any form."""

    @property
    def section(self) -> str: ...


_C = TypeVar("_C", bound=_InSection)


def most_telling(charts: list[_C], count: int) -> list[_C]:
    """The first few of each section, so that a thousand training keys do not crowd out the GPU."""
    seen: Counter[str] = Counter()
    turns = []
    for index, chart in enumerate(charts):
        seen[chart.section] += 1
        turns.append((seen[chart.section], index))
    return [charts[index] for index in sorted(index for _, index in sorted(turns)[:count])]


def _templates(key: Key, rank: int) -> Iterator[tuple[str, ...]]:
    """The ways to read the logging rank's number out of a name: at every place it occurs, or at one."""
    if key.scope != Scope.USER or key.op == Op.SAME or key.is_copy or rank == _SEVERAL:
        return
    number = re.compile(rf"(?<![0-9])0*{rank}(?![0-9])")
    places = list(number.finditer(key.name))
    if len(places) > 1:
        yield tuple(number.split(key.name))
    for place in places:
        yield key.name[: place.start()], key.name[place.end() :]


def _numbered_chart(metric: Metric) -> Chart:
    lines = tuple(Series(key.without_op()) for key in metric.keys[:_MAX_NUMBERED_LINES])
    note = f" (first {len(lines)} of {len(metric.keys)})" if len(lines) < len(metric.keys) else ""
    pattern = "^" + r"\d+".join(map(_escape, metric.parts)) + "$"
    return Chart(metric.title + note, metric.section, False, lines, pattern)


def _section(key: Key) -> str:
    if key.sampled:
        return "GPU" if key.subject == "gpu" else "Host"
    return "Time" if key.scope == Scope.DERIVED else "Training"


def _metric_order(metric: Metric) -> tuple[int, int, bool, str]:
    """The training loss comes first, then other losses. Phases precede rates, and `layer_2` precedes `layer_10`."""
    loss = 0 if _TRAINING_LOSS.fullmatch(metric.title) else 1 if _LOSS.search(metric.title) else 2
    name = re.sub(r"\d+", lambda number: number[0].zfill(12), metric.title)
    return SECTIONS.index(metric.section), loss, not metric.keys[0].phase, name


def _member_order(series: Series) -> tuple[int, int]:
    return series.member & RANK_MASK, series.member >> PART_SHIFT


def _escape(text: str) -> str:
    """`re.escape` also escapes spaces and hyphens, which not every engine accepts."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)
