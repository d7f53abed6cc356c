"""LightningModules for the problem in `by_hand`."""

import lightning.pytorch as pl
import torch

from tests.integrations import by_hand


def trainer(*callbacks, package=pl, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return package.Trainer(callbacks=list(callbacks), **quiet | {"accelerator": "cpu", "max_epochs": 1} | options)


def with_scaler(scaler):
    return {"plugins": [pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)]}


class Automatic(pl.LightningModule):
    def __init__(self, make_optimizer=by_hand.sgd):
        super().__init__()
        self.net, self.make_optimizer = by_hand.Net(), make_optimizer

    def training_step(self, batch, index):
        self.log("own_loss", loss := self.net(**batch)["loss"])
        return loss

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class Manual(Automatic):
    """Accumulates and clips by itself."""

    def __init__(self, make_optimizer=by_hand.sgd, accumulate=1, clip="torch"):
        super().__init__(make_optimizer)
        self.automatic_optimization, self.accumulate, self.clip = False, accumulate, clip

    def training_step(self, batch, index):
        optimizer = self.optimizers()
        self.manual_backward(self.net(**batch)["loss"] / self.accumulate)
        if (index + 1) % self.accumulate == 0 or self.trainer.is_last_batch:
            if self.clip == "torch":
                torch.nn.utils.clip_grad_norm_(self.parameters(), 0.5)
            elif self.clip == "lightning":
                self.clip_gradients(optimizer, 0.5, "norm")
            optimizer.step()
            optimizer.zero_grad()


class TakingTurns(Automatic):
    """As in a GAN: each layer has its optimizer, and one's backward pass leaves gradients in the other.

    `seen[layer][batch]` is the norm of the gradient that the layer's optimizer was given, before clipping.
    """

    def __init__(self, toggle=False, second_every=1):
        super().__init__()
        self.automatic_optimization, self.toggle, self.second_every = False, toggle, second_every
        self.seen, self.moved = {"first": {}, "second": {}}, {"first": {}, "second": {}}

    def training_step(self, batch, index):
        for (name, layer), optimizer in zip(self.net.named_children(), self.optimizers(), strict=True):
            if name == "second" and index % self.second_every:
                continue
            if self.toggle:
                self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(self.net(**batch)["loss"] * (1 if name == "first" else 3))
            self.seen[name][index] = by_hand.norm(each.grad for each in layer.parameters())
            torch.nn.utils.clip_grad_norm_(layer.parameters(), 0.1)
            before = by_hand.flat(layer.parameters())
            optimizer.step()
            self.moved[name][index] = float(((by_hand.flat(layer.parameters()) - before) ** 2).sum() ** 0.5)
            if self.toggle:
                self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [by_hand.sgd(self.net.first.parameters()), by_hand.adamw(self.net.second.parameters())]


def lbfgs(parameters):
    return torch.optim.LBFGS(parameters, 0.1, max_iter=4)


def lbfgs_by_hand():
    """For each step, the loss and gradient norm where it starts, and how far it goes."""
    model = by_hand.Net()
    optimizer, losses, gradients, updates = lbfgs(model.parameters()), {}, {}, {}
    for step, batch in enumerate(by_hand.loader()):

        def closure(step=step, batch=batch):
            optimizer.zero_grad()
            (loss := model(**batch)["loss"]).backward()
            losses.setdefault(step, loss.item())
            gradients.setdefault(step, by_hand.norm(each.grad for each in model.parameters()))
            return loss

        before = by_hand.flat(model.parameters())
        optimizer.step(closure)
        updates[step] = float(((by_hand.flat(model.parameters()) - before) ** 2).sum() ** 0.5)
    norms = {("gradient", by_hand.TOTAL): gradients, ("update", by_hand.TOTAL): updates}
    return {"loss": losses, "skipped": dict.fromkeys(losses, 0), **norms}


class ManualLBFGS(Automatic):
    def __init__(self):
        super().__init__(lbfgs)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss := self.net(**batch)["loss"])
            return loss

        self.optimizers().step(closure=closure)
