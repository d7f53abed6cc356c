"""The record across copies, moves and lost histories."""

import shutil

import pytest

from observer import Observer
from tests.record.attempts import attempt, contents, losses, others
from tests.support.toys import G


@pytest.mark.parametrize("directory", [None, "record"])
@pytest.mark.parametrize("how", ["copied", "moved", "only the checkpoint"])
def test_a_project_that_is_resumed_elsewhere(how, directory, monkeypatch, tmp_path):
    (tmp_path / "a").mkdir(), monkeypatch.chdir(tmp_path / "a")
    original, state = attempt(range(6), checkpoints=[3], directory=directory)
    before = contents(original)
    {"copied": shutil.copytree, "moved": shutil.move}.get(how, lambda a, b: b.mkdir())(tmp_path / "a", tmp_path / "b")
    monkeypatch.chdir(tmp_path / "b")
    (resumed,) = attempt([30, 40], state, directory=directory)
    assert resumed.is_relative_to(tmp_path / "b") and losses(resumed) == ([0, 1, 2, 30, 40], [])
    assert how == "moved" or contents(original) == before


def test_a_history_that_is_gone_is_listed():
    original, state = attempt(range(6), checkpoints=[3])
    shutil.rmtree(original)
    assert losses(*attempt([30], state)) == ([30], ["Steps 0 to 2 are missing."])


def test_a_branch_that_was_given_up_is_passed_over():
    directory, early, late = attempt(range(10), checkpoints=[2, 8])
    attempt([20, 30], early)
    attempt([80], late)
    assert (losses(directory)[0], others(directory)) == ([*range(8), 80], [[0, 1, 20, 30]])


def test_the_steps_that_a_lost_attempt_replaced_do_not_come_back():
    directory, early = attempt(range(10), checkpoints=[2])
    first = contents(directory)
    _, later = attempt([20, 30, 40, 50], early, checkpoints=[50])
    for name in contents(directory).keys() - first:
        (directory / name).unlink()
    attempt([51], later)
    assert losses(directory) == ([0, 1, 51], ["Steps 2 to 4 are missing."])


def test_steps_in_strides_have_no_gaps():
    with Observer(G(), directory="record", every=10, strict=True) as observer:
        for step in (5, 15, 25, 15, 40):
            observer.step(step, step=step)
            observer.log_weight_norm(step=step + 1)
    assert losses("record") == ([5, 15, 40], [])
