"""Takes nested dicts apart into leaves, and puts them together again."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from trackmerge.collectives.team import Team


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with a path such as `['scores'][3]`, by which the ranks match them in any order."""
    if not isinstance(tree, Mapping):
        yield path, tree
        return
    for key, branch in tree.items():
        yield from leaves(branch, _extend(path, key))


def rebuild(tree: Any, results: dict[str, Any], path: str = "") -> Any:
    if not isinstance(tree, Mapping):
        return results[path]
    return {key: rebuild(branch, results, _extend(path, key)) for key, branch in tree.items()}


def _extend(path: str, key: Any) -> str:
    """A key from `np.unique` equals the Python value that another rank has, but prints differently."""
    return f"{path}[{(key.item() if isinstance(key, np.generic) else key)!r}]"


def common_paths(team: Team, name: str, described: list[dict[str, Any]]) -> list[str]:
    team.agree("their keys", [", ".join(name + path for path in sorted(each)) or "{}" for each in described])
    return sorted(described[0])


def accelerator_of(tree: Any) -> torch.device | None:
    """The device of the first tensor that is not on the CPU."""
    for _, leaf in leaves(tree):
        for item in leaf[:1] if isinstance(leaf, list | tuple) else [leaf]:
            if isinstance(item, torch.Tensor) and item.device.type not in ("cpu", "meta"):
                return item.device
    return None


def plain(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """The tensor's values on the CPU. They may still share its memory."""
    if hasattr(tensor, "placements"):
        raise TypeError(f"{name} is a DTensor; pass its to_local() or full_tensor()")
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        raise TypeError(f"{name} is a sparse, meta, quantized or nested tensor")
    return tensor.detach().cpu().resolve_conj().resolve_neg()
