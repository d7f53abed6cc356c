"""What `step()` and `watch()` record, on loops whose answers are known."""

import copy
import math
import random

import numpy as np
import pytest
import torch
from torch import nn

from observer import Observer, ObserverWarning, load
from tests.support.dispatch import Operations, count_transfers
from tests.support.toys import G, Memory, backward, flat, mlp, train
from tests.support.wandb_log import charted


def recording(model, optimizer=None, *others, **options):
    return Observer(model, optimizer, *others, **{"directory": "record", "strict": True} | options)


def test_one_step_by_hand():
    model = G()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with recording(model, optimizer) as observer:
        model((3.0, 0.0)).backward()
        model((0.0, 4.0)).backward()
        observer.step(2.5)
        optimizer.step()
    run = load("record")
    assert (run.steps, run.groups, run.finished) == ([0], ["total_model", "G"], True)
    expected = {("gradient", "norm"): 5, ("weight", "norm"): 5, ("update", "norm"): 0.5, ("update", "ratio"): 0.1}
    assert {key: run.series(*key, "G")[0] for key in expected} == pytest.approx(expected)
    scalars = {name: run.scalar(name)[0] for name in run.scalars}
    assert scalars == {"loss": 2.5, "lr/0": 0.1, "skipped": 0, "after_clipping": 0, "clip_factor": 1}
    assert run.summary("update", "G", 0).mean == pytest.approx(-0.35)


def test_before_and_after_clipping_have_different_names(wandb_run):
    model = G()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with recording(model, optimizer) as a, recording(model, optimizer, directory="b", name="b") as b:
        for _ in range(2):
            model().backward()
            a.step()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            b.step(after_clipping=True)
            optimizer.step()
            optimizer.zero_grad()
    stepped, watched = load("record"), load("b")
    assert stepped.series("gradient", "norm") == pytest.approx({0: 5, 1: 5})
    assert stepped.series("gradient", "clipped_norm") == pytest.approx({0: 1, 1: 1})
    assert watched.series("gradient", "norm") == pytest.approx({0: 1, 1: 1})
    assert stepped.scalar("clip_factor") == pytest.approx({0: 0.2, 1: 0.2})
    assert (stepped.after_clipping, watched.after_clipping) == (False, True)
    assert "clip_factor" not in watched.scalars
    for key, value in {"gradient_norm": 5, "gradient_clipped_norm": 1, "b/clipped_gradient_norm": 1}.items():
        assert dict(charted(wandb_run, f"{key}/total_model")) == pytest.approx({0: value, 1: value})


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_the_clipped_norm_of_a_model_that_is_too_large_to_read_twice(clip):
    model, expected = mlp(400, 400, 3), {}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with recording(model, optimizer) as observer:
        for step in range(3):
            observer.step(backward(model))
            clip(model.parameters(), 0.002)
            expected[step] = np.linalg.norm(flat(each.grad for each in model.parameters()))
            optimizer.step()
            optimizer.zero_grad()
    assert load("record").series("gradient", "clipped_norm") == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("unscale", ["never", "before", "after"])
