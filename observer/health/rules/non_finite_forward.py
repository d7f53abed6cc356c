"""A loss or an activation is not finite although the weights are."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from observer.health.findings import Finding, Kind, damage_soon_after
from observer.health.frame import Frame, Span
from observer.health.rule import Rule
from observer.health.state import Episode, Streak
from observer.summary import Mask


def _explains(cause: Finding, effect: Finding, window: int) -> bool:
    """A finding with a place accounts for all those of its kind without one, however long the search took."""
    is_unplaced = effect.kind is cause.kind and effect.indirect and not cause.indirect
    return is_unplaced or damage_soon_after(cause, effect, window)


class NonFiniteForward(Rule):
    kind = Kind(
        "non_finite_forward",
        "NaN or infinite activations",
        "error",
        ("activation", "rms"),
        rank_local=True,
        fatal=True,
        per_batch=True,
        symptom="damage",
        explains=_explains,
    )
    streak, episode, located = Streak(per_block=False), Episode(), Episode()
    keys_in_version_1: ClassVar = {
        "streak": "non_finite",
        "episode": "episode/non_finite_loss",
        "located": "episode/non_finite_activation",
    }
    sees = "all"

    def scan(self, span: Span) -> Mask:
        bad_loss = ~(abs(span.scalar("loss", 0.0)) < math.inf)
        return bad_loss if span.is_finite else bad_loss | span.broken_gradient

    def check(self, frame: Frame) -> Iterator[Finding]:
        bad_loss = frame.loss is not None and not math.isfinite(frame.loss)
        gradients = bool(frame.broken_gradient.any())
        self.streak.advance(frame.step, gradients, not frame.has("gradient", "norm"))
        if frame.broken_weight.any():
            return
        # An infinity alone may be a mask, and a NaN that reaches neither loss nor gradient was masked out.
        broken = (frame.get("activation", "nans") > 0) & (bad_loss or gradients)
        if bad_loss:
            broken |= frame.get("activation", "infs") > 0
        if (watched := frame.evidence("first_broken_output")) and (bad_loss or gradients) and not broken.any():
            yield from self._located(frame, frame.layout.block_of(next(iter(watched))), None, "")
        elif broken.any():
            first = int(broken.argmax())
            bad = sum(frame.get("activation", name)[first] for name in ("nans", "infs"))
            count = f" ({bad:,.0f} of {frame.get('activation', 'count')[first]:,.0f} values)"
            yield from self._located(frame, first, broken, count)
        elif bad_loss:
            is_watched = frame.has("activation", "nans") or bool(frame.evidence("watched_outputs"))
            if self.episode.is_new(frame) and (frame.skipped or not gradients):
                advice = (
                    "Every block's output is finite, so check the loss function and the targets."
                    if is_watched
                    else "Check the batch and the loss function. If it happens again, a live run names the block."
                )
                message = f"The loss is {frame.loss}, though all weights are finite. {advice}"
                yield self.finding(frame, message, indirect=True)

    def _located(self, frame: Frame, place: int | str, broken: Mask | None, count: str) -> Iterator[Finding]:
        self.episode.is_new(frame)
        if self.located.is_new(frame):
            message = (
                f"This is the first block whose output is not finite{count}, though all weights are. "
                "Check its input, and whether it overflows float16."
            )
            # Outputs are seen only after the first alert, but they come before its evidence.
            since = np.fmin(self.streak.since[0], self.episode.began[0])
            yield self.finding(frame, message, place, broken, int(since))
