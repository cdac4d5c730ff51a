"""Whether `prepare` and `init` follow the bytes: python -m benchmarks.small_files

It prepares the same synthetic rows, in Criteo's layout, as one file and as many, and drafts configs
for a narrow and a wide table. Each figure is of one whole command, with an empty cache.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from benchmarks.prepare import HEADING, XCROSSNET, measure

NUMBERS, CATEGORIES = [f"I{at}" for at in range(1, 14)], [f"C{at}" for at in range(1, 27)]
MOST_FOR_MANY_FILES = 2


def files_ratio(folder, rows, files, kind):
    clicks, config = folder / "clicks.tsv", folder / "config.yaml"
    if not clicks.exists():
        synth = [*XCROSSNET, "synth", "--rows", str(rows), "--out", clicks]
        subprocess.run(synth, check=True, stdout=subprocess.DEVNULL)
    columns = dict.fromkeys(NUMBERS, "number") | dict.fromkeys(CATEGORIES, "category")
    config.write_text(f"data: {{columns: {columns}}}")
    types = dict.fromkeys(["label", *NUMBERS], pl.Int64) | dict.fromkeys(CATEGORIES, pl.String)
    frame, seconds = pl.read_csv(clicks, separator="\t", has_header=False, schema=types), []
    for count in (1, files):
        (parts := folder / f"{kind}-{count}").mkdir()
        for at, part in enumerate(frame.iter_slices(-(-rows // count))):
            getattr(part, f"write_{kind}")(parts / f"part-{at}.{kind}")
        data = [f"data.train={parts}", f"data.cache={parts}-cache"]
        seconds += measure(f"{count} {kind} files", rows, *XCROSSNET, "prepare", config, *data)[:1]
    return seconds[1] / seconds[0]


def columns_ratio(folder, rows, widths):
    random, seconds = np.random.default_rng(0), []
    for width in widths:
        table = {"label": (random.random(rows) < 0.25).astype(int)}
        for at in range(width):
            ids = [f"v{one}" for one in random.zipf(1.3, rows) % 10 ** (1 + at % 3)]
            table[f"f{at}"] = random.lognormal(size=rows).round(3) if at % 2 else ids
        pl.DataFrame(table).write_csv(path := folder / f"wide-{width}.csv")
        init = ["init", path, "--label", "label", "--out", path.with_suffix(".yaml")]
        seconds += measure(f"init, {width} columns", rows, *XCROSSNET, *init)[:1]
    return seconds[1] / seconds[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--files", type=int, default=500)
    parser.add_argument("--formats", nargs="*", default=["csv", "parquet"])
    parser.add_argument("--columns", type=int, nargs=2, default=[100, 1000])
    parser.add_argument("--wide-rows", type=int, default=2000)
    options = parser.parse_args()

    print(HEADING)
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        ratios = {
            f"{options.files} {kind} files over one": (
                files_ratio(folder, options.rows, options.files, kind),
                MOST_FOR_MANY_FILES,
            )
            for kind in options.formats
        }
        narrow, wide = options.columns
        ratio = columns_ratio(folder, options.wide_rows, options.columns)
        ratios[f"{wide} columns over {narrow}"] = ratio, wide / narrow
    for name, (ratio, target) in ratios.items():
        print(f"{name}: {ratio:.2f} times the CPU time. The target is {target:g} at most.")
    sys.exit(any(ratio > target for ratio, target in ratios.values()))


if __name__ == "__main__":
    main()
