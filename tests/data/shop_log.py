"""A log in which only the item bears on a click, and ways to draft and read configs for it."""

import json
import re
import shlex
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from xcrossnet_rec import UserError, init, load_config, prepare
from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.data.derive.side_table import SideTable, hash_cells
from xcrossnet_rec.data.derive.state import shipped_tables
from xcrossnet_rec.data.encoder import Encoder
from xcrossnet_rec.data.scoring_input import read_parsed

START, ROWS = datetime(2024, 3, 1), 600
USERS, ITEMS = range(1000, 1020), range(100, 112)
TIME = pl.col("time")


def day(days):
    return START + timedelta(days=days)


def _log():
    random = np.random.default_rng(0)
    items = random.choice(ITEMS, ROWS)
    millis = np.sort(random.integers(10 * 86_400_000, size=ROWS))
    return pl.DataFrame(
        {
            "time": [START + timedelta(milliseconds=int(one)) for one in millis],
            "user_id": random.choice(USERS, ROWS),
            "item_id": items,
            "clicked": (random.random(ROWS) < 0.3 + 0.3 * (items % 2)).astype(int),
        }
    )


LOG = _log()


def write(name, rows, **options):
    """Save a frame, or a list of dicts as JSON Lines, in the working directory."""
    if isinstance(rows, list):
        with Path(name).open("w") as file:
            file.writelines(json.dumps(row, default=str) + "\n" for row in rows)
    elif name.endswith(".parquet"):
        rows.write_parquet(name)
    else:
        rows.write_csv(name, **options)
    return name


def drafted(log, *overrides, label="clicked", **options):
    log = log if isinstance(log, str) else write("log.csv", log)
    report = init(log, label, "c.yaml", overrides=["data.cache=cache", *overrides], **options)
    assert load_config("c.yaml") == report.config
    return report


def advice(log, *overrides, match, **options):
    """Return the overrides that a refusal tells the user to add, as a shell would pass them."""
    with pytest.raises(UserError, match=match) as refusal:
        drafted(log, *overrides, **options)
    spelled = re.findall(
        r"'data\.[\w.]+=[^']*'|data\.[\w.]+(?:='[^']*'|=\S*\w)", str(refusal.value)
    )
    return [word for one in spelled for word in shlex.split(one)] or [str(refusal.value)]


def shipped(prepared, column, user):
    """Return what a bundle would hold of a user's history or counter."""
    encoder = Encoder.load(prepared.encoder_path)
    table = SideTable(shipped_tables(encoder.folder, encoder.side_tables)[f"state/{column}"])
    return table.lookup([hash_cells([user], FormatConfig())])[0][column][0].as_py()


def as_read(source="log.csv", column=None):
    """Prepare c.yaml, and return a column of `source` as the model gets it, or else the times."""
    features = load_config("c.yaml").data.features
    slow = {name: None for name, one in features.items() if one.derivation}
    parser = Encoder.load(prepare("c.yaml", {"data.columns": slow}).encoder_path).row_parser(
        labelled=True
    )
    cells = []
    for rows, _ in read_parsed(parser, source):
        own = rows.columns[column or parser.schema.timestamps[0].name]
        is_numbers = isinstance(own, np.ndarray)
        cells += own.tolist() if is_numbers else own.values.take(own.codes).to_pylist()
    return [None if cell in ("", None) or cell != cell else cell for cell in cells]
