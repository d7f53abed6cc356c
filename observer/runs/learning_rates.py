"""How the layers' learning rates differ between runs.

Parameter groups are matched through the layers that they hold. Two runs can have the same `lr/0`, `lr/1` and so on,
and still give those rates to different layers.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from observer.runs.run import Run
from observer.runs.wording import three_digits
from observer.summary import Ints

TOLERANCE = 0.01  # Peak rates that are closer than this, relative to their size, count as equal.
MOST_RUNS = 3  # At most this many runs get a sentence.


def _peak_rates(run: Run, steps: Ints) -> dict[str, float]:
    """The highest rate that each trainable layer had at one of `steps`. Layers that no optimizer holds are left out."""
    peaks = {}
    for name in run.scalars:
        if name.startswith("lr/") and name.removeprefix("lr/").isdecimal():
            own_steps, values = run.curve(name)
            shared = values[np.isin(own_steps, steps)]
            if len(shared):
                peaks[int(name.removeprefix("lr/"))] = float(np.fmax.reduce(shared))
    return {
        layer: max(rates)
        for layer, block in run.blocks.items()
        if block.trainable and (rates := [peaks[number] for number in block.parameter_groups if number in peaks])
    }


def _difference(baseline: Run, run: Run, baseline_name: str, name: str) -> str | None:
    steps = np.intersect1d(baseline.steps, run.steps, assume_unique=True)
    before, after = _peak_rates(baseline, steps), _peak_rates(run, steps)
    shared = [layer for layer in before if layer in after]
    changed = [layer for layer in shared if not math.isclose(before[layer], after[layer], rel_tol=TOLERANCE)]
    if not changed:
        return None

    def ratio(layer: str) -> float:
        return after[layer] / before[layer] if before[layer] else math.inf

    def rates(layer: str) -> str:
        return f"{three_digits(after[layer])} in {name} and {three_digits(before[layer])} in {baseline_name}"

    if len({rates(layer) for layer in shared}) == 1:
        return f"The peak learning rate is {rates(changed[0])}."
    extremes = dict.fromkeys((min(changed, key=ratio), max(changed, key=ratio)))
    examples = " ".join(f"For {baseline.label(layer)} it is {rates(layer)}." for layer in extremes)
    return f"The peak learning rate differs in {len(changed):,} of {len(shared):,} layers. {examples}"


def learning_rate_differences(runs: Sequence[Run], names: Sequence[str]) -> Iterator[str]:
    """Say how each run's peak rates differ from those of the first run, over the steps that both recorded.

    Where layers differ unevenly, this names the layers with the lowest and the highest ratio to the first run's rate.
    """
    for run, name in list(zip(runs, names, strict=True))[1 : 1 + MOST_RUNS]:
        if text := _difference(runs[0], run, names[0], name):
            yield text
