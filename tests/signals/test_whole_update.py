"""The update is the whole change of the weights from one step to the next, whoever makes it and wherever."""

import copy
import inspect
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from observer import Observer, diagnose, load
from tests.sharding.layouts import mesh
from tests.support.late_gpu import LateGpu
from tests.support.optimizers import SAM, Lookahead
from tests.support.ranks import on_ranks
from tests.support.toys import Memory, flat
from tests.support.versions import fully_shard, needs_fsdp2

each_way = pytest.mark.parametrize("how", ["step", "watch"])


def norm(tensors):
    return np.linalg.norm(flat(tensors))


class Loop:
    """A small classifier under Adam. It keeps the true norms, from float64 copies."""

    def __init__(self, dtype=torch.float32):
        self.model = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.Tanh(), nn.Linear(32, 4)).to(dtype)
        self.weights, self.dtype = list(self.model.parameters()), dtype
        self.optimizer = self.given = torch.optim.Adam(self.weights, 3e-3)
        self.truth = {"weight": {}, "gradient": {}, "update": {}}

    def observe(self, how="step", **options):
        self.how, options = how, {"directory": "record", "strict": True, "every": 4} | options
        self.observer = Observer(self.model, self.given, **options)
        return self.observer.watch() if how == "watch" else self.observer

    def backward(self, inputs=None):
        self.inputs = torch.randn(64, 8) if inputs is None else inputs
        loss = nn.functional.cross_entropy(self.model(self.inputs.to(self.dtype)).float(), self.inputs[:, :4].argmax(1))
        loss.backward()
        return loss

    def tell(self, loss):
        self.gradient = norm(weight.grad for weight in self.weights)
        if self.how == "step":
            self.observer.step(loss)

    def step(self):
        self.tell(self.backward())
        self.optimizer.step()
        self.finish_step()
        self.model.zero_grad()

    def finish_step(self):
        pass

    def train(self, steps):
        for _ in range(steps):
            number, before = len(self.truth["update"]), flat(self.weights)
            self.step()
            norms = np.linalg.norm(before), self.gradient, np.linalg.norm(flat(self.weights) - before)
            for series, value in zip(self.truth.values(), norms, strict=True):
                series[number] = value

    def check(self):
        run = load("record")
        for signal, series in self.truth.items():
            assert run.series(signal, "norm") == pytest.approx(series, rel=1e-6), signal
        ratios = {step: update / self.truth["weight"][step] for step, update in self.truth["update"].items()}
        assert run.series("update", "ratio") == pytest.approx(ratios, rel=2e-6)
        assert run.summary_steps("update") == run.summary_steps("weight")
        for step in run.summary_steps("update"):
            assert run.summary("update", "total_model", step).norm == pytest.approx(
                self.truth["update"][step], rel=1e-6
            )
        assert not any(run.scalar("skipped").values()) and len(run.problems) == (not run.finished)
        assert self.observer.alerts == diagnose(run) == []
        return run


class WithLookahead(Loop):
    def __init__(self, inner=False):
        super().__init__()
        self.optimizer = Lookahead(self.given)
        self.given = self.given if inner else self.optimizer


class WithMasters(Loop):
    """The optimizer's groups are in another order than the model's parameters."""

    def __init__(self, copy_back="copy", rate=3e-3):
        super().__init__(torch.bfloat16)
        self.masters, self.copy_back = [weight.detach().float() for weight in self.weights], copy_back
        groups = [{"params": self.masters[2:]}, {"params": self.masters[:2]}]
        self.optimizer = self.given = torch.optim.Adam(groups, rate)

    def tell(self, loss):
        super().tell(loss)
        for master, weight in zip(self.masters, self.weights, strict=True):
            master.grad, weight.grad = weight.grad.float(), None if self.copy_back == "load" else weight.grad

    def finish_step(self):
        if self.copy_back == "load":
            self.model.load_state_dict(dict(zip(self.model.state_dict(), self.masters, strict=True)))
        elif self.copy_back:
            for master, weight in zip(self.masters, self.weights, strict=True):
                weight.data.copy_(master)


