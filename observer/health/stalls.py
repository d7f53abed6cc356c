"""Blocks that do not learn: left out of the optimizer, without a gradient, or with weights that stay put."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from observer.health.findings import Finding
from observer.health.frame import Frame, and_others, highest
from observer.health.memory import History, Mask, Streak
from observer.health.progress import Progress


def _unless_all(frame: Frame, found: Mask, worst: int) -> tuple[int | None, str]:
    """The worst block and a clause for the others; or None, and no clause, if every trainable block is affected."""
    if found.sum() > 1 and found[frame.layout.trainable & ~frame.layout.lone_bias].all():
        return None, " in any block"
    return worst, and_others(found)


def not_optimized(frame: Frame, progress: Progress) -> Iterator[Finding]:
    """An optimizer that the Observer was not given may hold a block, so a block that moves is let be."""
    layout = frame.layout
    streak, outside = Streak(frame.memory, "not_optimized"), Streak(frame.memory, "outside")
    if not (np.count_nonzero(layout.unoptimized) or outside.is_on):
        return
    candidates = layout.unoptimized & (layout.optimized | progress.never_moved)
    outside.advance(frame.step, candidates)
    evident = candidates & (frame.gradient > 0) & (layout.optimized | progress.same_norm)
    found = frame.untold("not_optimized", streak.advance(frame.step, evident, candidates) >= frame.limits.patience / 2)
    if found.any():
        worst = highest(np.where(layout.optimized, 0, layout.sizes), found)
        names = block.unoptimized if (block := layout.described[worst]) else ()
        listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        message = (
            f"It gets gradients, but {listed} {'is' if len(names) == 1 else 'are'} not in the optimizer"
            f"{and_others(found)}. Build the optimizer after the last change to the model, or freeze what should "
            "not train with requires_grad_(False)."
        )
        yield frame.finding("not_optimized", worst, found, message, outside.start(found))


def idle(frame: Frame, progress: Progress) -> Iterator[Finding]:
    """Trainable blocks whose gradient is absent, or exactly zero, step after step."""
    layout, memory, limits = frame.layout, frame.memory, frame.limits
    active, first = frame.gradient > 0, memory.stamps("first gradient")
    # A loss that is met exactly has no gradient at all; and until something moves, lora_A cannot get one.
    if (not active.any() and not np.isnan(first).all()) or np.fmax.reduce(frame.lr) == 0:
        return
    streak, was_absent = Streak(memory, "idle"), Streak(memory, "absent")
    if active.all() and not streak.is_on:
        np.fmin(first, frame.step, out=first)
        return
    zero = frame.gradient == 0
    # Without a description of the blocks, an absent gradient may just not have been logged.
    absent = np.isnan(frame.gradient) & ~progress.moves & bool(layout.blocks)
    woken = active & (streak.count > 0)
    conditional = memory.stamps("conditional", per_block=False)
    if woken.any() and (woken & ((was_absent.count > 0) | ~np.isnan(first) | (streak.count > limits.patience))).any():
        conditional[:] = np.fmin(conditional, frame.step)
    np.fmin(first, frame.step, out=first, where=active)
    watched = layout.trainable & ~layout.lone_bias
    was_absent.advance(frame.step, absent & watched)
    count = streak.advance(frame.step, (absent | zero) & watched, watched & ~active & (not layout.blocks))
    due = count >= np.where(layout.routed | ~np.isnan(conditional), limits.rare_steps, limits.idle_steps)
    if not due.any():
        return
    for kind, found in (("no_gradient", due & absent), ("zero_gradient", due & zero)):
        if (found := frame.untold(kind, found)).any():
            worst, others = _unless_all(frame, found, layout.last_to_run(found))
            since = streak.start(found)
            if kind == "zero_gradient":
                message = (
                    f"The gradient has been exactly zero since step {since}{others.replace('any', 'every')}. Look "
                    "after it for dead units, a factor or mask of zero, or rounding that has no gradient."
                )
            elif worst is None:
                message = (
                    f"There has been no gradient since step {since}{others}. "
                    "Call observer.step() after backward() and before zero_grad()."
                )
            else:
                message = (
                    f"It is trainable but has had no gradient since step {since}{others}. Look after it for detach() "
                    "or no_grad(), or freeze it if the loss does not use it."
                )
            yield frame.finding(kind, worst, found, message, since)


def stuck_weights(frame: Frame, progress: Progress) -> Iterator[Finding]:
    """Blocks that have a gradient and do not move."""
    layout, limits, lr = frame.layout, frame.limits, frame.lr
    fed = (frame.gradient > 0) & ~layout.lone_bias
    still = fed & ~progress.moves

    # A rate that decayed to zero has done its work. One that was cut to zero while others go on has not.
    cut = (progress.last_lr >= progress.peak_lr / 2) & progress.steady.any()
    streak = Streak(frame.memory, "zero lr")
    count = streak.advance(frame.step, still & (lr == 0) & ((progress.peak_lr == 0) | cut), ~fed)
    if (found := frame.untold("stuck_weights", count >= limits.idle_steps)).any():
        worst, others = _unless_all(frame, found, highest(layout.sizes, found))
        message = (
            f"Weights do not move{others}: the learning rate has been zero since step {streak.start(found)}. "
            "Check the parameter group and its scheduler, or freeze what should not train."
        )
        yield frame.finding("stuck_weights", worst, found, message, streak.start(found))

    trying = fed & progress.steady & ~(frame.gradient < 0.1 * History(frame.memory, "gradient").usual)
    effort, streak = Streak(frame.memory, "trying"), Streak(frame.memory, "rounded")
    effort.advance(frame.step, trying, True)
    lost = trying & (frame.update == 0) & (layout.narrow | progress.never_moved)
    found = streak.advance(frame.step, lost, ~progress.moves) >= limits.idle_steps
    unchanged = np.ones(len(found))
    if frame.has("update", "unchanged") and layout.narrow.any():
        # Rows of an embedding that got no gradient have no reason to change.
        unchanged = np.where(found, 1.0, 1 - (1 - frame.get("update", "unchanged")) / frame.reached())
        found |= layout.narrow & trying & (effort.count >= limits.patience) & (unchanged >= limits.unchanged_share)
    if (found := frame.untold("stuck_weights", found)).any():
        column = highest(unchanged * layout.sizes, found)
        worst, others = _unless_all(frame, found, column)
        dtype = block.dtype if (block := layout.described[column]) else "their format"
        advice = "Keep the weights in float32 and use autocast." if layout.narrow[column] else "Raise the rate."
        message = (
            f"A step leaves {unchanged[column]:.0%} of the weights unchanged{others.replace('any', 'every')}: at a "
            f"learning rate of {lr[column]:.3g}, updates are lost to rounding in {dtype}. {advice}"
        )
        since = int(np.where(np.isnan(streak.since), effort.since, streak.since)[found].min())
        yield frame.finding("stuck_weights", worst, found, message, since)

    if layout.blocks and not (layout.optimized | layout.unoptimized).any():
        yield from _stuck_without_optimizer(frame, progress, still)


def _stuck_without_optimizer(frame: Frame, progress: Progress, still: Mask) -> Iterator[Finding]:
    streak = Streak(frame.memory, "unmoved")
    unmoved = still & progress.same_norm & progress.never_moved & progress.moves.any()
    count = streak.advance(frame.step, unmoved, progress.never_moved)
    if (found := frame.untold("stuck_weights", count >= frame.limits.idle_steps)).any():
        message = (
            f"It gets gradients, but its weight norm has never changed while others have{and_others(found)}. "
            "Check that the optimizer holds it; given the optimizer, the Observer can say why."
        )
        yield frame.finding("stuck_weights", highest(frame.layout.sizes, found), found, message, streak.start(found))


def never_stepped(frame: Frame) -> Iterator[Finding]:
    """Every step so far was skipped, and not for an overflow."""
    stepped = frame.memory.stamps("stepped", per_block=False)
    if not frame.skipped:
        stepped[:] = np.fmin(stepped, frame.step)
    elif np.isnan(stepped[0]):
        streak = Streak(frame.memory, "unstepped", per_block=False)
        count = streak.advance(frame.step, not frame.broken_gradient.any(), True)[0]
        if count >= frame.limits.idle_steps and (found := frame.untold("stuck_weights", frame.gradient > 0)).any():
            message = (
                f"The optimizer has not stepped once in {count:.0f} steps. Call optimizer.step(), and call "
                "observer.step() once for each such call, not for each micro-batch."
            )
            yield frame.finding("stuck_weights", None, found, message, int(streak.since[0]))
