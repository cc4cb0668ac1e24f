"""One job of four ranks logs every case under its own key, to MLflow, W&B, TensorBoard and a Sink at once."""

import math
import sys
import time

import pytest

import trackmerge
from tests.support import inside, runs
from tests.timing import forked


def program(rank):
    import numpy as np
    import torch

    def open_all():
        from torch.utils.tensorboard import SummaryWriter

        inside.tell(f"opened-by-{rank}")
        return [inside.open_mlflow(), inside.open_wandb(), SummaryWriter("board"), inside.FileSink()]

    tracker = trackmerge.wrap(open_all, flush_interval="200ms", close_timeout=120)
    dist = inside.group()
    log = tracker.log
    inside.tell(f"loaded-{rank}", [name for name in ("mlflow", "wandb") if name in sys.modules])
    inside.tell(f"target-{rank}", tracker.target is not None)
    dist.barrier()
    inside.tell(f"began-{rank}", time.time())

    log([{"loss": 1, "aux": 8}, {"loss": 3}, {}, {}][rank], step=0)
    log({"map": 0.4} if rank == 0 else {}, step=0)
    for step in range([5, 3, 0, 0][rank]):
        log({"uneven": [1, 4][rank]}, step=step)
    log([{"a": 1, "b": 10}, {"b": 20, "a": 3}, {}, {}][rank], step=0)
    log({"weighted": [1.0, 4.0, math.nan, 9.0][rank]}, step=0, weight=[3, torch.tensor(1), 0, 0.0][rank])
    if rank == 0:
        log({"micro": 2}, step=0, weight=10)
        log({"micro": 4}, step=0, weight=30)
    for values in [[[1, 2], [6]], [[3, 3]], [[]], []][rank]:
        log({"tensors": torch.tensor(values)}, step=0)
    if rank < 3:
        log({"odd": [1, math.nan, 3][rank]}, step=0)
        log({"odd": 5}, step=1)
    log({"stage": [None, None, 2, 4][rank]}, step=0)
    log({"mem": [10, 11, 12, 30][rank]}, step=np.int64(7))
    for value in (4, 2):
        for step in range(3):
            log({"epochs": value}, step=step)
    for reduce in ("sum", "min", "max"):
        log({reduce: np.array([rank, rank + 10])}, step=0, reduce=reduce, weight=5)
    log({"hidden": [1, 2, math.inf, 3][rank]}, step=0, reduce="min")
    log({"each": torch.tensor([1.0, math.nan, 4.0])}, step=0, weight=torch.tensor([1, 0, 2]))
    log(
        {
            "nested": {"class": {3: rank}},
            "mixed/int": torch.tensor(1001),
            "mixed/half": torch.ones(()).bfloat16(),
        }
    )
    for step in (9, 5, 7):
        log({"backwards": step + rank}, step=step)
    log({"sealed": 1}, step=0)
    tracker.flush()
    log({"sealed": 3}, step=0)
    inside.tell(f"logged-{rank}", time.time())
    dist.barrier()
    dist.destroy_process_group()
    tracker.close()


@pytest.fixture(scope="module")
def done(shared_job):
    forked.run(shared_job.with_mlflow(), program, 4, optimizers=False)
    return shared_job


@pytest.fixture(scope="module", params=["mlflow", "wandb", "sink"])
def run(request, done):
    return getattr(done, request.param)()


def test_key_logged_by_one_rank_is_not_diluted(run):
    assert run.history("loss") == [(0, 2.0)]
    assert run.history("aux") == [(0, 8.0)]
    assert run.history("ranks/aux/count") == [(0, 1)]
    assert run.history("map") == [(0, 0.4)]
    assert "ranks/aux/rank_1" not in run.keys


def test_ranks_may_stop_at_different_steps(run):
    assert sorted(run.history("uneven")) == list(enumerate([2.5, 2.5, 2.5, 1, 1]))


def test_values_pair_by_key_not_by_order(run):
    assert (run.values("a"), run.values("b")) == ([2], [15])


def test_weights_apply_across_ranks_and_calls(run):
    assert run.values("weighted") == [1.75]
    assert run.values("ranks/weighted/count") == [2]
    assert run.values("micro") == [3.5]


