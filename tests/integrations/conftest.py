import os

import pytest

from observer.measure.meter import Meter

pytest.register_assert_rewrite("tests.integrations.by_hand", "tests.integrations.kinds")


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    """The frameworks keep settings in the environment and, for Accelerate, in singletons."""
    from accelerate.state import AcceleratorState, GradientState

    before = dict(os.environ)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    for name in os.environ.keys() - before.keys():
        if name.startswith(("ACCELERATE_", "PL_")):
            del os.environ[name]


@pytest.fixture
def reads(monkeypatch):
    """A list that gets the number of values of every measurement."""
    counts = []
    for name in ("norms", "summaries"):

        def counted(meter, tensors, *args, original=getattr(Meter, name), **kwargs):  # noqa: B008
            counts.append(sum(each.numel() for each in tensors if each is not None))
            return original(meter, tensors, *args, **kwargs)

        monkeypatch.setattr(Meter, name, counted)
    return counts
