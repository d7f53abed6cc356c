"""Steps of a model with many groups, as the recorder hands them over."""

from pathlib import Path

import numpy as np

from observer.record.data import TOTAL, Block, Figures, StepRecord
from observer.record.writer import RecordWriter

GRADIENT, WEIGHT, UPDATE, RATIO = ("gradient", "norm"), ("weight", "norm"), ("update", "norm"), ("update", "ratio")


def wide_steps(count, groups=300):
    """A healthy run. Its values come from whole numbers alone, so they are the same everywhere."""
    names = [f"model.layers.{number}.self_attention.projection" for number in range(groups)]
    blocks = tuple(Block(name, name, "Linear", 4096, "float32", parameter_groups=(0,)) for name in names)
    columns = (TOTAL, *names)
    generator = np.random.PCG64(0)

    def noise():
        return 1 + (generator.random_raw(len(columns)) >> np.uint64(11)) / 2**53

    sizes = noise() * noise() * noise()
    for step in range(count):
        norms = {GRADIENT: sizes * noise() / 10, WEIGHT: sizes * (10 + noise() / 1000), UPDATE: sizes * noise() / 100}
        norms[RATIO] = norms[UPDATE] / norms[WEIGHT]
        scalars = {"loss": 1 + 100 / (100 + step), "lr/0": 1e-3, "skipped": 0.0, "after_clipping": 0.0}
        yield StepRecord(step, scalars, {key: Figures(columns, values) for key, values in norms.items()}, {}, blocks)


def write(directory, records, per_batch=10):
    writer = RecordWriter(Path(directory), "id")
    for number, record in enumerate(records, 1):
        writer.backlog.expect("recorder", record.step)
        writer.write(record)
        if number % per_batch == 0:
            writer.flush()
    writer.close()
    return Path(directory)


def without(record, key, columns):
    """Take some groups out of one of a record's figures."""
    figures = record.figures[key]
    groups = tuple(group for column, group in enumerate(figures.groups) if column not in columns)
    record.figures[key] = Figures(groups, np.delete(figures.values, list(columns)))
