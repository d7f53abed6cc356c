"""NaNs and infinities, where they began, and a loss scale that cannot get rid of them."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from observer.health.findings import Finding
from observer.health.frame import Frame, and_others
from observer.health.memory import History, Mask, Streak


def _backward_origin(frame: Frame, broken: Mask) -> tuple[int | None, str]:
    """The block at which gradients broke, and a clause that says so. Backward spreads a NaN to earlier blocks."""
    names, sound = frame.layout.names, np.isfinite(frame.gradient)
    if frame.loss is not None and not math.isfinite(frame.loss):
        place = int(broken.argmax()) if sound.any() else None
        return place, f"The loss is {frame.loss} and gradients are not finite, so it began in the forward pass"
    if not sound.any():
        if frame.scalars.get("after_clipping"):
            return None, "No block's gradient is finite, as clipping spreads one NaN to all"
        late = "" if frame.loss is None else " though the loss is, so it began between the loss and the last block"
        return None, f"No block's gradient is finite{late}"
    last = frame.layout.last_to_run(broken)
    if broken.sum() == 1:
        return last, "Only this block's gradient is not finite"
    clause = f"Gradients are not finite in {broken.sum()} blocks, of which this is the last"
    if (later := np.flatnonzero(sound[last:])).size:
        clause += f", so it began in the backward pass between {names[last + later[0]]} and {names[last]}"
    return last, clause


def _gradient_finding(frame: Frame, broken: Mask) -> Finding:
    worst, clause = _backward_origin(frame, broken)
    advice = (
        "Check the batch and the loss, and rerun with torch.autograd.detect_anomaly()."
        if worst is None
        else "Look there for a division, log or square root at zero, or rerun with torch.autograd.detect_anomaly()."
    )
    return frame.finding("non_finite", worst, broken, f"{clause}. {advice}", frame.step)


def _weight_finding(frame: Frame, broken: Mask, signal: str) -> Finding:
    everywhere = not np.isfinite(frame.get(signal, "norm")).any()
    where = "" if everywhere else and_others(broken)
    message = (
        f"Weights are not finite{where}. Check what wrote them, such as a checkpoint, and go back to an earlier one."
        if signal == "weight"
        else f"The optimizer turned finite gradients into weights that are not finite{where}. Check the learning rate "
        "and the optimizer's state; in float16 an eps of 1e-8 rounds to zero."
    )
    return frame.finding("non_finite", None if everywhere else int(broken.argmax()), broken, message, frame.step)


def non_finite(frame: Frame, held: Finding | None) -> tuple[Finding | None, Finding | None]:
    """The finding to report, and the one to hold back until it is clear that no scaler or guard skipped the step."""
    weights, gradients, updates = frame.broken_weight, frame.broken_gradient, frame.broken_update
    streak = Streak(frame.memory, "non_finite", per_block=False)
    count = streak.advance(frame.step, bool(gradients.any()), not frame.has("gradient", "norm"))[0]
    guarded = frame.memory.array("recovered", per_block=False)  # 1 once such a step has passed without harm
    if weights.any():
        found = held or _weight_finding(frame, weights, "weight")
    elif gradients.any():
        if frame.skipped and "loss_scale" in frame.scalars:
            return None, None
        found = held or _gradient_finding(frame, gradients)
        applied = frame.total("update") != 0 and "skipped" in frame.scalars and not frame.skipped
        applied = applied and (frame.has("update", "norm") or guarded[0] != 1)
        if not (applied or count >= frame.limits.idle_steps):
            return None, found
    elif updates.any():
        found = _weight_finding(frame, updates, "update")
    elif count > 0:
        return None, held
    else:
        if held:
            guarded[0] = 1
        return None, None
    return found if frame.is_new_episode("non_finite") else None, None


def non_finite_forward(frame: Frame) -> Iterator[Finding]:
    """A loss or activation that is not finite although the weights are."""
    bad_loss = frame.loss is not None and not math.isfinite(frame.loss)
    if not (bad_loss or frame.has("activation", "nans")) or frame.broken_weight.any():
        return
    gradients = frame.broken_gradient.any()
    # An infinity alone may be a mask, and a NaN that reaches neither loss nor gradient was masked out.
    broken = (frame.get("activation", "nans") > 0) & (bad_loss or gradients)
    if bad_loss:
        broken |= frame.get("activation", "infs") > 0
    if broken.any():
        frame.is_new_episode("non_finite_loss")
        if frame.is_new_episode("non_finite_activation"):
            first = int(broken.argmax())
            bad = sum(frame.get("activation", name)[first] for name in ("nans", "infs"))
            message = (
                f"This is the first block whose output is not finite ({bad:,.0f} of "
                f"{frame.get('activation', 'count')[first]:,.0f} values), though all weights are. "
                "Check its input, and whether it overflows float16."
            )
            # Activations are seen only at the snapshot after the first alert, but they come before its evidence.
            since = np.fmin(Streak(frame.memory, "non_finite", per_block=False).since[0], frame.step)
            yield frame.finding("non_finite_forward", first, broken, message, int(since))
    elif bad_loss and frame.is_new_episode("non_finite_loss") and (frame.skipped or not gradients):
        advice = (
            "Every block's output is finite, so check the loss function and the targets."
            if frame.has("activation", "nans")
            else "Check the batch and the loss function; with activations=True the next snapshot looks for the block."
        )
        message = f"The loss is {frame.loss}, though all weights are finite. {advice}"
        yield frame.finding("non_finite_forward", None, broken, message, frame.step, indirect=True)


def loss_scale_collapse(frame: Frame) -> Iterator[Finding]:
    """Skipped steps are how a scaler finds its scale. It has collapsed once it is far below one that worked."""
    if (scale := frame.scalars.get("loss_scale")) is None:
        return
    working, first = History(frame.memory, "scale", per_block=False), frame.memory.array("scale", per_block=False)
    first[:] = np.fmax(first, scale)
    broken = frame.broken_gradient
    overflowed = frame.skipped and broken.any()
    working.add(frame.step, math.nan if overflowed else scale, frame.limits.min_history)
    if not overflowed:
        return
    worked = float(np.fmax.reduce(working.past[:, 0]))
    # A scale under 1 shrinks gradients, which is the opposite of its purpose.
    dropped, useless = scale * frame.limits.scale_drop <= worked, scale < 1 and scale * 16 <= first[0]
    if (dropped or useless) and frame.is_new_episode("loss_scale_collapse"):
        worst, clause = _backward_origin(frame, broken)
        fall = f"{worked if dropped else first[0]:g} to {scale:g}"
        message = (
            f"The loss scale fell from {fall} and steps are still skipped. {clause}; "
            "run that part in float32, or use bfloat16."
        )
        yield frame.finding("loss_scale_collapse", worst, broken, message, frame.step)
