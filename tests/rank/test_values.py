"""What `log` takes, skips and refuses, in one process."""

import collections
import enum
import fractions
import functools
import gc
import logging
import math
import weakref

import numpy as np
import pytest
import torch

import trackmerge
from tests.support import inside


@pytest.fixture
def sink(tmp_path):
    return inside.FileSink(tmp_path / "rows.jsonl")


@pytest.fixture
def wrap(tmp_path, sink):
    opened = []

    def wrap(**settings):
        opened.append(trackmerge.wrap(sink, dir=tmp_path, sample_interval="off", **settings))
        return opened[-1]

    yield wrap
    for tracker in opened:
        tracker.close()


def test_numbers_of_every_kind_are_copied_at_the_call(wrap, sink):
    tensor, array = torch.tensor([1.0, 3.0]), np.array([2, 4])
    values = {
        "bool": (True, 1),
        "numpy bool": (np.True_, 1),
        "float16": (np.float16(0.5), 0.5),
        "uint8": (np.array([200, 200], np.uint8), 200),
        "0-d": (np.array(3), 3),
        "fraction": (fractions.Fraction(1, 4), 0.25),
        "enum": (enum.IntEnum("Level", "low").low, 1),
        "bool tensor": (torch.tensor([True, False, False, False]), 0.25),
        "bfloat16": (torch.full((1000,), 1.0, dtype=torch.bfloat16), 1),
        "int64": (torch.tensor(2**40 + 1), 2**40 + 1),
        "parameter": (torch.nn.Parameter(torch.tensor(2.0)), 2),
        "sparse": (torch.tensor([0.0, 4.0]).to_sparse(), 2),
        "tensor": (tensor, 2),
        "array": (array, 3),
        "k" * 1000: (7, 7),
    }
    with wrap() as tracker:
        tracker.log(
            collections.UserDict({key: value for key, (value, _) in values.items()}), step=torch.tensor(3)
        )
        tensor.zero_()
        array[:] = 0
    assert {key: sink.history(key) for key in values} == {
        key: [(3, mean)] for key, (_, mean) in values.items()
    }


def test_other_values_are_skipped_with_one_warning_each(wrap, sink, caplog):
    odd = {
        "matrix": torch.ones(2, 2),
        "list": [1, 2],
        "complex": 1j,
        "complex tensor": torch.tensor(1j),
        "meta": torch.ones((), device="meta"),
        "strings": np.array(["a"]),
        "text": "this sink takes none",
        "huge": 10**400,
    }
    with wrap() as tracker:
        for _ in range(3):
            tracker.log({**odd, "fine": 1})
    assert sink.history("fine") == [(0, 1), (1, 1), (2, 1)]
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert [sum(repr(key) in text for text in warnings) for key in odd] == [1] * len(odd)


def test_a_wrong_argument_raises_at_the_call_and_logs_nothing(wrap, sink):
    calls = [
        (TypeError, [1], {}),
        (TypeError, {1: 1}, {}),
        (ValueError, {"k" * 1001: 1}, {}),
        (ValueError, {"\udc80": 1}, {}),
        (TypeError, {"a": 1}, {"step": 1.5}),
        (TypeError, {"a": 1}, {"step": "1"}),
        (TypeError, {"a": 1}, {"step": True}),
        (ValueError, {"a": 1}, {"step": 2**70}),
        (ValueError, {"a": 1}, {"reduce": "avg"}),
        (ValueError, {"a": 1}, {"weight": -1}),
        (ValueError, {"a": 1}, {"weight": math.nan}),
        (TypeError, {"a": 1}, {"weight": "1"}),
        (TypeError, {"a": 1}, {"weight": None}),
        (ValueError, {"a": torch.ones(3)}, {"weight": torch.ones(2)}),
    ]
    with wrap() as tracker:
        tracker.log({"a": 5}, step=0)  # The checks hold for keys that are known, too.
        for error, metrics, arguments in calls:
            with pytest.raises(error, match="trackmerge"):
                tracker.log(metrics, **arguments)
    assert sink.history("a") == [(0, 5)]


def test_without_a_step_each_key_counts_for_itself(wrap, sink):
    with wrap() as tracker:
        tracker.log({"a": 1})
        tracker.log({"a": 2, "b": 3})
        tracker.log({"a": 4}, step=10)
        tracker.log({"a": 5})
    assert sink.history("a") == [(0, 1), (1, 2), (10, 4), (11, 5)]
    assert sink.history("b") == [(0, 3)]
    assert not sink.history("ranks/a/rank_0")


def test_every_n_steps_reduces_over_all_of_them(wrap, sink):
    with wrap(every_n_steps=3) as tracker:
        for _ in range(2):
            for step in range(7):
                tracker.log({"mean": step}, step=step)
                tracker.log({"sum": 1}, step=step, reduce="sum")
    assert sink.history("mean") == [(2, 1), (5, 4), (6, 6)] * 2
    assert sink.history("sum") == [(2, 3), (5, 3), (6, 1)] * 2


def test_a_loss_does_not_keep_its_graph_alive(wrap, sink):
    weight = torch.ones(10, requires_grad=True)
    with wrap() as tracker:
        references = []
        for step in range(10_000):
            saved = torch.ones(10)
            loss = (weight * saved).sum()
            tracker.log({"loss": loss}, step=step)
            references += [weakref.ref(loss), weakref.ref(saved)]
        del loss, saved
        gc.collect()
        assert not any(reference() is not None for reference in references)
    assert sink.history("loss") == [(step, 10) for step in range(10_000)]


def test_log_inside_a_compiled_step_does_not_recompile(wrap, sink):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    with wrap() as tracker:

        @functools.partial(torch.compile, backend=backend)
        def train(x, step):
            loss = (x * 2).sum()
            tracker.log({"loss": loss}, step=step)
            return loss + 1

        counts = []
        for step in range(20):
            train(torch.full((2,), float(step)), step)
            counts.append(len(graphs))
    assert sink.history("loss") == [(step, 4 * step) for step in range(20)]
    assert counts[3] == counts[-1] <= 5


def test_the_users_key_wins_over_ours(wrap, sink):
    with wrap() as tracker:
        for step in range(2):
            tracker.log({"rate/steps_per_second": -1}, step=step)
    assert sink.history("rate/steps_per_second") == [(0, -1), (1, -1)]
    assert sink.history("trackmerge/rate/steps_per_second")[0][1] > 0


def test_flush_delivers_without_closing_and_close_repeats(wrap, sink, caplog):
    tracker = wrap(flush_interval=0.05)
    tracker.log({"a": 1})
    tracker.flush()
    inside.until(lambda: sink.history("a"))
    assert tracker.target is sink
    tracker.close()
    tracker.close()
    tracker.log({"a": 2})
    tracker.log({"a": 3})
    assert sink.history("a") == [(0, 1)]
    assert caplog.text.count("is closed") == 1


def test_disabled_logs_straight_to_the_target(wrap, sink, tmp_path):
    import threading

    threads = set(threading.enumerate())
    tracker = wrap(disabled=True)
    tracker.log({"a": torch.tensor([1.0, 2.0])}, step=4)
    assert sink.history("a") == [(4, 1.5)]
    assert set(threading.enumerate()) <= threads
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]


def test_a_target_of_the_wrong_kind_is_refused():
    with pytest.raises(TypeError, match="cannot wrap 'str'"):
        trackmerge.wrap("wandb")
