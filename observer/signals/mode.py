"""Whether the model trains in training mode, and what its batch norms see."""

from __future__ import annotations

from typing import TYPE_CHECKING

from observer.ranks import has_other_ranks
from observer.signals.base import Handles
from observer.signals.evidence import Evidence, declare, known

if TYPE_CHECKING:
    from torch import nn

    from observer.model.groups import Groups
    from observer.signals.view import StepView

REGULAR_STEPS = 5  # with the same number of forward passes, before more of them are a surprise


def _has_running_statistics(module: nn.Module) -> bool:
    return bool(getattr(module, "track_running_stats", False)) and "num_batches_tracked" in module._buffers


def _depends_on_mode(module: nn.Module) -> bool:
    """Dropout of any make has a rate whose name, or whose module's, says so."""
    is_dropout = "drop" in type(module).__name__.lower()
    rates = (value for name, value in vars(module).items() if "drop" in name or (is_dropout and name == "p"))
    return _has_running_statistics(module) or any(isinstance(rate, float) and rate > 0 for rate in rates)


class Mode(Evidence):
    subject = "the model's mode"
    metrics = declare(
        eval_mode="the number of dropout and batch norm layers, if the whole model is in eval mode",
        frozen_batch_norm="1 for each batch norm with frozen parameters whose statistics still adapt",
        extra_passes="the forward passes in training mode since the last step, beyond the usual number",
    )
    _groups: Groups | None = None

    def step_began(self, step: StepView) -> Handles:
        if step.groups is not self._groups:
            self._groups, nodes = step.groups, list(step.groups.root.walk())
            self._sensitive = [node.module for node in nodes if _depends_on_mode(node.module)]
            self._norms = [node for node in nodes if _has_running_statistics(node.module)]
            # DDP writes to buffers in passes of either mode, so they cannot be counted there.
            self._last_norm = self._norms[-1].module._buffers if self._norms and not has_other_ranks() else {}
            self._writes = self._usual_passes = self._regular_steps = 0
        if not step.groups.root.module.training:
            is_partial = any(module.training for module in self._sensitive)
            return {} if is_partial else known(eval_mode=len(self._sensitive))
        return {**self._extra_passes(), **self._frozen_norms()} if step.is_snapshot else self._extra_passes()

    def _frozen_norms(self) -> Handles:
        adapting = (node for node in self._norms if node.module.training and node.module.momentum != 0)
        frozen = (node for node in adapting if node.own and not any(p.requires_grad for p in node.parameters()))
        return known(frozen_batch_norm={node.path: 1.0 for node in frozen})

    def _extra_passes(self) -> Handles:
        """Each pass in training mode writes to a batch norm's counter, and the host counts writes to a tensor."""
        if (counter := self._last_norm.get("num_batches_tracked")) is None or counter.is_inference():
            return {}
        passes, usual = counter._version - self._writes, self._usual_passes
        is_regular = self._regular_steps >= REGULAR_STEPS
        self._writes, self._usual_passes = self._writes + passes, passes
        self._regular_steps = self._regular_steps + 1 if passes == usual else 0
        return known(extra_passes=passes - usual) if is_regular and passes > 2 * usual > 0 else {}
