"""A config, a layout and random rows for the engine, with no file behind them."""

import numpy as np

from xcrossnet_rec import load_config
from xcrossnet_rec.data.layout import Layout, Rows, SequenceField, SparseField
from xcrossnet_rec.hashing import uniform

TABLE_ROWS = 50


def keys_of(numbers):
    """Keys that are spread as those of texts are."""
    return (uniform(np.asarray(numbers)) * 2**63 - 2**62).astype(np.int64) ^ numbers


def made_up(settings, fields=4, batch=8, rich=False, history=True, dynamic=()):
    """`rich` adds a list, a history, a vector, weights and tasks. The rows follow from a seed.

    The `dynamic` tables have a capacity, and far more ids than that.
    """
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
        dynamic=dict.fromkeys(dynamic, 2),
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
        made = Rows(
            dense=random.random((batch, 3), np.float32),
            ids=random.integers(TABLE_ROWS, size=lengths.sum()),
            lengths=lengths,
            targets=(random.random((batch, len(layout.tasks))) < 0.3).astype(np.float32),
            weights=random.random(batch, np.float32) if rich else None,
            vectors=random.random((batch, 3), np.float32) if rich else None,
        )
        for field, ids in zip(layout.id_fields, made.ids_by_feature(), strict=True):
            if field.table in dynamic:
                ids[:] = keys_of(random.zipf(1.2, len(ids)) + 10 * seed)
        return made

    return config, layout, rows
