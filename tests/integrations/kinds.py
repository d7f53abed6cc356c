"""The kinds of loop that every way in must meet, and their figures in float64."""

import math
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.integrations import by_hand

BATCHES, EPOCHS, LIMIT = 6, 2, 0.5


@dataclass(frozen=True)
class Kind:
    accumulate: int = 1  # 4 leaves two micro-batches for the last step of each epoch
    scaler: bool = False
    clip: str | None = "norm"
    optimizers: int = 1
    fused: bool = False
    closure: bool = False
    checkpointing: str | None = None
    compiled: bool = False


KINDS = {
    "plain": Kind(clip=None),
    "accumulation": Kind(accumulate=2),
    "uneven accumulation": Kind(accumulate=4),
    "a scaler that overflows": Kind(accumulate=2, scaler=True),
    "a scaler and a fused optimizer": Kind(scaler=True, fused=True, clip=None),
    "clipping by norm": Kind(),
    "clipping by value": Kind(clip="value"),
    "clipping by hand": Kind(clip="hand", accumulate=2),
    "several optimizers": Kind(optimizers=2, accumulate=2),
    "a closure": Kind(closure=True),
    "checkpointing": Kind(checkpointing="non-reentrant", accumulate=2),
    "reentrant checkpointing": Kind(checkpointing="reentrant"),
    "torch.compile": Kind(compiled=True, accumulate=2),
}


class Net(by_hand.Net):
    def __init__(self, kind):
        super().__init__()
        self.checkpointing = kind.checkpointing

    def forward(self, x, labels):
        hidden = self.first(x).tanh()
        if self.checkpointing:
            return {"loss": checkpoint(self.head, hidden, labels, use_reentrant=self.checkpointing == "reentrant")}
        return {"loss": self.head(hidden, labels)}

    def head(self, hidden, labels):
        return (self.second(hidden) - labels).square().mean()


def scaler_for(kind):
    """Its scale overflows float32 at first, and again as it grows."""
    return torch.amp.GradScaler("cpu", init_scale=2.0**127, growth_interval=2, enabled=kind.scaler)


def optimizers_for(kind, net):
    parts = [net] if kind.optimizers == 1 else [net.first, net.second]
    return [torch.optim.AdamW(part.parameters(), 0.01, weight_decay=0, fused=kind.fused) for part in parts]


def clip(kind, parameters):
    parameters = list(parameters)
    if kind.clip == "norm":
        nn.utils.clip_grad_norm_(parameters, LIMIT)
    elif kind.clip == "value":
        nn.utils.clip_grad_value_(parameters, LIMIT)
    elif kind.clip == "hand":
        for parameter in parameters:
            parameter.grad.data.clamp_(-LIMIT, LIMIT)


def steps_of(kind):
    batches = list(by_hand.loader())
    return [batches[start : start + kind.accumulate] for start in range(0, BATCHES, kind.accumulate)] * EPOCHS


def compiled(kind, net, graphs):
    torch.compiler.reset()
    return torch.compile(net, backend=lambda graph, inputs: graphs.append(graph) or graph) if kind.compiled else net


def float64_figures(weights, micro_batches, divisor, make=Net):
    """The loss and each layer's gradient norm at these weights, from a float64 twin."""
    twin = make(Kind()).double()
    twin.load_state_dict({name: value.double() for name, value in weights.items()})
    loss = sum(twin(batch["x"].double(), batch["labels"].double())["loss"] for batch in micro_batches) / divisor
    loss.backward()
    norms = {name: by_hand.norm(each.grad for each in layer.parameters()) for name, layer in twin.named_children()}
    return {"loss": loss.item(), by_hand.TOTAL: math.hypot(*norms.values()), **norms}


def check_record(run, truth, *, prefix="", has_loss=True):
    taken = {step: figures for step, figures in enumerate(truth) if not figures["skipped"]}
    skipped = run.scalar("skipped")
    assert skipped == {step: figures["skipped"] for step, figures in enumerate(truth)}, (skipped, truth)
    assert (run.after_clipping, run.problems, run.alerts) == (False, [], []), (run.problems, run.alerts)
    for name in (by_hand.TOTAL, "first", "second"):
        found = run.series("gradient", "norm", name if name == by_hand.TOTAL else prefix + name)
        expected = {step: figures[name] for step, figures in taken.items()}
        assert {step: found.get(step) for step in taken} == pytest.approx(expected, rel=1e-6), (name, found, expected)
    if has_loss:
        losses = run.scalar("loss")
        expected = {step: figures["loss"] for step, figures in enumerate(truth)}
        assert losses == pytest.approx(expected, rel=1e-6), (losses, expected)


def assert_identical(weights, others):
    assert all(torch.equal(*pair) for pair in zip(weights, others, strict=True))
