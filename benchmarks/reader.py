"""Rows a second that the batch reader gives one rank: python -m benchmarks.reader [--base PATH]

The rows are synthetic, and in the page cache. `--base` is a checkout of another release, which
prepares and reads the same rows in turn.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]
SHAPES = {"criteo": "13 numbers, 26 fields", "lists": "2 fields, 2 lists of 25 items on average"}


def write(folder, rows):
    import numpy as np
    import pyarrow as pa
    from pyarrow import parquet

    from xcrossnet_rec import synth

    synth(rows, folder / "criteo.tsv")
    random = np.random.default_rng(0)
    ends = np.append(0, np.cumsum(random.integers(51, size=rows)))
    columns = {
        x: random.integers(n, size=rows) for x, n in (("label", 2), ("user", 9999), ("item", 999))
    }
    for name in ("seen", "liked"):
        columns[name] = pa.ListArray.from_arrays(ends, random.integers(999, size=ends[-1]))
    parquet.write_table(pa.table(columns), folder / "lists.parquet")


def read(folder, name, rank_rows):
    """Lists and sequences are stored alike, and every release has lists."""
    from xcrossnet_rec import prepare

    lists = {"user": "category", "item": "category", "seen": "list", "liked": "list"}
    configs = {
        "criteo": (ROOT / "configs/criteo/data.yaml", "criteo.tsv"),
        "lists": ({"data": {"columns": lists}}, "lists.parquet"),
    }
    for shape, (config, file) in configs.items():
        data = [f"data.train={folder / file}", f"data.cache={folder / name}"]
        split = prepare(config, data).splits["train"]
        for world in (1, 32):
            rates = []
            for epoch in range(5):
                rows, started = 0, time.perf_counter()
                for batch in split.batches(rank_rows * world, world=world, seed=0, epoch=epoch):
                    rows += len(batch)
                rates.append(rows / (time.perf_counter() - started))
            print(f"{name:<8}{SHAPES[shape]:<44}{world:>6}{sorted(rates)[2]:>14,.0f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--rank-rows", type=int, default=2048, help="of each batch")
    parser.add_argument("--base", type=Path)
    parser.add_argument("--folder", type=Path, help="keeps the rows for the next time")
    parser.add_argument("--read", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.read:
        return read(options.folder, options.read, options.rank_rows)
    with TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        if not (folder / "lists.parquet").exists():
            write(folder, options.rows)
        print(f"{'':<8}{'rows':<44}{'ranks':>6}{'rows/s':>14}", flush=True)
        for name, path in {"this": ROOT, "base": options.base}.items():
            arguments = ["--read", name, "--folder", folder, "--rank-rows", str(options.rank_rows)]
            if path:
                environment = os.environ | {"PYTHONPATH": str(path)}
                subprocess.run(
                    [sys.executable, "-P", __file__, *arguments], env=environment, check=True
                )
    return None


if __name__ == "__main__":
    main()
