"""A config, a layout and random rows for the engine, with no file behind them."""

import numpy as np

from xcrossnet_rec import load_config
from xcrossnet_rec.data.layout import Layout, Rows, SequenceField, SparseField

TABLE_ROWS = 50


def made_up(settings, fields=4, batch=8, rich=False, history=True):
    """`rich` adds a list, a history, a vector, weights and tasks. The rows follow from a seed."""
    labels = {"click": "binary", "bought": {"kind": "binary", "after": "click"}, "time": "number"}
    data = {"labels": labels} if rich else {"label": "click"}
    train = {"batch_size": batch, "threads": 1, "device": "cpu"}
    config = load_config({"data": data | {"columns": {"f0": "category"}}, "train": train}, settings)
    names = [f"f{at}" for at in range(fields)]
    poolings = ["sum"] * (fields - 1) + ["mean" if rich else "sum"]
    seen = SequenceField(name="seen", table="f0", target="f0", max_length=5)
    layout = Layout(
        dense=("a", "b", "c"),
        fields=[
            SparseField(name=n, table=n, pooling=p) for n, p in zip(names, poolings, strict=True)
        ],
        tables=dict.fromkeys(names, TABLE_ROWS),
        sequences=[seen] * (rich and history),
        vectors={"cover": 3} if rich else {},
        tasks=[task.model_copy(update={"mean": 0.3}) for task in config.data.tasks],
        positive_rate=0.3,
    )

    def rows(seed):
        random = np.random.default_rng(seed)
        lengths = np.ones((fields + len(layout.sequences), batch), np.int32)
        if rich:
            lengths[-2:] = random.integers(3 + seed % 3, size=(2, batch))
        return Rows(
            dense=random.random((batch, 3), np.float32),
            ids=random.integers(TABLE_ROWS, size=lengths.sum()),
            lengths=lengths,
            targets=(random.random((batch, len(layout.tasks))) < 0.3).astype(np.float32),
            weights=random.random(batch, np.float32) if rich else None,
            vectors=random.random((batch, 3), np.float32) if rich else None,
        )

    return config, layout, rows
