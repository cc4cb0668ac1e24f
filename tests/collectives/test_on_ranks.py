"""One job of three ranks makes every call. Each rank reports what it got, or the error that it raised."""

import os

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, confusion_matrix

import trackmerge
from tests.support import inside


def predictions():
    import numpy as np

    random = np.random.default_rng(0)
    labels = random.integers(0, 4, 1001)
    return labels, np.where(random.random(1001) < 0.7, labels, random.integers(0, 4, 1001))


def program(rank):
    import math
    import pickle
    import time
    from unittest import mock

    import numpy as np
    import torch
    from torch.utils.data import DistributedSampler

    from trackmerge.collectives import roll_call

    dist = inside.group()
    groups = {1: [dist.new_group([r]) for r in range(3)][rank], 2: dist.new_group([0, 1]), 3: None}
    gather, reduce, tensor, seen = trackmerge.gather, trackmerge.reduce, torch.tensor, {}
    pickle.dumps = pickle.loads = dist.all_gather_object = None

    def note(name, call, *args, **kwargs):
        try:
            seen[name] = repr(call(*args, **kwargs))
        except Exception as error:
            seen[name] = f"{type(error).__name__}: {error}"

    def shape_of(data):
        return tuple(gather(data).shape)

    note("uneven", shape_of, torch.ones([3, 1, 0][rank], 2))
    note("shapeless", gather, tensor([[1, 2]]) if rank else tensor([]))
    note("nothing", shape_of, torch.ones(0, 2))
    note("keyless", gather, [{}, {"a": {3: tensor([7])}}, []][rank], ids=[[], tensor(0), []][rank])
    note("numpy keys", lambda: list(gather({np.int64(1) if rank else 1: [rank]}).values()))
    note("strings", gather, [["a", "bb"], ["é"], []][rank])
    note("string arrays", gather, np.array([["a"], ["bb"], []][rank], dtype=str))
    note("ids", gather, [list("aca"), list("bda"), []][rank], ids=[[0, 2, 4], tensor([1, 3, 0]), []][rank])
    note("string ids", gather, np.array([rank]), ids=["zyx"[rank]])
    note("padded", gather, tensor([[1, 0, 0], [0, 0, 1], []][rank]), ids=[[0, 2, 4], [1, 3, 0], []][rank])
    nested = [("x", tensor(rank).bfloat16()), ("y", {3: (rank > 0,)})]
    note("nested", lambda: dict(sorted(gather(dict(nested[:: -1 if rank else 1])).items())))
    note("ragged", gather, [torch.arange(rank), {"k": (None, b"x")}][: 1 + (rank == 2)])
    note("strided", gather, torch.arange(6).reshape(2, 3).T[rank : rank + 1])
    note("large integers", gather, tensor([2**62 + rank]))

    note("wide", gather, torch.ones(1, [2, 5, 2][rank]))
    note("dtypes", gather, torch.ones(1, dtype=[torch.int64, torch.float32, torch.int64][rank]))
    note("kinds", gather, [tensor([1]), [1], [1]][rank])
    note("keys", gather, {"ab"[rank == 2]: [1]})
    note("unsendable", gather, [object() if rank == 1 else 1])
    note("short ids", gather, [1, 2], ids=[0] if rank == 2 else [0, 1])
    note("some ids", gather, [1], ids=[0] if rank else None)
    note("calls", reduce if rank == 1 else gather, tensor([1]))
    note("ops", reduce, 1, "sum" if rank else "max")
    note("bad op", reduce, 1, "median" if rank == 2 else "sum")
    note("shapes", reduce, torch.ones(2 + rank))
    note("bad weight", reduce, 1, weight=-rank)
    note("overflow", reduce, {"flops": 4 * 10**18}, "sum")
    note("no overflow", reduce, tensor([2**62, 0, 0]).roll(rank), "sum")

    note("mean", reduce, [1.0, 4.0, math.nan][rank], weight=[3, tensor(1), 0][rank])
    note("counts", reduce, 2**53 + rank, "sum")
    note("int and float", reduce, [0, 0.5, 1][rank], "sum")
    note("dict", reduce, {"a": tensor([rank, -rank]), "b": {"c": np.float32(rank)}}, "max")
    note("narrow", reduce, tensor([200], dtype=torch.uint8), "sum")
    note("mean of counts", reduce, tensor([rank // 2]), weight=rank // 2 + 1)
    for turn in range(3):
        note(f"nan {turn}", reduce, math.nan if rank == turn else 1.0, "min")
    batch = torch.ones(2, dtype=torch.float64).share_memory_()
    note("unchanged", lambda: (reduce(batch, "sum").tolist(), batch.tolist()))

    labels, guesses = map(tensor, predictions())
    for size, group in groups.items():
        if size == 2 and rank == 2:
            note("outsider", gather, [1], group=group)
            continue
        ids = tensor(list(DistributedSampler(range(1001), size, rank % size)))
        whole = gather({"label": labels[ids], "guess": guesses[ids]}, ids=ids, group=group)
        label, guess = labels[rank % size :: size], guesses[rank % size :: size]
        seen[f"scores {size}"] = {
            "gathered": [whole["label"].tolist(), whole["guess"].tolist()],
            "accuracy": reduce((label == guess).double().mean().item(), weight=len(label), group=group),
            "matrix": reduce(torch.bincount(4 * label + guess).reshape(4, 4), "sum", group=group).tolist(),
        }

    # A job on three nodes was killed while ranks 0 and 2 waited for rank 1, and the store has outlived it.
    def killed(*_):
        raise RuntimeError("killed")

    for case, calls_before in (("restarted", 1), ("restarted early", 0)):
        with mock.patch.dict(os.environ, WORLD_SIZE="3", LOCAL_WORLD_SIZE="1"):
            store = dist.PrefixStore(case, roll_call.group_store())
            with mock.patch.multiple(roll_call, group_store=lambda store=store: store, _own_counters=set()):
                for _ in range(calls_before):
                    gather([rank])
                if rank != 1:
                    with mock.patch.object(roll_call, "_poll", killed):
                        note(case, gather, [rank])
                dist.barrier()
                roll_call._own_counters.clear()
                os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)
                time.sleep(0 if rank == 1 else 0.2)
                note(case, lambda: [gather([rank], timeout=30) for _ in range(2)])

    dist.barrier()
    if rank == 1:
        inside.hear("gave-up")
    note("absent", gather, [1], timeout=[1, 60, 60][rank])
    inside.tell("gave-up")
    note("afterwards", gather, [rank])
    inside.tell(f"seen-{rank}", seen)
    dist.barrier()


@pytest.fixture(scope="module")
def seen(shared_job):
    shared_job.run(program, 3, beside=[predictions])
    return [shared_job.hear(f"seen-{rank}") for rank in range(3)]


@pytest.mark.parametrize(
    ("case", "result"),
    {
        "uneven": "(4, 2)",
        "shapeless": "tensor([[1, 2],\n        [1, 2]])",
        "nothing": "(0, 2)",
        "keyless": "{'a': {3: tensor([7])}}",
        "numpy keys": "[[0, 1, 2]]",
        "strings": "['a', 'bb', 'é']",
        "string arrays": "array(['a', 'bb'], dtype='<U2')",
        "ids": "['a', 'b', 'c', 'd', 'a']",
        "string ids": "array([2, 1, 0])",
        "padded": "tensor([1, 0, 0, 0, 0])",
        "nested": "{'x': tensor([0., 1., 2.], dtype=torch.bfloat16), 'y': {3: (False, True, True)}}",
        "ragged": "[tensor([], dtype=torch.int64), tensor([0]), tensor([0, 1]), {'k': (None, b'x')}]",
        "strided": "tensor([[0, 3],\n        [1, 4],\n        [2, 5]])",
        "large integers": f"tensor([{2**62}, {2**62 + 1}, {2**62 + 2}])",
        "mean": "1.75",
        "counts": str(3 * 2**53 + 3),
        "no overflow": f"tensor([{2**62}, {2**62}, {2**62}])",
        "int and float": "1.5",
        "dict": f"{{'a': tensor([2, 0]), 'b': {{'c': {np.float32(2)!r}}}}}",
        "narrow": "tensor([600])",
        "mean of counts": "tensor([0.5000])",
        "nan 0": "nan",
        "nan 1": "nan",
        "nan 2": "nan",
        "unchanged": "([3.0, 3.0], [1.0, 1.0])",
        "restarted": "[[0, 1, 2], [0, 1, 2]]",
        "restarted early": "[[0, 1, 2], [0, 1, 2]]",
        "afterwards": "[0, 1, 2]",
    }.items(),
)
def test_every_rank_gets_the_result(seen, case, result):
    assert [each[case] for each in seen] == [result] * 3


@pytest.mark.parametrize(
    ("case", "error", "words"),
    [
        ("wide", ValueError, "shape of data: (n, 2) on rank 0, but (n, 5) on rank 1"),
        ("dtypes", ValueError, "torch.int64 on rank 0, but torch.float32 on rank 1"),
        ("kinds", ValueError, "Tensor on rank 0, but list on rank 1"),
        ("keys", ValueError, "data['a'] on rank 0, but data['b'] on rank 2"),
        ("unsendable", TypeError, "on rank 1, data holds a object"),
        ("short ids", ValueError, "on rank 2, data has 2 samples, but ids has 1"),
        ("some ids", ValueError, "not given on rank 0, but given on rank 1"),
        ("calls", ValueError, "gather on rank 0, but reduce on rank 1"),
        ("ops", ValueError, "max on rank 0, but sum on rank 1"),
        ("bad op", ValueError, "on rank 2, op must be"),
        ("shapes", ValueError, "(2,) on rank 0, but (3,) on rank 1"),
        ("bad weight", ValueError, "on rank 1, weight must be"),
        ("overflow", ValueError, "the sum of value['flops'] does not fit in int64"),
        ("absent", TimeoutError, "trackmerge: rank 1 did not call gather within 1 s"),
    ],
)
def test_every_rank_raises_the_same_error(seen, case, error, words):
    (message,) = {each[case] for each in seen}
    assert message.startswith(error.__name__)
    assert words in message


def test_rank_outside_the_group_is_refused(seen):
    assert "rank 2 is not in the group" in seen[2]["outsider"]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_scores_equal_scikit_learn_on_the_whole_set(seen, size):
    labels, guesses = predictions()
    for scores in (each[f"scores {size}"] for each in seen[:size]):
        assert scores["gathered"] == [labels.tolist(), guesses.tolist()]
        assert scores["accuracy"] == pytest.approx(accuracy_score(labels, guesses), abs=1e-12)
        assert scores["matrix"] == confusion_matrix(labels, guesses).tolist()


def test_shared_memory_of_one_rank_alone_draws_no_warning(seen, shared_job):
    assert shared_job.warnings() == []


def spawned(rank, shared):
    import torch

    dist = inside.group(init_method="file://" + os.path.abspath("store"), rank=rank, world_size=2)
    own = torch.tensor([[2, 1], [0, 1]])
    totals = [trackmerge.reduce(own, "sum").sum().item() for _ in range(2)]
    trackmerge.reduce({"matrix": shared}, "sum")
    trackmerge.reduce({"matrix": shared}, "sum")
    inside.tell(f"spawned-{rank}", [totals, own.tolist(), shared.tolist()])
    dist.barrier()
    if rank == 0:
        try:
            trackmerge.reduce(1, timeout=0.5)
        except TimeoutError as error:
            inside.tell("error", str(error))
    dist.destroy_process_group()  # Or gloo's threads may abort the exit.


def spawner(rank):
    import torch

    torch.multiprocessing.spawn(spawned, (torch.ones(2, 2),), nprocs=2)


def test_under_spawn_inputs_stay_and_shared_memory_is_explained(job):
    job.run(spawner, beside=[spawned])
    for rank in range(2):
        assert job.hear(f"spawned-{rank}") == [[8, 8], [[2, 1], [0, 1]], [[1, 1], [1, 1]]]
    assert job.output().count("Every rank has been adding to the same tensor") == 2
    assert "rank 1 did not call reduce" in job.hear("error")
