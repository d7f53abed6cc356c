"""The documented names of each release exist. names.json lists them with their arguments, and the commands' flags."""

import importlib
import inspect
import json
from pathlib import Path

import pytest
import torch

import observer
from observer.cli import main
from tests.release.stored import SAMPLES

NAMES = json.loads(Path(__file__).with_name("names.json").read_text())


def saved_run(scenario="plain"):
    return observer.load(SAMPLES / "65933ba" / scenario / "record")


def comparison():
    return observer.compare(saved_run(), saved_run("scaler"))


def sweep():
    runs = [saved_run(), saved_run("scaler")]
    for width, run in enumerate(runs, 1):
        run.config = {"width": width}
    return observer.sweep(runs)


def diff():
    torch.save({"weight": torch.ones(2)}, "weights.pt")
    return observer.diff("weights.pt", "weights.pt")


# Makes one of each kind of object that has documented members. Any other owner in names.json is a module.
EXAMPLES = {
    "Observer class": lambda: observer.Observer,
    "Observer": lambda: observer.Observer(torch.nn.Linear(1, 1)),
    "Summary": lambda: saved_run().summary("weight", "0", 0),
    "Run": saved_run,
    "table": lambda: saved_run().table("weight", "norm"),
    "Comparison": comparison,
    "difference": lambda: comparison().differences("gradient", 0)[0],
    "Alert": lambda: saved_run().alerts[0],
    "Histogram": lambda: observer.Histogram([1], [0.0, 1.0]),
    "ParameterNorm": lambda: observer.ParameterNorm(["weight"], False, False),
    "Sink": lambda: observer.Sink,
    "TensorBoardSink": lambda: observer.TensorBoardSink,
    "sweep": sweep,
    "diff": diff,
    "replay": lambda: observer.replay(torch.nn.Linear(1, 1), torch.ones(2, 1), lambda model, batch: model(batch).sum()),
}


@pytest.mark.parametrize("owner", NAMES["members"])
def test_the_documented_names_and_arguments_exist(owner):
    example = EXAMPLES[owner]() if owner in EXAMPLES else importlib.import_module(owner)
    for name, arguments in NAMES["members"][owner].items():
        assert hasattr(example, name), name
        if arguments:
            assert set(arguments.split()) <= set(inspect.signature(getattr(example, name)).parameters), name


@pytest.mark.parametrize("command", NAMES["flags"])
def test_the_documented_flags_exist(command):
    flags = {flag for parameter in main.commands[command].params for flag in parameter.opts}
    assert set(NAMES["flags"][command].split()) <= flags
