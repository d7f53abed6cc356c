"""Small training programs, from which the records and states in samples/ were made.

Each trains for `STEPS` steps, records into the folder "record", and returns its alerts and its state at the step
`CHECKPOINT`. Given that `state`, it trains unobserved up to the checkpoint and resumes there. Most have a fault
planted after the checkpoint, which only a run that remembers its history can name.

Weights and data come from NumPy's `RandomState`, whose stream never changes. A scenario must go on training
as it did when its samples were stored.
"""

import json
import math
from pathlib import Path

import numpy as np
import torch
from torch import nn

from observer import Observer
from tests.support.versions import fully_shard

STEPS, CHECKPOINT, FAULT = 26, 18, 22
OPTIONS = {"directory": "record", "every": 20}


def normal(seed, *shape):
    return torch.from_numpy(np.random.RandomState(seed).standard_normal(shape)).float()


def network(activation=nn.Tanh, width=6):
    model = nn.Sequential(nn.Linear(4, width), activation(), nn.Linear(width, 5), activation(), nn.Linear(5, 1))
    with torch.no_grad():
        for seed, parameter in enumerate(model.parameters()):
            parameter.copy_(0.4 * normal(seed, *parameter.shape))
    return model


def batch(step, spike=False):
    inputs = normal(100 + step, 32, 4)
    return inputs, (2 + inputs.sum(1, keepdim=True) / 4) * (300 if spike and step == FAULT else 1)


def loss_of(model, step, spike=False):
    inputs, targets = batch(step, spike)
    return nn.functional.mse_loss(model(inputs), targets)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=2e-3, eps=1e-6)


def loop(train_step, make_observer, state):
    """Call `train_step(step, observer)` for each step. The observer is None before a resumed run's checkpoint."""
    start = 0 if state is None else CHECKPOINT
    for step in range(start):
        train_step(step, None)
    with make_observer() as observer:
        if state is not None:
            observer.load_state_dict(state)
        for step in range(start, STEPS):
            if step == CHECKPOINT:
                state = observer.state_dict()
            train_step(step, observer)
    return observer.alerts, state


def plain(state):
    """The recorder and single calls together, with a scheduler, a dataset and clipping. One batch has huge targets."""
    model = network()
    optimizer = adamw(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.8)
    dataset = torch.utils.data.TensorDataset(*batch(0))

    def train_step(step, observer):
        (loss := loss_of(model, step, spike=True)).backward()
        if observer:
            observer.step(loss)
            if step % 10 == 0:
                observer.log_gradient_norm()
                observer.log_weight_norm()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    return loop(train_step, lambda: Observer(model, optimizer, scheduler, dataset, **OPTIONS), state)


def private(state):
    """A dataset with text, and a config with made-up credentials. Commit d993a2f wrote both into its record."""
    model = network()
    optimizer = adamw(model.parameters())
    rows = [
        {"author": f"PLANTED{row % 3}@example.org", "user": 770077 + row % 2, "votes": {f"PLANTED-key-{row}": 1}}
        for row in range(6)
    ]
    config = {"lr": 2e-3, "max_tokens": 77, "hf_token": "PLANTED-token", "data": "https://me:PLANTED@example.org/rows"}

    def train_step(step, observer):
        loss = loss_of(model, step)
        loss.backward()
        if observer:
            observer.step(loss)
        optimizer.step()
        optimizer.zero_grad()

    return loop(train_step, lambda: Observer(model, optimizer, dataset=rows, config=config, **OPTIONS), state)


def calls(state):
    """Single calls alone, which count their own steps."""
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train_step(step, observer):
        loss_of(model, step).backward()
        if observer:
            observer.log_gradient_norm()
            observer.log_weight_norm()
            if step in (0, FAULT):
                observer.log_statistics()
                observer.log_weights_distribution()
                observer.log_gradients_distribution(bins=32, scale="log")
                observer.log_distribution("weights", section="other/", desc="all/")
                observer.log_histograms({"inputs": batch(step)[0]})
        optimizer.step()
        optimizer.zero_grad()

    return loop(train_step, lambda: Observer(model, **OPTIONS), state)


def watch(state):
    """A named Observer that records from hooks. The optimizer lacks the middle layer."""
    model = network()
    optimizer = torch.optim.SGD([*model[0].parameters(), *model[4].parameters()], lr=0.01)

    def train_step(step, observer):
        loss_of(model, step).backward()
        optimizer.step()
        model.zero_grad()

    return loop(train_step, lambda: Observer(model, optimizer, name="student", **OPTIONS).watch(), state)


def scaler(state):
    """Gradients overflow now and then, so steps are skipped and the scale keeps changing."""
    model = network()
    optimizer = adamw(model.parameters())
    grad_scaler = torch.amp.GradScaler("cpu", init_scale=2.0**12, growth_interval=4)

    def train_step(step, observer):
        grad_scaler.scale(loss := loss_of(model, step)).backward()
        if step in (1, 9, FAULT):
            model[0].weight.grad[0, 0] = math.inf
        if observer:
            observer.step(loss)
        grad_scaler.step(optimizer)
        grad_scaler.update()
        optimizer.zero_grad()

    return loop(train_step, lambda: Observer(model, optimizer, scaler=grad_scaler, **OPTIONS), state)


