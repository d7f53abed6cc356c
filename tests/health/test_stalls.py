"""All gradients turn zero or absent in the middle of a run."""

import numpy as np
import pytest
import torch

from tests.health.loops import Net, brief, record, replay, train

FAULTS = {
    "a clamp": (lambda loss: loss.clamp(max=0.01), "gradients_stopped"),
    "a factor of zero": (lambda loss: 0 * loss, "zero_loss"),
    "rebuilt from a number": (lambda loss: torch.tensor(loss.item(), requires_grad=True), "gradients_stopped"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_all_gradients_stop(name):
    spoil, kind = FAULTS[name]
    model = Net()
    steps = iter(range(135))

    def loss():
        return model.loss() if next(steps) < 100 else spoil(model.loss())

    (found,) = train(model, torch.optim.AdamW(model.parameters(), 3e-3), 135, loss=loss)
    assert (found.kind, found.group, found.step, found.severity) == (kind, "total_model", 129, "warning")
    assert "step 100" in found.message
    assert "observer.step" not in found.message


def test_a_loss_that_had_fallen_far_and_is_then_cut_to_zero():
    losses = np.concatenate([np.geomspace(5, 0.1, 100), np.zeros(40)])
    records = [record(step, gradient=float(loss > 0), loss=loss) for step, loss in enumerate(losses)]
    assert brief(replay(records)) == [("zero_loss", "total_model")]


@pytest.mark.parametrize(("last_loss", "kinds"), [(0.01, []), (5.0, ["gradients_stopped"])])
def test_a_gradient_that_dwindles_away_is_fine_only_if_the_loss_fell(last_loss, kinds):
    gradients = np.concatenate([np.geomspace(1, 1e-8, 100), np.zeros(40)])
    losses = np.concatenate([np.geomspace(5, last_loss, 100), np.full(40, last_loss)])
    records = [record(step, gradient=gradients[step], loss=losses[step]) for step in range(140)]
    assert [alert.kind for alert in replay(records)] == kinds


def test_dry_spells_like_earlier_ones_are_quiet():
    is_dry = np.repeat([False, True, False, True, False], [20, 15, 5, 50, 5])
    assert not replay([record(step, gradient=float(not dry)) for step, dry in enumerate(is_dry)])


def test_an_update_that_is_left_out_is_not_taken_for_none():
    records = [record(step, weight=10 + 1e-3 * step) for step in range(80)]
    for each in records[1:]:
        del each.figures["update", "norm"]
    assert not replay(records)
