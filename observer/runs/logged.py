"""Makes a run from the values that a history has under each key."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from observer.record.data import SCALAR, TOTAL, Figures
from observer.record.metrics import HISTOGRAM
from observer.runs.bins import Bins
from observer.runs.keys import Meaning, Origin, blocks_of, split_graphs
from observer.runs.run import Run
from observer.runs.run_data import SummaryReader
from observer.runs.series import HeldSeries
from observer.summary import Summary

_ESTIMATED = ("norm", "rms", "mean", "std", "min", "max", "count")
_SIGNED = ("mean", "std", "min", "max")
_PARAMETER = re.compile(r".+[./](weight|bias)", re.S)

Parts = dict[str, list[Bins]]  # the histograms of each group
Numbers = dict[str, dict[int, float]]  # by group and step


@dataclass(frozen=True)
class Logged:
    """One key of a history."""

    key: str
    meaning: Meaning
    values: Mapping[int, Any]  # by step: numbers, or `Bins` for a histogram


def _watched_blocks(entries: list[Logged]) -> dict[str, str]:
    """The blocks of `wandb.watch`. Models that follow each other, such as folds, share theirs.

    Models that train side by side, as in a GAN, keep their prefix where they have a name in common.
    """
    steps: dict[str, set[int]] = defaultdict(set)
    for entry in entries:
        steps[entry.meaning.group].update(entry.values)
    blocks, graphs = blocks_of(steps), split_graphs(steps)
    seen: dict[str, dict[str, set[int]]] = defaultdict(dict)  # by block and graph
    for name in sorted(steps, key=lambda name: (len(graphs[name][0]), graphs[name][0])):
        seen[blocks[name]].setdefault(graphs[name][0], set()).update(steps[name])

    def is_beside_earlier(block: str, graph: str) -> bool:
        earlier = list(seen[block])[: list(seen[block]).index(graph)]
        return any(2 * len(seen[block][graph] & seen[block][other]) > len(seen[block][graph]) for other in earlier)

    return {
        name: f"{graph}/{block}" if is_beside_earlier(block, graph := graphs[name][0]) else block
        for name, block in blocks.items()
    }


def name_groups(entries: list[Logged]) -> list[Logged]:
    """The entries with the final names of their groups."""
    watched = _watched_blocks([entry for entry in entries if entry.meaning.origin is Origin.WATCH])
    users_keys = [entry.meaning for entry in entries if entry.meaning.origin.is_users]
    logged = {(meaning.signal, meaning.statistic, meaning.group) for meaning in users_keys}
    paths = {
        meaning.group: meaning.group.replace("/", ".") for meaning in users_keys if _PARAMETER.fullmatch(meaning.group)
    }
    blocks = blocks_of(set(paths.values()))
    owners: dict[tuple[Origin, str, str], set[str]] = defaultdict(set)
    for meaning in (entry.meaning for entry in entries):
        owners[meaning.origin, meaning.signal, meaning.statistic].add(meaning.owner)

    def group(meaning: Meaning) -> str:
        if meaning.origin is Origin.WATCH:
            return watched[meaning.group]
        # Only norms and histograms of parameters add up to their block's, which may also have a key of its own.
        if meaning.origin.is_users and meaning.statistic in ("norm", HISTOGRAM) and meaning.group in paths:
            block = blocks[paths[meaning.group]]
            return meaning.group if (meaning.signal, meaning.statistic, block) in logged else block
        # Two Observers of one run, as in a GAN, keep their groups apart.
        return meaning.owner * (len(owners[meaning.origin, meaning.signal, meaning.statistic]) > 1) + meaning.group

    return [replace(entry, meaning=replace(entry.meaning, group=group(entry.meaning))) for entry in entries]


def _numbers(entries: list[Logged]) -> dict[tuple[str, str], Numbers]:
    series: dict[tuple[str, str], Numbers] = defaultdict(dict)
    for entry in entries:
        meaning = entry.meaning
        if meaning.statistic != HISTOGRAM:
            values = series[meaning.signal, meaning.statistic].setdefault(meaning.group, {})
            if meaning.origin.is_users and meaning.statistic == "norm":  # a block's, from those of its parameters
                values |= {step: math.hypot(values.get(step, 0.0), norm) for step, norm in entry.values.items()}
            else:
                values |= entry.values
        if meaning.label:
            series[SCALAR, ""].setdefault(meaning.label, {}).update(dict.fromkeys(entry.values, 1.0))
    return series


def _histograms(entries: list[Logged]) -> dict[str, tuple[bool, dict[int, Parts]]]:
    """For each signal, whether its bins are logarithmic, and its histograms by step. Kinds are never mixed."""
    kinds: dict[tuple[str, bool], dict[int, Parts]] = defaultdict(lambda: defaultdict(dict))
    for entry in (entry for entry in entries if entry.meaning.statistic == HISTOGRAM):
        for step, bins in entry.values.items():
            parts = kinds[entry.meaning.signal, bins.is_log][step]
            if entry.meaning.origin is Origin.WATCH:  # which logs every parameter, so that they add up to the model
                parts.setdefault(TOTAL, []).append(bins)
            parts.setdefault(entry.meaning.group, []).append(bins)
    by_size = sorted(kinds.items(), key=lambda item: (sum(map(len, item[1].values())), item[0][1]))
    chosen = {signal: (is_log, dict(sorted(by_step.items()))) for (signal, is_log), by_step in by_size}
    return {signal: chosen[signal] for signal in sorted(chosen, key=lambda signal: (signal != "gradient", signal))}


def assemble(name: str, source: str, entries: list[Logged]) -> Run:
    """The run, with its statistics estimated from the histograms where none were logged."""
    series, estimates = _numbers(entries), defaultdict[tuple[str, str], Numbers](dict)
    of_observer = {
        (entry.meaning.signal, entry.meaning.statistic) for entry in entries if not entry.meaning.origin.is_users
    }
    summaries: dict[str, dict[int, SummaryReader]] = {}
    histograms = _histograms(entries)
    for signal, (is_log, by_step) in histograms.items():
        norms = series.get((signal, "norm"), {})
        summaries[signal] = {step: partial(_summaries, parts, norms, step) for step, parts in by_step.items()}
        # Estimates never go into a logged series, where they would look like spikes.
        wanted = [name for name in _ESTIMATED if (signal, name) not in of_observer and not (is_log and name in _SIGNED)]
        for step, parts in by_step.items():
            for group, outline in _outlines(parts).items():
                for statistic in (name for name in wanted if group not in series.get((signal, name), ())):
                    estimates[signal, statistic].setdefault(group, {})[step] = getattr(outline, statistic)
    rows = {key: _rows(series.get(key, {}), estimates.get(key, {})) for key in series | estimates}
    figures = {key: HeldSeries(own) for key, own in rows.items() if own}
    unsigned = frozenset(signal for signal, (is_log, _) in histograms.items() if is_log)
    return Run(name, source, figures, summaries, approximate=bool(summaries), unsigned=unsigned)


def _rows(logged: Numbers, estimated: Numbers) -> list[tuple[int, Figures]]:
    by_step: dict[int, dict[str, float]] = defaultdict(dict)
    for group, values in (logged | estimated).items():
        for step, value in values.items():
            by_step[step][group] = value
    shared: dict[tuple[str, ...], tuple[str, ...]] = {}
    rows = []
    for step in sorted(by_step):
        figures = Figures.of(by_step[step])
        flags = np.array([group in estimated for group in figures.groups]) if estimated else None
        rows.append((step, Figures(shared.setdefault(figures.groups, figures.groups), figures.values, flags)))
    return rows


def _outlines(parts: Parts) -> dict[str, Summary]:
    distinct = {id(bins): bins for histograms in parts.values() for bins in histograms}
    outlines = {key: bins.outline() for key, bins in distinct.items()}
    return {group: Summary.merge(outlines[id(bins)] for bins in histograms) for group, histograms in parts.items()}


def _summaries(parts: Parts, norms: Mapping[str, Mapping[int, float]], step: int) -> dict[str, Summary]:
    return {
        group: Summary.merge(
            bins.summary(norms.get(group, {}).get(step) if len(histograms) == 1 else None) for bins in histograms
        )
        for group, histograms in parts.items()
    }
