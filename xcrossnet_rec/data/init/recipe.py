"""Model sizes and regularisation to suit the number of rows."""

from math import log2
from typing import Any

from xcrossnet_rec.config.data import DataConfig

_LARGE = 2_000_000

COMMENTS: dict[tuple[str, ...], str] = {
    ("data", "columns"): "number, category, list or timestamp; null leaves one out",
    ("data", "buckets"): "each number is also a field, so its effect can take any shape",
    ("data", "min_count"): "rarer values share one out-of-vocabulary row",
    ("data", "max_size"): "the most rows that a table has",
    ("model",): "`xcrossnet models` lists the others",
    ("train", "batch_size"): "over all ranks together",
    ("train", "epochs"): "at most: training stops once validation stops improving",
    ("train", "table_decay"): "shrinks every table row each step, which keeps rare values small",
    ("train", "average_steps"): "validate and ship a moving average of the weights",
}


def recipe(rows: int, given: DataConfig | None = None) -> dict[str, dict[str, Any]]:
    """The settings that do not depend on the columns."""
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
        train |= {
            "epochs": 20,
            "dense_lr": 0.003,
            "table_decay": _rounded(min(0.6 / steps, 0.01)),
            "average_steps": round(min(2 * steps, 100)),
        }
    else:  # rows enough to do without decay and averaging, which pass over whole tables
        model = {"embedding_dim": 16, "hidden": [400, 400], "product_size": 128}
        data |= {"min_count": 10, "max_size": 10_000_000}
        train |= {"epochs": 3, "validate_every": round(steps / 4), "warmup_steps": 100}
    return {"data": data, "model": {"name": "xcrossnet", **model}, "train": train}


def _rounded(value: float) -> float:
    return float(f"{value:.1g}")
