"""Reads the values of one `log` call, whatever their type, without keeping a reference to any."""

from __future__ import annotations

import math
import numbers
import operator
import sys
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from trackmerge.model.records import MAX_KEY_LENGTH, WEIGHTED, Op
from trackmerge.rank.staging import PendingScalar


class Unreadable(Exception):
    """A value that is no number. The message completes "it is ..."."""


class _TooLarge(Unreadable):
    """A number beyond the range of a float."""


class Observed(NamedTuple):
    """Several observations, reduced. `weight` is multiplied by the call's own scalar weight."""

    value: float | PendingScalar
    weight: float | PendingScalar


def check_key(key: object) -> None:
    if not isinstance(key, str):
        raise TypeError(f"trackmerge: a key must be a string, not {key!r}")
    if len(key) > MAX_KEY_LENGTH:
        raise ValueError(f"trackmerge: a key may have {MAX_KEY_LENGTH:,} characters: {key[:60]!r}...")
    try:
        key.encode()
    except UnicodeEncodeError:
        raise ValueError(f"trackmerge: the key {key!r} is not valid Unicode") from None


def flatten(metrics: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(metrics, Mapping):
        raise TypeError(f"trackmerge: log takes a dict of values, not {type(metrics).__name__}")
    for key, value in metrics.items():
        # Inside a nested dict, keys are often class numbers.
        name = f"{prefix}{key}" if prefix and isinstance(key, str | numbers.Integral) else key
        check_key(name)
        if isinstance(value, Mapping):
            yield from flatten(value, f"{name}/")
        elif value is not None:
            yield str.__str__(name), value


def unboxed(value: Any) -> Any:
    """The number in a tensor or array of one. Anything else stays as it is."""
    return value.item() if getattr(value, "shape", None) in ((), (1,)) else value


def read_step(step: Any) -> int:
    number = unboxed(step)
    if isinstance(number, float) and number.is_integer():
        number = int(number)
    if isinstance(number, bool) or not hasattr(number, "__index__") or hasattr(number, "shape"):
        raise TypeError(f"trackmerge: step must be a whole number, not {step!r}")
    if not -(2**63) <= (whole := operator.index(number)) < 2**63 - 1:
        raise ValueError(f"trackmerge: step {whole} does not fit in 64 bits")
    return whole


class Reader:
    """Reads the values of one call. Those that it leaves on a device are listed in `waiting`."""

    def __init__(self, weight: Any, op: Op, *, wait: bool = False) -> None:
        self.waiting: list[PendingScalar] = []
        self.weight: float | PendingScalar = 1.0
        self._op, self._wait = op, wait
        self._each: Any = None  # A weight for each element.
        try:
            weights = self._load(weight)
        except _TooLarge as reason:
            raise ValueError(
                f"trackmerge: weight must be finite and not negative, but it is {reason}"
            ) from None
        except Unreadable as reason:
            raise TypeError(
                f"trackmerge: weight must be a number or a 1-D tensor, but it is {reason}"
            ) from None
        if not _is_tensor(weights) and not np.all((weights >= 0) & (weights < math.inf)):
            raise ValueError(f"trackmerge: weight must be finite and not negative, not {weight!r}")
        if op not in WEIGHTED:
            return
        if np.ndim(weights) if not _is_tensor(weights) else weights.ndim:
            self._each = weights
        else:
            self.weight = self._number(weights)

    def read(self, key: str, value: Any) -> float | PendingScalar | Observed:
        if _is_tensor(value) and value.is_cuda and sys.modules["torch"].cuda.is_current_stream_capturing():
            raise Unreadable("part of a CUDA graph that is being captured")
        values = self._load(value)
        if self._each is None and (isinstance(values, float) or not values.ndim):
            return self._number(values)
        values = np.array([values]) if isinstance(values, float) else values.reshape(-1)
        if self._each is not None and len(self._each) != len(values):
            raise ValueError(
                f"trackmerge: {key!r} has {len(values)} values, but weight has {len(self._each)}"
            )
        if not len(values):
            return Observed(0.0, 0.0)
        with np.errstate(all="ignore"):
            return Observed(*map(self._number, _reduce(values, self._each, self._op)))

    def _number(self, value: Any) -> float | PendingScalar:
        if not _is_tensor(value):
            return float(value)
        self.waiting.append(PendingScalar(value))
        return self.waiting[-1]

    def _load(self, value: Any) -> Any:
        """A float, a 1-D float64 array, or a detached CUDA tensor of at most one dimension."""
        if isinstance(value, numbers.Real | np.bool_ | Decimal):
            try:
                return float(value)
            except OverflowError:
                raise _TooLarge("a number that no float can hold") from None
            except (TypeError, ValueError):
                raise Unreadable("a number that no float can hold") from None
        if _is_tensor(value):
            value = _plain_tensor(value)
        elif not isinstance(value, np.ndarray):
            raise Unreadable(f"of type {type(value).__name__}")
        elif value.dtype.kind not in "biuf":
            raise Unreadable(f"an array of {value.dtype}")
        if value.ndim > 1:
            raise Unreadable(f"of shape {tuple(value.shape)}, which has more than one dimension")
        if _is_tensor(value):
            if value.is_cuda and not self._wait:
                return value
            value = np.array(value.tolist()) if value.numel() < 32 else value.cpu().double().numpy()
        values = np.ma.compressed(value) if np.ma.isMaskedArray(value) else value
        return values.astype(np.float64) if values.ndim else float(values)


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _plain_tensor(tensor: Any) -> Any:
    tensor = tensor.detach()
    if hasattr(tensor, "placements"):
        # On a Partial DTensor, .item() silently gives the local part.
        if not all(placement.is_replicate() for placement in tensor.placements):
            raise Unreadable("a DTensor that only a collective could read; log its full_tensor()")
        tensor = tensor.to_local()
    if tensor.is_meta or tensor.is_complex() or tensor.is_nested:
        raise Unreadable("a meta, complex or nested tensor")
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor if tensor.layout == sys.modules["torch"].strided or tensor.ndim > 1 else tensor.to_dense()


def _reduce(values: Any, weights: Any, op: Op) -> tuple[Any, Any]:
    """The same few operations serve numpy and torch. On a device, none of them waits for a result."""
    library: Any = np
    if device := next((array.device for array in (values, weights) if _is_tensor(array)), None):
        library = sys.modules["torch"]
        values, weights = (
            None if array is None else library.as_tensor(array).to(device, library.float64, non_blocking=True)
            for array in (values, weights)
        )
    if weights is not None:
        # Weight 0 adds nothing, even where the value is NaN, as padding often is.
        total = weights.sum()
        return (library.where(weights != 0, values, 0.0) * weights).sum() / total, total
    if op in (Op.MIN, Op.MAX):
        odd = library.where(library.isfinite(values), 0.0, values).sum()
        return (values.min() if op == Op.MIN else values.max()) + odd, 1.0
    return (values.sum(), 1.0) if op == Op.SUM else (values.mean(), len(values))
