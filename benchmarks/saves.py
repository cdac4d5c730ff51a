"""How long a save holds up training, waiting for the disk and in the background.

    python -m benchmarks.saves [--gigabytes 3] [--ranks 1] [--folder DIR]

The tables are synthetic. It times the stretch of steps after each save against one with no save,
so what the writing thread takes from those steps counts too.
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
from xcrossnet_rec.training.monitor import Monitor

WIDTH, TABLES, SAVES = 64, 26, 3


class Done(Exception):
    pass


def measure(config: Config, run: Path) -> tuple[list[float], list[float]]:
    """The seconds that each save's call took, and each stretch of steps with the save before it."""
    every, calls, marks = config.checkpoint.every_steps, [], []
    assert every

    def timed(save):
        def call(*arguments):
            started = time.perf_counter()
            save(*arguments)
            calls.append(time.perf_counter() - started)

        return call

    def trained(_, step, *__):
        if step == 10 or step % every == 0:
            marks.append((step, time.perf_counter()))
        if step == every * (SAVES + 1):
            raise Done

    CheckpointManager.save = timed(CheckpointManager.save)
    CheckpointManager.start_saving = timed(CheckpointManager.start_saving)
    Monitor.trained = trained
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
    parser.add_argument("--every", type=int, default=400, help="steps; enough to outlast a write")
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
        for name, background in (("waiting", False), ("background", True)):
            chosen = load_config(config, {"checkpoint.background": background})
            calls, (plain, *after) = run_ranks(options.ranks, measure, chosen, Path(scratch, name))[
                0
            ]
            print(
                f"{name:<10}  calls {', '.join(f'{one:.2f}' for one in calls)} s;  "
                f"{options.every} steps take {plain:.2f} s, and after a save "
                f"{', '.join(f'{one - plain:+.2f}' for one in after)} s"
            )


if __name__ == "__main__":
    main()
