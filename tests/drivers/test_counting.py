"""Single calls take their step numbers from the optimizer that the drivers find."""

import pytest
import torch

from observer import Observer, compare, load
from tests.support.toys import G


def log_now_and_then(directory, every):
    model = G()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with Observer(model, directory=directory, strict=True) as observer:
        for step in range(41):
            optimizer.zero_grad()
            model((1 + step / 10, 0.0)).backward()
            if step % every == 0:
                observer.log_gradient_norm()
            optimizer.step()
    return load(directory)


def test_runs_that_log_at_different_intervals_do_not_diverge():
    tenth = log_now_and_then("tenth", 10)
    twentieth = log_now_and_then("twentieth", 20)
    assert tenth.series("gradient", "norm") == pytest.approx({0: 1, 10: 2, 20: 3, 30: 4, 40: 5})
    assert twentieth.series("gradient", "norm") == pytest.approx({0: 1, 20: 3, 40: 5})
    assert compare(tenth, twentieth).first_divergence is None
