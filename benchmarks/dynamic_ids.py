"""Stream distinct ids through a table with a capacity, and report its memory and its speed.

    python -m benchmarks.dynamic_ids [--ids 200000000] [--capacity 10000000] [key=value ...]

The rows are synthetic, with 13 numbers and 26 categories that share the table. This is the worst
case: every id is new and is admitted at once, so once the table is full each one evicts another.
Now and then, the same model takes steps on a table of the same size whose ids are fixed. Both are
timed by the CPU time of one rank with one thread.
"""

import argparse
import time
from collections.abc import Iterator
from itertools import count, islice

import numpy as np
import psutil

from tests.training.made_up import keys_of
from xcrossnet_rec import load_config
from xcrossnet_rec.cluster.world import join
from xcrossnet_rec.data.layout import Layout, Rows, SparseField
from xcrossnet_rec.training.allocator import keeping_freed_memory
from xcrossnet_rec.training.engine import Engine

SETTINGS = {
    "data": {"label": "click", "columns": {"id": "category"}},
    "model": {"name": "deepfm", "hidden": [400, 400, 400], "embedding_dim": 16},
    "train": {"batch_size": 4096, "threads": 1, "device": "cpu"},
}
DENSE, FIELDS, STAGES, FIXED_STEPS = 13, 26, 10, 15
LEAST_SPEED, MOST_GROWTH = 0.7, 1.05


def batches(size: int, rows: int | None) -> Iterator[Rows]:
    """Yield batches of ids that never repeat, or else of any of so many `rows`."""
    random, lengths = np.random.default_rng(0), np.ones((FIELDS, size), np.int32)
    dense = random.random((size, DENSE), np.float32)
    for first in count(0, lengths.size):
        keys = keys_of(np.arange(first, first + lengths.size))
        labels = (random.random((size, 1)) < 0.25).astype(np.float32)
        yield Rows(dense, keys if rows is None else keys % rows, lengths, labels)


def seconds_a_step(engine: Engine, source: Iterator[Rows], steps: int) -> float:
    started = time.process_time()
    for _ in engine.train(islice(source, steps), int(engine.store.steps)):
        pass
    return (time.process_time() - started) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ids", type=int, default=200_000_000)
    parser.add_argument("--capacity", type=int, default=10_000_000)
    parser.add_argument("--min-count", type=int, default=1)
    parser.add_argument("--tables", type=int, default=1, help="that share the capacity out")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    config = load_config(SETTINGS, options.overrides)
    size, rows = config.train.batch_size, options.capacity // options.tables + 1
    names = [f"t{at}" for at in range(options.tables)]
    layout = Layout(
        dense=tuple(f"n{at}" for at in range(DENSE)),
        fields=tuple(
            SparseField(name=f"c{at}", table=names[at % len(names)]) for at in range(FIELDS)
        ),
        tables=dict.fromkeys(names, rows),
        positive_rate=0.25,
    )
    keyed = layout.model_copy(update={"dynamic": dict.fromkeys(names, options.min_count)})
    steps = -(-options.ids // (STAGES * FIELDS * size))
    with join(config) as world, keeping_freed_memory():
        fixed = Engine(config, layout, world), batches(size, rows)
        dynamic = Engine(config, keyed, world), batches(size, None)
        for engine, source in (fixed, dynamic):
            engine.store.initialise()
            seconds_a_step(engine, source, 2)
        print("       ids     evicted  memory MB  fixed ms  capacity ms  speed")
        stages = []
        for _ in range(STAGES):
            own, other = seconds_a_step(*dynamic, steps), seconds_a_step(*fixed, FIXED_STEPS)
            store, memory = dynamic[0].store, psutil.Process().memory_info().rss
            evicted = sum(one["evicted"] for one in store.id_maps.statistics().values())
            stages.append((own, other, memory))
            print(
                f"{int(store.steps) * FIELDS * size:>11,} {evicted:>11,} {memory / 1e6:>10,.0f} "
                f"{other * 1e3:>9.1f} {own * 1e3:>12.1f} {other / own:>6.0%}",
                flush=True,
            )
    own, other, memory = np.transpose(stages)
    speed, growth = other.mean() / own.mean(), memory.max() / memory[0]
    print(f"{speed:.0%} of the fixed table's speed. Memory peaked at {growth:.3f} times the first.")
    if speed < LEAST_SPEED or growth > MOST_GROWTH:
        raise SystemExit(f"The targets are {LEAST_SPEED:.0%} and {MOST_GROWTH}.")


if __name__ == "__main__":
    main()
