"""Wherever a forward pass keeps its state, training with side passes or probes ends with the same bits."""

import dataclasses
import itertools
import random
import threading
from collections import defaultdict, deque
from functools import lru_cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from observer import Observer, compute_gradient_norm_stats, compute_gradient_norms, load, replay

CALLS = 0
SEEN = []
TOTAL = torch.zeros(())


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


class Meter:
    def __init__(self):
        self.count = 0
        self.lock = threading.Lock()

    def tick(self):
        with self.lock:
            self.count += 1
        return self.count


def counter():
    count = 0

    def tick():
        nonlocal count
        count += 1
        return count

    return tick


def grown(container):
    container.append(1)
    return len(container)


def increased(owner):
    owner.count += 1
    return owner.count


def through_numpy(tensor):
    tensor.detach().numpy()[0] += 1
    return tensor[0].item()


def through_an_alias(pair):
    whole, part = pair
    part.add_(1)
    return whole.tolist()[1]


def with_a_new_value(parameter):
    parameter.data = parameter.data + 1
    return parameter.item()


def in_a_global(_):
    global CALLS
    CALLS += 1
    return CALLS


def in_the_class(_):
    Net.count += 1
    return Net.count


def large():
    """It is too large to be copied beforehand."""
    return torch.zeros(1 << 15)


def frozen(tensor):
    return nn.Parameter(tensor, requires_grad=False)


def normalise(norm):
    norm(torch.arange(2.0)[:, None].expand(2, norm.num_features))
    return norm.running_mean[0].item()


# Each kind has a function that makes the state, and one that advances it and gives a number.
HELD = {
    "tensor": (lambda: torch.zeros(()), lambda state: state.add_(1).item()),
    "large tensor": (large, lambda state: state[:1].add_(1).item()),
    "out=": (large, lambda state: torch.add(state, 1, out=state)[0].item()),
    "foreach": (lambda: [large()], lambda state: (torch._foreach_add_(state, 1), state[0][0].item())[1]),
    "resized": (large, lambda state: len(state.resize_(len(state) + 1)) % 8),
    "aliases": (lambda: (whole := large(), whole[1:]), through_an_alias),
    "numpy view": (lambda: frozen(large()), through_numpy),
    "parameter.data": (lambda: nn.Parameter(large()), lambda state: (state.data.add_(1), state[0].item())[1]),
    "parameter.data =": (lambda: frozen(torch.zeros(())), with_a_new_value),
    "sparse": (lambda: torch.ones(1).to_sparse(), lambda state: state.mul_(2).to_dense().item()),
    "batch norm": (lambda: nn.BatchNorm1d(1 << 15, affine=False), normalise),
    "list": (list, grown),
    "deque": (lambda: deque(maxlen=50), grown),
    "long deque": (lambda: deque([torch.ones(1)] * 20_000), lambda state: grown(state) % 8),
    "nested": (lambda: {"a": (defaultdict(list),)}, lambda state: grown(state["a"][0]["b"])),
    "namespace": (lambda: SimpleNamespace(count=0), increased),
    "slots": (Slotted, increased),
    "bound method": (lambda: Meter().tick, lambda state: state()),
    "built-in method": (lambda: [3, 1, 4, 1, 5, 9, 2, 6].pop, lambda state: state()),
    "partial": (lambda: partial(grown, []), lambda state: state()),
    "closure": (counter, lambda state: state()),
    "cached function": (lambda: lru_cache(lambda: torch.rand(()).item()), lambda state: state()),
    "array": (lambda: np.zeros(1), lambda state: np.add(state, 1, out=state)[0]),
    "count": (itertools.count, next),
    "torch generator": (torch.Generator, lambda state: torch.rand((), generator=state).item()),
    "numpy generator": (lambda: np.random.default_rng(0), lambda state: state.random()),
    "python generator": (lambda: random.Random(0), lambda state: state.random()),
    "global number": (int, in_a_global),
    "global tensor": (int, lambda _: TOTAL.add_(1).item()),
    "class attribute": (int, in_the_class),
}
# A probe lets a hook write to such a list, so that the user can see what it saw.
OUTSIDE = {"global list": (int, lambda _: grown(SEEN))}
KINDS = HELD | OUTSIDE


class Net(nn.Module):
    count = 0

    def __init__(self, make, advance):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.last = nn.Linear(4, 2)
        self.state = make()
        self.advance = advance
        self.compiled = torch.compile(nn.Tanh(), backend="eager")

    def forward(self, x):
        return self.last(self.compiled(self.first(x)) + self.advance(self.state) / 8)


def loss_of(model, x):
    return model(x).square().mean()


def train(kind, *, observed=False, probed=False):
    global CALLS
    CALLS = Net.count = 0
    SEEN.clear()
    TOTAL.zero_()
    torch.manual_seed(0)
    model = Net(*KINDS[kind])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    observer = Observer(model, optimizer, activations=True, every=2, strict=True) if observed else None
    for x in torch.randn(3, 2, 4):
        loss = loss_of(model, x)
        if probed:
            replay(model, x, loss_of)
            compute_gradient_norms(model, x, None, None)
            compute_gradient_norm_stats(model, {"x": x})
        loss.backward()
        if observer:
            observer.step(loss)
        optimizer.step()
        optimizer.zero_grad()
    if observer:
        observer.close()
        assert list(load(observer.directory).table("logits", "max").steps) == [
            0,
            2,
        ]  # These come from whole side passes.
    return [value.numpy().tobytes() for value in model.state_dict().values()]


@pytest.mark.parametrize("kind", KINDS)
def test_side_passes_change_nothing(kind):
    assert train(kind, observed=True) == train(kind)


@pytest.mark.parametrize("kind", HELD)
def test_probes_change_nothing(kind):
    assert train(kind, probed=True) == train(kind)
