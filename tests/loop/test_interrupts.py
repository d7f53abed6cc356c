"""Whatever stops a job without an Observer stops it with one, and the finished steps are kept."""

import ctypes
import gc
import os
import random
import signal
import sys
import threading
import time

import pytest
import torch

from observer import Observer, load
from observer.errors import ErrorPolicy
from tests.support.process import run_python
from tests.support.toys import G, backward, mlp

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")


@pytest.fixture(autouse=True)
def handlers():
    numbers = (signal.SIGINT, signal.SIGALRM, signal.SIGUSR1)
    before = list(map(signal.getsignal, numbers))
    gc.disable()  # Python drops any exception that strikes a finalizer, and these tests leave many Observers behind
    yield
    gc.enable()
    signal.setitimer(signal.ITIMER_REAL, 0)
    list(map(signal.signal, numbers, before))


class Preempted(Exception):
    pass


def preempt(number, frame):
    signal.signal(number, signal.SIG_DFL)
    raise Preempted("The node is needed.")


def by_signal(handler):
    def start(delay):
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, delay)

    return start


def as_a_sweep_agent_does(delay):
    arguments = ctypes.c_long(threading.get_ident()), ctypes.py_object(Exception)
    threading.Timer(delay, ctypes.pythonapi.PyThreadState_SetAsyncExc, arguments).start()


def figures(run):
    return [run.series(signal, "norm") for signal in ("gradient", "weight", "update")] + [run.scalar("skipped")]


@pytest.mark.parametrize(
    ("start", "stop"),
    [
        (by_signal(signal.default_int_handler), KeyboardInterrupt),
        (by_signal(preempt), Preempted),
        (as_a_sweep_agent_does, Exception),
    ],
    ids=["Ctrl-C", "a handler raises", "a sweep agent"],
)
def test_a_stop_at_any_moment_arrives_and_keeps_every_finished_step(start, stop):
    def train(directory, steps, delay=None):
        torch.manual_seed(0)
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        with (
            torch.enable_grad(),
            Observer(model, optimizer, directory=directory, every=3, activations=True) as observer,
        ):
            for step in range(steps):
                observer.step(backward(model))
                optimizer.step()
                finished.append(step)
                optimizer.zero_grad()
                if step == 0 and delay:
                    start(delay)
            time.sleep(5 if delay else 0)

    chance, finished = random.Random(0), []
    train("whole", 60)
    whole = figures(load("whole"))
    for trial in range(int(os.environ.get("TRIALS", 40))):
        finished = []
        with pytest.raises(stop) as caught:
            train(str(trial), 60, chance.uniform(0.001, 0.03))
        assert caught.type is stop
        run = load(str(trial))
        for found, expected in zip(figures(run), whole, strict=True):
            assert list(found)[: len(finished)] == finished and found.items() <= expected.items()
        assert run.finished and set(run.problems) <= {f"Step {len(finished)} is missing."}


def test_a_handler_may_take_the_state_at_any_moment():
    model, states = mlp(), []
    optimizer = torch.optim.Adam(model.parameters())

    def save(*_):
        states.append(observer.state_dict()["next_step"])
        signal.setitimer(signal.ITIMER_REAL, 0.0003)

    with Observer(model, optimizer, directory="record", every=3, activations=True, strict=True) as observer:
        signal.signal(signal.SIGALRM, save)
        save()
        for _ in range(30):
            observer.step(backward(model))
            optimizer.step()
            optimizer.zero_grad()
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
    run = load("record")
    assert len(states) > 30 and states == sorted(states)
    assert (list(run.series("update", "norm")), run.problems) == (list(range(30)), [])
    assert run.summary_steps("activation") == list(range(0, 30, 3))


def test_a_handler_runs_at_once_and_may_close_the_observer():
    order = []
    signal.signal(signal.SIGUSR1, lambda *_: order.append(observer.close() or "handled"))

    def send(module):
        if observer.state_dict()["next_step"] == 3:
            signal.raise_signal(signal.SIGUSR1)
            order.append("measured")

    with Observer(G(), signals={"sender": send}, every=1, directory="record", strict=True) as observer:
        for _ in range(3):
            observer.step()
    assert order == ["handled", "measured"] and load("record").steps[:2] == [0, 1]


def test_no_handler_is_touched_so_that_faulthandler_keeps_its_signal():
    code = """
import faulthandler, signal, torch, observer
signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
faulthandler.register(signal.SIGUSR1, chain=True)
with observer.Observer(torch.nn.Linear(1, 1)) as watching:
    watching.step(), watching.log_weight_norm()
signal.raise_signal(signal.SIGUSR1)
"""
    done = run_python(code)
    assert "handled" in done.stdout and "most recent call first" in done.stderr


@pytest.mark.parametrize("error", [Exception, AssertionError, TimeoutError, MemoryError, Preempted])
def test_an_exception_without_arguments_that_our_own_work_raises_is_no_stop(error):
    with pytest.warns(UserWarning, match="could not read"), ErrorPolicy().guard("read"):
        raise error


def test_an_interrupt_that_numba_wraps_is_raised_again():
    with pytest.raises(KeyboardInterrupt), ErrorPolicy().guard("read"):
        raise SystemError("returned a result with an exception set") from KeyboardInterrupt()