class WithSAM(Loop):
    def __init__(self, tells="first", inner=False):
        super().__init__()
        self.optimizer, self.tells = SAM(self.weights, lr=0.1, momentum=0.9), tells
        self.given = self.optimizer.base_optimizer if inner else self.optimizer

    def step(self):
        loss, tells = self.backward(), self.tells if self.how == "step" else "second"
        if tells != "second":
            self.tell(loss)

        def second_pass():
            loss = self.backward(self.inputs)
            if tells == "second":
                self.tell(loss)

        if self.tells == "closure":
            self.optimizer.step(second_pass)
        else:
            self.optimizer.first_step(), second_pass(), self.optimizer.second_step()


class InBackward(Loop):
    def __init__(self, set_to_none=True):
        super().__init__()
        self.given, self.used = {weight: torch.optim.Adam([weight], 3e-3) for weight in self.weights}, []

        def step(weight):
            self.used.append(weight.grad.clone())
            self.given[weight].step()
            self.given[weight].zero_grad(set_to_none)

        for weight in self.weights:
            weight.register_post_accumulate_grad_hook(step)

    def step(self):
        self.used.clear()
        self.loss, self.gradient = self.backward(), norm(self.used)
        if self.how == "step":
            self.observer.step(self.loss)


class ScheduleFree(Loop):
    def __init__(self, kind):
        super().__init__()
        schedulefree, base = pytest.importorskip("schedulefree"), torch.optim.SGD(self.weights, 0.1)
        is_plain = kind == "plain"
        self.optimizer = (
            schedulefree.AdamWScheduleFree(self.weights) if is_plain else schedulefree.ScheduleFreeWrapper(base)
        )
        self.given = base if kind == "inner" else self.optimizer
        self.optimizer.train()


class Clamped(Loop):
    def __init__(self, start=0):
        super().__init__()
        self.start = start

    def finish_step(self):
        if len(self.truth["update"]) >= self.start:
            self.model[0].weight.data.clamp_(-0.3, 0.3)


class Manual(Loop):
    def __init__(self):
        super().__init__()
        self.given = None

    def step(self):
        self.tell(self.backward())
        for weight in self.weights:
            weight.data -= 0.1 * weight.grad
        self.model.zero_grad()


LOOPS = {
    "lookahead": WithLookahead,
    "lookahead's inner optimizer": partial(WithLookahead, inner=True),
    "masters": WithMasters,
    "masters, loaded": partial(WithMasters, "load"),
    "sam": WithSAM,
    "sam, after the second pass": partial(WithSAM, "second"),
    "sam with a closure": partial(WithSAM, "closure"),
    "sam's inner optimizer": partial(WithSAM, "second", inner=True),
    "in backward": InBackward,
    "in backward, zeroed": partial(InBackward, set_to_none=False),
    "schedule-free": partial(ScheduleFree, "plain"),
    "schedule-free wrapper": partial(ScheduleFree, "wrapper"),
    "schedule-free wrapper's inner optimizer": partial(ScheduleFree, "inner"),
    "clamped": Clamped,
    "clamped from an ordinary step": partial(Clamped, 6),
    "clamped from a snapshot": partial(Clamped, 20),
}


@each_way
@pytest.mark.parametrize("kind", LOOPS)
def test_the_norms_are_right_and_the_run_is_quiet(kind, how):
    loop = LOOPS[kind]()
    with loop.observe(how, every=20, sinks=[sink := Memory()]):
        loop.train(60 if how == "step" else 30)
    run = loop.check()
    charted = {step: values.get("update_ratio/total_model") for step, values in sink.calls}
    assert charted == pytest.approx(run.series("update", "ratio"), rel=1e-6)


@pytest.mark.parametrize("kind", [Clamped, WithMasters, Manual])
def test_on_either_path_and_without_an_optimizer(kind, each_path):
    loop = kind()
    with loop.observe():
        loop.train(7)
    loop.check()