def test_each_element_is_one_observation(run):
    assert run.values("tensors") == [3.0]
    assert run.values("each") == [3.0]


def test_nan_is_shown_and_its_rank_named(run):
    history = dict(run.history("odd"))
    assert math.isnan(history[0]) and history[1] == 5
    assert run.history("ranks/odd/nonfinite") == [(0, 1)]
    assert dict(run.history("ranks/odd/max_rank"))[0] == 1


def test_a_minimum_does_not_hide_an_infinity(run):
    assert run.values("hidden")[0] > 1e308


def test_first_nonfinite_value_is_reported_once(done):
    (message,) = [line for line in done.messages() if "not finite" in line]
    assert "rank 1 logged nan for 'odd'" in message or "rank 2 logged inf for 'hidden'" in message
    assert any(tag.startswith("trackmerge.nonfinite") for tag in done.mlflow().data.tags)
    assert sum(record.HasField("alert") for record in done.wandb().records) == 1


def test_none_is_absent(run):
    assert run.values("stage") == [3.0]


def test_summaries_and_rank_series(run):
    expected = {"min": 10, "max": 30, "min_rank": 0, "max_rank": 3, "count": 4}
    expected |= {"rank_0": 10, "rank_1": 11, "rank_2": 12, "rank_3": 30}
    found = {
        key.removeprefix("ranks/mem/"): run.history(key) for key in run.keys if key.startswith("ranks/mem/")
    }
    assert found == {name: [(7, value)] for name, value in expected.items()}
    assert run.history("mem") == [(7, 15.75)]


def test_epochs_that_reuse_steps_do_not_blend(run):
    assert run.history("epochs") == [(0, 4), (1, 4), (2, 4), (0, 2), (1, 2), (2, 2)]
    assert run.history("sealed") == [(0, 1), (0, 3)]


def test_sum_min_and_max_ignore_weight(run):
    assert [run.values(key) for key in ("sum", "min", "max")] == [[52], [0], [13]]


def test_nested_keys_and_mixed_dtypes(run):
    # In W&B a call with no step lands in the open row, as it would without us.
    assert run.history("nested/class/3") == [(7 if hasattr(run, "rows") else 0, 1.5)]
    assert (run.values("mixed/int"), run.values("mixed/half")) == ([1001], [1])


def test_steps_may_go_backwards(run):
    assert sorted(run.history("backwards")) == [(5, 6.5), (7, 8.5), (9, 10.5)]


def test_a_point_keeps_the_time_at_which_it_was_logged(run, done):
    began = min(done.hear(f"began-{rank}") for rank in range(4))
    ended = max(done.hear(f"logged-{rank}") for rank in range(4))
    assert began - 0.3 <= run.times("mem")[0] <= ended + 0.1


def test_only_rank_zero_opens_and_contacts_the_tracker(done):
    assert [path.name for path in done.folder.glob("opened-by-*")] == ["opened-by-0.told"]
    assert [done.hear(f"loaded-{rank}") for rank in (1, 2, 3)] == [[], [], []]
    assert [done.hear(f"target-{rank}") for rank in range(4)] == [True, False, False, False]
    assert len(done.wandb().ids) == 1


def test_runs_that_we_opened_are_ended(done):
    assert done.mlflow().info.status == "FINISHED"
    assert done.wandb().exit_codes == [0]


def test_samples_have_their_own_place_in_each_tracker(done):
    key = "process/memory_gib/rank_3"
    assert f"system/{key}" in done.mlflow().keys
    assert done.wandb().axes[key] == "trackmerge/seconds"
    assert "proc.memory.rssMB/l:rank_3" in done.wandb().system.keys
    assert {step for step, _ in done.sink().history(key)} == {None}
    assert not any(name.startswith("system/") for name in done.wandb().keys)


def test_tensorboard_gets_the_same_points(done):
    board = runs.read_tensorboard(done.folder / "board")
    assert board.history("mem") == [(7, 15.75)]
    assert board.times("mem") == pytest.approx(done.sink().times("mem"), abs=0.001)
    assert "process/memory_gib/rank_3" in board.keys
