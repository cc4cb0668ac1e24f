"""What a job should have produced, worked out from its calls alone, and how a journal and a sink compare."""

import collections
import math
from typing import NamedTuple

from trackmerge.model.records import Scope, Statistic


class Call(NamedTuple):
    value: float
    weight: float
    number: int  # Among the calls of its rank.


def reduced(reduce, pairs):
    """The value and the weight of (value, weight) pairs."""
    values, weight = [pair[0] for pair in pairs], sum(pair[1] for pair in pairs)
    if reduce == "mean":
        return sum(pair[0] * pair[1] for pair in pairs) / weight, weight
    return {"sum": sum, "min": min, "max": max}[reduce](values), 1.0


def close(first, second):
    return math.isclose(first, second, rel_tol=1e-9)


class Ledger:
    """Every call of `log`. A key's name begins with its kind of `reduce`."""

    def __init__(self):
        self.calls = collections.defaultdict(list)  # By key, step, visit and rank.

    def judge_journal(self, records, promised):
        """The first `promised[rank]` calls must be there. Later ones, of a rank that was killed, may be."""
        counts, points = collections.Counter(), collections.defaultdict(list)
        for place, revision, value, shares in _points(records):
            counts["doubled"] += revision != len(points[place]) or any(shares == s for _, s in points[place])
            points[place].append((value, shares))
        found = {}
        for place, revisions in points.items():
            value, shares = revisions[-1]
            found.update({(*place, rank): share for rank, share in shares.items()})
            counts["wrong"] += not close(value, reduced(_reduce(place), shares.values())[0])
        for cell, calls in self.calls.items():
            least, share = sum(call.number < promised[cell[3]] for call in calls), found.pop(cell, None)
            counts["logged"] += 1
            if share is None:
                counts["absent" if least else "died with their rank"] += 1
            else:
                allowed = [reduced(_reduce(cell), calls[:n]) for n in range(max(least, 1), len(calls) + 1)]
                counts["wrong"] += not any(all(map(close, share, each)) for each in allowed)
        counts["wrong"] += len(found)
        return counts

    def judge_sink(self, rows, records):
        """The sink has each revision of each of the journal's points once, and in their order."""
        counts, got, wanted = collections.Counter(), _curves(rows), collections.defaultdict(list)
        for (key, step, _), _, value, _ in _points(records):
            wanted[key, step].append(value)
        for place in got.keys() | wanted.keys():
            have, want = collections.Counter(got[place]), collections.Counter(wanted[place])
            counts["lost"] += (want - have).total()
            counts["doubled"] += (have - want).total()
            revisited = "epochs" in place[0]  # Its points at one step are told apart by time.
            counts["wrong"] += have == want and not revisited and got[place][-1:] != wanted[place][-1:]
        return counts

    def judge_sink_alone(self, rows):
        """For a job whose journal lacks its end, and whose ranks all closed and dropped nothing."""
        shares, got = collections.defaultdict(list), _curves(rows)
        for (key, step, visit, _), calls in self.calls.items():
            shares[key, step, visit].append(reduced(_reduce([key]), calls))
        return collections.Counter(
            lost=sum(
                not any(close(value, reduced(_reduce(place), pairs)[0]) for value in got[place[:2]])
                for place, pairs in shares.items()
            )
        )


def judge_export(lines, records):
    """Each rank's share of each point is in the export once, by itself or in a window."""
    wanted = collections.Counter(
        (key, rank)
        for key, _, _, rank in {(*place, rank) for place, _, _, shares in _points(records) for rank in shares}
    )
    found, counts = collections.Counter(), collections.Counter()
    for line in lines:
        if not line["key"].startswith("rate/"):
            found[line["key"], int(line["rank"])] += int(line.get("folded") or 1)
            counts["folded"] += int(line.get("folded") or 0)
    return counts + collections.Counter(lost=(wanted - found).total(), doubled=(found - wanted).total())


def _reduce(place):
    return place[0].partition("/")[0]


def _points(records):
    for record in records:
        points, bounds = record.points, record.points.bounds()
        for index, row in enumerate(points.table[["key", "step", "visit", "revision", "value"]].tolist()):
            key, step, visit, revision, value = row
            if points.keys[key].scope == Scope.USER:
                shares = points.shares[bounds[index] : bounds[index + 1]].tolist()
                yield (points.keys[key].name, step, visit), revision, value, {s[0]: s[1:] for s in shares}


def _curves(rows):
    curves = collections.defaultdict(list)
    for row in rows:
        for series, value in row.values.items():
            if series.key.scope == Scope.USER and series.statistic == Statistic.MERGED:
                curves[series.key.name, row.step].append(value)
    return curves
