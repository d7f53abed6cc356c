"""Nothing that a step makes waits for the collector. On CUDA it holds pinned memory, which a fork must not free."""

import gc
import math
import types
from collections import Counter

import pytest
import torch

from observer import Observer, replay
from tests.support.architectures import build, tokens
from tests.support.toys import mlp


def ours_in_cycles(work):
    """Our objects and functions that only the collector could free after some work, counted by name."""
    gc.collect()
    gc.disable()
    try:
        work()
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        owners = (found if type(found) is types.FunctionType else type(found) for found in gc.garbage)
        return Counter(owner.__qualname__ for owner in owners if str(owner.__module__).startswith("observer."))
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()


@pytest.mark.filterwarnings("ignore::observer.AlertWarning")
@pytest.mark.parametrize("case", ["plain", "activations", "extras", "compiled", "traced", "nan", "skipped"])
def test_steps_leave_no_cycle(case):
    torch.compiler.reset()
    model = build("mixtral", "sdpa") if case == "extras" else mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    called = torch.compile(model, backend="eager") if case in ("compiled", "traced") else model
    options = {"plain": {}, "nan": {}, "extras": {"extras": "all"}}.get(case, {"activations": True})

    def steps(factors):
        for factor in factors:
            loss = called(**tokens(2, 8, "right")).loss if case == "extras" else called(factor * torch.ones(2, 6)).sum()
            loss.backward()
            observer.step(loss)
            if math.isfinite(factor) and case != "skipped":
                optimizer.step()
            optimizer.zero_grad()

    with Observer(called if case == "compiled" else model, optimizer, every=2, strict=True, **options) as observer:
        steps([1, 1, 1])  # The first steps compile kernels, and compilers make cycles.
        factors = [math.nan, 1, math.nan, 1, 1] if case == "nan" else [1] * 5
        assert not ours_in_cycles(lambda: steps(factors))


def test_a_probe_leaves_no_cycle():
    model = mlp()

    def probe():
        replay(model, torch.ones(2, 6), lambda model, x: model(x).sum())

    probe()
    assert not ours_in_cycles(probe)
