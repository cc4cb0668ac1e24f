"""`trackmerge.reduce`. Whole numbers are combined in int64, and all others in float64."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np
import torch

from trackmerge.collectives import shared_memory, trees
from trackmerge.collectives.team import Team
from trackmerge.rank.values import unboxed

_OPS = ("mean", "sum", "min", "max")
_INT64_END = 2**63


def reduce(value: Any, op: str, weight: Any, group: Any, timeout: float) -> Any:
    team = Team("reduce", group, timeout, trees.accelerator_of(value))
    own, copies = dict(trees.leaves(value)), {}

    def describe() -> list[Any]:
        if not isinstance(op, str) or op not in _OPS:
            raise ValueError(f"op must be 'mean', 'sum', 'min' or 'max', not {op!r}")
        copies.update({path: _copy(leaf, f"value{path}") for path, leaf in own.items()})
        return [op, _read_weight(weight), {path: _describe(own[path], copies[path], op) for path in own}]

    ops, weights, described = zip(*team.share(describe), strict=True)
    team.agree("op", list(ops))
    for path in (paths := trees.common_paths(team, "value", list(described))):
        shapes, whole, places, largest = zip(*(each[path] for each in described), strict=True)
        team.agree(f"the shape of value{path}", [tuple(shape) for shape in shapes])
        shared_memory.warn_if_shared(f"value{path}", team.ranks, places)
        if op == "mean" or not all(whole):
            copies[path] = copies[path].double()
        elif op == "sum" and math.fsum(largest) >= _INT64_END:
            _check_sum(team, copies[path], f"value{path}")
    shares = (weights[team.ranks.index(team.rank)], math.fsum(weights))
    combined = _combine(team, {path: copies[path] for path in paths}, op, shares)
    return trees.rebuild(value, {path: _like(own[path], combined[path], op) for path in paths})


def _copy(leaf: Any, name: str) -> torch.Tensor:
    if isinstance(leaf, torch.Tensor) and not leaf.is_complex():
        dtype = torch.float64 if leaf.is_floating_point() else torch.int64
        return trees.plain(leaf, name).to(dtype, copy=True)
    if np.ma.isMaskedArray(leaf):
        raise TypeError(f"{name} is a masked array; pass its filled()")
    if isinstance(leaf, numbers.Real | np.bool_ | np.ndarray | list | tuple):
        array = np.asarray(leaf)
        is_huge = array.dtype.kind == "u" and array.size and array.max() >= _INT64_END
        if is_huge or (isinstance(leaf, int) and array.dtype.kind == "O"):
            raise ValueError(f"{name} does not fit in int64; give it as a float")
        if array.dtype.kind in "biuf":
            return torch.from_numpy(array.astype(np.float64 if array.dtype.kind == "f" else np.int64))
    raise TypeError(f"{name} is {leaf!r:.60}; give a real number, a tensor, an array or a dict of these")


def _describe(leaf: Any, copy: torch.Tensor, op: str) -> list[Any]:
    whole = not copy.is_floating_point()
    largest = copy.double().abs().max().item() if op == "sum" and whole and copy.numel() else 0.0
    return [list(copy.shape), whole, shared_memory.place_of(leaf), largest]


def _check_sum(team: Team, copy: torch.Tensor, name: str) -> None:
    """A sum in int64 would wrap around without a word. All ranks get the same trial sum, so all raise."""
    if (team.combine(copy.double().reshape(-1), "sum").abs() >= float(_INT64_END)).any():
        raise ValueError(
            f"trackmerge: in reduce, the sum of {name} does not fit in int64; give it as a float."
        )


def _read_weight(weight: Any) -> float:
    number = unboxed(weight)
    if not isinstance(number, numbers.Real):
        raise TypeError(f"weight must be one number, not {weight!r:.60}")
    if not 0 <= float(number) < math.inf:
        raise ValueError(f"weight must be finite and not negative, not {number!r}")
    return float(number)


def _combine(
    team: Team, copies: dict[str, torch.Tensor], op: str, shares: tuple[float, float]
) -> dict[str, torch.Tensor]:
    """All leaves of one dtype travel together."""
    results: dict[str, torch.Tensor] = {}
    for dtype in (torch.int64, torch.float64):
        if batch := {path: copy for path, copy in copies.items() if copy.dtype == dtype}:
            flat = _combine_flat(team, torch.cat([copy.reshape(-1) for copy in batch.values()]), op, *shares)
            parts = flat.split([copy.numel() for copy in batch.values()])
            results |= {
                path: part.reshape(batch[path].shape) for path, part in zip(batch, parts, strict=True)
            }
    return results


def _combine_flat(team: Team, flat: torch.Tensor, op: str, weight: float, total: float) -> torch.Tensor:
    if op == "mean":
        # A rank without samples has weight 0, and often a NaN from dividing by it.
        return team.combine(flat * weight if weight else torch.zeros_like(flat), "sum") / total
    if op == "sum" or not flat.is_floating_point():
        return team.combine(flat, op)
    # Whether a backend's minimum keeps a NaN depends on the order of the ranks.
    hidden = team.combine(flat.isnan().double(), "sum") > 0
    return team.combine(flat, op).masked_fill(hidden, math.nan)


def _like(leaf: Any, result: torch.Tensor, op: str) -> Any:
    """The leaf's own dtype where that holds the answer. A sum of int8 or a mean of counts needs another."""
    is_float = result.is_floating_point()
    if isinstance(leaf, torch.Tensor):
        keeps = leaf.is_floating_point() or (not is_float and op != "sum")
        other = torch.get_default_dtype() if is_float else torch.int64
        return result.to(leaf.device, leaf.dtype if keeps else other, copy=True)
    if isinstance(leaf, np.ndarray | np.generic):
        keeps = leaf.dtype.kind == "f" or (not is_float and op != "sum")
        array = result.numpy().astype(leaf.dtype if keeps else result.numpy().dtype)
        return array if isinstance(leaf, np.ndarray) else array[()]
    if isinstance(leaf, bool) and not is_float and op != "sum":
        return bool(result)
    return tuple(result.tolist()) if isinstance(leaf, tuple) else result.tolist()
