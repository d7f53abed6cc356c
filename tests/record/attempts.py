"""Short attempts at a run, whose losses tell them apart."""

from pathlib import Path

from observer import Observer, load
from observer.errors import ErrorPolicy
from observer.record.data import StepRecord
from observer.record.inlet import Inlet
from observer.record.site import Options
from tests.support.toys import G


def attempt(losses, state=None, checkpoints=(), **options):
    """Record some steps. Gives the record's directory, and the state before each step in `checkpoints`."""
    with Observer(G(), **{"strict": True} | options) as observer:
        if state:
            observer.load_state_dict(state)
        states = []
        for loss in losses:
            states += [observer.state_dict()] if loss in checkpoints else []
            observer.step(loss)
    return observer.directory, *states


def contents(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def losses(directory):
    run = load(directory)
    return list(run.scalar("loss").values()), run.problems


def others(directory):
    """The losses of each other run that `problems` names, read by the path that it gives."""
    paths = [problem.partition("To read it, load ")[2] for problem in load(directory).problems]
    return [losses(path)[0] for path in paths if path]


def new_inlet(directory="record"):
    return Inlet(Options(Path(directory).resolve()), ErrorPolicy(strict=True))


def step(inlet, number):
    inlet.begin_step(number)
    inlet.add_step(StepRecord(number, {"loss": number}))
