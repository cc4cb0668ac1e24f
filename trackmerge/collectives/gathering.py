"""`trackmerge.gather`."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trackmerge.collectives import trees
from trackmerge.collectives.packing import pack, unpack
from trackmerge.collectives.team import Team


def gather(data: Any, ids: Any, group: Any, timeout: float) -> Any:
    near = trees.accelerator_of(data)
    team = Team("gather", group, timeout, near)
    all_ids, packed, outlines, bare = zip(*team.share(lambda: _describe(data, ids)), strict=True)
    order = _order(team, all_ids)
    # A rank that fills a dict batch by batch, and had no batch, knows none of the keys.
    if (lender := next((at for at, outline in enumerate(outlines) if outline), None)) is not None:
        lent = dict.fromkeys(packed[lender], pack([], "data"))
        packed = tuple(lent if is_bare else each for each, is_bare in zip(packed, bare, strict=True))
        if bare[team.ranks.index(team.rank)]:
            data = unpack(outlines[lender], None)
    own, results = dict(trees.leaves(data)), {}
    for path in trees.common_paths(team, "data", list(packed)):
        device = trees.accelerator_of(own[path])
        joined = _join(team, f"data{path}", [unpack(each[path], device) for each in packed])
        results[path] = joined if order is None else _pick(joined, order)
    return trees.rebuild(data, results)


def _describe(data: Any, ids: Any) -> list[Any]:
    ids = None if ids is None else _read_ids(ids)
    packed = {}
    for path, leaf in trees.leaves(data):
        name = f"data{path}"
        if not isinstance(leaf, torch.Tensor | np.ndarray | list | tuple | range):
            raise TypeError(f"{name} is a {type(leaf).__name__}; give a tensor, an array or a list")
        samples: Any = leaf.reshape(1) if getattr(leaf, "ndim", 1) == 0 else leaf  # type: ignore[union-attr]
        if ids is not None and len(samples) != len(ids):
            raise ValueError(f"{name} has {len(samples)} samples, but ids has {len(ids)}")
        packed[path] = pack(samples, name)
    bare = isinstance(data, Mapping | list | tuple) and not data and not ids
    return [ids, packed, _outline(data, packed), bare]


def _outline(data: Any, packed: dict[str, Any]) -> Any:
    """A dict's keys without its samples, if they can be sent."""
    try:
        outline = trees.rebuild(data, dict.fromkeys(packed))
        return pack(outline, "data") if outline else None
    except TypeError:
        return None


def _read_ids(ids: Any) -> list[int | str]:
    ids = ids.reshape(1) if getattr(ids, "ndim", 1) == 0 else ids  # A squeezed batch of one.
    given = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(given, str | bytes | set | dict) or not hasattr(given, "__iter__"):
        raise TypeError(f"ids is a {type(given).__name__}; give a list, an array or a tensor")
    read = [each.item() if getattr(each, "shape", None) == () else each for each in given]
    if all(isinstance(each, str) for each in read):
        return [str(each) for each in read]
    if all(
        isinstance(each, numbers.Integral) or (isinstance(each, float) and each.is_integer()) for each in read
    ):
        return [int(each) for each in read]
    raise TypeError("ids must be whole numbers or strings, one for each sample")


def _order(team: Team, all_ids: tuple[Any, ...]) -> list[int] | None:
    """Where each id first occurs among the joined samples, by ascending id."""
    team.agree("ids", ["not given" if ids is None else "given" for ids in all_ids])
    if all_ids[0] is None:
        return None
    team.agree("the type of ids", [type(ids[0]).__name__ if ids else None for ids in all_ids])
    first: dict[Any, int] = {}
    for position, each in enumerate(itertools.chain(*all_ids)):
        first.setdefault(each, position)
    return [first[each] for each in sorted(first)]


def _join(team: Team, name: str, parts: list[Any]) -> Any:
    # A rank without samples often cannot know their shape, and passes `[]` or `torch.tensor([])`.
    blank = [not len(part) and getattr(part, "ndim", 1) == 1 for part in parts]
    voices = [None if is_blank else part for part, is_blank in zip(parts, blank, strict=True)]
    for what, describe in (("type", _type), ("shape", _shape), ("dtype", _dtype)):
        team.agree(f"the {what} of {name}", [None if part is None else describe(part) for part in voices])
    filled = [part for part in parts if len(part)]  # The dtype of an empty part must not promote the others.
    parts = filled or [part for part in voices if part is not None] or [parts[team.ranks.index(team.rank)]]
    if isinstance(parts[0], torch.Tensor):
        return torch.cat(parts)
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    return type(parts[0])(itertools.chain(*parts))


def _type(part: Any) -> str:
    return "list" if isinstance(part, tuple) else type(part).__name__


def _shape(part: Any) -> str:
    return f"({', '.join(['n', *map(str, getattr(part, 'shape', ())[1:])])})"


def _dtype(part: Any) -> str | None:
    dtype = getattr(part, "dtype", None)
    if dtype is None or not len(part):
        return None
    # An array of strings is as wide as its longest.
    return dtype.type.__name__ if getattr(dtype, "kind", "") in ("U", "S") else str(dtype)


def _pick(joined: Any, order: list[int]) -> Any:
    if isinstance(joined, list | tuple):
        return type(joined)(joined[position] for position in order)
    return joined[order] if order else joined