@pytest.mark.parametrize("kind", [partial(Clamped, 6), WithMasters])
def test_on_a_device_whose_results_come_late(kind, monkeypatch):
    monkeypatch.setenv("OBSERVER_KERNELS", "portable")
    gpu, loop = LateGpu().install(monkeypatch), kind()
    with loop.observe(every=20):
        for _ in range(4):
            loop.train(3)
            gpu.catch_up()
    loop.check()


def test_masters_lend_their_state_and_their_rate_to_their_weights():
    loop = WithMasters(rate=1e-4)  # at which the norm's gain stands still in bfloat16
    with loop.observe(every=20):
        loop.train(61)
    run = loop.check()
    assert (run.blocks["0"].parameter_groups, run.blocks["1"].parameter_groups) == ((1,), (0,))
    moments = (loop.optimizer.state[master]["exp_avg"] for master in loop.masters[2:4])
    assert run.summary("exp_avg", "1", 60).norm == pytest.approx(norm(moments), rel=1e-6)
    assert run.series("gradient", "adam_rms")[0] == pytest.approx(1, rel=1e-3)


def faults(loop):
    with loop.observe(every=20) as observer:
        loop.train(60)
    return {alert.kind: alert for alert in observer.alerts}


def test_masters_that_are_never_copied_back():
    assert "Copy the masters" in faults(WithMasters(copy_back=None))["stuck_weights"].message


def test_an_optimizer_on_a_stale_float32_copy_has_no_masters():
    loop = Loop(torch.bfloat16)
    loop.optimizer = loop.given = torch.optim.Adam(copy.deepcopy(loop.model).float().parameters())
    assert list(faults(loop)) == ["not_optimized"]


def test_a_weight_without_a_master():
    loop = WithMasters()
    del loop.optimizer.param_groups[1]
    assert faults(loop)["not_optimized"].group == "0"


def test_gradients_that_are_not_cleared_under_a_wrapper():
    loop = WithLookahead()
    loop.model.zero_grad = lambda: None
    assert "gradients_not_cleared" in faults(loop)


def test_gradients_that_are_not_cleared_inside_backward():
    loop = InBackward()
    for optimizer in loop.given.values():
        optimizer.zero_grad = lambda set_to_none: None
    assert "gradients_not_cleared" in faults(loop)


@needs_fsdp2
@on_ranks(2)
def test_shards_that_are_clamped_after_the_step():
    model, truth = fully_shard(Loop().model, mesh=mesh(dp=2)), {}
    optimizer = torch.optim.Adam(model.parameters())
    with Observer(model, optimizer, directory="record", every=3, strict=True) as observer:
        for step in range(5):
            before = flat(weight.full_tensor() for weight in model.parameters())
            model(torch.randn(9, 8)).square().mean().backward()
            observer.step()
            optimizer.step(), optimizer.zero_grad()
            with torch.no_grad():
                model[0].weight.clamp_(-0.3, 0.3)
            truth[step] = np.linalg.norm(flat(weight.full_tensor() for weight in model.parameters()) - before)
    torch.distributed.barrier()
    assert load("record").series("update", "norm") == pytest.approx(truth, rel=1e-6)


@each_way
@pytest.mark.parametrize("kind", [Loop, Clamped, WithMasters])
def test_a_loaded_checkpoint_and_swapped_averages_are_no_update(kind, how):
    loop = kind()
    checkpoint = copy.deepcopy(loop.model.state_dict())
    with loop.observe(how):
        loop.train(5)
        kept = [weight.detach().clone() for weight in loop.weights]
        loop.model.eval()
        for weight in loop.weights:
            weight.data.mul_(0.5)
        loop.observer.state_dict()
        for weight, values in zip(loop.weights, kept, strict=True):
            weight.data.copy_(values)
        loop.model.train()
        loop.train(1)
        kept = copy.deepcopy(loop.model.eval().state_dict())
        loop.model.load_state_dict(checkpoint), loop.model.load_state_dict(kept), loop.model.train()
        for steps in (1, 2, 1):  # after an ordinary step, a snapshot and the last step
            loop.train(steps)
            loop.model.load_state_dict(checkpoint)
    assert load("record").series("update", "norm") == pytest.approx(loop.truth["update"], rel=1e-6)


