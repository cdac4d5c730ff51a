"""What one more day costs a recommender: python -m benchmarks.recommender_lineage

The days are synthetic, and users and items come back from day to day. Only `prepare` is timed,
since training reads a day's own users. Last, the lineage's co-visits are set beside a full count.
"""

import argparse
import shutil
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
from pyarrow import parquet

import xcrossnet_rec as xc
from xcrossnet_rec.arrays import Ragged
from xcrossnet_rec.data.sequences.embedding import without_network
from xcrossnet_rec.data.sequences.stored import VALID
from xcrossnet_rec.retrieval.counts import Counts
from xcrossnet_rec.retrieval.scoring import ScoreRule, Weights

USERS, ITEMS, SESSION = 500_000, 50_000, 5


def write_day(path: Path, day: int, rows: int) -> None:
    """A session begins at a popular item, and goes on to items a few places further."""
    draw = np.random.default_rng(day)
    firsts = (ITEMS * draw.random((rows // SESSION, 1)) ** 4).astype(int) + 50 * day
    items = firsts + draw.geometric(0.2, (len(firsts), SESSION)).cumsum(1)
    starts = 1_700_000_000 + 86_400 * day + draw.integers(86_000, size=firsts.shape)
    log = {"user": draw.integers(USERS, size=len(firsts)).repeat(SESSION), "item": items.ravel()}
    parquet.write_table(pa.table(log | {"time": (starts + np.arange(SESSION)).ravel()}), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=30)
    parser.add_argument("--rows", type=int, default=100_000, help="a day")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        data = {"labels": {"item": "next_item"}, "group": "user", "cache": str(folder / "cache")}
        data["split"] = {"time": "time", "test": 0, "max_queries": 2000}
        print("| Day | Events in all | CPU seconds |\n| --- | --- | --- |")
        for day in range(1, options.days + 1):
            write_day(file := folder / f"{day}.parquet", day, options.rows)
            config = {"data": data | {"train": str(file)}, "model": {"name": "covisitation"}}
            config["train"] = {"init_from": str(folder / str(day - 1))} if day > 1 else {}
            start = time.process_time()
            log = xc.prepare(config).sequences
            if day in (2, 10) or day == options.days:
                print(f"| {day} | {len(log.times.items):,} | {time.process_time() - start:.1f} |")
            xc.train(config, folder / str(day), quiet=True)
            shutil.rmtree(folder / str(day - 1), ignore_errors=True)
            if day < options.days:
                shutil.rmtree(folder / "cache")

        known = log.lengths_before(VALID)
        items, times = (Ragged(x.items, x.starts, known) for x in (log.items, log.times))
        start = time.process_time()
        full = Counts.of(items, times.flat(), log.size)
        print(f"\nOne full count of the co-visits takes {time.process_time() - start:.1f} CPU s.")
        embedded = without_network(log.queries("valid"), log.size)
        for name, counts in {"the lineage's": log.counts("valid"), "the full": full}.items():
            metrics, _ = embedded.judged(ScoreRule(Weights(near=1), counts, log.drops_seen), [10])
            print(f"NDCG@10 of {name} co-visits on the last day: {metrics['ndcg@10']:.4f}")


if __name__ == "__main__":
    main()
