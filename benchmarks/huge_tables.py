"""Train, save and resume 100M table rows on 2 ranks, and report each rank's peak memory.

    python -m benchmarks.huge_tables [--rows 100000000] [--folder DIR] [key=value ...]

The clicks are synthetic, and hashed into tables of which one holds 40% of the rows. It needs
about 9 GB of memory and 21 GB of disk. The resumed run changes the sharding type.
"""

import argparse
import json
import resource
import tempfile
from pathlib import Path

from benchmarks.kills import CRITEO
from tests.ranks import CONTEXT, run_ranks
from xcrossnet_rec import load_config, prepare, synth, train
from xcrossnet_rec.config import Config

WIDTH, RANKS = 16, 2


def _train(config: Config, run: Path) -> tuple[int, int]:
    steps = train(config, run, quiet=True)["steps"]
    return steps, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _shares(run: Path) -> list[int]:
    """The bytes of table values that the run's plan gave each rank."""
    shares = [0] * RANKS
    for table in json.loads((run / "plan.json").read_text())["tables"]:
        for shard in table["shards"]:
            shares[shard["rank"]] += 4 * shard["size"][0] * shard["size"][1]
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000_000)
    parser.add_argument("--folder", help="where the checkpoints go for a while")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    CONTEXT.set_forkserver_preload([])  # each rank pays for its own imports, as in a real job
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        clicks, run = Path(scratch, "clicks.tsv"), Path(scratch, "run")
        synth(50_000, clicks)
        settings = {
            "data.train": str(clicks),
            "data.cache": str(Path(scratch, "cache")),
            "data.hash_size": options.rows * 6 // 10 // 25,
            "data.columns.C3.hash_size": options.rows * 4 // 10,
            "model.embedding_dim": WIDTH,
            "train.device": "cpu",
            "checkpoint.keep": 1,
            "checkpoint.background": False,  # which takes whatever memory is spare
        }
        config = load_config(load_config(CRITEO, settings), options.overrides)
        tables = prepare(config).layout.tables.values()
        print(f"{sum(tables):,} rows at K={WIDTH}, of which one table holds {max(tables):,}")
        is_within = True
        for stage, changes in {
            "train and save": {"train.max_steps": 10},
            "resume and save": {"train.max_steps": 20, "sharding.type": "column_wise"},
        }.items():
            results = run_ranks(RANKS, _train, load_config(config, changes), run)
            for rank, ((steps, peak), share) in enumerate(zip(results, _shares(run), strict=True)):
                limit = 1.3 * share + 1.5e9
                is_within &= peak < limit
                print(
                    f"{stage:<16} to step {steps}, rank {rank}: share {share / 1e9:.2f} GB, "
                    f"peak {peak / 1e9:.2f} GB, limit {limit / 1e9:.2f} GB"
                )
    if not is_within:
        raise SystemExit("A rank went past 1.3 times its share plus 1.5 GB.")


if __name__ == "__main__":
    main()
