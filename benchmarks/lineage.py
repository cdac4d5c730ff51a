"""Day 100 of a lineage beside day 10, in time and in memory: python -m benchmarks.lineage

The days are synthetic, with `benchmarks.derive`'s joins, history and four counters, and a user for
every five of a day's rows. Each day's file also repeats the last hour of the day before, and holds
one row with a wrong clock. The days between run in a worker, and the measured ones as whole
commands. `prepare` is the part that reads the event log. With `--retrain`, every day also trains,
is judged and ships.
"""

import argparse
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import yaml
from pyarrow import csv, parquet

import xcrossnet_rec as xc
from benchmarks.derive import COLUMNS
from benchmarks.prepare import HEADING, XCROSSNET, measure
from xcrossnet_rec.data.encoder import copy_encoder
from xcrossnet_rec.data.synth_log import Shop

OPTIONS = {"auc_margin": 1, "calibration_margin": 1, "drop_margin": 1, "keep_runs": 8}


def write_config(folder, shop):
    csv.write_csv(shop.user_table(), folder / "users.csv")
    csv.write_csv(shop.item_table(), folder / "items.csv")
    data = {
        "train": str(folder / "day.parquet"),
        "cache": str(folder / "cache"),
        "label": "clicked",
        "split": {"by": "time"},
        "trend": True,  # which a child would otherwise read from its parent's run
        "joins": [{"files": str(folder / f"{x}s.csv"), "key": f"{x}_id"} for x in ("user", "item")],
        "columns": COLUMNS,
    }
    settings = {"data": data, "train": {"epochs": 1, "batch_size": 2048}, "model": {"name": "fm"}}
    (path := folder / "config.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    return path


def write_day(folder, shop, rows, day):
    def log(number):
        return pa.concat_tables(table for table, _ in shop.log(rows, 0, number))

    today = log(day)
    ahead = pa.array(today["time"][:1].to_numpy() + np.timedelta64(400, "D"))
    parts = [log(day - 1)[-rows // 24 :], today, today[:1].set_column(0, "time", ahead)]
    parquet.write_table(pa.concat_tables(parts), folder / "day.parquet")


def overrides_of(folder, day):
    return [f"train.init_from={folder}/runs/{day - 1}"] * (day > 1)


def command_of(config, day, retrains):
    if not retrains:
        return "prepare", config, *overrides_of(config.parent, day)
    options = [f"--{key.replace('_', '-')}={value}" for key, value in OPTIONS.items()]
    places = f"--out={config.parent}/runs/{day}", f"--bundle={config.parent}/bundle"
    return "retrain", config, *places, *options


def take_day(config, day, retrains):
    """After the day's command, this finds its work done."""
    folder = config.parent
    if retrains:
        xc.retrain(config, folder / f"runs/{day}", folder / "bundle", quiet=True, **OPTIONS)
    else:
        prepared = xc.prepare(config, overrides_of(folder, day))
        copy_encoder(prepared.encoder_path, folder / f"runs/{day}/encoder")
        shutil.rmtree(folder / f"runs/{day - 1}", ignore_errors=True)
    shutil.rmtree(folder / "cache")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="of a day")
    parser.add_argument("--days", type=int, nargs=2, default=[10, 100])
    parser.add_argument("--retrain", action="store_true")
    parser.add_argument("--folder", help="default: the temporary folder")
    options = parser.parse_args()
    shop, costs = Shop(users=options.rows // 5, items=options.rows // 50), []
    print(HEADING)
    # A command's peak memory includes that of the process that starts it, so this one stays small.
    with TemporaryDirectory(dir=options.folder) as scratch, ProcessPoolExecutor(1) as worker:
        config = worker.submit(write_config, folder := Path(scratch), shop).result()
        for day in range(1, options.days[1] + 1):
            worker.submit(write_day, folder, shop, options.rows, day).result()
            if day in options.days:
                command = command_of(config, day, options.retrain)
                costs.append(
                    measure(f"{command[0]}, day {day}", options.rows, *XCROSSNET, *command)
                )
            worker.submit(take_day, config, day, options.retrain).result()
            if day in options.days:
                size = sum(x.stat().st_size for x in folder.glob(f"runs/{day}/encoder/events/*"))
                print(f"{'':<24}its event log holds {size / 1e6:,.0f} MB")
    seconds, memory = np.divide(costs[1], costs[0])
    print(
        f"The later day takes {seconds:.2f} times the CPU time and {memory:.2f} times the memory."
    )
    sys.exit(bool(max(seconds, memory) > 1.5))


if __name__ == "__main__":
    main()
