"""The recorder as a Lightning callback."""

from __future__ import annotations

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from observer.compat import logged_step
from observer.core import Observer
from observer.errors import ErrorPolicy
from observer.integrations.bad_steps import BadSteps
from observer.integrations.lightning.turns import OptimizerTurn, TurnCallback, scaler_of, uses_deepspeed
from observer.integrations.options import DEEPSPEED, checked, start, step_axis
from observer.loop.step import EarlyReading, Turn
from observer.measure.eager import eager
from observer.model.observed import innermost

STEP_KEY = "trainer/global_step"
UNSEEN = (
    "observer did not see the last backward pass of a step, so it labels that step's gradients as possibly clipped. "
    "Under manual optimisation, call self.manual_backward(loss) in the batch in which the optimizer steps."
)
NO_STEPS = (
    "observer saw backward passes but no optimizer step, so it recorded nothing. Step the optimizers that "
    "self.optimizers() returns, without use_pl_optimizer=False."
)


def _wandb_logger(trainer: Trainer) -> Any:
    # By name, since the packages `lightning` and `pytorch_lightning` each have the class.
    loggers = (
        logger for logger in trainer.loggers if any(kind.__name__ == "WandbLogger" for kind in type(logger).__mro__)
    )
    return next(loggers, None)


class ObserverCallback(TurnCallback[EarlyReading]):
    """Records each step of `trainer.fit`, with the gradient accumulated, unscaled and not yet clipped.

    Further options are Observer's. Model, optimizers, scaler and W&B run are the trainer's unless given.
    The training data is profiled only if it is passed as `dataset`.

    Args:
        keep_batches: Keep the batch of a step that raises an alert, on the local disk, for `run.batch(step)`.
        on_bad_step: "skip" leaves the weights alone in a step whose loss or gradients are not finite or spike, and
            "stop" also ends the training. Both wait for the device in every step. "warn" only raises the alert.

    Attributes:
        observer: The Observer of the latest `fit`; None before the first.
    """

    def __init__(self, *, keep_batches: bool = False, on_bad_step: str = "warn", **options: Any) -> None:
        super().__init__()
        self.observer: Observer | None = None
        self._options, self._bad_steps = checked(options), BadSteps(keep_batches, on_bad_step)
        self._errors = ErrorPolicy(strict=bool(options.get("strict")))
        self._loaded: dict[str, Any] | None = None  # from a checkpoint, for the coming fit
        self._losses: list[torch.Tensor] = []  # of the backward passes since the last step
        self._stepped = False

    # Checkpoints

    @property
    def state_key(self) -> str:
        return self._generate_state_key(name=self._options.get("name"))

    def state_dict(self) -> dict[str, Any]:
        return self._loaded or ({} if self.observer is None else self.observer.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._active and self.observer is not None:
            self.observer.load_state_dict(state_dict)
        else:
            self._loaded = state_dict or None

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as for a spawned process, gets the options and the state, but no open files or hooks."""
        return {"options": self._options | self._bad_steps.options, "state": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ObserverCallback.__init__(self, **state["options"])
        self.load_state_dict(state["state"])

    # A fit

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()
        if uses_deepspeed(trainer):
            self._errors.warn("deepspeed", DEEPSPEED)
            return
        logger = _wandb_logger(trainer)
        from_trainer = {
            "model": trainer.model,
            "optimizer": list(trainer.optimizers),
            "scheduler": [config.scheduler for config in trainer.lr_scheduler_configs],
            "scaler": scaler_of(trainer),
            "run": logger.experiment if logger is not None and trainer.is_global_zero else None,
        }
        from_trainer |= step_axis(STEP_KEY, 0, framework_logs=logger is not None)
        # A trainer that is fitted again goes on counting, and so does the record.
        state = (self.state_dict() or None) if trainer.global_step else None
        self.observer, self._loaded, self._stepped = start(from_trainer, self._options, state), None, False
        self._activate(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        if self._active and self.observer is not None:
            self._bad_steps.note_batch(self.observer, batch)
        if not self._active or self.observer is None or "optimizer" in self._options:
            return
        if self.observer.optimizer != trainer.optimizers:  # they may be replaced during a fit
            with self._untoggled():
                self.observer.optimizer = list(trainer.optimizers)

    @eager
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        if self._active and trainer.training and loss.numel() == 1:
            loss = loss.detach().reshape(()).to(torch.promote_types(loss.dtype, torch.float32))
            if (scaler := scaler_of(trainer)) is not None:
                loss = loss / scaler.scale(torch.ones_like(loss))  # `get_scale()` would wait for the device
            self._losses.append(loss)

    def _loss(self, trainer: Trainer) -> torch.Tensor | None:
        if not self._losses:
            return None
        total = torch.stack([loss.to(self._losses[0].device) for loss in self._losses]).sum()
        if not trainer.lightning_module.automatic_optimization:
            return total
        # Lightning has divided each by the full number of micro-batches, even in a step that has fewer.
        return total * (trainer.accumulate_grad_batches / len(self._losses))

    def _read_early(self, trainer: Trainer) -> EarlyReading:
        assert self.observer is not None
        return self.observer.recorder.read_early(logged_step(trainer))

    def _take_turn(self, trainer: Trainer, turn: OptimizerTurn[EarlyReading]) -> None:
        assert self.observer is not None
        optimizers = self.observer.recorder.observed.optimizers()
        if self._bad_steps.is_skipping or (optimizers and innermost(turn.optimizer) not in optimizers):
            return
        if turn.after_clipping:
            self._errors.warn("unseen", UNSEEN)
        self._stepped = True
        only = innermost(turn.optimizer) if len(optimizers) > 1 else None
        ours = Turn(self._loss(trainer), only, after_clipping=turn.after_clipping, early=turn.early)
        self.observer.recorder.step(ours, logged_step(trainer))
        self._bad_steps.judge(self.observer)

    @eager
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        super().on_before_optimizer_step(trainer, pl_module, optimizer)
        self._losses.clear()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._bad_steps.is_skipping and self._bad_steps.stops:
            trainer.should_stop = True
        self._bad_steps.reset()
        if self._active and self.observer is not None and self._taken:
            # The step is still open if an optimizer sat this batch out.
            with self._untoggled():
                self.observer.recorder.end_step()
        elif len(self._losses) > 1 and not pl_module.automatic_optimization:
            self._losses[:] = [total] if (total := self._loss(trainer)) is not None else []

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        unused = self._active and self._passes and not self._stepped
        self._stop()
        if unused:
            self._errors.warn("no steps", NO_STEPS)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stop()

    def _stop(self) -> None:
        active = self._active
        self._reset()
        self._bad_steps.reset()
        self._losses.clear()
        if active and self.observer is not None:
            self.observer.close()
