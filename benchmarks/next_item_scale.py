"""Time a retriever's step on two ranks, with 100,000 items and with 10M.

    python -m benchmarks.next_item_scale [--items 100000 10000000] [--folder DIR]

The logs are synthetic. Users have 4 events, and every item occurs, so each has a row in a table
that is cut by rows. Both sizes train with the same settings, and their steps alternate in the same
two processes, so that other load falls on both. 10M items need about 15 GB of memory.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch.distributed as dist

from tests.ranks import CONTEXT, Ranks
from xcrossnet_rec import load_config, prepare, train
from xcrossnet_rec.cluster.world import join
from xcrossnet_rec.config import Config
from xcrossnet_rec.data.sequences.batches import Sampling, SequenceSource
from xcrossnet_rec.runs.retriever import reader_of
from xcrossnet_rec.runs.settings import resolved_for
from xcrossnet_rec.training.allocator import keeping_freed_memory
from xcrossnet_rec.training.engine import Engine
from xcrossnet_rec.training.library_logs import quiet_libraries

RANKS, EVENTS_A_USER, HELD_OUT = 2, 4, 400
ROUNDS, STEPS = 7, 20
MOST_SLOWDOWN = 1.3


def _config(items: int, folder: Path) -> Config:
    random, events = np.random.default_rng(0), items + HELD_OUT
    ids = np.append(random.permutation(items), random.integers(items, size=HELD_OUT))
    file = folder / f"events-{items}.parquet"
    pq.write_table(pa.table({"user": np.arange(events) // EVENTS_A_USER, "item": ids}), file)
    data = {"train": str(file), "cache": str(folder / "cache"), "group": "user"}
    data |= {"labels": {"item": "next_item"}}
    data |= {"split": {"by": "order", "valid": HELD_OUT / events, "test": 0, "max_queries": 100}}
    settings = {"batch_size": 2048, "max_steps": STEPS, "table_decay": 0, "average_steps": 0}
    settings |= {
        "dense_lr": 0.003,
        "table_lr": 0.1,
        "device": "cpu",
        "threads": 1,
        "timeout_seconds": 1200,
    }
    return load_config(
        {"data": data, "train": settings, "sharding": {"type": "row_wise"}},
        {"model.embedding_dim": 64, "model.layers": 2, "checkpoint.background": False},
    )


def _step_times(configs: list[Config]) -> list[tuple[float, float]]:
    """Return each config's median seconds a step: on the clock, and of this rank's CPU."""
    with quiet_libraries(), join(configs[0]) as world, keeping_freed_memory():
        trainers = []
        for config in configs:
            config = resolved_for(config, data := prepare(config))
            engine, own = Engine(config, data.layout, world), config.model.own_settings
            engine.store.initialise()
            sampling = Sampling(
                own["negatives"], own["popular_negatives"], config.data.min_oov_share
            )
            reader, size = reader_of(config, data.sequences), config.train.batch_size
            trainers.append((engine, SequenceSource(reader, sampling, size, 0, world.rank, RANKS)))

        def timed(engine: Engine, source: SequenceSource) -> tuple[float, float]:
            wall, cpu = time.perf_counter(), time.process_time()
            for _ in engine.train(next(source) for _ in range(STEPS)):
                pass
            return (time.perf_counter() - wall) / STEPS, (time.process_time() - cpu) / STEPS

        rounds = [[timed(*trainer) for trainer in trainers] for _ in range(1 + ROUNDS)][1:]
    return [
        (median(x[0] for x in own), median(x[1] for x in own)) for own in zip(*rounds, strict=True)
    ]


def _rank(configs: list[Config], run: Path) -> tuple[list[tuple[float, float]], int, int]:
    """Run all of `train` on the largest catalogue, and then time the steps of each."""
    dist.init_process_group("gloo")
    items = train(configs[-1], run, quiet=True)["items"]
    return _step_times(configs), items, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, nargs=2, default=[100_000, 10_000_000])
    parser.add_argument("--folder", help="where the data and a checkpoint go for a while")
    options = parser.parse_args()
    CONTEXT.set_forkserver_preload([])  # each rank pays for its own imports, as in a real job
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        configs = [_config(items, Path(scratch)) for items in options.items]
        start = time.process_time()
        for config in configs:
            prepare(config)
        print(f"Prepared in {time.process_time() - start:.0f} CPU seconds.", flush=True)
        outcome = Ranks(RANKS, _rank, configs, Path(scratch, "run")).outcomes(timeout=3600)[0]
    if isinstance(outcome, BaseException):
        raise outcome
    times, items, peak = outcome
    print(f"Trained, saved and evaluated {items:,} items. Rank 0 peaked at {peak / 1e9:.1f} GB.")
    for size, (wall, cpu) in zip(options.items, times, strict=True):
        print(f"{size:>11,} items: {wall * 1e3:.1f} ms a step, {cpu * 1e3:.1f} ms of a rank's CPU")
    if times[1][0] > MOST_SLOWDOWN * times[0][0]:
        raise SystemExit(f"The larger catalogue's step took over {MOST_SLOWDOWN} times as long.")


if __name__ == "__main__":
    main()
