"""Small models whose answers can be worked out by hand, and a sink that remembers."""

import numpy as np
import torch
from torch import nn

from tests.support.contract import as_float64


class Holder(nn.Module):
    """Parameters with the given values, which are also their gradients."""

    def __init__(self, *tensors):
        super().__init__()
        for number, tensor in enumerate(tensors):
            self.register_parameter(f"p{number}", parameter := nn.Parameter(tensor))
            parameter.grad = tensor.detach()


class G(nn.Module):
    """One parameter [3, 4], whose gradient is the input: by default [3, 4]."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.w = nn.Parameter(torch.tensor([3.0, 4.0], dtype=dtype))

    def forward(self, gradient=(3.0, 4.0)):
        return (self.w * torch.tensor(gradient, dtype=self.w.dtype)).sum()


def mlp(*widths):
    widths = widths or (6, 12, 12, 3)
    layers = [layer for a, b in zip(widths, widths[1:], strict=False) for layer in (nn.Linear(a, b), nn.ReLU())]  # noqa: RUF007
    return nn.Sequential(*layers[:-1])


def backward(model, rows=5):
    """One batch of an MLP's; the loss."""
    first = next(module for module in model.modules() if isinstance(module, nn.Linear))
    loss = model(torch.randn(rows, first.in_features, dtype=first.weight.dtype)).square().mean()
    loss.backward()
    return loss


def train(observer, model, optimizer, steps):
    for _ in range(steps):
        observer.step(backward(model))
        optimizer.step()
        optimizer.zero_grad()


def flat(tensors):
    """A float64 copy of all the values."""
    return np.concatenate([as_float64(tensor) for tensor in tensors])


class Memory:
    def __init__(self):
        self.calls, self.closed = [], False

    def log(self, values, step):
        self.calls.append((step, dict(values)))

    def close(self):
        self.closed = True

    @property
    def values(self):
        return {key: value for _, values in self.calls for key, value in values.items()}
