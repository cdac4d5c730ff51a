"""What it costs to prepare a round, as a stream's event log grows.

    python -m benchmarks.stream_rounds [--rows 5000] [--days 4] [--rate 10] [--users 1000000]

Synthetic events come at `rate` a second, with ids, a history and three counters. After each day
it times some rounds of `rows`, and the state of all keys. No step is taken.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from benchmarks.stream_kills import START, newest
from xcrossnet_rec import load_config, stream
from xcrossnet_rec.data.forgotten import Forgotten
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.runs.training_log import TrainingLog
from xcrossnet_rec.storage import remove_folder
from xcrossnet_rec.streaming.feed import Feed, open_source
from xcrossnet_rec.streaming.rounds import RoundPreparer, round_folder
from xcrossnet_rec.streaming.saving import position_of

COLUMNS = {
    "user": "category",
    "item": "category",
    "history": {"kind": "sequence", "target": "item", "from_log": {"by": "user", "item": "item"}},
    "user_count": {"kind": "counter", "by": "user"},
    "item_rate": {"kind": "counter", "by": "item", "of": "clicked"},
    "item_lately": {"kind": "counter", "by": "item", "window": "1h"},
}


def write(folder: Path, first: int, count: int, options: argparse.Namespace) -> int:
    numbers, draw = np.arange(first, first + count), np.random.default_rng(first)
    columns = {"event": numbers, "time": START + numbers // options.rate}
    columns["user"] = (draw.random(count) ** 2 * options.users).astype(int)
    columns["item"] = (draw.random(count) ** 3 * options.users / 10).astype(int)
    columns["clicked"] = 1 * (draw.random(count) < 0.3)
    parquet.write_table(pa.table(columns), folder / f"{first}.parquet")
    return first + count


def measure(options: argparse.Namespace, folder: Path) -> None:
    (logs := folder / "logs").mkdir()
    data = {"train": str(logs), "label": "clicked", "columns": COLUMNS, "event_id": "event"}
    data |= {"split": {"time": "time", "time_format": "epoch"}, "lag": "1m"}
    run, written = RunFolder(folder / "run"), write(logs, 0, options.rows, options)
    stream(
        {"data": data, "model": {"name": "lr"}},
        run.path,
        folder / "bundle",
        until_idle=True,
        quiet=True,
    )
    config = load_config(run.config(), {"stream.max_rows": 10**6})
    feed = Feed(config, run, open_source(config, run), TrainingLog(True, True), until_idle=True)
    position = position_of(newest(run.path).progress).moved(rows=10**6)

    def take(count: int) -> float:
        nonlocal position, written
        written, began = write(logs, written, count, options), time.process_time()
        round = feed.next(position, Forgotten()).round
        assert round is not None and round.rows == count
        remove_folder(round_folder(run, position.encoder))
        position = round.after
        return time.process_time() - began

    def refresh() -> float:
        began = time.process_time()
        RoundPreparer(config.data, run).refresh_state(position.encoder)
        return time.process_time() - began

    print(f"    events  a round of {options.rows:,}  the state of all keys")
    for day in range(options.days + 1):
        for _ in range(2 * bool(day)):
            take(43_200 * options.rate)
        refresh()
        seconds = statistics.median(take(options.rows) for _ in range(3))
        print(f"{written:10,}  {seconds:14.2f} s  {refresh():19.2f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"rows": 5000, "days": 4, "rate": 10, "users": 1_000_000}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    with tempfile.TemporaryDirectory() as folder:
        measure(parser.parse_args(), Path(folder))


if __name__ == "__main__":
    main()
