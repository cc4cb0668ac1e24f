"""The host's side of a copy from a device. tests/cuda has the copies themselves."""

import math

import pytest
import torch

from trackmerge.rank.staging import PendingScalar, Staging


def test_staged_values_keep_their_precision_and_their_memory_is_reused():
    staging = Staging()
    for _ in range(3):
        tensors = [torch.tensor(1001), torch.ones(()).bfloat16(), torch.tensor(math.nan)] * 2000
        waiting = [PendingScalar(tensor) for tensor in tensors]
        assert all(copy.landed() for copy in staging.copy(waiting))
        assert [float(later) for later in waiting[:3]] == pytest.approx([1001, 1, math.nan], nan_ok=True)
        assert all(later.tensor is None for later in waiting)
    assert len(staging._blocks) == 1
