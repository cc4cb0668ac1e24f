"""An instrumented model trains, compiles, copies and saves as it did before."""

import copy
import functools
import io
import pickle
import time

import pytest
import torch
from torch import nn

from tests.timing import models

HAS_TORCHSCRIPT = hasattr(torch.jit, "script")  # torch 2.16 has none.


def make(layers=2):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)), nn.Dropout(0.2))
    return model, models.Optimizer(model.parameters(), models.Pauses())


def train(model, optimizer, steps=4):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(3, 4)).relu_().sum().backward()
        optimizer.step()
    return [parameter.detach().clone() for parameter in model.parameters()]


def test_results_are_identical(timed_job):
    expected = train(*make())
    job, (model, optimizer) = timed_job(), make()
    job.timers[0].instrument(model, optimizer)
    assert all(map(torch.equal, train(model, optimizer), expected))
    assert len(job.finish().values("time/backward_ms")) == 4


def test_copies_and_pickles_carry_nothing_of_ours(timed_job):
    job, (model, optimizer) = timed_job(), make()
    names = list(model.state_dict())
    job.timers[0].instrument(model, optimizer)
    train(model, optimizer, 2)
    assert list(model.state_dict()) == names
    assert b"trackmerge" not in pickle.dumps((model, optimizer))
    torch.save(model, saved := io.BytesIO())
    saved.seek(0)
    for other in (copy.deepcopy(model), torch.load(saved, weights_only=False)):
        assert all(map(torch.equal, other.parameters(), model.parameters()))
        train(other, torch.optim.SGD(other.parameters(), lr=0.1))
    assert job.timers[0].updates == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_instrumented_model_can_be_exported_traced_and_scripted(timed_job):
    model, optimizer = make()
    timed_job().timers[0].instrument(model, optimizer)
    inputs = (torch.ones(3, 4),)
    expected = model.eval()(*inputs)
    assert torch.equal(torch.export.export(model, inputs).module()(*inputs), expected)
    if HAS_TORCHSCRIPT:
        assert torch.equal(torch.jit.trace(model, inputs)(*inputs), expected)
        assert torch.equal(torch.jit.script(model)(*inputs), expected)


@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_model_is_timed_and_can_still_be_saved(timed_job):
    job, (model, optimizer) = timed_job(), make()
    model = torch.jit.script(model)
    job.timers[0].instrument(model, optimizer)
    train(model, optimizer)
    torch.jit.save(copy.deepcopy(model), io.BytesIO())
    assert len(job.finish().values("time/forward_ms")) == 4


@pytest.mark.parametrize("order", ["compile first", "instrument first", "in place"])
def test_compiling_gives_one_whole_graph(timed_job, order):
    expected = train(*make())
    graphs = []
    options = {"fullgraph": True, "backend": lambda graph, inputs: graphs.append(graph) or graph.forward}
    torch.compiler.reset()
    job, (model, optimizer) = timed_job(), make()
    if order == "compile first":
        model = torch.compile(model, **options)
    job.timers[0].instrument(model, optimizer)
    if order == "instrument first":
        model = torch.compile(model, **options)
    if order == "in place":
        model = Wrapper(model)
        job.timers[0].instrument(model, optimizer)
        model.compile(**options)
    assert all(map(torch.equal, train(model, optimizer), expected))
    run = job.finish()
    assert len(graphs) == 1
    assert len(run.values("time/step_ms")) == 4
    assert len(run.values("time/forward_ms")) >= (3 if order == "in place" else 4)


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, inputs):
        return self.inner(inputs)


def test_a_block_inside_compiled_code_does_not_break_the_graph(timed_job):
    (timers,) = timed_job().timers

    @functools.partial(torch.compile, fullgraph=True, backend="eager")
    def double(inputs):
        with timers.timed("inside"):
            return inputs * 2

    assert double(torch.ones(2)).tolist() == [2, 2]


def test_a_forward_that_raises_leaves_timing_intact(timed_job):
    job, (model, optimizer) = timed_job(), make()
    job.timers[0].instrument(model, optimizer)
    with pytest.raises(RuntimeError, match="shapes"):
        model(torch.ones(1, 5))
    train(model, optimizer)
    assert len(job.finish().values("time/backward_ms")) == 4


def test_stopping_removes_every_hook(timed_job):
    job, (model, optimizer) = timed_job(), make()
    pristine = pickle.dumps(model), dict(vars(nn.Sequential)), torch.save, dict(vars(torch.autograd))
    job.timers[0].instrument(model, optimizer)
    job.timers[0].stop()
    assert (
        pickle.dumps(model),
        dict(vars(nn.Sequential)),
        torch.save,
        dict(vars(torch.autograd)),
    ) == pristine


def test_backward_is_still_timed_after_the_last_layers_to_get_gradients_freeze(timed_job):
    job, (model, optimizer) = timed_job(), make(6)
    job.timers[0].instrument(model, optimizer)
    train(model, optimizer, 3)
    model[:3].requires_grad_(False)
    train(model, optimizer, 8)
    assert [step for step, _ in job.finish().history("time/sync_ms")][-5:] == [6, 7, 8, 9, 10]


def test_hundreds_of_parameters_cost_little(timed_job):
    pairs = [make(150), make(150)]
    pairs = [(model, torch.optim.SGD(model.parameters(), lr=0)) for model, _ in pairs]
    timed_job().timers[0].instrument(*pairs[1])
    spent = [[], []]
    for _ in range(40):
        for times, (model, optimizer) in zip(spent, pairs, strict=True):
            began = time.thread_time()
            model(torch.ones(1, 4)).sum().backward()
            optimizer.step()
            times.append(time.thread_time() - began)
    plain, timed = map(min, spent)
    assert timed - plain < max(0.0005, 0.15 * plain)


@pytest.mark.parametrize("reentrant", [True, False])
def test_layers_inside_a_checkpoint_are_part_of_backward(timed_job, reentrant):
    from torch.utils.checkpoint import checkpoint

    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.last, self.inner = make(3)[0], models.Model(models.Pauses(backward=20), width=4)

        def forward(self, inputs):
            hidden = checkpoint(self.inner, inputs.requires_grad_(), use_reentrant=reentrant)
            return self.last(hidden.expand(3, 4))

    job, model = timed_job(), Checkpointed()
    job.timers[0].instrument(model, None)
    train(model, models.Optimizer(model.parameters(), models.Pauses()), 6)
    run = job.finish()
    assert min(run.values("time/backward_ms")) >= 20
    assert min(run.values("time/sync_ms")[2:]) < 10


def test_a_step_that_is_compiled_whole_can_be_timed_by_hand(timed_job):
    torch.compiler.reset()
    job, model = timed_job(), make()[0]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    job.timers[0].instrument(model, optimizer)

    @functools.partial(torch.compile, backend="eager")
    def train_step(inputs):
        model(inputs).sum().backward()
        optimizer.step()

    for step in range(5, 9):
        with job.timers[0].timed("step"):
            train_step(torch.ones(3, 4))
        job.ranks[0].log({"loss": 1}, step)
    assert [step for step, _ in job.finish().history("time/step_ms")] == [5, 6, 7, 8]
