"""Whether a stream's model scores a later day as well as daily retraining's does.

    python -m benchmarks.stream_accuracy CONFIG DAY... [--starts 5 9] [--set KEY=VALUE]...

All days but the last are put in a folder in three goes, and `stream --until-idle` runs after each.
`retrain` starts cold on the first go's days, and continues on each later one. Both bundles then
score the last day. `--set` changes the stream alone, and `--daily BUNDLE` reuses a daily bundle.
"""

import argparse
import shutil
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from benchmarks.keeping_up import print_differences, ship
from xcrossnet_rec import load_config, stream


def run(options: argparse.Namespace, out: Path) -> None:
    *days, last = options.files
    (logs := out / "stream/logs").mkdir(parents=True)
    config, began = (
        load_config(options.config, [f"data.train={logs}", *options.set]),
        time.process_time(),
    )
    for start, stop in pairwise([0, *options.starts, len(days)]):
        for day in days[start:stop]:
            shutil.copy(day, logs)
        print(
            stream(config, out / "stream/run", out / "stream/bundle", until_idle=True, quiet=True)
        )
    print(f"The stream took {time.process_time() - began:.0f} s of CPU.")
    if options.daily is None:
        first = options.starts[0]
        for files in (days[:first], *([day] for day in days[first:])):
            ship(load_config(options.config), files, out / "daily")
    daily = options.daily or out / "daily/bundle"
    print_differences({"stream": out / "stream/bundle", "daily": daily}, last)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("files", nargs="+", help="one a day, in order")
    parser.add_argument(
        "--starts", type=int, nargs="*", default=[5, 9], help="the days before each restart"
    )
    parser.add_argument("--set", action="append", default=[], help="an override for the stream")
    parser.add_argument("--daily", type=Path, help="a bundle that `retrain` made of the same days")
    parser.add_argument("--out", type=Path, help="default: a temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run(options, options.out or Path(folder))


if __name__ == "__main__":
    main()
