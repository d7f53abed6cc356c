"""Runs the rules on each step, and tells of what they find."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from observer.health import Monitor, Thresholds
from observer.outputs import Outputs
from observer.records import Alert, StepRecord
from observer.storage import decode_alert


class Alerting:
    def __init__(
        self, outputs: Outputs, thresholds: Thresholds | None, on_alert: Callable[[Alert], object] | None
    ) -> None:
        self.alerts: list[Alert] = []
        self._outputs, self._on_alert = outputs, on_alert
        self._monitor = Monitor(thresholds)

    def check(self, record: StepRecord) -> bool:
        """Look at a step; return whether the next one should be a snapshot."""
        found: list[Alert] = []
        with self._outputs.trouble.guard("check a step for findings"):
            found = self._monitor.update(record)
        for alert in found:
            self.alerts.append(alert)
            self._outputs.to_record(lambda writer: writer.alert(alert))  # noqa: B023
            if self._on_alert is not None:
                with self._outputs.trouble.guard("call on_alert"):
                    self._on_alert(alert)
        return bool(found)

    def rewind(self, step: int) -> None:
        """Forget the alerts of `step` and later ones."""
        self.alerts[:] = [alert for alert in self.alerts if alert.step < step]

    def state_dict(self) -> dict[str, Any]:
        return {"alerts": [asdict(alert) for alert in self.alerts], "monitor": self._monitor.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.alerts[:] = map(decode_alert, state["alerts"])
        self._monitor.load_state_dict(state["monitor"])
