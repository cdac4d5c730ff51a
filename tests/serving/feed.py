"""A synthetic feed: users with histories, items with attributes, and three outcomes."""

import random

import pyarrow as pa
from pyarrow import parquet

from xcrossnet_rec import load_config

_draw = random.Random(0)
ITEMS = [
    {
        "item": item,
        "brand": f"b{item % 5}",
        "price": round(_draw.lognormvariate(2, 1), 2),
        "tags": _draw.sample("abcdef", item % 3),
        "cover": [round(_draw.gauss(0, 1), 3) for _ in range(4)],
    }
    for item in range(40)
]
COLUMNS = {
    "user": "category",
    "tab": "category",
    "item": "category",
    "brand": "category",
    "price": {"kind": "number", "buckets": "quantile", "bins": 4},
    "age": "number",
    "tags": "list",
    "cover": {"kind": "vector", "length": 4},
    "watched": {"kind": "sequence", "target": "item", "max_length": 6},
    "ages": {"kind": "sequence", "beside": "watched", "buckets": "log"},
    "tab_by_brand": {"kind": "cross", "of": ["tab", "brand"]},
    "position": {"kind": "category", "serve_as": 0},
}
LABELS = {"click": "binary", "buy": {"kind": "binary", "after": "click"}, "seconds": "number"}


def context(seed):
    draw = random.Random(seed)
    watched = [draw.choice([None, 99, *range(40)]) for _ in range(draw.randrange(9))]
    user = draw.randrange(30)
    ages = [draw.randrange(1000) for _ in watched]
    return {"user": f"u{user}", "age": 20 + user, "tab": draw.choice("xy")} | {
        "watched": watched,
        "ages": ages,
    }


def feed_rows(count, seed=0):
    draw = random.Random(seed)
    for _ in range(count):
        row = context(draw.random()) | draw.choice(ITEMS) | {"position": draw.randrange(3)}
        click = draw.random() < 0.2 + 0.4 * (row["brand"] < "b2") + 0.2 * (not row["position"])
        seconds = click * draw.expovariate(0.01)
        yield row | {"click": int(click), "buy": int(seconds > 80), "seconds": seconds}


def write_parquet(path, rows):
    parquet.write_table(pa.Table.from_pylist(list(rows)), path)
    return path


def feed_config(folder, columns=COLUMNS, labels=LABELS, **sections):
    data = {"train": str(write_parquet(folder / "feed.parquet", feed_rows(800)))}
    data |= {"cache": str(folder / "cache"), "columns": columns, "labels": labels}
    return load_config(
        {
            "data": data,
            "model": {"name": "dnn", "embedding_dim": 4, "hidden": [8], "first_order": True},
            "train": {"batch_size": 64, "epochs": 2, "dense_lr": 0.02, "table_init_std": 0.3}
            | {"device": "cpu", "threads": 1},
            "sharding": {"type": "none"},
        }
        | sections
    ).spelled_out()
