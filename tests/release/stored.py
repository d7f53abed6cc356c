"""The records and states that users may hold from each release, in samples/COMMIT/SCENARIO/. They are kept for good.

`record/` is the scenario's record, byte for byte. `state.json` is its state at the checkpoint, with a placeholder for
the record's path. `contents.json` is what that release's `load` read from the record.

To add a release that is checked out in RELEASE, with this repository in REPOSITORY:

    cd RELEASE && PYTHONPATH=REPOSITORY python -m tests.release.stored COMMIT SCENARIO...

The package then comes from RELEASE. Its own tests/release must be out of the way, so that this one is found.
"""

import json
import math
import os
import shutil
import sys
import tempfile
import warnings
import zlib
from pathlib import Path

import torch.distributed as dist

import observer
from tests.release.scenarios import SCENARIOS
from tests.support.ranks import run_on_ranks

SAMPLES = Path(__file__).parent / "samples"
RECORD_PATH = "{record}"  # stands for the record's absolute path in a stored state
BLOCK_FIELDS = ("name", "label", "kind", "size", "dtype", "trainable", "parameter_groups", "unoptimized")
SUMMARY_FIELDS = ("count", "zeros", "nans", "infs", "estimated", "norm", "mean", "std", "min", "max")


def run_scenario(name, state=None):
    """The scenario's alerts, and its state at the checkpoint. Its record is in the folder "record"."""
    if name == "fsdp2" and not dist.is_initialized():
        return run_on_ranks(2, run_scenario, name=name, state=state)[0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", observer.ObserverWarning)
        warnings.filterwarnings("ignore", "observer found no active W&B run")
        return SCENARIOS[name](state)


def _checksum(pairs):
    return zlib.crc32(" ".join(f"{key} {value:.10g}" for key, value in pairs).encode())


def _figures(run, signal, statistics):
    for statistic in statistics:
        table = run.table(signal, statistic)
        for row, column in zip(*table.present.nonzero(), strict=True):
            place = f"{statistic} {table.steps[row]} {table.groups[column]} {bool(table.estimated[row, column])}"
            yield place, table.values[row, column]


def _summaries(run, signal):
    for step in run.summary_steps(signal):
        for group, summary in run.summaries(signal, step).items():
            for field in SUMMARY_FIELDS:
                yield f"{step} {group}", float(getattr(summary, field))
            for share in (0.1, 0.5, 0.9):
                yield f"{step} {group}", summary.quantile(share) if summary.finite else math.nan


def contents(run, signals, scalars):
    """What a record holds of these signals' statistics and these scalars. Figures are given as checksums."""
    described = {
        "name": run.name,
        "steps": run.steps,
        "groups": run.groups,
        "finished": run.finished,
        "after_clipping": run.after_clipping,
        "problems": run.problems,
        "blocks": [[getattr(block, field) for field in BLOCK_FIELDS] for block in run.blocks.values()],
        "alerts": [[alert.step, alert.kind, alert.group, alert.message, alert.affected] for alert in run.alerts],
        "scalars": {name: _checksum(run.scalar(name).items()) for name in scalars},
        "figures": {signal: _checksum(_figures(run, signal, statistics)) for signal, statistics in signals.items()},
        "summaries": {signal: _checksum(_summaries(run, signal)) for signal in signals},
        "dataset_rows": run.dataset and run.dataset["rows"],
        "signals": signals,
    }
    return json.loads(json.dumps(described))


def store(name, sample):
    """Run a scenario in the present folder, and keep its record and state in the folder `sample`."""
    _, state = run_scenario(name)
    shutil.copytree("record", sample / "record")
    (sample / "state.json").write_text(json.dumps(state).replace(str(Path("record").resolve()), RECORD_PATH) + "\n")
    run = observer.load("record")
    described = contents(run, run.signals, run.scalars)
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in described.items())
    (sample / "contents.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    from tests.release import stored  # The ranks import a function by its module's name, which cannot be __main__.

    release = Path.cwd()
    if Path(observer.__file__).parents[1] != release or release in SAMPLES.parents:
        raise SystemExit(__doc__)
    commit, *names = sys.argv[1:]
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            stored.store(name, SAMPLES / commit / name)
            os.chdir(release)
