"""Model sizes and regularisation to suit the rows, their histories and their tasks."""

from collections.abc import Mapping
from math import log2
from typing import Any

from xcrossnet_rec.config.data import DataConfig

_SMALL, _LARGE = 5_000, 2_000_000
_HEAVIEST, _AMOUNT_WEIGHT = 8, 0.3

COMMENTS: dict[tuple[str, ...], str] = {
    ("data", "columns"): "each one's kind; null leaves one out",
    ("data", "buckets"): "each number is also a field, so its effect can take any shape",
    ("data", "min_count"): "rarer values share one out-of-vocabulary row",
    ("data", "max_size"): "the most rows that a table has",
    ("model",): "`xcrossnet models` lists the others",
    ("history", "encoder"): "or din, transformer or mean",
    ("tasks", "sharing"): "a network for each task; or mmoe, ple or the quicker shared",
    ("blend", "trees"): "average the network with boosted trees; false is quicker",
    ("train", "batch_size"): "over all ranks together",
    ("train", "epochs"): "at most: training stops once validation stops improving",
    ("train", "table_decay"): "shrinks every table row each step, which keeps rare values small",
    ("train", "average_steps"): "validate and ship a moving average of the weights",
}


def recipe(
    rows: int, given: DataConfig | None = None, rates: Mapping[str, float] | None = None
) -> dict[str, dict[str, Any]]:
    """The sections' settings for this many rows of the `given` columns and labels.

    `rates` holds each binary task's share of positive rows.
    """
    given = given or DataConfig()
    has_history = any(getattr(column, "target", None) for column in given.features.values())
    batch = min(max(2 ** round(log2(2 * rows**0.5)), 32), 4096)
    steps = max(0.8 * rows / batch, 1)  # in an epoch
    data: dict[str, Any] = {"buckets": "quantile", "bins": 64, "min_count": 5}
    train: dict[str, Any] = {
        "batch_size": batch,
        "table_lr": 0.1,
        "table_eps": _rounded(1.5 / batch),  # a row's gradient shrinks as the batch grows
    }
    if rows < _LARGE:
        model = {"embedding_dim": 8, "hidden": [128, 64], "product_size": 32, "attention_size": 16}
        # Histories touch each item's row many times an epoch, so those rows overfit sooner.
        decay = (1.5 if has_history else 0.6) / steps
        train |= {
            "epochs": 20,
            "dense_lr": 0.003,
            "table_decay": _rounded(min(decay, 0.01)),
            "average_steps": round(min(2 * steps, 100)),
        }
        if has_history and steps >= 100:  # the best step comes early, and passes quickly
            train["validate_every"] = round(steps / 2)
    else:  # rows enough to do without decay and averaging, which pass over whole tables
        model = {"embedding_dim": 16, "hidden": [400, 400], "product_size": 128}
        data |= {"min_count": 10, "max_size": 10_000_000}
        train |= {"epochs": 3, "validate_every": round(steps / 4), "warmup_steps": 100}

    sections = {"data": data, "model": {"name": "xcrossnet", **model}, "train": train}
    if has_history:
        sections["model"]["embedding_dim"] = 32  # an item's vector must say which items are alike
        sections["history"] = {"encoder": "attention"}
    elif _SMALL <= rows < _LARGE:  # fewer rows cannot weigh the two, and more favour the network
        sections["blend"] = {"trees": True}
    if len(given.tasks) > 1:
        sections["tasks"] = {"sharing": "tables"}
        data["labels"] = {
            name: {"weight": weight} for name, weight in _weights(given, rates or {}).items()
        }
    return sections


def _weights(given: DataConfig, rates: Mapping[str, float]) -> dict[str, float]:
    """A rare outcome's gradients are small, so the shared layers would learn it too late.

    An amount is learnt soonest, and then overfits.
    """
    main, *others = given.tasks
    variances = {name: max(rate * (1 - rate), 1e-6) for name, rate in rates.items()}
    usual = variances.get(main.name, 0.25)
    ratios = {name: min(max(usual / own, 1), _HEAVIEST) for name, own in variances.items()}
    return {
        task.name: _rounded(ratios.get(task.name, 1)) if task.is_event else _AMOUNT_WEIGHT
        for task in others
    }


def _rounded(value: float) -> float:
    return float(f"{value:.1g}")
