"""Peak memory of `prepare` at ten times the rows, by format: python -m benchmarks.reading

The rows are synthetic. Each figure is of one whole command in a process of its own, with an empty
cache. Memory follows the block size, so the smaller file must fill several blocks.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.prepare import XCROSSNET, measure

FORMATS = ("csv", "csv.gz", "jsonl", "parquet", "orc", "arrow", "delta")
ITEMS = 200


def write(path, rows, items):
    """Run in a process of its own, since a child's peak memory starts from its parent's."""
    import deltalake
    import numpy as np
    import polars as pl
    from pyarrow import orc

    random = np.random.default_rng(0)
    frame = pl.DataFrame(
        {
            "label": random.integers(2, size=rows),
            "price": random.lognormal(size=rows).round(2),
            "user": random.integers(10_000, size=rows),
            "items": random.integers(10_000, size=(rows, items), dtype=np.int32),
        }
    ).cast({"items": pl.List(pl.Int32)})
    table = frame.to_arrow(compat_level=pl.CompatLevel.oldest())
    kind = path.name.partition(".")[2]
    if kind.startswith("csv"):
        frame = frame.with_columns(pl.col("items").cast(pl.List(pl.String)).list.join("|"))
        frame.write_csv(path, compression="gzip" if kind == "csv.gz" else "uncompressed")
    elif kind == "orc":
        orc.write_table(table, path)
    elif kind == "delta":
        deltalake.write_deltalake(path, table)
    elif kind == "arrow":
        frame.write_ipc(path, record_batch_size=1_000_000 // items)
    else:
        getattr(frame, f"write_{kind.replace('jsonl', 'ndjson')}")(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    parser.add_argument("--items", type=int, nargs="+", default=[2, ITEMS], help="in each list")
    parser.add_argument("--cells", type=int, default=2_000_000, help="in the smaller file")
    parser.add_argument("--chunk-mb", type=float, default=32)
    parser.add_argument("--write", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write:
        write(Path(options.write[0]), *map(int, options.write[1:]))
        return

    print(f"{'':<24}{'rows':>12}{'wall s':>10}{'CPU s':>10}{'rows/s':>14}{'peak GB':>10}")
    for items in options.items:
        for kind in options.formats:
            for scale in (1, 10):
                rows = scale * round(options.cells / (items + 3), -3)
                run(kind, int(rows), items, options.chunk_mb)


def run(kind, rows, items, chunk_mb):
    with TemporaryDirectory() as scratch:
        path, config = Path(scratch, f"log.{kind}"), Path(scratch, "config.yaml")
        writer = [sys.executable, "-m", "benchmarks.reading", "--write", path, rows, items]
        subprocess.run(list(map(str, writer)), check=True)
        config.write_text("data: {columns: {price: number, user: category, items: list}}")
        data = [f"data.train={path}", f"data.cache={scratch}/cache", f"data.chunk_mb={chunk_mb}"]
        measure(f"{kind}, {items} items", rows, *XCROSSNET, "prepare", config, *data)


if __name__ == "__main__":
    main()
