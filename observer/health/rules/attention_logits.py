"""Attention logits that grow without bound. Large ones alone prove nothing: some pretrained models have them."""

from __future__ import annotations

import math
from collections.abc import Iterator

from observer.health.findings import Finding, Kind, later_damage
from observer.health.frame import Frame, Span
from observer.health.modules import ByModule, by_module
from observer.health.rule import Rule, and_more
from observer.health.state import First
from observer.summary import Mask

KEY = ("attention", "max_logit")
GROWTH = 4.0  # since the module's first snapshot
EARLY_SHARE = 0.25  # of the limit; from here on it is enough that the logit doubles within one or two windows


class AttentionLogits(Rule):
    kind = Kind(
        "attention_logits",
        "Growing attention logits",
        figure=KEY,
        rank_local=True,
        symptom="damage",
        explains=later_damage,
    )
    first, recent, told = ByModule(), ByModule(), First(per_block=False)

    def scan(self, span: Span) -> Mask | bool:
        return KEY in span.keys and span.has(*KEY)

    def check(self, frame: Frame) -> Iterator[Finding]:
        limit, growing = frame.limits.attention_logit, {}
        for module, logit in frame.record.figures[KEY].items():
            if not math.isfinite(logit):
                continue
            first, recent = self.first.of(module), self.recent.of(module)
            first[:] = first or [[frame.step, logit]]
            if not recent or frame.step - recent[-1][0] >= frame.limits.window:
                recent[:] = [*recent[-1:], [frame.step, logit]]
            is_fast = logit >= EARLY_SHARE * limit and logit >= 2 * recent[0][1]
            if logit >= GROWTH * first[0][1] and (logit >= limit or is_fast):
                growing[module] = logit
        if not growing or not self.told.is_new(frame.step):
            return
        module = max(growing, key=growing.__getitem__)
        (step, start), where = self.first.of(module)[0], ""
        if logits := by_module(frame, "attention_head", "max_logit").get(module):
            head = max(logits, key=logits.__getitem__)
            entropy = by_module(frame, "attention_head", "entropy")[module][head]
            where = f" in head {head}, whose entropy is {entropy:.2g} nats"
        message = (
            f"The largest attention logit has grown from {start:.3g} at step {step} to {growing[module]:,.0f}"
            f"{where}{and_more(len(growing), 'layer')}. Normalise the queries and keys, or lower the learning rate."
        )
        yield self.finding(frame, message, module)