@pytest.mark.parametrize("fused", [False, True])
def test_under_a_grad_scaler(unscale, fused, each_path):
    model, scaler = G(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    with recording(model, optimizer, scaler=scaler, every=2) as observer:
        for step in range(5):
            scaler.scale(model((3.0, 1e36 if step in (1, 4) else 4.0))).backward()
            actions = [observer.step]
            if unscale != "never":
                actions.insert(unscale == "after", lambda: scaler.unscale_(optimizer))
            for action in actions:
                action()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    run = load("record")
    assert run.series("gradient", "norm") == pytest.approx({0: 5, 1: math.inf, 2: 5, 3: 5, 4: math.inf})
    assert run.scalar("skipped") == {0: 0, 1: 1, 2: 0, 3: 0, 4: 1}
    assert run.scalar("loss_scale") == {0: 65536, 1: 65536, 2: 32768, 3: 32768, 4: 32768}
    assert run.scalar("clip_factor") == {0: 1, 2: 1, 3: 1}
    assert list(run.series("update", "norm")) == [0, 2, 3]
    assert run.summary("gradient", "G", 2).quantile(0) == 3
    assert run.series("gradient", "adam_rms") == pytest.approx({0: 1, 2: 1})
    assert not run.alerts


@pytest.mark.parametrize("fused", [False, True])
def test_watch_under_a_grad_scaler_that_it_was_not_given(fused):
    model, scaler = G(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    with recording(model, optimizer).watch():
        scaler.scale(model()).backward()
        scaler.step(optimizer)
    assert load("record").series("gradient", "norm") == pytest.approx({0: 5})


class Nested(torch.optim.SGD):
    def __init__(self, parameters):
        torch.optim.SGD([torch.ones(1)])  # once its base has been used too, a subclass fires hooks twice
        super().__init__(parameters, lr=0.1)

    def step(self, closure=None):
        super().step(closure)
        with torch.no_grad():
            self.param_groups[0]["params"][0].mul_(0.9)


def matrices(model, wanted=True):
    return [each for each in model.parameters() if (each.dim() == 2) == wanted]


OPTIMIZERS = {
    "sgd, nesterov": lambda m: [torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9, nesterov=True, foreach=True)],
    "adamw": lambda m: [torch.optim.AdamW(m.parameters())],
    "adamw, fused": lambda m: [torch.optim.AdamW(m.parameters(), fused=True)],
    "adafactor": lambda m: [torch.optim.Adafactor(m.parameters())],
    "lbfgs": lambda m: [torch.optim.LBFGS(m.parameters(), lr=0.1, max_iter=3)],
    "subclass": lambda m: [Nested(m.parameters())],
}
if hasattr(torch.optim, "Muon"):
    OPTIMIZERS["muon and adamw"] = lambda m: [torch.optim.Muon(matrices(m)), torch.optim.AdamW(matrices(m, False))]


@pytest.mark.parametrize("how", ["step", "watch", "step in a closure", "watch with a closure"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_any_optimizer(kind, how):
    model, inputs = mlp(), torch.randn(9, 6)
    first, *others = optimizers = OPTIMIZERS[kind](model)
    observer, gradients, expected = recording(model, optimizers, every=2), [], []
    if "watch" in how:
        observer.watch()

    def closure():
        model.zero_grad()
        (loss := model(inputs).square().mean()).backward()
        gradients.append(np.linalg.norm(flat(each.grad for each in model.parameters())))
        if how == "step in a closure":
            observer.step(loss)
        return loss

    with observer:
        for _ in range(3):
            gradients.clear()
            before = flat(model.parameters())
            if "closure" not in how:
                loss = closure()
            if how == "step":
                observer.step(loss)
            first.step(closure) if "closure" in how or kind == "lbfgs" else first.step()
            for optimizer in others:
                optimizer.step()
            expected.append((gradients[0], np.linalg.norm(before), np.linalg.norm(flat(model.parameters()) - before)))
    run = load("record")
    for column, signal in enumerate(("gradient", "weight", "update")):
        assert run.series(signal, "norm") == pytest.approx({n: row[column] for n, row in enumerate(expected)}, rel=1e-6)
    assert run.summary_steps("update") == [0, 2]
    if kind == "lbfgs":
        assert list(run.summaries("prev_flat_grad", 2)) == ["total_model"]


def test_optimizers_that_take_turns():
    model = nn.ModuleList([G(), G()])
    optimizers = [torch.optim.SGD(part.parameters(), lr=0.1) for part in model]
    with recording(model, optimizers).watch():
        for step in range(3):
            for part, optimizer in list(zip(model, optimizers, strict=True))[: 1 if step == 1 else 2]:
                model.zero_grad()
                (part() + model[0]((1.0, 0.0)) * (part is model[1])).backward()
                optimizer.step()
    run = load("record")
    assert run.series("gradient", "norm", "0") == pytest.approx({0: 5, 1: 5, 2: 5})
    assert run.series("gradient", "norm", "1") == pytest.approx({0: 5, 2: 5})
    assert run.series("update", "norm", "1") == pytest.approx({0: 0.5, 1: 0, 2: 0.5})


def test_the_learning_rate_is_the_one_that_the_step_used():
    model = mlp(2, 2, 2)
    optimizer = torch.optim.SGD(
        [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": torch.tensor(4.0)}], lr=1
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with recording(model, None, scheduler) as observer:
        for _ in range(3):
            train(observer, model, optimizer, 1)
            scheduler.step()
    run = load("record")
    assert (run.scalar("lr/0"), run.scalar("lr/1")) == ({0: 1, 1: 0.5, 2: 0.25}, {0: 4, 1: 2, 2: 1})
    assert run.blocks["2"].parameter_groups == (1,)


def test_optimizer_state_and_the_adam_signals():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.9), eps=1e-4)
    with recording(model, optimizer, every=3) as observer:
        train(observer, model, optimizer, 3)
        observer.step(backward(model))
        optimizer.step()
        assert list(observer.snapshot()) == ["weight", "gradient", "exp_avg", "exp_avg_sq"]
    run, own = load("record"), list(model[2].parameters())
    g, v = flat(each.grad for each in own), flat(optimizer.state[each]["exp_avg_sq"] for each in own)
    assert run.summary("exp_avg_sq", "2", 3).mean == pytest.approx(v.mean(), rel=1e-6)
    adam_rms = np.sqrt(np.mean(g**2 / np.maximum(v / (1 - 0.9**4), 1e-8)))
    assert run.series("gradient", "adam_rms", "2")[3] == pytest.approx(adam_rms, rel=1e-6)
    assert run.series("gradient", "rms_over_eps", "2")[3] == pytest.approx(np.sqrt(np.mean(g**2)) / 1e-4, rel=1e-6)
    underflow = ((g != 0) & (np.abs(g) < 2.0**-10)).sum() / (g != 0).sum()
    assert run.series("gradient", "underflow_float8_e4m3", "2")[3] == pytest.approx(underflow)


@pytest.mark.parametrize("kind", ["Prodigy", "SOAP"])
def test_a_second_moment_of_something_else_than_the_gradient_gives_no_adam_figures(kind):
    model = torch.nn.Linear(4, 4, bias=False)
    if kind == "Prodigy":
        optimizer = pytest.importorskip("prodigyopt").Prodigy(model.parameters())
    else:  # Adam, with the basis that SOAP keeps beside Adam's state
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.register_step_post_hook(lambda *_: optimizer.state[model.weight].update(Q=[torch.eye(4)] * 2))
    with Observer(model, optimizer, strict=True) as observer:
        model(torch.randn(4)).sum().backward()
        observer.step()
        optimizer.step()
    signals = load(observer.directory).signals
    assert "exp_avg_sq" in signals and not {"adam_rms", "rms_over_eps"} & set(signals["gradient"])


def test_bfloat16_weights_that_rounding_holds_still():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8, bias=False), nn.Linear(8, 2)).bfloat16()
    optimizer = torch.optim.AdamW(model[:2].parameters(), lr=1e-3)
    with recording(model, optimizer) as observer:
        train(observer, model, optimizer, 2)
    run = load("record")
    assert run.series("update", "unchanged", "1") == {0: 1} and run.series("update", "unchanged", "0")[0] < 1
    assert run.series("update", "ratio", "2") == {0: 0, 1: 0} and run.series("gradient", "norm", "2")[0] > 0
    assert (run.blocks["1"].dtype, run.blocks["2"].unoptimized) == ("bfloat16", ("2.weight", "2.bias"))


def test_snapshots_follow_the_given_steps():
    model = G()
    with recording(model, every=10) as observer:
        for step in (3, 7, 11, 15, 19, 20, None):
            observer.step(step=step)
    run = load("record")
    assert (run.steps, run.summary_steps("weight")) == ([3, 7, 11, 15, 19, 20, 21], [3, 11, 20])
    assert "gradient" not in run.signals and set(run.scalar("skipped").values()) == {0}


def test_a_step_that_the_user_skips_is_marked():
    model = G()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with recording(model, optimizer) as observer:
        for step in range(3):
            optimizer.zero_grad()
            model().backward()
            observer.step()
            if step != 1:
                optimizer.step()
    assert load("record").scalar("skipped") == {0: 0, 1: 1, 2: 0}


def test_a_call_after_the_optimizer_is_labelled_and_warned_of():
    model = G()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with recording(model, optimizer) as observer, pytest.warns(ObserverWarning, match="between backward"):
        for _ in range(2):
            optimizer.zero_grad()
            model().backward()
            optimizer.step()
            observer.step()
    assert load("record").after_clipping


def test_log_calls_take_the_recorders_step_and_never_replace_its_figures():
    model = G()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with recording(model, optimizer, sinks=[sink := Memory()]) as observer:
        for step in (5, 6, 7):
            model().backward()
            observer.step(step=step)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            observer.log_gradient_norm(section="during/")
            optimizer.step()
            observer.log_gradient_norm(section="after/")
            optimizer.zero_grad()
            observer.log_weights_distribution(section="after/")
    for prefix in ("during/", "after/gradient", "after/weights"):
        assert [step for step, values in sink.calls if next(iter(values)).startswith(prefix)] == [5, 6, 7]
    assert load("record").series("gradient", "norm") == pytest.approx({5: 5, 6: 5, 7: 5})


def test_a_model_and_optimizer_that_change_under_watch():
    model = mlp(4, 4, 4)
    model[0].requires_grad_(False)
    with recording(model, old := torch.optim.SGD(model[2].parameters())).watch() as observer:
        backward(model)
        old.step()
        model[0].requires_grad_(True)
        observer.optimizer = new = torch.optim.SGD(model.parameters())
        backward(model)
        new.step()
        assert not old._optimizer_step_pre_hooks
    run = load("record")
    assert (run.groups, list(run.series("update", "norm", "0"))) == (["total_model", "0", "2"], [1])


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.randn(6) + random.random() + np.random.rand(), index % 3  # noqa: NPY002


def test_training_is_bit_identical_with_everything_on(each_path):
    def trained(observed):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)  # noqa: NPY002
        model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Dropout(), nn.Linear(8, 3))
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu")
        loader = torch.utils.data.DataLoader(Augmented(), 5, shuffle=True)
        if observed:
            observer = recording(model, optimizer, None, loader.dataset, every=1, activations=True, scaler=scaler)
        for inputs, labels in loader:
            with torch.autocast("cpu"):
                loss = nn.functional.cross_entropy(model(inputs), labels)
            scaler.scale(loss).backward()
            if observed:
                observer.step(loss), observer.log_statistics(), observer.log_gradients_distribution()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        if observed:
            observer.close()
        return model.state_dict(), optimizer.state_dict()["state"], torch.rand(1), random.random(), np.random.rand()  # noqa: NPY002

    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)
    assert load("record").summary_steps("activation_gradient") == [0, 1, 2, 3]


