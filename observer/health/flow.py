"""How the gradient gets through the model: its size along depth and against Adam's eps, and dead units."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from observer.health.findings import Finding
from observer.health.frame import Frame, and_others, highest, times
from observer.health.memory import History, Streak
from observer.health.progress import Progress

FEWEST_UNITS = 8  # of fewer, as in a LoRA's bottleneck, most may look dead by chance
CLIFF = 100.0  # a change between neighbours that is no longer gradual


def _has_fitted(frame: Frame) -> bool:
    """Late in a fit the first blocks may reach their optimum while the last ones still sharpen the output."""
    usual = History(frame.memory, "loss", per_block=False).usual[0]
    return frame.loss is not None and bool(0 <= frame.loss < 0.1 * usual)


def depth(frame: Frame, progress: Progress) -> Iterator[Finding]:
    """The first blocks' gradients are orders of magnitude from the last blocks'."""
    layout, limits = frame.layout, frame.limits
    # These have gradients of their own scale: lora_A's follows lora_B's weights, and a stray block's accumulates.
    apart = layout.alone | layout.lone_bias | layout.routed | layout.adapter | (layout.unoptimized & ~layout.optimized)
    columns = np.flatnonzero((frame.gradient > 0) & ~apart)
    if len(columns) < 3:
        return
    norms = frame.gradient[columns]
    top = np.sort(norms[-max(len(norms) // 4, 1) :])
    knows_lr = not np.isnan(frame.lr).all()
    counts = not knows_lr or bool(progress.steady.any())
    for kind, gaps, factor in (
        ("vanishing_gradients", top[len(top) // 2] / norms, limits.vanishing_factor),
        ("exploding_gradients", norms / top[-1], limits.exploding_factor),
    ):
        streak = Streak(frame.memory, kind, per_block=False)
        if not (gaps[0] >= math.sqrt(factor) or streak.count[0] > 0):
            continue
        # One odd first block, such as an embedding with tiny weights before a norm, is no trend.
        far = gaps >= math.sqrt(factor)
        holds = bool(far[0] and far[1] and gaps[: far.argmin()].max() >= factor)
        excused = kind == "vanishing_gradients" and _has_fitted(frame)
        count = streak.advance(frame.step, holds and counts and not excused, holds)[0]
        if not count >= (limits.patience if knows_lr else limits.idle_steps):
            continue
        told = frame.memory.stamps(f"told/{kind}", per_block=False)
        if not math.isnan(told[0]):
            continue
        told[0] = frame.step
        affected = np.zeros(len(layout.names), np.bool_)
        affected[columns[far]] = True
        edge = int(np.searchsorted(columns, layout.last_to_run(affected)))
        beyond = edge + int(np.argmin(affected[columns[edge:]]))
        cliff = gaps[edge] / gaps[beyond] >= max(CLIFF, gaps.max() / gaps[edge])
        worst = edge if cliff else int(gaps.argmax())
        where = (
            f"nearly all of that between {layout.names[columns[beyond]]} and this block. Check what lies between them"
            if cliff
            else "a little more with each block. Check the initialisation and the activation functions, or add "
            "normalisation or residual connections"
        )
        way = "shrink" if kind == "vanishing_gradients" else "grow"
        message = (
            f"Gradients {way} {times(gaps[worst])} on their way back to a norm of {norms[worst]:.2g} here, {where}."
        )
        yield frame.finding(kind, int(columns[worst]), affected, message, int(streak.since[0]))


def adam_eps(frame: Frame, progress: Progress) -> Iterator[Finding]:
    """Once a gradient's RMS is down at eps, Adam no longer scales its updates up to the learning rate."""
    layout = frame.layout
    # Snapshots give the factor from a block's norm to its RMS over eps, which serves for the steps between.
    factor = frame.memory.array("over eps per norm")
    if frame.has("gradient", "rms_over_eps"):
        measured = frame.get("gradient", "rms_over_eps") / np.sqrt(frame.reached()) / frame.gradient
        np.copyto(factor, measured, where=np.isfinite(measured) & (measured > 0))
    ratio = frame.gradient * factor
    low, streak = ratio <= frame.limits.eps_ratio, Streak(frame.memory, "adam_eps")
    if not (np.count_nonzero(low) or streak.is_on):
        return
    low &= (ratio > 0) & ~(layout.alone | layout.routed)
    count = streak.advance(frame.step, low & progress.steady & (not progress.converging), low)
    if frame.untold("adam_eps", count >= frame.limits.patience).any() and frame.is_new_episode("adam_eps"):
        frame.untold("adam_eps", low)
        worst = highest(-ratio, low)
        everywhere = low.sum() > 1 and low[ratio > 0].all()
        message = (
            f"The gradient's RMS is {times(ratio[worst])} Adam's eps{and_others(low)}, which damps the updates. "
            "Lower eps, to 1e-15 for example, or find what shrinks the gradient."
        )
        since = streak.start(count > 0)
        yield frame.finding("adam_eps", None if everywhere else worst, low, message, since)


def dead_units(frame: Frame) -> Iterator[Finding]:
    if not frame.has("activation", "dead"):
        return
    dead, units = frame.get("activation", "dead"), frame.get("activation", "units")
    found = (dead >= frame.limits.dead_share) & ~frame.layout.routed
    # A few inputs leave most ReLUs off by chance.
    found &= ~(units < FEWEST_UNITS) & ~(frame.get("activation", "count") / units < frame.limits.dead_min_inputs)
    # A block that starts at zero has a zero output, and one that no gradient reaches cannot be judged.
    found &= (frame.get("activation", "rms") > 0) & ((frame.gradient != 0) | (dead == 1))
    if (outputs := np.flatnonzero(~np.isnan(dead))).size > 1 and frame.has_total("activation", "rms"):
        found[outputs[-1]] = False  # the loss may use only some of the last block's outputs
    if (new := frame.untold("dead_units", found)).any():
        worst = highest(dead, new)
        message = (
            f"{dead[worst]:.0%} of its units were dead for every input of this step{and_others(new)}. "
            "Lower the learning rate, check its biases, or use GELU or a leaky ReLU."
        )
        yield frame.finding("dead_units", worst, new, message, frame.step)
