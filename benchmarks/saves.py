"""How long a save holds up training, waiting for the disk and in the background.

    python -m benchmarks.saves [--gigabytes 3] [--ranks 1] [--folder DIR]

The tables are synthetic. One run saves in each way in turn. The steps that follow a save are timed
against as many with no save, so what the writing thread takes from them counts too.
"""

import argparse
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from benchmarks.kills import CRITEO
from tests.ranks import run_ranks
from xcrossnet_rec import load_config, synth, train
from xcrossnet_rec.config import Config
from xcrossnet_rec.runs.checkpoint.manager import CheckpointManager
from xcrossnet_rec.runs.training_log import TrainingLog

WIDTH, TABLES = 64, 26
SAVES = ("waited for", "in the background, the first", "in the background, a later one")


class Done(Exception):
    pass


def measure(config: Config, run: Path) -> tuple[list[float], list[float]]:
    """The seconds that each save's call took, and each stretch of steps with the save before it."""
    every, calls, marks = config.checkpoint.every_steps, [], []
    start_saving = CheckpointManager.start_saving

    def timed_save(*arguments):
        started = time.perf_counter()
        (start_saving if calls else CheckpointManager.save)(*arguments)
        calls.append(time.perf_counter() - started)

    def trained(_, step, *__):
        if step == 10 or step % every == 0:
            marks.append((step, time.perf_counter()))
        if step == every * (len(SAVES) + 1):
            raise Done

    CheckpointManager.start_saving, TrainingLog.trained = timed_save, trained
    try:
        train(config, run, quiet=True)
    except Done:
        pairs = pairwise(marks)
        return calls, [
            (end - start) * every / (last - first) for (first, start), (last, end) in pairs
        ]
    raise RuntimeError("the run ended early")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=3, help="of tables on each rank")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--every", type=int, default=300, help="steps; enough to outlast a write")
    parser.add_argument("--folder", help="where the checkpoints go for a while")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        synth(20_000, clicks := Path(scratch, "clicks.tsv"))
        rows = int(options.gigabytes * 1e9 * options.ranks / (4 * WIDTH * TABLES))
        settings = {
            "data": {"train": str(clicks), "cache": scratch, "hash_size": rows},
            "model": {"embedding_dim": WIDTH, "hidden": [256, 128]},
            "train": {"max_steps": 10**6, "validate_every": 10**6, "batch_size": 1000},
            "checkpoint": {"keep": 1, "every_steps": options.every},
        }
        config = load_config(CRITEO, settings | {"train.device": "cpu", "train.threads": 1})
        calls, (plain, *after) = run_ranks(options.ranks, measure, config, Path(scratch, "run"))[0]
    print(f"{options.every} steps take {plain:.1f} s with no save.")
    for name, call, stretch in zip(SAVES, calls, after, strict=True):
        print(f"{name:<31} stops {call:5.2f} s, and costs {stretch - plain:5.2f} s in all")


if __name__ == "__main__":
    main()
