"""The records and states of earlier releases open whole and resume. stored.py says where they come from."""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest

from observer import load
from tests.release.scenarios import CHECKPOINT, STEPS
from tests.release.stored import RECORD_PATH, SAMPLES, contents, run_scenario
from tests.support.versions import needs_fsdp2

STORED = sorted(path.parent for path in SAMPLES.glob("*/*/contents.json"))
TOLERANCE = 1e-3  # Training in float32 rounds differently on other CPUs.


def every_sample(*, trains):
    samples = [
        pytest.param(
            path, id=f"{path.parent.name}-{path.name}", marks=[needs_fsdp2] * (trains and path.name == "fsdp2")
        )
        for path in STORED
    ]
    return pytest.mark.parametrize("sample", samples)


@pytest.fixture(autouse=True)
def own_environment():
    """The frameworks keep settings in the environment and, for Accelerate, in singletons."""
    with mock.patch.dict(os.environ):
        yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


def resume(sample):
    """The record in the folder "record", after the sample's scenario has gone on from its stored state."""
    text = (sample / "state.json").read_text()
    state = json.loads(text.replace(RECORD_PATH, Path("record").resolve().as_posix()))
    run_scenario(sample.name, state)
    return load("record")


def assert_goes_on(run, sample, start):
    """From the step `start` on, `run` shows the same training as the sample's own record."""
    stored = load(sample / "record")
    assert run.finished
    assert run.steps == list(range(start, STEPS))
    norms = {step: norm for step, norm in stored.series("gradient", "norm").items() if step >= start}
    assert run.series("gradient", "norm") == pytest.approx(norms, rel=TOLERANCE, nan_ok=True)
    # A spike comes too soon after the checkpoint to be seen without the history that the state holds.
    spikes = [[alert.step for alert in each.alerts if alert.kind == "gradient_spike"] for each in (run, stored)]
    assert set(spikes[0]) >= set(spikes[1])


def test_both_releases_are_stored():
    for commit in ("65933ba", "d993a2f"):
        assert {path.name for path in STORED if path.parent.name == commit} >= {
            "plain",
            "lightning",
            "trainer",
            "fsdp2",
        }


@every_sample(trains=False)
def test_a_released_record_opens_whole(sample):
    expected = json.loads((sample / "contents.json").read_text())
    assert contents(load(sample / "record"), expected["signals"], expected["scalars"]) == expected


@every_sample(trains=True)
def test_a_released_state_resumes_into_its_record(sample):
    shutil.copytree(sample / "record", "record")
    run = resume(sample)
    assert run.problems == []
    assert_goes_on(run, sample, start=0)
    assert len(os.listdir("record")) > len(os.listdir(sample / "record"))


@every_sample(trains=True)
def test_a_released_state_resumes_without_its_record(sample):
    assert_goes_on(resume(sample), sample, start=CHECKPOINT)
