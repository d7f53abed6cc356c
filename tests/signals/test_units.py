"""The short cuts in finding dead units give what a look at every value gives."""

import numpy as np
import pytest
import torch
from torch import nn

from observer.signals.units import signs_of_life


@pytest.mark.parametrize("quiet", [0, 3, 40])
@pytest.mark.parametrize(
    ("module", "shape", "axis"),
    [(nn.Linear(1, 1), (8, 64), 1), (nn.Linear(1, 1), (9, 70, 64), 2), (nn.Conv2d(1, 1, 1), (5, 64, 11, 13), 1)],
)
def test_signs_of_life(module, shape, axis, quiet):
    tensor = torch.randn(shape)
    units = tensor.movedim(axis, 0)
    for unit, last in zip(range(quiet), [1.0, 0.0, -1.0, np.nan] * 10, strict=False):
        units[unit] = 0
        units[unit][(-1,) * (len(shape) - 1)] = last  # where no glance falls
    values = units.reshape(64, -1).numpy()
    non_zero, positive = (values != 0).any(1).tolist(), (~(values <= 0)).any(1).tolist()
    assert signs_of_life(tensor, module, is_output=True).tolist() == [non_zero, positive]
    assert signs_of_life(tensor, module, is_output=False).tolist() == non_zero
