"""Turns values into what MessagePack carries and back, keeping their types. Unlike pickle, it runs no code."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trackmerge.collectives.trees import plain

_ATOMS = (bool, int, float, str, bytes)


def pack(value: Any, name: str) -> Any:
    """An atom stands for itself, and anything else becomes a list that starts with its kind."""
    if value is None or type(value) in _ATOMS:
        return value
    if isinstance(value, torch.Tensor):
        flat = plain(value, name).reshape(-1).clone(memory_format=torch.contiguous_format)
        data = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
        return ["tensor", str(value.dtype).removeprefix("torch."), list(value.shape), data]
    if isinstance(value, np.ndarray | np.generic):
        return _pack_array(value, name)
    if isinstance(value, list | tuple | range):
        return ["tuple" if isinstance(value, tuple) else "list", [pack(item, name) for item in value]]
    if isinstance(value, Mapping):
        return ["dict", [[pack(key, name), pack(item, name)] for key, item in value.items()]]
    raise TypeError(f"{name} holds a {type(value).__name__}, which only pickle could send")


def _pack_array(array: Any, name: str) -> list[Any]:
    if array.dtype.kind == "O":
        return ["objects", list(array.shape), [pack(item, name) for item in array.flat]]
    if array.dtype.kind not in "biufcSUmM" or np.ma.isMaskedArray(array):
        raise TypeError(f"{name} is a masked array or one of {array.dtype}")
    if isinstance(array, np.generic):
        return ["scalar", _pack_array(np.asarray(array), name)]
    return ["array", array.dtype.str, list(array.shape), array.tobytes()]


def unpack(packed: Any, device: torch.device | None) -> Any:
    """Tensors go to `device`."""
    if not isinstance(packed, list):
        return packed
    match packed:
        case ["tensor", dtype, shape, data]:
            kind = getattr(torch, dtype)
            if not data:
                return torch.empty(shape, dtype=kind, device=device or "cpu")
            return torch.frombuffer(bytearray(data), dtype=kind).reshape(shape).to(device or "cpu")
        case ["array", dtype, shape, data]:
            return np.frombuffer(bytearray(data), dtype).reshape(shape)
        case ["scalar", array]:
            return unpack(array, device)[()]
        case ["objects", shape, items]:
            return np.fromiter((unpack(item, device) for item in items), object, len(items)).reshape(shape)
        case ["dict", pairs]:
            return {unpack(key, device): unpack(item, device) for key, item in pairs}
    items = [unpack(item, device) for item in packed[1]]
    return tuple(items) if packed[0] == "tuple" else items
