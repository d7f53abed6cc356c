"""The history that several rules need. It is kept here, once, and the rules only read it."""

from __future__ import annotations

from typing import ClassVar, NamedTuple

import numpy as np

from observer.health.state import First, Highest, Latest, Noted, Past, State, Stateful, Window
from observer.health.steps import Steps, by_step
from observer.summary import Floats, Mask

NORM_ERROR = 1e-6  # two ways of reading the same weights may differ by this much


class Pasts(NamedTuple):
    """The history as each step of a span found it. Only `age` has a meaning at a step that was not taken."""

    age: Floats  # the steps seen so far, with this one
    gradient: Past
    total_gradient: Past
    loss: Past
    earlier_peak_lr: Floats
    peak_lr: Floats  # with this step
    previous_lr: Floats  # the latest that was not zero
    last_lr: Floats  # the same, with this step
    previous_weight: Floats  # these two are from the last step that was taken
    previous_update: Floats
    anchor_weight: Floats  # the norm from which a block would have to drift to count as changed from outside
    first_move: Floats  # these two are steps, which may lie later in the span
    first_gradient: Floats


class Trends(NamedTuple):
    """Where each block stands. It is worked out only for the spans in which a rule asks."""

    steady: Mask  # the rate is neither in a warm-up nor late in a decay, where small updates are to be expected
    should_move: Mask  # the rate is steady, and the gradient is at least a tenth of its usual norm
    converging: Mask  # the total gradient is under a tenth of its usual norm
    moves: Mask  # the weights changed, by the optimizer or otherwise
    same_norm: Mask  # their norm is exactly as it was
    never_moved: Mask
    had_gradient: Mask  # at an earlier step

    @classmethod
    def of(cls, span: Steps, past: Pasts) -> Trends:
        lr = span.lr
        weight = span.weight
        # Snapshots and other steps read the norm in their own ways, so either of two earlier values may match.
        change = np.minimum(np.abs(weight - past.previous_weight), np.abs(weight - past.anchor_weight))
        steady = span.has_rate & (lr >= past.peak_lr / 2) & ~(lr > past.previous_lr)
        is_small = span.gradient < 0.1 * past.gradient.usual_after
        return cls(
            steady=steady,
            should_move=steady & span.has_gradient & ~span.layout.lone_bias & ~is_small,
            converging=span.total_gradient < 0.1 * past.total_gradient.usual,
            moves=_has_drifted(weight, past.anchor_weight) | span.has_update,
            same_norm=change <= 1e-13 * past.previous_weight,
            never_moved=~(past.first_move <= span.steps),
            had_gradient=past.first_gradient < span.steps,
        )


def _has_drifted(weight: Floats, anchor: Floats) -> Mask:
    return np.abs(weight - anchor) > NORM_ERROR * anchor


class History(Stateful):
    age, peak_lr, last_lr = Noted(), Highest(), Latest()
    anchor_weight, previous_weight, previous_update = State(), Latest(), Latest()
    first_move, first_gradient = First(), First()
    gradient, total_gradient, loss = Window(), Window(per_block=False), Window(per_block=False)
    keys_in_version_1: ClassVar = {"age": "steps seen", "last_lr": "last positive lr", "total_gradient": "total"}

    def follow(self, span: Steps) -> Pasts:
        taken, seen, anchors = span.is_taken, int(self.age.keep_first(0)), self._anchors(span)
        ages = range(seen + 1, int(self.age.keep(seen + len(span.records))) + 1)
        if self.first_move.is_pending:
            self.first_move.follow(span, (_has_drifted(span.weight, anchors) | span.has_update) & taken)
        if self.first_gradient.is_pending:
            may_move = np.fmax.reduce(span.lr, -1, keepdims=True) != 0
            self.first_gradient.follow(span, span.has_gradient & taken & may_move)
        with_gradients = taken & span.has("gradient", "norm")
        return Pasts(
            by_step(ages, np.float64),
            self.gradient.follow(span, span.gradient, with_gradients),
            self.total_gradient.follow(span, span.total_gradient, with_gradients),
            self.loss.follow(span, span.loss, taken & span.has_scalar("loss")),
            *self.peak_lr.follow(span.lr, taken),
            *self.last_lr.follow(span.lr, taken & span.has_rate),
            self.previous_weight.follow(span.weight, taken)[0],
            self.previous_update.follow(span.update, taken)[0],
            anchors,
            self.first_move.values,
            self.first_gradient.values,
        )

    def _anchors(self, span: Steps) -> Floats:
        """An update clears a block's anchor, since the next norm will differ for a reason that is already counted."""
        anchor = self.anchor_weight.values
        if np.count_nonzero(np.isnan(anchor) & span.has_update) == span.has_update.size:
            return anchor
        anchors, rows = [], np.atleast_2d(span.weight, span.has_update, span.is_taken)
        for weight, is_updated, (is_taken,) in zip(*rows, strict=True):
            anchors.append(anchor)
            if is_taken:
                anchor = np.where(_has_drifted(weight, anchor) | np.isnan(anchor), weight, anchor)
                anchor[is_updated] = np.nan
        self.anchor_weight.values = anchor
        return np.reshape(anchors, span.weight.shape)
