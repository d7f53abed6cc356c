"""The writer's thread, under kills, interrupts, signal handlers, other threads and forks."""

import gc
import os
import signal
import subprocess
import sys
import threading
from dataclasses import asdict
from itertools import count

import pytest

from observer import load
from observer.record.data import Alert, Figures, StepRecord
from observer.runs.record import ABRUPT_END
from tests.record.attempts import losses, new_inlet, step
from tests.support.process import run_python

posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX signals or forks")


PROGRAM = """
import os, time
from pathlib import Path
from observer.record import storage
from observer.errors import ErrorPolicy
from observer.record.inlet import Inlet
from observer.record.site import Options
from observer.record.data import StepRecord
inlet = Inlet(Options(Path("record").resolve()), ErrorPolicy(strict=True))
def train():
    for step in range(45):
        inlet.begin_step(step)
        inlet.add_step(StepRecord(step, {"loss": step}))
        if step == 0:
            inlet.directory
"""


@posix
def test_a_killed_run_has_the_steps_that_nobody_flushed_and_says_that_it_ends_abruptly():
    waiting = """
train()
while not any(entry and entry.get("last") == 44 for entry in storage.read_journal(*Path("record").iterdir())):
    time.sleep(0.02)
os.kill(os.getpid(), 15)
"""
    assert subprocess.run([sys.executable, "-c", PROGRAM + waiting], timeout=120).returncode == -signal.SIGTERM
    assert losses("record") == (list(range(45)), [ABRUPT_END])


def test_a_record_is_written_where_no_thread_can_start():
    at_exit = """
import atexit, threading
def refuse(thread):
    raise RuntimeError("can't create new thread at interpreter shutdown")
threading.Thread.start = refuse
atexit.register(lambda: (train(), inlet.close(for_good=True)))
"""
    assert run_python(PROGRAM + at_exit).stderr == ""
    assert losses("record") == (list(range(45)), [])


def at_each_line(action, strike):
    """Run `action(n, begin_tracing)` for n = 0, 1, ..., striking before our nth line. Gives the number of lines."""
    for number in count():
        lines = count()

        def trace(frame, event, argument, number=number, lines=lines):
            if not frame.f_globals["__name__"].startswith("observer.record"):
                return None
            if event == "line" and next(lines) == number:
                strike(number)
            return trace

        previous = sys.gettrace()
        try:
            action(number, lambda: sys.settrace(trace))
        finally:
            sys.settrace(previous)
        if next(lines) <= number:
            return number
    return None


def test_an_interrupt_at_any_line_of_a_step_loses_nothing_when_the_step_is_handed_over_again():
    def interrupt(number):
        raise KeyboardInterrupt

    def train(number, begin_tracing):
        inlet = new_inlet(str(number))
        try:
            begin_tracing()
            step(inlet, 0)
        except KeyboardInterrupt:
            step(inlet, 0)
        sys.settrace(None)
        step(inlet, 1)
        inlet.close(for_good=True)
        assert losses(str(number)) == ([0, 1], [])

    assert at_each_line(train, interrupt) > 30


@pytest.mark.parametrize("closes", [False, True])
def test_a_handler_may_take_the_state_or_close_at_any_line(closes):
    inlets = []

    def handle(number):
        assert inlets[-1].state_dict()["lineage"]
        if closes:
            inlets[-1].close(for_good=True)

    def train(number, begin_tracing):
        inlets.append(new_inlet(str(number)))
        step(inlets[-1], 0)
        begin_tracing()
        step(inlets[-1], 1)
        inlets[-1].flush()
        sys.settrace(None)
        if not (closes and load(str(number)).finished):
            inlets[-1].close(for_good=True)
        assert losses(str(number)) == ([0, 1], [])

    assert at_each_line(train, handle) > 30


def test_an_event_that_comes_twice_shows_once():
    inlet = new_inlet()
    alert = Alert(0, "loss_spike", "total_model", "It jumped.")
    call = StepRecord(0, figures={("weight", "norm"): Figures.of({"total_model": 2.0})})
    for method, *arguments in [
        (inlet.begin_step, 0),
        (inlet.add_step, StepRecord(0, {"loss": 1.0})),
        (inlet.add_call, call),
        (inlet.note, "alert", {"alert": asdict(alert)}),
        (inlet.add_user_row, {"mine": 3.0}),
    ]:
        method(*arguments)
        inlet.flush()
        method(*arguments)
    inlet.close(for_good=True)
    run = load("record")
    assert (run.alerts, sorted(run.to_arrow()["value"].to_pylist()), run.problems) == ([alert], [1, 2, 3], [])


def test_every_number_that_any_thread_logs_is_kept():
    inlet = new_inlet()
    rows = [{f"thread{thread}.key{key}": float(key) for key in range(1200)} for thread in range(4)]
    for key, value in rows[0].items():  # These come before the first step.
        inlet.add_user_row({key: value})
    threads = [threading.Thread(target=inlet.add_user_row, args=(row,)) for row in rows[1:]]
    for thread in threads:
        thread.start()
    for number in range(20):
        step(inlet, number)
    for thread in threads:
        thread.join()
    inlet.close(for_good=True)
    run = load("record")
    found = {name: [*run.scalar(name).values()] for name in run.scalars}
    assert found == {key: [value] for row in rows for key, value in row.items()} | {"loss": list(range(20))}


@posix
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("trains", [False, True])
def test_a_forked_process_leaves_the_parents_attempt_alone(trains):
    inlet = new_inlet()
    step(inlet, 0)
    inlet.state_dict()
    if (child := os.fork()) == 0:
        try:
            inlet.add_user_row({"worker": 1.0})
            if trains:
                step(inlet, 1)
            inlet.close(for_good=True)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert load("record").finished == trains
    inlet.close(for_good=True)
    assert (load("record").scalars, losses("record")) == (["loss"], ([0, 1] if trains else [0], []))


@pytest.mark.parametrize("closes", [True, False])
def test_the_thread_ends_with_its_record_or_its_owner(closes):
    before = set(threading.enumerate())
    inlet = new_inlet()
    step(inlet, 0)
    threads = set(threading.enumerate()) - before
    gc.disable()
    try:
        if closes:
            inlet.close(for_good=True)
        else:
            del inlet
        for thread in threads:
            thread.join(60)
    finally:
        gc.enable()
    assert threads and not any(thread.is_alive() for thread in threads)
    assert load("record").steps == [0]
