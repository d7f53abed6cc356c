import math

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger

from observer.integrations.lightning import GradNormMonitor
from tests.integrations import by_hand
from tests.integrations.by_hand import TOTAL, finite, loader
from tests.integrations.lightning_parts import (
    Automatic,
    Manual,
    TakingTurns,
    lbfgs,
    lbfgs_by_hand,
    trainer,
    with_scaler,
)
from tests.support.wandb_log import history

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
KEY = "train/grad_norm"


class Keeping(DummyLogger):
    def __init__(self):
        super().__init__()
        self.kept = {}

    def log_metrics(self, metrics, step):
        for key in metrics.keys() - {"epoch", "own_loss"}:
            self.kept.setdefault(key, {})[step] = metrics[key]


def logged(module, monitor=None, data=None, **options):
    logger = Keeping()
    trainer(monitor or GradNormMonitor(), logger=logger, log_every_n_steps=1, **options).fit(module, data or loader())
    return logger.kept


@pytest.mark.filterwarnings("ignore:There is a wandb run")
def test_one_true_norm_for_each_optimizer_step_reaches_wandb(wandb_run):
    _, seen = by_hand.train(by_hand.sgd, accumulate=2, clip=0.5)
    options = {"log_every_n_steps": 1, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    trainer(GradNormMonitor(), logger=WandbLogger(), **options).fit(Automatic(), loader())
    points = [(row["trainer/global_step"], row[KEY]) for row in history(wandb_run) if KEY in row]
    np.testing.assert_allclose(points, list(seen["gradient", TOTAL].items()), rtol=1e-6)


@pytest.mark.parametrize("p", [1, 3.5, math.inf])
def test_norm_types(p):
    _, seen = by_hand.train(by_hand.sgd, p=p)
    assert logged(Automatic(), GradNormMonitor(p)) == {KEY: pytest.approx(seen["gradient", TOTAL], rel=1e-6)}


@pytest.mark.parametrize("make", [by_hand.adamw, by_hand.fused])
def test_a_scaler_is_taken_off_and_its_skipped_steps_are_left_out(make):
    _, seen = by_hand.train(make, epochs=2, scaler=by_hand.overflowing_scaler())
    expected = finite(seen["gradient", TOTAL])
    assert 0 < len(expected) < 12
    found = logged(Automatic(make), max_epochs=2, **with_scaler(by_hand.overflowing_scaler()))
    assert found[KEY] == pytest.approx(expected, rel=1e-6)


def test_an_epoch_logs_the_mean_of_its_steps():
    norms = list(by_hand.train(by_hand.sgd, epochs=2, count=22)[1]["gradient", TOTAL].values())
    found = logged(Automatic(), GradNormMonitor(logging_interval="epoch"), loader(22), max_epochs=2)
    assert list(found[KEY].values()) == pytest.approx([np.mean(norms[:6]), np.mean(norms[6:])], rel=1e-6)


def test_sub_modules():
    _, seen = by_hand.train(by_hand.sgd)
    found = logged(Automatic(), GradNormMonitor(sub_module="net"))
    assert found == {"train/net/grad_norm": pytest.approx(seen["gradient", TOTAL], rel=1e-6)}
    found = logged(Automatic(), GradNormMonitor(sub_module=("net.first", "net.second")))
    names = ("first", "second")
    assert found == {f"train/net.{name}/grad_norm": pytest.approx(seen["gradient", name], rel=1e-6) for name in names}


def test_a_frozen_sub_module_logs_nothing():
    module = Automatic()
    module.net.first.requires_grad_(False)
    found = logged(module, GradNormMonitor(sub_module=["net.first", "net.second"]))
    assert list(found) == ["train/net.second/grad_norm"]


def test_lbfgs_logs_its_first_evaluation():
    assert logged(Automatic(lbfgs))[KEY] == pytest.approx(lbfgs_by_hand()["gradient", TOTAL], rel=1e-6)


def test_manual_accumulation_and_clipping():
    _, seen = by_hand.train(by_hand.sgd, accumulate=2, clip=0.5)
    expected = {2 * step + 1: value for step, value in seen["gradient", TOTAL].items()}
    assert logged(Manual(accumulate=2))[KEY] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("toggle", [False, True])
def test_two_optimizers_each_add_their_own_gradient(toggle):
    found = logged(module := TakingTurns(toggle, second_every=2))
    total = {step: math.hypot(*(own.get(step, 0) for own in module.seen.values())) for step in range(6)}
    assert found[KEY] == pytest.approx(total, rel=1e-6)


def test_a_pass_that_lightning_did_not_run_is_seen_too():
    module = Manual()
    module.manual_backward = torch.Tensor.backward
    assert logged(module) == logged(Manual())


def test_mistakes_name_their_fix():
    for options, fix in [({"norm_type": 0}, "positive"), ({"logging_interval": "batch"}, "step, epoch")]:
        with pytest.raises(ValueError, match=fix):
            GradNormMonitor(**options)
    for sub_module in ([], 3, torch.nn.Linear(1, 1)):
        with pytest.raises(ValueError, match="module's name"):
            GradNormMonitor(sub_module=sub_module)
    with pytest.raises(ValueError, match=r"Near names: net\.first"):
        logged(Automatic(), GradNormMonitor(sub_module="net.frist"))
