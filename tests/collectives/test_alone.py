"""Without a process group, the calls behave as they do in a group of one."""

import math

import numpy as np
import pytest
import torch

import trackmerge
from trackmerge.collectives.team import device_for


def test_gather_orders_and_removes_repeats():
    data = {"text": list("cabc"), "score": torch.tensor([2.0, 0, 1, 2], requires_grad=True)}
    result = trackmerge.gather(data, ids=np.array([2, 0, 1, 2]))
    assert result["text"] == list("abc")
    assert result["score"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("call", [trackmerge.gather, trackmerge.reduce])
@pytest.mark.parametrize("make", [torch.ones, np.ones])
def test_result_shares_no_memory_with_the_input(call, make):
    given = make(2)
    result = call(given)
    result += 1
    assert (type(result), result.dtype, given.tolist()) == (type(given), given.dtype, [1, 1])


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float16, torch.float64, torch.complex64])
def test_gather_keeps_any_dtype(dtype):
    given = torch.tensor([[1, 0], [0, 0], [1, 1]]).to(dtype)[:1, 1]
    result = trackmerge.gather(given)
    assert result.dtype == dtype
    assert torch.equal(result, given)


def test_gather_takes_arrays_of_objects_and_empty_input():
    assert trackmerge.gather(np.array(["a", None], object)).tolist() == ["a", None]
    assert trackmerge.gather(np.empty((0, 3)), ids=[]).shape == (0, 3)
    assert trackmerge.gather({}) == {}


def test_default_device_is_left_alone():
    empty = torch.ones(0, 2)
    with torch.device("meta"):
        assert trackmerge.gather(empty).device == empty.device


@pytest.mark.parametrize("value", [3, 2.5, True, np.int32(3), [1, 2], (1.5,), {"a": {}}])
def test_reduce_returns_the_same_kind(value):
    result = trackmerge.reduce(value, "max")
    assert (type(result), result) == (type(value), value)


def test_mean_of_no_samples_is_nan():
    assert math.isnan(trackmerge.reduce(1.0, weight=0))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: trackmerge.gather("text"), TypeError, "data is a str"),
        (lambda: trackmerge.gather([1], ids=[0.5]), TypeError, "ids must be"),
        (lambda: trackmerge.gather([1], timeout=0), ValueError, "timeout must be"),
        (lambda: trackmerge.gather(torch.eye(2).to_sparse()), TypeError, "sparse"),
        (lambda: trackmerge.reduce({"a": "text"}), TypeError, r"value\['a'\] is 'text'"),
        (lambda: trackmerge.reduce(10**20), ValueError, "give it as a float"),
        (lambda: trackmerge.reduce(np.ma.array([1, 9], mask=[0, 1])), TypeError, "masked array"),
        (lambda: trackmerge.reduce(1, weight=torch.ones(2)), TypeError, "weight must be one number"),
    ],
)
def test_wrong_argument_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_device_suits_the_backend():
    card = torch.device("cuda", 3)
    assert device_for("cpu:gloo,cuda:nccl", card).type == "cpu"
    assert device_for("cuda:nccl", card) == card
