"""What the samplers of an evaluation do to give every rank as many samples."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from trackmerge.integrations.relay import defining_class
from trackmerge.model.notices import Once

_once = Once()


def warn_once(loaders: Any) -> None:
    for sampler in _samplers(loaders):
        try:
            size = len(sampler.dataset)
            repeats = sampler.total_size - size
        except (AttributeError, TypeError):
            continue  # A subclass that has only borrowed the name, so that Lightning leaves it in place.
        if repeats > 0:
            _once.warn(
                "the sampler pads %d evaluation samples with %d repeated, to divide them among %d "
                "ranks. The repeats count twice in epoch metrics. For exact scores, pass the samples' ids to "
                "trackmerge.gather, or shard without padding and set use_distributed_sampler=False.",
                size,
                repeats,
                sampler.num_replicas,
            )
            return


def are_even(loaders: Any) -> bool:
    """Whether every rank is sure to get as many batches."""
    if isinstance(loaders, Mapping | list | tuple):
        return all(map(are_even, loaders.values() if isinstance(loaders, Mapping) else loaders))
    return any(_samplers(loaders))


def _samplers(loaders: Any) -> Iterator[Any]:
    from torch.utils.data import DistributedSampler

    if isinstance(loaders, Mapping | list | tuple):
        for loader in loaders.values() if isinstance(loaders, Mapping) else loaders:
            yield from _samplers(loader)
        return
    for holder in (loaders, getattr(loaders, "batch_sampler", None)):
        # A subclass with a length of its own may give each rank another.
        if defining_class(sampler := getattr(holder, "sampler", None), "__len__") is DistributedSampler:
            yield sampler
