"""The check that keeps a worse model from replacing the one that is serving."""

from dataclasses import dataclass
from math import sqrt
from typing import Any

from xcrossnet_rec.errors import UserError


def chance_auc(metrics: dict[str, Any]) -> float:
    """Three standard errors above the AUC of random scores, on the rows behind these metrics."""
    rows, rate = metrics["rows"], metrics["positive_rate"]
    return 0.5 + 3 * sqrt((rows + 1) / (12 * rows**2 * rate * (1 - rate)))


@dataclass(frozen=True)
class Gate:
    """Two models' metrics on the same held-out rows."""

    new: dict[str, Any]
    baseline: dict[str, Any]
    auc_margin: float
    calibration_margin: float

    def enforce(self) -> None:
        if self.new["auc"] is None:
            raise UserError(f"The holdout cannot judge a model. {self.new['message']}")
        faults = []
        if (lost := self.baseline["auc"] - self.new["auc"]) > self.auc_margin:
            faults.append(f"its AUC is {lost:.4f} lower (--auc-margin is {self.auc_margin:g})")
        drift = abs(self.new["calibration"] - 1) - abs(self.baseline["calibration"] - 1)
        if drift > self.calibration_margin:
            faults.append(
                f"its calibration is {drift:.4f} further from 1 "
                f"(--calibration-margin is {self.calibration_margin:g})"
            )
        # Where the holdout's own labels are noise, both models score 0.5 and neither is worse.
        chance = chance_auc(self.new)
        if self.new != self.baseline and self.new["auc"] + self.auc_margin < chance:
            faults.append(f"on so many rows, chance alone reaches an AUC of {chance:.4f}")
        if faults:
            message = f"The new model is refused, and nothing was replaced: {' and '.join(faults)}."
            raise GateRefused(f"{message}\n{self}", self)

    def __str__(self) -> str:
        heading = f"On {self.new['rows']:,} held-out rows"
        lines = [f"{heading}     AUC  logloss  calibration"]
        for name, metrics in (("baseline", self.baseline), ("new", self.new)):
            figures = "{auc:8.4f}{logloss:9.4f}{calibration:13.4f}".format_map(metrics)
            lines.append(f"{name:>{len(heading)}}{figures}")
        return "\n".join(lines)


class GateRefused(UserError):
    exit_status = 3

    def __init__(self, message: str, gate: Gate | None = None) -> None:
        super().__init__(message)
        self.gate = gate
