"""What counts as a step, in loops that tell the Observer little or nothing. Each answer can be worked out by hand."""

import math
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

from observer import AlertWarning, Observer, ObserverWarning, diagnose, load
from tests.support.process import run_python
from tests.support.toys import G, Memory, backward, mlp


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0)


def recording(*arguments, **options):
    return Observer(*arguments, directory="record", strict=True, **options)


def norms():
    return load("record").series("gradient", "norm")


CLIPPINGS = {
    "by norm": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
    "by value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.5),
    "by hand": lambda model: model.w.grad.data.mul_(0.37 / model.w.grad.norm()),
}


@pytest.mark.parametrize("clip", CLIPPINGS)
def test_a_step_after_clipping_is_labelled_from_the_first_time_that_clipping_acts(clip):
    with recording(model := G(), optimizer := sgd(model)) as observer, pytest.warns(ObserverWarning, match="clipping"):
        for step in range(8):
            model.zero_grad(), model((0.3, 0.4) if step != 5 and clip != "by hand" else (3.0, 4.0)).backward()
            CLIPPINGS[clip](model)
            observer.step()
            optimizer.step()
    assert load("record").scalar("after_clipping") == {step: step >= 5 or clip == "by hand" for step in range(8)}


@pytest.mark.parametrize("divisor", [2, 37, 1024])
def test_gradients_that_are_averaged_by_hand_are_read_at_the_step_and_not_labelled(divisor):
    with recording(model := G(), optimizer := sgd(model)) as observer:
        model().backward(), model().backward()
        model.w.grad /= divisor
        observer.step()
        optimizer.step()
    assert norms() == pytest.approx({0: 10 / divisor}) and not load("record").after_clipping


@pytest.mark.parametrize(("given", "expected"), [(None, 25), (16.0, 25), (32.0, 25), (12.5, 12.5), (1.0, 1)])
def test_only_a_loss_that_is_the_last_passs_alone_gives_way(given, expected):
    with recording(model := G(), optimizer := sgd(model)) as observer:
        model((3.0, 0.0)).backward(), model((0.0, 4.0)).backward()
        observer.step(given)
        optimizer.step()
    assert load("record").scalar("loss") == {0: expected}


def test_micro_batches_that_each_have_a_number_make_one_step():
    with recording(model := G(), optimizer := sgd(model)) as observer:
        for number in range(12):
            (loss := model()).backward()
            observer.step(loss, step=number)
            if number % 4 == 3:
                optimizer.step(), optimizer.zero_grad()
    run = load("record")
    assert (run.scalar("loss"), run.problems) == ({3: 100, 7: 100, 11: 100}, [])


