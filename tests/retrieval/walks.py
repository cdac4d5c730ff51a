"""A small log in which users walk round a ring of items, so that the next one can be learnt."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from xcrossnet_rec import load_config

ITEMS, START = 60, 1_700_000_000


def walks(users=120, seed=0, start=START, items=ITEMS):
    """Rows in order of time. A step is 1, 2 or 3 items long, and nobody goes all the way round."""
    random, rows = np.random.default_rng(seed), []
    for user in range(users):
        item, time = random.integers(items), start + random.integers(50_000)
        for _ in range(random.integers(1, 16)):
            row = {"user": f"u{user}", "item": f"i{item}", "time": int(time)}
            rows.append(row | {"shelf": f"s{item // 6}", "age": 20 + user % 40})
            item = (item + random.choice([1, 2, 3], p=[0.6, 0.3, 0.1])) % items
            time += random.integers(1, 5000)
    return sorted(rows, key=lambda row: row["time"])


def written(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path)
    return str(path)


def config_of(folder, rows, overrides=(), name="events"):
    data = {
        "train": written(folder / f"{name}.parquet", rows),
        "cache": str(folder / "cache"),
        "labels": {"item": "next_item"},
        "group": "user",
        "split": {"time": "time"},
    }
    return load_config({"data": data, "train": {"device": "cpu", "threads": 1}}, overrides)


def by_user(rows):
    sequences = {}
    for row in rows:
        sequences.setdefault(row["user"], []).append(row["item"])
    return sequences
