"""How each GPU was used over a whole run."""

from __future__ import annotations

from collections import defaultdict

import msgspec

from trackmerge.journal.attempt import Status
from trackmerge.journal.totals import CARD_COLUMNS, POWER, Totals
from trackmerge.model import keys
from trackmerge.model.records import RANK_MASK, Key, Scope


class GpuUse(msgspec.Struct):
    """One GPU over the whole run. None marks what was not read."""

    name: str
    utilization_percent: float | None
    peak_memory_gib: float | None
    energy_kwh: float | None


def cards(totals: list[Totals], statuses: list[Status]) -> list[GpuUse]:
    """Ranks that share their cards count as the first of them."""
    sums: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for own, status in zip(totals, statuses, strict=True):
        holders: dict[tuple[str, str], int] = {}
        first = {r.rank: holders.setdefault((r.host, r.gpu), r.rank) for r in status.ranks if r.gpu}
        readings = [
            (label // len(CARD_COLUMNS), CARD_COLUMNS[label % len(CARD_COLUMNS)], amount)
            for label, amount in own.cards.totals().items()
        ]
        readings += [(member, "peak", peak) for member, peak in own.memory.totals().items()]
        for member, name, amount in readings if len(own.cards.spans) or len(own.memory.spans) else ():
            rank = member & RANK_MASK
            card = sums[member - rank + first.get(rank, rank)]
            card[name] = max(card[name], amount) if name == "peak" else card[name] + amount
    return [
        GpuUse(
            keys.member_label(Key(POWER, Scope.RANK_SAMPLE), member),
            card["utilization_sum"] / card["utilization_samples"] if card["utilization_samples"] else None,
            card.get("peak"),
            card["joules"] / 3.6e6 if card["power_samples"] else None,
        )
        for member, card in sorted(sums.items(), key=lambda item: (item[0] & RANK_MASK, item[0]))
    ]
