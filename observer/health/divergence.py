"""Sudden trouble: a block that runs away, and spikes of the gradient or the loss."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from observer.health.findings import Finding
from observer.health.frame import Frame, highest, times
from observer.health.memory import History, Mask, Streak
from observer.summary import Floats

STANDS_OUT = 3.0  # a rise this many times the others' belongs to one block, and not to the model
MAD_TO_DEVIATION = 1.4826
BUILD_UP = 4  # steps over which a spike may build up
# One hard batch can lift a healthy run's gradient 30-fold, and a block's 200-fold. So a spike of a single step
# needs this many times `spike_factor`, in the total or in the block that carries it. An embedding's own
# rise proves nothing, since it depends on which tokens came up.
LONE_TOTAL, LONE_BLOCK = 8.0, 50.0


def _rose_alike(rise: Floats, affected: Mask) -> bool:
    """Whether all blocks are affected, and none stands out."""
    worst, known = highest(rise, affected), ~np.isnan(rise)
    return bool(known.sum() > 1 and affected[known].all() and rise[worst] < STANDS_OUT * np.median(rise[known]))


class _Run:
    """A streak of unusually large updates, and how far they took the weights."""

    def __init__(self, frame: Frame, key: str, fast: Mask) -> None:
        self.streak = Streak(frame.memory, key)
        self.steps = self.streak.advance(frame.step, fast)
        self.origin, path = frame.memory.array(f"{key}/origin"), frame.memory.array(f"{key}/path")
        if (begins := self.steps == 1).any():
            self.origin[begins], path[begins] = frame.weight[begins], 0.0
        np.add(path, frame.update, out=path, where=fast)
        self.travel = np.where(fast, path / self.origin, np.nan)


def runaway(frame: Frame) -> Iterator[Finding]:
    """A block whose updates have left their own history, by more than a schedule that all blocks share explains."""
    if not frame.has("update", "norm"):
        return
    limits, lr, update = frame.limits, frame.lr, frame.update
    updates, rates = History(frame.memory, "update"), History(frame.memory, "lr")
    lr_rise = lr / rates.usual
    shared = np.fmax(np.fmin.reduce(np.where(lr > 0, lr_rise, np.nan)), 1.0)
    rise = update / updates.usual / shared

    pushed = lr_rise / shared >= limits.runaway_factor / 2
    if pushed.any():  # a rate that only catches up with the others is a late warm-up
        pushed &= (lr >= STANDS_OUT * np.fmax.reduce(lr[~pushed], initial=0.0)) & (rise >= 2)
    fast = rise >= limits.runaway_factor
    if np.count_nonzero(pushed | fast) or Streak(frame.memory, "pushed").is_on or Streak(frame.memory, "fast").is_on:
        yield from _judge_runs(frame, _Run(frame, "pushed", pushed), _Run(frame, "fast", fast), lr_rise, rise)
    yield from _blow_up(frame)
    # Without a gradient an update is only momentum and decay, which says nothing of what is usual.
    updates.add(frame.step, np.where(frame.gradient > 0, update, np.nan), limits.min_history)
    rates.add(frame.step, lr, limits.min_history)


def _judge_runs(frame: Frame, by_rate: _Run, by_update: _Run, lr_rise: Floats, rise: Floats) -> Iterator[Finding]:
    limits, lr, update, updates = frame.limits, frame.lr, frame.update, History(frame.memory, "update")
    # Weights that began at zero are not much larger than their updates, however healthy.
    yardstick = np.fmax(1.0, 20 * updates.usual / by_update.origin)
    far = (by_update.travel >= 4 * limits.runaway_travel * yardstick) & (by_update.steps >= 2)
    far &= update >= 0.1 * frame.weight

    if (found := by_rate.travel >= limits.runaway_travel).any():
        worst = highest(by_rate.travel, found)
        if frame.untold("runaway", found).any() and frame.is_new_episode("runaway by rate"):
            frame.is_new_episode("runaway")
            message = (
                f"Its learning rate rose to {lr[worst]:.3g}, {times(lr_rise[worst])} the usual, and since step "
                f"{by_rate.streak.since[worst]:.0f} its updates add up to {by_rate.travel[worst]:.0%} of its weight "
                "norm. Check the schedule of its parameter group."
            )
            yield frame.finding("runaway", worst, found, message, by_rate.streak.start(found))
    elif far.any() and frame.is_new_episode("runaway"):
        affected = rise >= limits.runaway_factor
        worst = highest(rise, affected & (update >= 0.01 * frame.weight))  # a block that barely moves is not the cause
        message = (
            f"The update is {times(rise[worst])} its usual size, and {times(update[worst] / frame.weight[worst])} the "
            "weight norm. Lower the learning rate, or clip the gradients."
        )
        since = by_update.streak.start(affected)
        alike = _rose_alike(rise, affected)
        yield frame.finding("runaway", None if alike else worst, affected, message, since, indirect=True)


def _blow_up(frame: Frame) -> Iterator[Finding]:
    """Updates larger than the weights that keep doubling. It needs no history, so it covers the first steps."""
    previous, push = frame.memory.array("update per lr"), frame.update / np.where(frame.lr > 0, frame.lr, 1.0)
    growth, ratio = push / previous, frame.update / frame.weight
    previous[:] = np.where(push > 0, push, np.nan)
    streak, large = Streak(frame.memory, "blow up"), Streak(frame.memory, "large update")
    if not (np.count_nonzero(ratio >= 1) or large.is_on):
        return
    large.advance(frame.step, outgrown := (ratio >= 1) & (frame.update >= 1))
    found = streak.advance(frame.step, outgrown & (growth >= 2) & (frame.weight >= 1)) >= 2
    found |= (large.count >= 2) & (growth >= 100)
    if found.any() and frame.is_new_episode("runaway"):
        affected = large.count >= 1
        earliest = large.since == (since := large.start(affected))
        worst = highest(ratio, earliest)
        message = (
            f"Since step {since} each update is larger than the weights, now {times(ratio[worst])}, and they keep "
            "growing. Lower the learning rate, or add a warm-up."
        )
        alike = earliest.sum() > 1 and earliest[frame.update > 0].all()
        yield frame.finding("runaway", None if alike else worst, affected, message, since, indirect=True)


def _spike(frame: Frame, history: History, value: float, factor: float) -> tuple[float, Floats] | None:
    """The median and the past values, if `value` is far above them both as a multiple and in deviations."""
    if not value >= factor * np.fmin.reduce(history.past[:, 0]):
        return None
    past = history.in_order()
    if len(past) < 2 * frame.limits.min_history or value < factor * (median := float(np.median(past))):
        return None
    # From the differences between neighbours, so that a trend does not pass for noise.
    # The latest ones count alone if they are larger: noise grows as a model leaves its first plateau.
    moves = np.abs(np.diff(np.log(past)))
    move = max(np.median(moves), np.median(moves[-2 * frame.limits.min_history :]))
    deviation = MAD_TO_DEVIATION * move / math.sqrt(2)
    return (median, past) if math.log(value / median) >= frame.limits.spike_deviations * deviation else None


def _carrier(frame: Frame, rise: Floats, factor: float) -> tuple[int | None, Mask, str]:
    """The block whose gradient rose most among those that weigh in the total, all that rose, and a clause."""
    affected = rise >= factor
    weighty = affected & (frame.gradient >= 0.1 * np.fmax.reduce(frame.gradient))
    if not weighty.any() or len(rise) == 1:
        return (0 if len(rise) == 1 else None), affected, ""
    worst = highest(rise, weighty)
    if _rose_alike(np.minimum(rise, rise[worst]), affected):
        return None, affected, ", in all blocks alike"
    # What enters the backward pass at one block lifts all those before it about as much.
    level = affected & (rise >= rise[worst] / STANDS_OUT)
    if level.sum() > 1 and level[: (last := frame.layout.last_to_run(level))].all():
        worst = last
    return worst, affected, f"; this block's gradient rose {times(rise[worst])}"


def _gradient_spike(frame: Frame, totals: History, blocks: History) -> Iterator[Finding]:
    total, factor = frame.total("gradient"), frame.limits.spike_factor
    streak = Streak(frame.memory, "gradient_spike", per_block=False)
    if (spike := _spike(frame, totals, total, factor)) is None:
        streak.advance(frame.step, False)
        return
    median, past = spike
    # Leaving a plateau raises the gradient too, but gradually and not as far.
    sudden = total >= STANDS_OUT * past.max() and total >= 2 * totals.usual[0]
    sudden = sudden and total >= factor * np.median(past[-BUILD_UP - 1 :])
    holds = bool(sudden or total >= factor**3 * totals.usual[0] or streak.count[0] == 1)
    steps = streak.advance(frame.step, holds)[0]
    if not holds:
        return
    rise = frame.gradient / blocks.median(frame.limits.min_history)
    worst, affected, clause = _carrier(frame, rise, factor / 2)
    by_block = worst is not None and not frame.layout.is_embedding[worst] and not rise[worst] < LONE_BLOCK * factor
    if steps == 1 and total < LONE_TOTAL * factor * median and not by_block:
        return
    # A block's first gradient, as after unfreezing, adds to the total without any block's having risen.
    if (clause or not frame.layout.blocks or affected.all()) and frame.is_new_episode("gradient_spike"):
        message = (
            f"The gradient norm jumped to {total:.3g}, {times(total / median)} its recent median{clause}. "
            "Look at this step's batch, and clip the gradients or lower the learning rate."
        )
        yield frame.finding("gradient_spike", worst, affected, message, int(streak.since[0]))


def _loss_spike(frame: Frame, loss: float, losses: History, blocks: History) -> Iterator[Finding]:
    if not math.isfinite(loss) or (spike := _spike(frame, losses, loss, frame.limits.loss_factor)) is None:
        return
    median, past = spike
    clear = loss - median >= STANDS_OUT * (past[: -min(BUILD_UP, len(past) - 1)].max() - median)
    positive = len(past) == np.count_nonzero(~np.isnan(losses.steps))
    if clear and positive and loss >= losses.usual[0] / 2 and frame.is_new_episode("loss_spike"):
        rise = frame.gradient / blocks.median(frame.limits.min_history)
        worst, affected, clause = _carrier(frame, rise, STANDS_OUT)
        message = (
            f"The loss jumped to {loss:.3g} from a recent median of {median:.3g}{clause}. "
            "Look at this step's batch; if the loss stays up, go back and lower the learning rate."
        )
        yield frame.finding("loss_spike", worst, affected, message, frame.step)


def spikes(frame: Frame) -> Iterator[Finding]:
    memory, fewest = frame.memory, frame.limits.min_history
    blocks = History(memory, "gradient")
    totals, losses = History(memory, "total", per_block=False), History(memory, "loss", per_block=False)
    yield from _gradient_spike(frame, totals, blocks)
    if frame.loss is not None:
        yield from _loss_spike(frame, frame.loss, losses, blocks)
        losses.add(frame.step, frame.loss, fewest)
    if frame.has("gradient", "norm"):
        blocks.add(frame.step, frame.gradient, fewest)
        totals.add(frame.step, frame.total("gradient"), fewest)
