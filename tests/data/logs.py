"""A small click log with every kind of column, and ways to save and prepare it."""

import csv
import io
import json
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from xcrossnet_rec import prepare
from xcrossnet_rec.data.encoder import Encoder
from xcrossnet_rec.data.scoring_input import read_for_scoring

COLUMNS = {
    "price": {"kind": "number", "buckets": "quantile"},
    "user": "category",
    "city": "category",
    "tags": "list",
    "when": "timestamp",
}
PLAIN = {"buckets": "none", "bins": 32, "min_count": 2, "min_oov_share": 0, "trend": False}
CITIES = ["Oslo", "São Paulo", "Washington, D.C.", 'The "Hub"', "007", "12e45678", None]


def make_rows(count, seed=0):
    random = np.random.default_rng(seed)
    return [
        {
            "label": int(random.random() < 0.3),
            "price": None if random.random() < 0.1 else int(random.integers(-200, 9000)) / 4,
            "user": int(random.zipf(1.5)) % 1000,
            "city": CITIES[random.integers(len(CITIES))],
            "tags": [f"t{tag}" for tag in random.integers(9, size=random.integers(4))],
            "when": datetime(2024, 3, 13) + timedelta(minutes=int(random.integers(20_000))),
        }
        for _ in range(count)
    ]


def as_text(rows, separator=",", **options):
    def cell(value):
        return "|".join(value) if isinstance(value, list) else value

    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, **{"lineterminator": "\n", **options})
    writer.writerows([rows[0], *(map(cell, row.values()) for row in rows)])
    return text.getvalue()


def save(path, rows):
    """In the format that the name says."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist(rows), path, row_group_size=16)
        return path
    if ".jsonl" in path.suffixes:
        present = ({key: row[key] for key in row if row[key] is not None} for row in rows)
        text = "".join(json.dumps(row, default=str) + "\n" for row in present)
    else:
        text = as_text(rows, "\t" if ".tsv" in path.suffixes else ",")
    with pa.output_stream(str(path)) as file:
        file.write(text.encode())
    return path


def config(folder, train, columns=COLUMNS, init_from=None, **data):
    data = {"train": train, "cache": folder / "cache", "columns": columns, **PLAIN, **data}
    data["split"] = {"by": "stratified", "time": None} | data.get("split", {})
    return {"data": data, "train": {"init_from": init_from and str(init_from)}}


def prepared_from(folder, train, columns=COLUMNS, **data):
    """`train` is a path, or rows to save first."""
    if isinstance(train, list) and isinstance(train[0], dict):
        train = save(folder / "train.csv", train)
    return prepare(config(folder, train, columns, **data))


def listed(batches):
    """A tuple for each row: label, dense values, each field's ids, weight and group."""
    result = []
    for rows in batches:
        cells = np.split(rows.ids, np.cumsum(rows.lengths)[:-1])
        for at in range(len(rows)):
            extras = (rows.labels, rows.weights, rows.groups)
            label, *others = (None if extra is None else extra[at].item() for extra in extras)
            ids = tuple(tuple(cell.tolist()) for cell in cells[at :: len(rows)])
            result.append((label, tuple(rows.dense[at].tolist()), ids, *others))
    return result


def contents(prepared):
    """Every split's rows. The stored order of training rows follows the chunks, so it is undone."""
    splits = {name: listed(split.batches(64)) for name, split in prepared.splits.items()}
    return splits | {"train": sorted(splits["train"])}


def encoder_bytes(prepared):
    """Without the event log, whose files follow the chunks that its rows were read in."""
    paths = (path for path in prepared.encoder_path.iterdir() if path.is_file())
    found = {path.name: path.read_bytes() for path in paths}
    spec = json.loads(found["encoder.json"])
    return found | {"encoder.json": spec | {"checksums": None, "checksum": None}}


def scored(prepared, source, need_labels=True):
    blocks = read_for_scoring(Encoder.load(prepared.encoder_path), source, need_labels)
    return listed(rows for rows, _ in blocks)


def vocabulary(prepared, table):
    """Each value's row."""
    values = Encoder.load(prepared.encoder_path).vocabularies[table].values.to_pylist()
    return {value: row for row, value in enumerate(values) if row}
