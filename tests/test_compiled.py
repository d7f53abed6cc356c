"""Whatever a compiled training step calls gives what it gives in a plain one."""

import inspect

import pytest
import torch
from torch import nn

import observer
from observer import Observer, load
from tests.support.toys import Memory


def first(model):
    return model[0].weight


CALLS = {
    "step": lambda own: own.step(),
    "new": lambda own: Observer(own.model).get_weight_norm(),
    "assignment": lambda own: setattr(own, "target_modules", ["0"]),
    "watch": lambda own: own.watch().model,
    "snapshot": lambda own: own.snapshot(),
    "state_dict": lambda own: own.state_dict()["next_step"],
    "get_weight_norm": lambda own: own.get_weight_norm(),
    "get_gradient_norm": lambda own: own.get_gradient_norm(),
    "get_weights": lambda own: own.get_weights(),
    "get_gradients": lambda own: own.get_gradients(),
    "get_statistics": lambda own: own.get_statistics("gradients"),
    "get_something": lambda own: own.get_something("weight_norm"),
    "get_something_from_targets": lambda own: own.get_something_from_targets(observer.weight_norm_fn),
    "log_gradient_norm": lambda own: own.log_gradient_norm(),
    "log_weight_norm": lambda own: own.log_weight_norm(),
    "log_statistics": lambda own: own.log_statistics(),
    "log_distribution": lambda own: own.log_distribution("weights"),
    "log_weights_distribution": lambda own: own.log_weights_distribution(),
    "log_gradients_distribution": lambda own: own.log_gradients_distribution(),
    "log_histograms": lambda own: own.log_histograms({"first": first(own.model)}),
    "summarize": lambda own: observer.summarize(first(own.model).grad),
    "grad_norm": lambda own: observer.grad_norm(own.model.parameters()),
    "weight_norm_fn": lambda own: observer.weight_norm_fn(own.model),
    "gradient_norm_fn": lambda own: observer.gradient_norm_fn(own.model),
    "weights_fn": lambda own: observer.weights_fn(own.model),
    "gradients_fn": lambda own: observer.gradients_fn(own.model),
}


def test_no_call_is_left_out():
    assert {name for name, _ in inspect.getmembers(Observer) if name.startswith(("get_", "log_"))} <= CALLS.keys()


def train(call, directory, wrap):
    torch.manual_seed(0)
    model, sink = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)), Memory()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.125)
    with Observer(model, optimizer, target_modules=["0", "2"], directory=directory, sinks=[sink], strict=True) as own:

        @wrap
        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            result = call(own)
            optimizer.step()
            return result

        return repr(([step(x) for x in torch.randn(3, 5, 4)], sink.calls))


@pytest.mark.parametrize("name", CALLS)
def test_a_call_in_a_compiled_step(name):
    torch.compiler.reset()
    compiled = train(CALLS[name], "compiled", lambda step: torch.compile(step, backend="eager"))
    assert compiled == train(CALLS[name], "plain", lambda step: step)
    if name == "step":
        assert load("compiled").to_arrow().equals(load("plain").to_arrow())
