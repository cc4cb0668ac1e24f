"""`gather` and `reduce`: the only calls during training that wait for other ranks.

- No rank enters a collective until all have arrived, so a missing rank is named and the group stays usable.
- Each rank's arguments, or what is wrong with them, reach all ranks first. So all raise the same error.
- Nothing is pickled, inputs are left as they were, and results share no memory with them.
"""

from __future__ import annotations

from typing import Any, Literal, TypeVar

_Data = TypeVar("_Data")


def gather(data: _Data, *, ids: Any = None, group: Any = None, timeout: float = 600) -> _Data:
    """Joins every rank's samples along the first dimension, in rank order. Every rank gets the result.

    `data` is a tensor, an array, a list, or a dict of these, and may have another length on each rank. `ids`
    gives each sample's position in the dataset. The result is then in that order, with each id once, which
    removes a sampler's padding. TimeoutError names the ranks that have not called after `timeout` seconds.
    """
    from trackmerge.collectives import gathering

    result: _Data = gathering.gather(data, ids, group, timeout)
    return result


def reduce(
    value: _Data,
    op: Literal["mean", "sum", "min", "max"] = "mean",
    *,
    weight: Any = 1.0,
    group: Any = None,
    timeout: float = 600,
) -> _Data:
    """Combines a number, a tensor, an array or a dict of these over the ranks, element by element.

    Every rank gets the result, of the same kind. `weight` is this rank's share of a mean, such as its number
    of samples; weight 0 adds nothing. TimeoutError names the ranks that have not called after `timeout` seconds.
    """
    from trackmerge.collectives import reducing

    result: _Data = reducing.reduce(value, op, weight, group, timeout)
    return result
