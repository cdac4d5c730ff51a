"""Model sizes and regularisation to suit the number of rows."""

from typing import Any

COMMENTS: dict[tuple[str, ...], str] = {
    ("data", "columns"): "number, category, list or timestamp; null leaves one out",
    ("data", "buckets"): "each number is also a field, so its effect can take any shape",
    ("data", "min_count"): "rarer values share one out-of-vocabulary row",
    ("data", "max_size"): "the most rows that a table has",
    ("model",): "`xcrossnet models` lists the others",
    ("train", "batch_size"): "over all ranks together",
    ("train", "epochs"): "at most: training stops when validation no longer gains",
    ("train", "table_decay"): "shrinks every table row each step, which keeps rare values small",
    ("train", "average_steps"): "validate and ship a moving average of the weights",
}


def recipe(rows: int) -> dict[str, dict[str, Any]]:
    """The settings that do not depend on the columns."""
    return {
        "data": {"buckets": "quantile", "min_count": 5},
        "model": {"name": "xcrossnet"},
        "train": {"batch_size": 256, "epochs": 10},
    }
