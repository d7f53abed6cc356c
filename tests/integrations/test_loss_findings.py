"""The callbacks show the rules the loss's graph, although each framework detaches the loss that it reports."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from observer.integrations import lightning, transformers
from tests.integrations import lightning_parts, transformers_parts

pytestmark = [
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.filterwarnings("ignore::observer.AlertWarning"),
]


class Classifier(nn.Module):
    def __init__(self, has_softmax):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
        if has_softmax:
            self.layers.append(nn.Softmax(1))

    def forward(self, x, labels):
        return {"loss": functional.cross_entropy(self.layers(x), labels)}


def rows():
    return [{"x": x, "labels": x[:3].argmax()} for x in torch.randn(24, 4)]


def under_lightning(net, accumulate, *, is_manual=False):
    module = lightning_parts.Manual(accumulate=accumulate) if is_manual else lightning_parts.Automatic()
    module.net = net
    callback = lightning.ObserverCallback(strict=True)
    trainer = lightning_parts.trainer(callback, accumulate_grad_batches=1 if is_manual else accumulate)
    trainer.fit(module, torch.utils.data.DataLoader(rows(), 4))
    return callback.observer


def under_manual_lightning(net, accumulate):
    return under_lightning(net, accumulate, is_manual=True)


def under_the_trainer(net, accumulate):
    callback = transformers.ObserverCallback(strict=True)
    transformers_parts.trainer(callback, model=net, data=rows(), gradient_accumulation_steps=accumulate).train()
    return callback.observer


@pytest.mark.parametrize("has_softmax", [False, True])
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("train", [under_lightning, under_manual_lightning, under_the_trainer])
def test_a_softmax_before_cross_entropy_is_found(train, accumulate, has_softmax):
    observer = train(Classifier(has_softmax), accumulate)
    assert [alert.kind for alert in observer.alerts] == ["double_softmax"] * has_softmax