@each_way
@pytest.mark.parametrize("kind", ["plain", "wrapper", "inner"])
def test_the_eval_mode_of_a_schedule_free_optimizer_is_no_update(kind, how):
    loop = ScheduleFree(kind)
    with loop.observe(how):
        for _ in range(3):
            loop.optimizer.train()
            loop.train(3)
            loop.optimizer.eval()
            loop.observer.state_dict()
    assert load("record").series("update", "norm") == pytest.approx(loop.truth["update"], rel=1e-4)


@pytest.mark.parametrize("kind", [WithLookahead, WithMasters, Clamped, InBackward])
def test_a_checkpoint_has_its_last_step_whole_and_the_run_resumes(kind):
    loop = kind()
    with loop.observe() as observer:
        loop.train(5)
        state = observer.state_dict()
        loop.check()
    with loop.observe() as observer:
        observer.load_state_dict(state)
        loop.train(3)
    loop.check()


def test_a_step_that_waits_for_its_update_is_in_the_record_already():
    loop = WithMasters()
    with loop.observe(every=1):  # a snapshot is flushed at once
        loop.train(3)
        assert load("record").series("gradient", "norm") == pytest.approx(loop.truth["gradient"], rel=1e-6)


def test_a_scaler_and_check_still_skip_steps_whose_update_would_come_late():
    loop, scaler, truth = Clamped(), torch.amp.GradScaler("cpu"), {}
    with loop.observe(scaler=scaler) as observer:
        for step in range(8):
            before, loss = flat(loop.weights), loop.model(torch.randn(9, 8)).square().mean()
            scaler.scale(loss * (1e38 if step == 3 else 1)).backward()
            observer.step(torch.nan if step == 5 else loss)
            if not observer.check():
                scaler.step(loop.optimizer), scaler.update(), loop.finish_step()
            loop.model.zero_grad()
            truth[step] = np.linalg.norm(flat(loop.weights) - before)
    run = load("record")
    assert [step for step, skipped in run.scalar("skipped").items() if skipped] == [3, 5]
    assert run.series("update", "norm") == pytest.approx({step: size for step, size in truth.items() if size}, rel=1e-6)


def test_steps_inside_backward_get_the_loss_and_the_number_of_the_call_that_follows():
    loop, losses, updates = InBackward(), {}, {}
    with loop.observe("by hand") as observer:
        for step in range(10, 20):
            before = flat(loop.weights)
            loop.step()
            if step % 3 == 0:
                observer.step(loop.loss, step=step)
                losses[step], updates[step] = loop.loss.item(), np.linalg.norm(flat(loop.weights) - before)
    run = load("record")
    assert (run.scalar("loss"), run.problems) == (losses, [])
    assert run.series("update", "norm") == pytest.approx(updates, rel=1e-6)


def test_a_hooked_wrapper_copies_and_pickles_and_is_left_as_it_was():
    loop = ScheduleFree("wrapper")
    signature = inspect.signature(loop.optimizer.step)
    with loop.observe("watch"):
        loop.train(2)
        assert inspect.signature(loop.optimizer.step) == signature  # in which frameworks look for `closure`
        for twin in (copy.deepcopy(loop.optimizer), pickle.loads(pickle.dumps(loop.optimizer))):
            twin.step()
            assert (twin.param_groups[0]["k"], loop.optimizer.param_groups[0]["k"]) == (3, 2)
        assert not pickle.loads(pickle.dumps(loop.model))._load_state_dict_pre_hooks
    assert "step" not in vars(loop.optimizer) and not loop.model._load_state_dict_pre_hooks
    loop.check()
