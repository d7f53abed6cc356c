"""A closed Observer leaves torch as it found it, and is freed at once.

The tests run on a rank, since other tests leave Observers open in pytest's own process.
"""

import gc
import weakref

import pytest
import torch
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.modules import module as modules
from torch.optim import optimizer as optimizers

from observer import Observer, load
from tests.support.ranks import on_ranks, stop_ranks
from tests.support.toys import G, backward, mlp

WAYS = ["step()", "watch()", "watch() of a model", "watch() alone", "single calls"]
PATCHED = {
    "backward": (torch.autograd, "backward"),
    "scale": (torch.amp.GradScaler, "scale"),
    "step": (torch.amp.GradScaler, "step"),
}


@pytest.fixture(autouse=True, scope="module")
def new_ranks():
    stop_ranks()


def state_of_torch():
    hooks = {
        name: dict(value)
        for holder in (optimizers, modules)
        for name, value in vars(holder).items()
        if name.startswith("_global_") and isinstance(value, dict)
    }
    scalers = [dict(vars(kind)) for kind in (torch.amp.GradScaler, ShardedGradScaler)]
    return torch.autograd.backward, torch.Tensor.backward, scalers, hooks


class Training:
    """A model of its own under a scaler. Every step has the loss 25 and the gradient norm 5."""

    def __init__(self, way, directory="record"):
        gc.collect()  # for `watch()` alone, which would find earlier tests' models
        self.way = way
        self.model = G()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0)
        self.scaler = torch.amp.GradScaler("cpu")
        given = {"watch() alone": [], "watch() of a model": [self.model], "single calls": [self.model]}
        self.observer = Observer(*given.get(way, [self.model, self.optimizer]), directory=directory, strict=True)
        if way.startswith("watch()"):
            self.observer.watch()

    def step(self):
        self.optimizer.zero_grad()
        self.scaler.scale(self.model()).backward()
        if self.way == "step()":
            self.observer.step()
        elif self.way == "single calls":
            self.observer.log_gradient_norm()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def close(self, steps):
        self.observer.close()
        run = load(self.observer.directory)
        norms = run.series("gradient", "norm")
        assert norms == pytest.approx(dict.fromkeys(range(steps), 5), rel=1e-6), norms
        assert self.way == "single calls" or run.scalar("loss") == dict.fromkeys(range(steps), 25)


@pytest.mark.parametrize("way", WAYS)
@on_ranks(1)
def test_close_undoes_every_patch_and_hook(way):
    before = state_of_torch()
    training = Training(way)
    training.step()
    assert state_of_torch() != before
    training.close(1)
    assert state_of_torch() == before
    assert not training.optimizer._optimizer_step_pre_hooks and not training.optimizer._optimizer_step_post_hooks
    assert not training.model._forward_hooks and not training.model._forward_pre_hooks
    assert not training.model.w._backward_hooks and not training.model.w._post_accumulate_grad_hooks


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("ways", [("watch()", "watch()"), ("watch() of a model", "step()"), ("single calls",) * 2])
@on_ranks(1)
def test_two_observers_close_in_either_order(ways, order):
    before = state_of_torch()
    trainings = [Training(way, f"record-{place}") for place, way in enumerate(ways)]
    for training in trainings:
        training.step()
    sooner, later = (trainings[place] for place in order)
    sooner.close(1)
    later.step()
    later.close(2)
    assert state_of_torch() == before


def lay_over(owner, name, calls):
    """Patch as another library would. Returns what it found."""
    found = getattr(owner, name)

    def theirs(*args, **kwargs):
        calls.append(name)
        return found(*args, **kwargs)

    setattr(owner, name, theirs)
    return found


@pytest.mark.parametrize("target", PATCHED)
@on_ranks(1)
def test_a_patch_over_ours_stays_and_ours_goes_at_the_first_call_after_it(target):
    owner, name = PATCHED[target]
    before = state_of_torch()
    calls = []
    first = Training("watch()", "first")
    ours = lay_over(owner, name, calls)
    theirs = getattr(owner, name)
    first.step()
    first.close(1)
    first.step()
    assert getattr(owner, name) is theirs and len(calls) == 2

    second = Training("watch()", "second")
    second.step()
    second.close(1)
    assert getattr(owner, name) is theirs and len(calls) == 3

    setattr(owner, name, ours)  # which is how the other library undoes its patch
    first.step()
    assert state_of_torch() == before


@pytest.mark.parametrize("target", PATCHED)
@on_ranks(1)
def test_a_patch_over_ours_that_goes_first_leaves_nothing(target):
    owner, name = PATCHED[target]
    before = state_of_torch()
    training = Training("watch()")
    ours = lay_over(owner, name, [])
    training.step()
    setattr(owner, name, ours)
    training.step()
    training.close(2)
    assert state_of_torch() == before


@pytest.mark.parametrize("target", PATCHED)
@on_ranks(1)
def test_a_patch_under_ours_that_goes_first_is_not_put_back_and_blinds_no_later_observer(target):
    owner, name = PATCHED[target]
    before = state_of_torch()
    original = lay_over(owner, name, [])
    first = Training("watch()", "first")
    first.step()
    setattr(owner, name, original)  # This takes our patch away too.
    second = Training("watch()", "second")
    second.step()
    second.close(1)
    first.close(1)
    assert state_of_torch() == before


@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize("way", WAYS)
@on_ranks(1)
def test_a_closed_observer_and_its_model_are_freed_without_the_collector(way, activations):
    def train(directory):
        model = mlp()
        optimizer = torch.optim.AdamW(model.parameters())
        given = {"watch() alone": [], "watch() of a model": [model], "single calls": [model]}
        options = {"directory": directory, "every": 2, "activations": activations, "strict": True}
        with Observer(*given.get(way, [model, optimizer]), **options) as observer:
            if way.startswith("watch()"):
                observer.watch()
            for _ in range(3):
                loss = backward(model)
                if way == "step()":
                    observer.step(loss)
                elif way == "single calls":
                    observer.log_gradient_norm()
                optimizer.step()
                optimizer.zero_grad()
        held = {"observer": observer, "model": model, "optimizer": optimizer, "weight": model[0].weight}
        return {name: weakref.ref(each) for name, each in held.items()}

    train("first")  # Imports and compilers make cycles, which hold the frames that called them.
    gc.collect()
    gc.disable()
    try:
        alive = [name for name, reference in train("second").items() if reference() is not None]
    finally:
        gc.enable()
    assert not alive, alive
