"""Peak memory and time of the exact AUC: python -m benchmarks.auc_memory [--rows 100000000]

The scores are synthetic. A positive's logit is a negative's plus one, both normal, so the AUC that
they should come close to is known. The ranks take turns in this process, whose peak bounds each's.
"""

import argparse
import resource
import time
from pathlib import Path
from statistics import NormalDist
from tempfile import TemporaryDirectory

import numpy as np

from xcrossnet_rec.tasks.binary import BinaryTask
from xcrossnet_rec.tasks.collector import Collector, summarise

BATCH = 100_000
TASKS = [BinaryTask(name="label")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000_000)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--groups", type=int, default=0, help="add grouped AUC over this many")
    parser.add_argument("--folder", help="where to spill; default: the temporary folder")
    options = parser.parse_args()

    random = np.random.default_rng(0)
    with TemporaryDirectory(dir=options.folder) as scratch:
        folders = [Path(scratch, str(rank)) for rank in range(options.ranks)]
        started = time.perf_counter()
        for rank, folder in enumerate(folders):
            scores = Collector(TASKS, folder)
            for start in range(rank * BATCH, options.rows, options.ranks * BATCH):
                size = min(BATCH, options.rows - start)
                labels = random.random((size, 1)) < 0.25
                groups = random.integers(options.groups, size=size) if options.groups else None
                scores.add(labels, 1 / (1 + np.exp(-random.normal(labels))), groups=groups)
            scores.close()
        collected = time.perf_counter()
        metrics = summarise(TASKS, folders)
        merged = time.perf_counter()
        spilled = sum(path.stat().st_size for path in Path(scratch).glob("*/*"))

    print(f"rows         {metrics['rows']:,}")
    print(f"AUC          {metrics['auc']:.6f} (in the limit {NormalDist().cdf(0.5**0.5):.6f})")
    if options.groups:
        print(f"grouped AUC  {metrics['group_auc']}")
    print(f"collecting   {collected - started:.1f} s, with drawing the scores")
    print(f"merging      {merged - collected:.1f} s")
    print(f"on disk      {spilled / 1e6:,.0f} MB")
    print(f"peak memory  {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
