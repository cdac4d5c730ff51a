"""A synthetic click log with every kind of column and transform."""

import csv
import random

from xcrossnet_rec import load_config

ITEMS = ["7", "007", "-3", "0", "true", "é", "日本語", "😀 a", "a,b", "=1+1", "", *"pqrstu"]
COLUMNS = {
    "price": {"kind": "number", "buckets": "quantile", "bins": 8},
    "item": {"kind": "category", "table": "items"},
    "when": {
        "kind": "timestamp",
        "trend": True,
        "parts": ["hour", "weekday", "weekend", "day", "month"],
    },
    "age": {"kind": "number", "scale": "standard", "fill": 0},
    "seen": {"kind": "list", "table": "items", "max_length": 3},
    "user": {"kind": "category", "hash_size": 37},
    "visits": {"kind": "number", "scale": "quantile", "buckets": "fcn"},
    "tags": {"kind": "list", "hash_size": 11, "pooling": "sum", "separator": ";"},
    "city": {"kind": "category"},
    "age_id": {"kind": "category", "source": "age"},
}


def shop_rows(count, seed=0):
    draw = random.Random(seed)
    for _ in range(count):
        item = draw.choice(ITEMS)
        yield {
            "label": int(draw.random() < (0.7 if item in ITEMS[:6] else 0.1)),
            "price": round(draw.lognormvariate(2, 1), 2),
            "item": item,
            "when": f"2024-{draw.randint(1, 12):02}-{draw.randint(1, 28):02} "
            f"{draw.randrange(24):02}:30:00",
            "age": draw.choice([None, -999, *range(18, 40)]),
            "seen": "|".join(draw.sample(ITEMS, draw.randrange(6))),
            "user": f"u{draw.randrange(200)}",
            "visits": int(draw.expovariate(0.05)),
            "tags": ";".join(draw.sample("abcdefgh", draw.randrange(4))),
            "city": draw.choice(["Oslo", "Lima", "Pune", None]),
        }


def write_csv(path, rows):
    rows = list(rows)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def shop_config(folder, columns=COLUMNS, **data):
    return load_config(
        {
            "data": {
                "train": str(write_csv(folder / "shop.csv", shop_rows(1500))),
                "cache": str(folder / "cache"),
                "columns": columns,
                "format": {"missing": ["NA", "n/a (none)", "-999"]},
                "negative_sampling": {"keep": 0.5},
                **data,
            },
            "model": {"name": "dnn", "embedding_dim": 16, "hidden": [8]},
            "train": {"batch_size": 64, "epochs": 3, "dense_lr": 0.02, "table_lr": 0.2}
            | {"device": "cpu", "threads": 1},
            "sharding": {"type": "none"},
        }
    ).spelled_out()
