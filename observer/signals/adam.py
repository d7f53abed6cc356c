"""Two signals of Adam-like optimizers, from the gradient g that the optimizer saw.

`adam_rms` is the RMS of g / sqrt(max(v, eps^2)), with v bias-corrected, and `rms_over_eps` that of g / eps.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from observer.measure.optimizers import states_of
from observer.measure.readings import Moment, Reading
from observer.record.metrics import Metric
from observer.signals.base import Handles, Results, Series, Signal

if TYPE_CHECKING:
    import torch
    from torch.optim import Optimizer

    from observer.model.groups import Groups
    from observer.signals.view import StepView


class Adam(Signal):
    subject = "the Adam signals"
    is_by_parameter = True
    metrics = (Metric("gradient", "adam_rms", "Adam RMS"), Metric("gradient", "rms_over_eps", "RMS over Adam's eps"))

    def after_optimizer(self, step: StepView, optimizer: Optimizer) -> Handles:
        from observer.measure.quantised import torchao

        if not step.is_snapshot:
            return {}
        meter, count = step.meter, len(step.groups.parameters)
        like_adam = {
            index: (group, state)
            for index, group, state in states_of([optimizer], step.groups.parameters)
            if _is_like_adam(group, state)
        }
        if not like_adam:
            return {}
        parameters = step.groups.parameters
        states = [like_adam[index][1] if index in like_adam else {} for index in range(count)]
        seconds = meter.local(list(map(_second_moment, states, parameters)))
        gradients, epsilons, moments = meter.local(step.gradients_of(optimizer)), np.ones(count), {}
        for index, (group, state) in like_adam.items():
            gradient, second, epsilons[index] = gradients[index], seconds[index], group["eps"]
            if gradient is not None and second is not None:
                moments[index] = Moment(
                    gradient, torchao.values(second), group["betas"][1], state["step"], group["eps"]
                )
        plain, ratios = meter.adam_norms(moments, count, step.transfer)
        return {
            "adam_rms": ratios,
            "rms_over_eps": lambda: Reading(plain().norms / epsilons, plain().sizes),
        }

    def finish(self, results: Results, groups: Groups) -> Iterator[Series]:
        for name in ("adam_rms", "rms_over_eps"):
            if name in results and not results["skipped"]:
                yield Series("gradient", name, results[name].group_norms(groups, normalize=True))


def _is_like_adam(group: dict[str, Any], state: dict[str, Any]) -> bool:
    """Some optimizers use Adam's names for other values: Prodigy scales v by its step size, and SOAP rotates it."""
    is_transformed = "d_numerator" in group or "Q" in state
    return "betas" in group and isinstance(group.get("eps"), float) and group["eps"] > 0 and not is_transformed


def _second_moment(state: dict[str, Any], parameter: torch.Tensor) -> torch.Tensor | None:
    import torch

    from observer.measure.quantised.bitsandbytes import state_values
    from observer.measure.quantised.packed import unreadable

    second = state.get("exp_avg_sq", state_values(state, parameter).get("state2")) if "step" in state else None
    if not isinstance(second, torch.Tensor):
        return None
    return second if second.is_floating_point() or second.is_complex() else unreadable()
