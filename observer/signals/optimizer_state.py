"""The optimizer's state after the step, under its own names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from observer.measure.optimizers import states_of
from observer.measure.readings import Reading
from observer.record.metrics import HISTOGRAM
from observer.signals.base import Handles, Results, Series, Signal

if TYPE_CHECKING:
    import torch
    from torch import nn
    from torch.optim import Optimizer

    from observer.measure.meter import Meter
    from observer.measure.transfer import Deferred, Transfer
    from observer.model.groups import Groups
    from observer.signals.view import StepView

UNKNOWN_CODES = (
    "The optimizer keeps {name!r} as 8-bit codes in a format that observer does not know. The groups that hold such "
    "state, among them total_model, get no figures of it."
)


class OptimizerState(Signal):
    subject = "the optimizer's state"
    is_by_parameter = True

    def step_ended(self, step: StepView) -> Handles:
        if not step.is_snapshot:
            return {}
        taken = set(step.signal_names)
        return {"state": read_state(step.meter, step.optimizers, step.groups.parameters, step.transfer, taken)}

    def finish(self, results: Results, groups: Groups) -> Iterator[Series]:
        for name, reading in results.get("state", {}).items():
            yield Series(name, HISTOGRAM, reading.group_summaries(groups))


def read_state(
    meter: Meter,
    optimizers: Sequence[Optimizer],
    parameters: Sequence[nn.Parameter],
    transfer: Transfer,
    taken: set[str],
    wanted: Sequence[str] | None = None,
) -> Deferred[dict[str, Reading]]:
    """Summaries of all the state, or of the `wanted` names. A name that is `taken` by a signal gets a prefix.

    LBFGS keeps vectors for the whole model under its first parameter; those count towards the total alone.
    Counters are left out. Quantised state is read as its values; if they are unknown, so are its groups.
    """
    import torch

    from observer.measure.quantised.bitsandbytes import state_values
    from observer.measure.quantised.packed import unreadable

    tensors: dict[str, list[torch.Tensor | None]] = defaultdict(lambda: [None] * len(parameters))
    model_wide = set()
    for index, _, state in states_of(optimizers, parameters):
        parameter = parameters[index]
        for name, value in state_values(state, parameter).items():
            if not isinstance(value, torch.Tensor) or name == "step" or (value.dim() == 0 and parameter.dim() > 0):
                continue
            name = f"optimizer_{name}" if name in taken else name
            if value.is_floating_point() or value.is_complex():
                tensors[name][index] = value
                if value.numel() > parameter.numel() and (value.shape[1:] != parameter.shape or not parameter.dim()):
                    model_wide.add(name)
            elif value.dtype in (torch.uint8, torch.int8):
                tensors[name][index] = unreadable()
                if wanted is None or name in wanted:
                    meter.errors.warn("unreadable state", UNKNOWN_CODES.format(name=name))
    names = meter.union(name for name in tensors if wanted is None or name in wanted) if optimizers else []
    readings = {name: meter.read(tensors[name], transfer, summaries=True) for name in names}
    return lambda: {name: replace(reading(), total_only=name in model_wide) for name, reading in readings.items()}
