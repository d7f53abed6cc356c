"""Dead units: those whose output, for every input, was zero, or was not positive and got no gradient.

That finds the units before a ReLU, whether the ReLU is a module or a function.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import nn

GLANCE = 32  # inputs that settle nearly every living unit
MOST_COPIED = 1 << 20  # values of the units that a glance leaves open
_CHANNELS_FIRST = (nn.modules.conv._ConvNd, nn.modules.batchnorm._NormBase, nn.GroupNorm)
_CHANNELS_LAST = (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Embedding)

_Test = Callable[[torch.Tensor, list[int]], torch.Tensor]


# Each is true of a unit with a NaN.
def _any_positive(tensor: torch.Tensor, inputs: list[int]) -> torch.Tensor:
    return ~(tensor.amax(inputs) <= 0)


def _any_non_zero(tensor: torch.Tensor, inputs: list[int]) -> torch.Tensor:
    return (tensor.amax(inputs) != 0) | (tensor.amin(inputs) != 0)


def _for_each_unit(test: _Test, tensor: torch.Tensor, axis: int) -> torch.Tensor:
    """On the CPU, where a look at the result costs no wait, only units that fail on a few inputs are read whole."""
    inputs = [other for other in range(tensor.dim()) if other != axis]
    count = tensor.numel() // tensor.shape[axis]
    if not tensor.is_cpu or count < 4 * GLANCE:
        return test(tensor, inputs)
    stride = math.ceil((count / GLANCE) ** (1 / len(inputs)))
    found = test(tensor[tuple(slice(None, None, stride if at != axis else 1) for at in range(tensor.dim()))], inputs)
    if not len(rest := found.logical_not().nonzero()[:, 0]):
        return found
    if len(rest) * count > min(MOST_COPIED, tensor.numel() // 16):
        return test(tensor, inputs)
    return found.index_copy_(0, rest, test(tensor.index_select(axis, rest), inputs))


def signs_of_life(tensor: torch.Tensor, module: nn.Module, *, is_output: bool) -> torch.Tensor | None:
    """For each unit, whether any value is not zero; for an output, a second row says whether any is positive.

    A unit is a channel of a convolution, else a feature. None for a tensor without units.
    """
    if tensor.dim() < 2 or not tensor.numel() or not tensor.is_floating_point() or tensor.layout != torch.strided:
        return None
    first = isinstance(module, _CHANNELS_FIRST) or (tensor.dim() > 3 and not isinstance(module, _CHANNELS_LAST))
    axis = 1 if first else tensor.dim() - 1
    if not is_output:
        return _for_each_unit(_any_non_zero, tensor, axis)
    positive = _for_each_unit(_any_positive, tensor, axis)
    return torch.stack(
        [positive if tensor.is_cpu and positive.all() else _for_each_unit(_any_non_zero, tensor, axis), positive]
    )


def dead_units(output: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor:
    """Which units are dead, from the `signs_of_life` of a block's output and of its gradient."""
    non_zero, positive = output.unbind()
    if gradient is None or gradient.shape != positive.shape:
        return ~non_zero
    return ~(non_zero & (positive | gradient))
