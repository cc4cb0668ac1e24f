"""How often `slowdown` and `memory` speak in simulated jobs of a day: healthy ones, and those with a planted fault.

The real rules get the merged points of one node. Steps have noise, drift, slow spells, warm-up, evaluations and saves.
Memory has noise, a cache that fills and levels off, and growth during each evaluation. It is read every ten seconds.
"""

import itertools
import json
import sys

import numpy as np

from tests.diagnosis.hub import points
from trackmerge.diagnosis.memory import Leaks
from trackmerge.diagnosis.rule import Evidence
from trackmerge.diagnosis.slowdown import Slowdown
from trackmerge.merge.roster import Roster
from trackmerge.model import keys
from trackmerge.model.config import Config
from trackmerge.model.frames import Origin
from trackmerge.probes import stat

DAY, RANKS, NODE_GIB, CARD_GIB, READ_EVERY = 86_400, 2, 256.0, 80.0, 10


def step_lengths(chance, *, slowed=False):
    """In seconds, with the step at which a planted slowdown begins."""
    usual = chance.uniform(0.5, 5)
    count = round(DAY / usual)
    at = np.arange(count)
    lengths = usual * chance.lognormal(0, chance.uniform(0.01, 0.15), count)
    lengths *= 1 + chance.uniform(0, 0.03) * np.sin(at / count * chance.uniform(2, 20) + chance.uniform(0, 6))
    lengths *= 1 + 3 * np.exp(-at / chance.uniform(1, 10))
    for begin in chance.integers(count, size=chance.poisson(6)):  # Others use the file system or the network.
        lengths[begin : begin + round(chance.uniform(10, 300) / usual)] *= chance.uniform(1.05, 1.4)
    lengths[chance.random(count) < 0.005] *= chance.uniform(2, 10)
    lengths[:: chance.integers(200, 2_000)] += chance.uniform(10, 300)  # One rank saves or evaluates.
    begin = chance.integers(count // 20, count * 7 // 10)
    if slowed:
        ramp = chance.choice([1, count // 8])
        lengths *= 1 + chance.uniform(0.2, 1) * np.clip((at - begin) / ramp, 0, 1)
    return lengths, begin


def slowdowns(lengths):
    rule, merged = (
        Slowdown(Roster(1, 120, 0), Config()),
        points([keys.phase_key("step")], lengths[:, None, None]),
    )
    merged.table["value"], merged.table["time"] = 1000 * lengths, np.cumsum(lengths)
    return rule.examine(Evidence(0, 0, merged))


def memory(chance, *, leaks=False):
    """GiB by moment and rank, on the host and on the card; which moments are in evaluation; and the leaking rank."""
    at = np.arange(0, DAY, READ_EVERY)[:, None]
    evaluating = at % chance.uniform(1_800, 14_400) < chance.uniform(30, 600)
    filled = np.minimum(at / chance.uniform(60, 7_200), 1)
    cached = filled if chance.random() < 0.5 else 1 - np.exp(-3 * at / chance.uniform(60, 7_200))
    host = chance.uniform(5, 50) + chance.uniform(0, 15) * cached + chance.normal(0, 0.2, (len(at), RANKS))
    host += evaluating * chance.uniform(0, 20)
    card = chance.uniform(20, 74) + chance.uniform(0, 2) * filled + chance.uniform(0, 0.5, (len(at), RANKS))
    culprit = int(chance.integers(RANKS))
    if leaks:
        begin, lasts = chance.uniform(0, DAY / 3), chance.uniform(1_200, DAY / 2)
        grown = np.maximum(at[:, 0] - begin, 0) / lasts
        if chance.random() < 0.5:
            host[:, culprit] += grown * (NODE_GIB - 8 - np.median(host.sum(axis=1)))
        else:
            card[:, culprit] += grown * (CARD_GIB - np.median(card))
    return host, card, evaluating[:, 0], culprit


class Advancing(Roster):
    """The rule looks at the last step once for each sample. So many samples can be shown to it in one batch."""

    def __init__(self, ranks, steps):
        super().__init__(ranks, 120, 0)
        self._steps = itertools.chain(steps, itertools.repeat(steps[-1]))

    last_step = property(lambda self: next(self._steps), lambda self, _: None)


def leaks(host, card, evaluating):
    """The findings from before memory runs out."""
    roster = Advancing(RANKS, np.cumsum(~evaluating).tolist())
    for number, rank in enumerate(roster.ranks):
        rank.origin = Origin(number, 1, "host", card_gib=CARD_GIB)
    used = np.full_like(host, np.nan)
    used[:, 0] = host.sum(axis=1) + 8
    is_full = (used[:, 0] > NODE_GIB) | (card.max(axis=1) > CARD_GIB)
    end = int(is_full.argmax()) if is_full.any() else len(host)
    names = ("process/memory_gib", "gpu/memory_used_gib", "host/memory_used_gib", "host/memory_percent")
    values = np.stack([host, card, used, used / NODE_GIB * 100], axis=1)
    merged = points(list(map(stat, names)), values[:end])
    merged.table["slot"] = 1000 * READ_EVERY * (merged.table["step"] + 1)
    return Leaks(roster, Config()).examine(Evidence(0, 0, merged))


def measure(healthy, planted):
    false = slowed = leaked = 0
    for seed in range(healthy):
        chance = np.random.default_rng([0, seed])
        false += bool(slowdowns(step_lengths(chance)[0])) + bool(leaks(*memory(chance)[:3]))
    for seed in range(planted):
        chance = np.random.default_rng([1, seed])
        lengths, begin = step_lengths(chance, slowed=True)
        slowed += any(each.step >= begin for each in slowdowns(lengths))
        *readings, culprit = memory(chance, leaks=True)
        leaked += [each.ranks for each in leaks(*readings)[:1]] == [(culprit,)]
    return {
        "healthy": healthy,
        "their_findings": false,
        "planted": planted,
        "slowdowns": slowed,
        "leaks": leaked,
    }


def main(healthy=1_000, planted=200):
    print(json.dumps(measure(healthy, planted)))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
