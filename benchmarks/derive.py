"""`prepare` with two joins, a history and four counters: python -m benchmarks.derive

The log is synthetic: ten days of `xcrossnet synth --tables`'s shop, as Parquet, with a user for
every 50 rows and an item for every 250. Each figure is of one whole command.
"""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import yaml
from pyarrow import csv, parquet

from benchmarks.prepare import HEADING, XCROSSNET, measure
from xcrossnet_rec.data.synth_log import Shop

DAYS = 10
COLUMNS = {
    "time": "timestamp",
    **dict.fromkeys(("user_id", "item_id", "device", "country", "category"), "category"),
    **dict.fromkeys(("age", "price"), "number"),
    "history": {
        "kind": "sequence",
        "target": "item_id",
        "from_log": {"by": "user_id", "item": "item_id", "where": "clicked"},
    },
    "item_rate": {"kind": "counter", "by": "item_id", "of": "clicked"},
    "item_count": {"kind": "counter", "by": "item_id", "window": "3d"},
    "user_rate": {"kind": "counter", "by": "user_id", "of": "clicked", "half_life": "3d"},
    "taste": {"kind": "counter", "by": ["user_id", "category"], "of": "clicked"},
}


def write(folder, rows):
    shop = Shop(users=rows // 50, items=rows // 250)
    (folder / "log").mkdir(parents=True)
    csv.write_csv(shop.user_table(), folder / "users.csv")
    csv.write_csv(shop.item_table(), folder / "items.csv")
    for day in range(DAYS):
        log = pa.concat_tables(table for table, _ in shop.log(rows // DAYS, 0, day))
        parquet.write_table(log, folder / f"log/{day}.parquet")
    data = {
        "train": str(folder / "log"),
        "cache": str(folder / "cache"),
        "label": "clicked",
        "split": {"by": "time"},
        "joins": [{"files": str(folder / f"{x}s.csv"), "key": f"{x}_id"} for x in ("user", "item")],
        "columns": COLUMNS,
    }
    (folder / "config.yaml").write_text(yaml.safe_dump({"data": data}, sort_keys=False))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[5_000_000, 20_000_000])
    parser.add_argument("--folder", help="needs 800 bytes a row; default: the temporary folder")
    options = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores, synthetic rows\n{HEADING}")
    for rows in options.rows:
        with TemporaryDirectory(dir=options.folder) as scratch:
            write(Path(scratch), rows)
            measure("prepare", rows, *XCROSSNET, "prepare", Path(scratch, "config.yaml"))


if __name__ == "__main__":
    main()
