"""One training step, from its gradients to its record."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import chain
from typing import Any, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch.optim import Optimizer

from observer.errors import ErrorPolicy
from observer.loop.forward import ForwardHooks
from observer.measure.optimizers import held_by, is_two_pass, weights_of
from observer.measure.readings import Reading
from observer.measure.transfer import Deferred, Transfer
from observer.model.groups import Groups
from observer.model.loss_scale import LossScale
from observer.model.observed import Observed
from observer.model.stages import Stages
from observer.record.data import Block, Figures, StepRecord
from observer.record.metrics import describe
from observer.signals.base import Handles, Results, Signal
from observer.signals.loss import Loss
from observer.signals.user_scalars import UserScalars
from observer.summary import Ints

T = TypeVar("T")
Sliced = Generator[None, None, T]
"""Work on the host that may pause at each `yield`."""


def completed(work: Sliced[T]) -> T:
    while True:
        try:
            next(work)
        except StopIteration as end:
            return cast(T, end.value)


@dataclass(frozen=True)
class EarlyReading:
    """Gradients that were read before it was known whether a step follows, and of which optimizer."""

    groups: Groups
    reading: Deferred[Reading]
    is_snapshot: bool


@dataclass(frozen=True)
class Turn:
    """One call of `Observer.step()`. Where optimizers take turns, a step has several."""

    loss: float | torch.Tensor | None = None
    optimizer: Optimizer | None = None  # None stands for all of them
    metrics: Mapping[str, float | torch.Tensor] = field(default_factory=dict)
    after_clipping: bool = False
    early: EarlyReading | None = None  # to use in place of the gradients as they are now


@dataclass(eq=False)
class Step:
    """Takes the signals through their phases, and is what they see of the step. Only `results` waits."""

    number: int
    is_snapshot: bool
    observed: Observed
    scale: LossScale
    signals: Sequence[Signal]
    groups: Groups
    blocks: tuple[Block, ...]
    sizes: Ints  # of the whole parameters
    hooks: ForwardHooks | None
    wrappers: Sequence[Any] = ()  # those around the optimizers that may move weights themselves
    read_for: set[Optimizer | None] = field(default_factory=set)  # the optimizers of the turns so far
    stepped: set[Optimizer] = field(default_factory=set)
    after_clipping: bool = False
    handles: dict[str, list[tuple[Signal, Deferred[Any]]]] = field(default_factory=lambda: defaultdict(list))
    is_refused: bool = False  # `check()` found it bad, so unless an optimizer steps, it was skipped
    awaits_update: bool = False  # weights may still move once it has ended, so its update is read at the next step
    late_update: Deferred[Reading | None] | None = None  # as read after it ended; it gives None for nothing new
    _is_abandoned: bool = False

    def __post_init__(self) -> None:
        self.errors: ErrorPolicy = self.observed.errors
        self.meter, self.optimizers = self.observed.meter(self.groups), self.observed.optimizers()
        self.stages = model if isinstance(model := self.groups.root.module, Stages) else None
        self.is_shared = self.meter.shard_group is not None or self.stages is not None  # with other ranks
        self.observed.warn_if_one_stage()
        self.transfer = self.hooks.transfer if self.hooks else Transfer()
        self._scaled = self.held_by(self.optimizers) if self.scale.current() is not None else None
        self._launch(lambda signal: signal.step_began(self))

    def held_by(self, optimizers: Sequence[Optimizer]) -> NDArray[np.bool_]:
        """Which of the parameters some optimizers step; all, if there are no optimizers."""
        if not optimizers:
            return np.ones(len(self.groups.parameters), np.bool_)
        return self.groups.among(
            chain.from_iterable(weights_of(optimizer, held_by(optimizer)) for optimizer in optimizers)
        )

    def gradients_of(self, optimizer: Optimizer) -> list[torch.Tensor | None]:
        """Each parameter's gradient as an optimizer has it: that of its master, if it has one."""
        held = held_by(optimizer)
        tensors = dict(zip(map(id, weights_of(optimizer, held)), held, strict=True))
        return [tensors.get(id(parameter), parameter).grad for parameter in self.groups.parameters]

    def new_hooks(self) -> ForwardHooks:
        """Hooks that a signal keeps for the passes of later steps, and must remove itself."""
        return ForwardHooks(self.observed, self.groups, self.scale, [])

    def _launch(self, phase: Callable[[Signal], Handles]) -> None:
        for signal in self.signals:
            try:
                for name, handle in phase(signal).items():
                    self.handles[name].append((signal, handle))
            except Exception as error:
                self.errors.failed(f"measure {signal.subject}", error)

    def gradients_ready(self, turn: Turn) -> None:
        if (early := turn.early) and (early.groups is not self.groups or early.is_snapshot != self.is_snapshot):
            turn = replace(turn, early=None, after_clipping=True)
        self.read_for.add(turn.optimizer)
        self.after_clipping |= turn.after_clipping
        self._launch(lambda signal: signal.gradients_ready(self, turn))

    def add_numbers(self, turn: Turn) -> None:
        """Take the loss and the metrics of a call that came after the gradients were read."""
        self._launch(
            lambda signal: signal.gradients_ready(self, turn) if isinstance(signal, Loss | UserScalars) else {}
        )

    def before_optimizer(self, optimizer: Optimizer) -> None:
        self._launch(lambda signal: signal.before_optimizer(self, optimizer))

    def after_optimizer(self, optimizer: Optimizer) -> None:
        self.stepped.add(optimizer)
        self._launch(lambda signal: signal.after_optimizer(self, optimizer))

    def has_read(self, optimizer: Optimizer) -> bool:
        """Whether the step holds the gradients that an optimizer is about to use."""
        return optimizer not in self.stepped and bool(self.read_for & {None, optimizer})

    @property
    def is_two_pass(self) -> bool:
        """Whether the weights may have been moved aside, and the gradients be replaced, until an optimizer steps."""
        return any(map(is_two_pass, self.wrappers))

    @property
    def is_complete(self) -> bool:
        """Whether every optimizer has stepped."""
        return self.stepped.issuperset(self.optimizers)

    def overflowed(self) -> bool:
        """Whether a GradScaler skips this step. It waits for the gradients."""
        if self._scaled is None or "gradient" not in self.handles:
            return False
        return not np.isfinite(self._result("gradient").norms[self._scaled]).all()

    def end(self, *, abandoned: bool) -> None:
        """Launch the last work and the transfer. A step is `abandoned` if the next begins before it is complete."""
        self._is_abandoned = abandoned and bool(self.optimizers) and not self.stepped
        self._launch(lambda signal: signal.step_ended(self))
        if hooks := self.hooks:
            hooks.remove()
            hooks.warn_if_unused()
            self._launch(lambda signal: hooks.collectors.get(signal, dict)())
        self.transfer.start()

    def _result(self, name: str) -> Any:
        values = [handle() for _, handle in self.handles[name]]
        return reduce(Reading.overlaid, values) if isinstance(values[0], Reading) else values[-1]

    def results(self) -> Sliced[Results | None]:
        """Wait for all that was launched. Without its gradients a step is no step, and has no results."""
        if "gradient" not in self.handles:
            return None
        results = {"gradient": self._result("gradient"), "after_clipping": self.after_clipping}
        results["skipped"] = self._is_abandoned or self.overflowed()
        for name, ((signal, _), *_) in self.handles.items():
            try:
                results[name] = results[name] if name in results else self._result(name)
            except Exception as error:
                self.errors.failed(f"measure {signal.subject}", error)
            yield
        return results

    def regroup(self, results: Results, groups: Groups) -> StepRecord:
        """What is charted of the step, for coarser groups over the same parameters."""
        charted = [signal for signal in self.signals if any(metric.chart for metric in signal.metrics)]
        return completed(self.record(results, groups, charted))

    def record(self, results: Results, groups: Groups, signals: Sequence[Signal]) -> Sliced[StepRecord]:
        """The figures of some signals."""
        record = StepRecord(self.number, blocks=self.blocks)
        for signal in signals:
            try:
                for name, statistic, values in signal.finish(results, groups):
                    if isinstance(values, Figures):
                        record.figures.update({(name, statistic): values} if values.groups else {})
                    elif not isinstance(values, Mapping):
                        record.scalars[statistic] = values
                    elif values:
                        record.summaries[name] = dict(values)
                        record.figures.update(describe(name, values))
                        yield
            except Exception as error:
                self.errors.failed(f"measure {signal.subject}", error)
        return record