def test_an_exception_removes_every_hook_and_keeps_the_open_step():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    untouched = copy.deepcopy([{k: v for k, v in vars(each).items() if "hook" in k} for each in model.modules()])
    with (
        pytest.raises(KeyboardInterrupt),
        recording(model, optimizer, activations=True, every=1, sinks=[sink := Memory()]) as observer,
    ):
        train(observer, model, optimizer, 1)
        observer.step(backward(model))
        raise KeyboardInterrupt
    assert [{k: v for k, v in vars(each).items() if "hook" in k} for each in model.modules()] == untouched
    assert not any(vars(each._forward_hooks) for each in model.modules())
    assert not optimizer._optimizer_step_pre_hooks and not optimizer._optimizer_step_post_hooks
    assert load("record").steps == [0, 1] and sink.closed
    with pytest.raises(ValueError, match="closed"):
        observer.step()


def test_a_compiled_model_gets_the_same_record_and_no_new_graph():
    graphs = []
    for name in ("eager", "compiled"):
        torch.manual_seed(0)
        model = mlp()
        if name == "compiled":
            model = torch.compile(model, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        backward(model), model.zero_grad()
        with recording(model, optimizer, directory=name, every=2) as observer:
            train(observer, model, optimizer, 3)
    assert len(graphs) == 1
    assert load("eager").to_arrow().equals(load("compiled").to_arrow())


@pytest.mark.parametrize("depth", [3, 15])
def test_one_transfer_a_step_whatever_the_layer_count(depth, monkeypatch):
    monkeypatch.setenv("OBSERVER_KERNELS", "portable")
    model = mlp(*[4] * depth)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    with recording(model, optimizer, every=2, activations=True) as observer, count_transfers() as transfers:
        train(observer, model, optimizer, 3)
        backward(model)
        with Operations() as seen:
            observer.step(), optimizer.step()
    assert len(transfers) == 4
    assert "_local_scalar_dense" not in seen.names
