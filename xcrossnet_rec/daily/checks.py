"""Whether a day's labels can be believed.

The gate compares two models on the same rows, so it cannot see a fault in those rows: on shuffled
labels both score 0.5, and where clicks were lost, the model that learnt so looks better.
"""

from typing import Any

from xcrossnet_rec.export.gate import GateRefused, chance_auc
from xcrossnet_rec.tasks.metrics import Metrics


def check_day(
    valid: Metrics, parent: dict[str, Any] | None, drop_margin: float, rate_factor: float
) -> None:
    """Refuse the day, given the new model's validation metrics and the `parent_report`."""
    is_defined = valid["auc"] is not None
    faults = _faults(valid, parent, drop_margin, rate_factor) if is_defined else [valid["message"]]
    if faults:
        raise GateRefused(
            "The day is refused, and nothing was replaced. Check its labels and features. "
            f"On its {valid['rows']:,} validation rows:" + "".join(f"\n  {one}" for one in faults)
        )


def _faults(
    valid: Metrics, parent: dict[str, Any] | None, drop_margin: float, rate_factor: float
) -> list[str]:
    chance, rate = chance_auc(valid), valid["positive_rate"]
    # Only the parent shows inverted labels, which the new model learns as well as true ones.
    aucs = {"new": valid["auc"]} | ({"former": parent["valid"]["auc"]} if parent else {})
    faults = [
        f"The {model} model's AUC is {auc:.4f}, and guessing can reach {min(chance, 1):.4f}."
        for model, auc in aucs.items()
        if auc <= chance
    ]
    if parent is None or (usual := parent["own_valid"])["auc"] is None:
        return faults
    if usual["auc"] - valid["auc"] > drop_margin:
        faults.append(
            f"The new model's AUC is {valid['auc']:.4f}, where the former had {usual['auc']:.4f} "
            f"on its own day (--drop-margin is {drop_margin:g})."
        )
    if not 1 / rate_factor <= rate / usual["positive_rate"] <= rate_factor:
        faults.append(
            f"The click rate is {rate:.3%}, and was {usual['positive_rate']:.3%} on the former "
            f"model's day (--rate-factor is {rate_factor:g})."
        )
    return faults
