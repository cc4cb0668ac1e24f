"""Notices a tensor that is one object in several ranks, as those made before a spawn are."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from trackmerge.model.notices import Once

_once = Once()


def place_of(value: Any) -> str:
    """Equal on ranks that share the tensor. A DataLoader's batches are in shared memory too, but each its own."""
    if not (isinstance(value, torch.Tensor) and value.device.type == "cpu" and value.is_shared()):
        return ""
    address = value.data_ptr()
    try:
        mappings = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    except OSError:
        return f"{socket.gethostname()} somewhere"
    for span, _, offset, device, inode, *_ in map(str.split, mappings):
        start, end = (int(bound, 16) for bound in span.split("-"))
        if start <= address < end:
            return f"{socket.gethostname()} {device} {inode} {int(offset, 16) + address - start}"
    return ""


def warn_if_shared(name: str, ranks: list[int], places: Sequence[str]) -> None:
    holders: dict[str, int] = {}
    for rank, place in zip(ranks, places, strict=True):
        if place and holders.setdefault(place, rank) != rank:
            _once.warn(
                "in reduce, %s lies in memory that is shared between ranks %d and %d, as a tensor made "
                "before a spawn does. Every rank has been adding to the same tensor, so a sum counts each "
                "sample once for every rank. Create or clone() the tensor inside each process.",
                name,
                holders[place],
                rank,
                topic=name,
            )