def activations(state):
    """Most units of the first layer are dead from the start, and at a snapshot the middle layer gives NaN."""
    model = network(nn.ReLU, width=20)
    with torch.no_grad():
        model[0].bias[:17] = -30
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)

    def train_step(step, observer):
        factor = math.nan if step == OPTIONS["every"] else 1.0
        model[2].forward = lambda inputs: nn.Linear.forward(model[2], inputs) * factor
        (loss := loss_of(model, step)).backward()
        if observer:
            observer.step(loss)
        if loss.isfinite():
            optimizer.step()
        optimizer.zero_grad()

    return loop(train_step, lambda: Observer(model, optimizer, activations=True, **OPTIONS), state)


def two_optimizers(state):
    """They take turns within a step, as in a GAN. The second one's learning rate jumps."""
    model = network()
    optimizers = [adamw(model[:4].parameters()), torch.optim.SGD(model[4].parameters(), lr=0.002)]

    def train_step(step, observer):
        if step == FAULT:
            optimizers[1].param_groups[0]["lr"] *= 100
        for weight, optimizer in enumerate(optimizers, 1):
            model.zero_grad()
            (loss := weight * loss_of(model, step)).backward()
            if observer:
                observer.step(loss, optimizer=optimizer)
            optimizer.step()

    return loop(train_step, lambda: Observer(model, optimizers, **OPTIONS), state)


def fsdp2(state):
    """Every rank calls this, and has batches of its own."""
    from torch.distributed.device_mesh import init_device_mesh

    model, mesh = network(), init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for module in (*model[::2], model):
        fully_shard(module, mesh=mesh)
    optimizer = adamw(model.parameters())

    def train_step(step, observer):
        (loss := loss_of(model, step + 100 * torch.distributed.get_rank(), spike=True)).backward()
        if observer:
            observer.step(loss)
        optimizer.step()
        optimizer.zero_grad()

    return loop(train_step, lambda: Observer(model, optimizer, **OPTIONS), state)


def lightning(state):
    """Two micro-batches a step, with clipping. The state is the callback's entry in a checkpoint."""
    import lightning.pytorch as pl
    import wandb

    from observer.integrations.lightning import ObserverCallback

    class Regression(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, half, index):
            inputs, targets = (tensor.chunk(2)[half] for tensor in batch(self.global_step, spike=True))
            return nn.functional.mse_loss(self.network(inputs), targets)

        def configure_optimizers(self):
            return adamw(self.parameters())

    def fit(steps, callbacks, resume_from=None):
        saver = pl.callbacks.ModelCheckpoint(".", "saved", every_n_epochs=CHECKPOINT, enable_version_counter=False)
        pl.Trainer(
            accelerator="cpu",
            callbacks=[*callbacks, saver],
            logger=pl.loggers.WandbLogger(experiment=wandb.run) if wandb.run else False,
            max_epochs=steps,
            accumulate_grad_batches=2,
            gradient_clip_val=1.0,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(Regression(), torch.utils.data.DataLoader(range(2), batch_size=None), ckpt_path=resume_from)

    callback = ObserverCallback(**OPTIONS)
    if state is None:
        fit(STEPS, [callback])
        entries = torch.load("saved.ckpt")["callbacks"]
        state = {key: entry for key, entry in entries.items() if not key.startswith("ModelCheckpoint")}
    else:
        fit(CHECKPOINT, [])
        checkpoint = torch.load("saved.ckpt")
        checkpoint["callbacks"] |= state
        torch.save(checkpoint, "saved.ckpt")
        fit(STEPS, [callback], "saved.ckpt")
    return callback.observer.alerts, state


def trainer(state):
    """The Trainer of Transformers. The state is the callback's entry in trainer_state.json."""
    import wandb
    from transformers import Trainer, TrainingArguments

    from observer.integrations.transformers import ObserverCallback

    class Regression(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network()

        def forward(self, step):
            return {"loss": loss_of(self.network, int(step), spike=True)}

    class SequentialTrainer(Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(torch.utils.data.DataLoader(self.train_dataset))

    def train(steps, callbacks, resume_from=None):
        arguments = TrainingArguments(
            "out",
            use_cpu=True,
            disable_tqdm=True,
            report_to="wandb" if wandb.run else "none",
            max_steps=steps,
            save_steps=CHECKPOINT,
            per_device_train_batch_size=1,
            optim="adamw_torch",
            learning_rate=2e-3,
            adam_epsilon=1e-6,
            lr_scheduler_type="constant",
        )
        rows = [{"step": step} for step in range(STEPS)]
        SequentialTrainer(Regression(), arguments, train_dataset=rows, callbacks=callbacks).train(resume_from)

    callback, saved = ObserverCallback(**OPTIONS), Path(f"out/checkpoint-{CHECKPOINT}/trainer_state.json")
    if state is None:
        train(STEPS, [callback])
        entries = json.loads(saved.read_text())["stateful_callbacks"]
        state = {key: entry for key, entry in entries.items() if key != "TrainerControl"}
    else:
        train(CHECKPOINT, [])
        checkpoint = json.loads(saved.read_text())
        checkpoint["stateful_callbacks"] |= state
        saved.write_text(json.dumps(checkpoint))
        train(STEPS, [callback], str(saved.parent))
    return callback.observer.alerts, state


SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (plain, private, calls, watch, scaler, activations, two_optimizers, fsdp2, lightning, trainer)
}