def test_a_number_that_comes_again_is_another_step_and_stays_the_axis():
    with (
        recording(model := G(), optimizer := torch.optim.SGD(model.parameters()), sinks=[sink := Memory()]) as observer,
        pytest.warns(AlertWarning),
    ):
        for step in range(160):
            size = 1000.0 if step == 100 else 1 + step % 3 / 10
            model.zero_grad(), model((size, 0.0)).backward()
            observer.step(step=2048 * (step // 16))
            optimizer.step()
    run = load("record")
    assert (run.steps, run.summary_steps("weight")) == (list(range(160)), [0, 50, 100, 101, 150])
    assert run.scalar("step") == {step: 2048 * (step // 16) for step in range(1, 160)}
    assert {0, 2048 * 9} <= {step for step, _ in sink.calls} <= {2048 * number for number in range(10)}
    assert ("gradient_spike", 100) in [(alert.kind, alert.step) for alert in observer.alerts]


@pytest.mark.parametrize("is_watching", [False, True])
def test_the_loss_is_always_that_of_the_optimizer_that_had_one_first(is_watching):
    """As in SAC: the critic steps each time, and the actor, whose loss runs through the critic, twice every second."""
    model = nn.ModuleDict({"actor": G(), "critic": G()})
    actor, critic = optimizers = [sgd(model["actor"]), sgd(model["critic"])]

    def turn(optimizer, loss):
        optimizer.zero_grad(), loss.backward()
        is_watching or observer.step(loss, optimizer=optimizer)
        optimizer.step()

    with recording(model, optimizers) as observer:
        is_watching and observer.watch()
        for step in range(10):
            turn(critic, model["critic"]())
            for _ in range(2 * (step % 2)):
                turn(actor, -model["actor"]() + 0.2 * model["critic"]())
    run = load("record")
    assert list(run.scalar("loss").values()) == [25] * 10 and set(run.scalar("loss/0").values()) == {-20}
    assert list(run.series("gradient", "norm", "critic").values()) == pytest.approx([5] * 10)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_under_watch_a_step_that_the_loop_drops_adds_nothing_to_the_next(set_to_none):
    with recording(model := G(), optimizer := sgd(model)).watch():
        for step in range(5):
            optimizer.zero_grad(set_to_none)
            model((step + 1.0, 0.0)).backward()
            if step != 2:
                optimizer.step()
    run = load("record")
    assert list(run.scalar("loss").values()) == ([3, 6, 9, 12, 15] if set_to_none else [3, 6, 12, 15])
    assert sum(run.scalar("skipped").values()) == set_to_none


def test_passes_for_adversarial_examples_for_saliency_or_of_another_model_are_no_steps():
    other = G()
    with recording(model := G(), optimizer := sgd(model)).watch():
        for _ in range(5):
            model((100.0, 0.0)).backward(), optimizer.zero_grad()
            model().backward(), other().backward()
            (thread := threading.Thread(target=lambda: other().backward())).start(), thread.join()
            optimizer.step(), optimizer.zero_grad()
            model.eval()().backward(), optimizer.zero_grad(), model.train()
    assert load("record").scalar("loss") == dict.fromkeys(range(5), 25) and norms() == pytest.approx(
        dict.fromkeys(range(5), 5)
    )


def test_gradients_that_no_pass_made_are_read_before_the_optimizer_and_labelled():
    with recording(model := G(), optimizer := sgd(model)).watch():
        (model.w.grad,) = torch.autograd.grad(model(), model.w)
        optimizer.step()
    assert norms() == pytest.approx({0: 5}) and load("record").after_clipping


def test_check_works_under_watch():
    with recording(model := G(), optimizer := sgd(model)).watch() as observer, pytest.warns(AlertWarning):
        for step in range(3):
            optimizer.zero_grad(), model((math.nan if step == 1 else 3.0, 4.0)).backward()
            observer.check() or optimizer.step()
    assert load("record").scalar("skipped") == {0: 0, 1: 1, 2: 0}


def patches():
    from torch.optim.optimizer import _global_optimizer_pre_hooks

    return torch.autograd.backward, dict(vars(torch.amp.GradScaler)), len(_global_optimizer_pre_hooks)


def test_after_close_nothing_of_torch_stays_patched():
    run_python(
        """
import torch, observer
from tests.loop.test_timeline import G, patches
before = patches()
first, second = observer.Observer(G()), observer.Observer(name="b").watch()
assert all(old != new for old, new in zip(before, patches()))
first.close(), second.close()
assert patches() == before
""",
        PYTHONPATH=str(Path(__file__).parents[2]),
    )


def test_someone_elses_patch_on_top_of_ours_keeps_working():
    calls = []
    with recording(model := G(), optimizer := sgd(model)).watch():
        ours = torch.autograd.backward
        torch.autograd.backward = lambda *args, **kwargs: calls.append(ours(*args, **kwargs))
        model().backward(), optimizer.step()
    try:
        model().backward()
    finally:
        torch.autograd.backward = ours
    assert (len(calls), model.w.grad.tolist(), load("record").scalar("loss")) == (2, [6, 8], {0: 25})


class Generator(nn.Linear):
    pass


class Discriminator(nn.Linear):
    pass


@pytest.mark.parametrize("freezes", [False, True])
def test_watch_alone_finds_both_networks_of_a_gan_and_says_so(freezes):
    generator, discriminator, expected = Generator(2, 3), Discriminator(3, 1), []
    optimizers = {network: torch.optim.Adam(network.parameters()) for network in (discriminator, generator)}
    with pytest.warns(ObserverWarning, match="Discriminator and Generator"), recording().watch():
        for _ in range(25):
            for network, optimizer in optimizers.items():
                discriminator.requires_grad_(network is discriminator or not freezes)
                fake = generator(torch.randn(4, 2))
                optimizer.zero_grad()
                discriminator(fake.detach() if network is discriminator else fake).square().mean().backward()
                expected.append(math.hypot(*(each.grad.norm() for each in network.parameters())))
                optimizer.step()
    for place, name in enumerate(("Discriminator", "Generator")):
        found = load("record").series("gradient", "norm", name)
        assert found == pytest.approx(dict(enumerate(expected[place::2])), rel=1e-6)


def test_watch_alone_passes_over_a_model_that_has_trained_and_lets_go_of_one_that_never_does():
    earlier, later, model = mlp(), mlp(), mlp()
    optimizers = [torch.optim.SGD(each.parameters()) for each in (earlier, later, model)]
    for _ in range(10):
        backward(earlier), optimizers[0].step()
    with pytest.warns(ObserverWarning) as told, recording().watch() as observer:
        for _ in range(60):
            model.zero_grad(), backward(model), optimizers[2].step()
    assert [list(observer.model.values()), observer.alerts] == [[model], []]
    assert [str(each.message).split(" Sequential")[0] for each in told if "run" not in str(each.message)] == [
        "observer watches",
        "observer no longer watches",
    ]


@pytest.mark.parametrize("has_optimizer", [False, True])
@pytest.mark.parametrize("place", ["top", "after backward", "end"])
def test_calls_have_the_optimizers_step_numbers(place, has_optimizer):
    model = G()
    optimizer = sgd(model)
    with recording(model, optimizer if has_optimizer else None) as observer:
        for step in range(31):
            log = observer.log_weights_distribution if step % 10 == 0 else lambda: None
            place == "top" and log()
            model((step + 1.0, 0.0)).backward()
            place == "after backward" and log()
            observer.log_gradient_norm()
            optimizer.step(), optimizer.zero_grad()
            place == "end" and log()
    assert norms() == pytest.approx({step: step + 1 for step in range(31)})
    assert load("record").summary_steps("weight") == [0, 10, 20, 30]


@pytest.mark.parametrize("fused", [False, True])
def test_a_call_after_the_scalers_update_is_unscaled_once(fused):
    model, scaler = G(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    with recording(model) as observer:
        for _ in range(3):
            optimizer.zero_grad(), scaler.scale(model()).backward()
            scaler.step(optimizer), scaler.update()
            observer.log_gradient_norm()
    assert norms() == pytest.approx(dict.fromkeys(range(3), 5))


@pytest.mark.parametrize(("size", "kind"), [(math.nan, "non_finite"), (1000.0, "gradient_spike")])
def test_calls_alone_raise_alerts_while_training(size, kind):
    model, heard = G(), []
    optimizer = sgd(model)
    with recording(model, on_alert=lambda alert: heard.append(step)) as observer, pytest.warns(AlertWarning):
        for step in range(40):
            optimizer.zero_grad(), model((size if step == 30 else 1 + step % 3 / 10, 0.0)).backward()
            observer.log_gradient_norm()
            optimizer.step()
    assert [(alert.kind, alert.step) for alert in observer.alerts] == [(kind, 30)] and heard == [31]
    assert diagnose("record") == observer.alerts


def test_a_call_after_zero_grad_warns_once():
    with recording(model := G()) as observer, pytest.warns(ObserverWarning, match="zero_grad") as told:
        for _ in range(3):
            model().backward(), model.zero_grad()
            observer.log_gradient_norm()
    assert len(told) == 1
