"""A real model and optimizer that can be slowed in any phase, and that note how long each pause really was."""

import time
from collections import defaultdict

import torch

_in_loader = []
_batches = iter(
    torch.utils.data.DataLoader(
        range(2**40), collate_fn=lambda _: _in_loader.pop()(), generator=torch.Generator()
    )
)


class Pauses:
    now, sleep = staticmethod(time.perf_counter), staticmethod(time.sleep)

    def __init__(self, **milliseconds):
        self.milliseconds = defaultdict(float, milliseconds)
        self.taken = defaultdict(float)

    def __call__(self, phase, share=1):
        """The pause of `data` is taken inside a DataLoader."""
        if phase == "data":
            _in_loader.append(lambda: self._pause(phase, share))
            next(_batches)
        else:
            self._pause(phase, share)

    def _pause(self, phase, share):
        began = self.now()
        self.sleep(self.milliseconds[phase] * share / 1000)
        self.taken[phase] += (self.now() - began) * 1000

    def take(self):
        taken, self.taken = dict(self.taken), defaultdict(float)
        return taken


class Model(torch.nn.Module):
    def __init__(self, pause, width=8, norm=False):
        super().__init__()
        # Defined out of order, so that the first parameter is not the last to get its gradient.
        self.head = torch.nn.Linear(width, 1)
        self.norm = torch.nn.BatchNorm1d(width) if norm else torch.nn.Tanh()
        self.body = torch.nn.Linear(width, width)
        self.pause = pause

    def forward(self, inputs):
        hidden = self.norm(self.body(inputs))
        self.pause("forward")
        if hidden.requires_grad:
            hidden.register_hook(lambda gradient: self.pause("backward"))
        return self.head(hidden)


class Optimizer(torch.optim.SGD):
    def __init__(self, parameters, pause, share=1):
        super().__init__(parameters, lr=0.01)
        self.pause, self.share = pause, share

    def step(self, closure=None):
        loss = super().step(closure)
        self.pause("optimizer", self.share)
        return loss


def backward(model, pause, shape=(4, 8)):
    pause("data")
    loss = model(torch.randn(shape)).square().mean()
    loss.backward()
    return loss


def train_step(model, optimizer, pause, shape=(4, 8)):
    optimizer.zero_grad()
    loss = backward(model, pause, shape)
    optimizer.step()
    return loss
