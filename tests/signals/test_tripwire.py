"""A tripwire acts before any use of the gradients, and changes no result."""

import copy
import io
import operator
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from observer.signals.tripwire import Tripwire

pytestmark = pytest.mark.usefixtures("no_compiler_met")


def backward(model):
    model(torch.arange(12.0).view(3, 4)).square().sum().backward()
    return [each.grad for each in model.parameters()]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))


def values(gradients):
    return [each.tolist() for each in gradients]


def saved(gradients):
    torch.save(gradients, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def clip(model):
    return nn.utils.clip_grad_norm_(model.parameters(), 0.1)


USES = {
    "clip by norm": lambda model, _: clip(model),
    "clip by value": lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 0.1),
    "clip by value, foreach": lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 0.1, foreach=True),
    "method": lambda _, gradients: gradients[2].clamp_(0, 0.1),
    "operator": lambda _, gradients: operator.imul(gradients[1], 0.5),
    "reflected operator": lambda _, gradients: 2 * gradients[1],
    "item": lambda _, gradients: operator.setitem(gradients[1], 0, 1.0),
    "through data": lambda _, gradients: gradients[1].data.zero_(),
    "new data": lambda _, gradients: setattr(gradients[1], "data", torch.ones(4)),
    "list": lambda _, gradients: torch._foreach_mul_(gradients, 2),
    "own list": lambda _, gradients: torch._foreach_mul_(type("Own", (list,), {})(gradients), 2),
    "out": lambda _, gradients: torch.add(torch.ones(4), 1, out=gradients[1]),
    "aten": lambda _, gradients: torch.ops.aten.mul_.Scalar(gradients[0], 2),
    "numpy": lambda _, gradients: np.asarray(gradients[0]).fill(0),
    "save": lambda _, gradients: saved(gradients),
    "deep copy": lambda _, gradients: copy.deepcopy(gradients),
    "optimizer": lambda model, _: torch.optim.Adam(model.parameters(), fused=True).step(),
}


@pytest.mark.parametrize("use", USES)
def test_each_wire_acts_once_before_the_first_use(use):
    before, expected = values(plain := backward(twin := network())), USES[use](twin, plain)
    gradients, seen = backward(model := network()), []
    wires = [Tripwire(gradients, lambda: seen.append(values(gradients))) for _ in range(2)]
    assert not seen
    assert repr(USES[use](model, gradients)) == repr(expected)
    assert seen == [before, before]
    assert all(type(each) is torch.Tensor and not vars(each) for each in gradients)
    assert (values(gradients), values(model.parameters())) == (values(plain), values(twin.parameters()))
    assert [wire.cut() for wire in wires] == [None, None]


def test_a_forward_pass_does_not_trip_it_and_cutting_one_leaves_the_other():
    gradients, seen = backward(model := network()), []
    first, _ = Tripwire(gradients, action := lambda: seen.append(1)), Tripwire(gradients[:1], lambda: seen.append(2))
    model(torch.ones(4))
    assert first.cut() is action
    gradients[1].sum()
    assert not seen
    gradients[0].sum()
    assert seen == [2]


def test_it_does_not_act_on_gradients_that_changed_unseen():
    gradients, seen = backward(model := network()), []
    wire = Tripwire(gradients, lambda: seen.append(1))
    backward(model)
    clip(model)
    assert not seen and wire.cut() is None


def test_once_cut_it_keeps_no_gradient_alive():
    gradients = backward(model := network())
    wire, reference = Tripwire(gradients, gradients.copy), weakref.ref(gradients[0])
    del gradients
    wire.cut()
    model.zero_grad()
    assert reference() is None


@pytest.mark.parametrize("alias", [lambda g: g.data, lambda g: g[0], lambda g: g.numpy(), lambda g: g.detach()])
def test_it_does_not_fit_a_gradient_that_can_be_changed_through_another_tensor(alias):
    gradients = backward(network())
    other = alias(gradients[2])
    assert not Tripwire.fits(gradients)
    del other
    assert Tripwire.fits(gradients)


def test_a_tensor_that_takes_on_the_class_of_a_gradient_still_works():
    wire = Tripwire(gradients := backward(network()), list)
    stray = torch.ones(2).as_subclass(type(gradients[0]))
    assert (stray + 1).tolist() == [2, 2] and wire.cut() is None


def test_it_fits_plain_dense_tensors_only():
    gradients = backward(network())
    assert Tripwire.fits(gradients)
    assert not Tripwire.fits([*gradients, torch.ones(1).as_subclass(type("Own", (torch.Tensor,), {})).clone()])
    assert not Tripwire.fits([*gradients, torch.ones(1).to_sparse()])


@pytest.mark.parametrize("wired_from", [0, 1])
def test_compiled_code_is_compiled_again_once_at_most(wired_from):
    torch.compiler.reset()
    graphs, seen, model = [], [], network()
    compiled = torch.compile(clip, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for step in range(12):
        model.zero_grad()
        before = values(gradients := backward(model))
        if step >= wired_from and Tripwire.fits(gradients):
            Tripwire(gradients, lambda gradients=gradients: seen.append(values(gradients)))
        compiled(model)
        assert values(gradients) != before
    assert seen == [before] and len(graphs) == 1 + wired_from
