"""Kill a run at random moments, restart it each time, and compare with an undisturbed one.

    python -m benchmarks.kills [--kills 20] [--ranks 2] [--seed 0] [CONFIG] [key=value ...]

With no config the data is synthetic, and dropout, batch norm, decay, averaging and a schedule are
all on, so that any state which a checkpoint left out would show. Its epoch is longer than the
window in which the rows' order is drawn. Checkpoints of any size are written in the background.
"""

import argparse
import random
import tempfile
import time
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import torch

from tests.ranks import Ranks, run_ranks
from xcrossnet_rec import load_config, synth, train
from xcrossnet_rec.cluster.node import GRACE_SECONDS
from xcrossnet_rec.config import Config
from xcrossnet_rec.runs.checkpoint import snapshot
from xcrossnet_rec.runs.checkpoint.stored import StoredCheckpoint
from xcrossnet_rec.runs.folder import RunFolder

CRITEO = Path(__file__).parent.parent / "configs/criteo/data.yaml"
STEPS_PER_KILL = 12
STATEFUL = {
    "model.dropout": 0.1,
    "model.embedding_norm": "batch",
    "train.table_decay": 1e-3,
    "train.average_steps": 5,
    "train.sweep_every": 2,
    "train.warmup_steps": 5,
    "train.schedule": "cosine",
    "train.plateau_patience": 1,
    "train.patience": None,
    "sharding.tables": {"C1": "row_wise", "C2": "column_wise", "C3": "data_parallel"},
    "checkpoint.every_steps": 3,
}


class Kill(NamedTuple):
    moment: str
    victims: list[int]
    saved_step: int
    was_saving: bool


def small_config(folder: Path, rows: int = 2000) -> Config:
    synth(rows, folder / "clicks.tsv")
    data = {"data.train": str(folder / "clicks.tsv"), "data.cache": str(folder / "cache")}
    sizes = {"embedding_dim": 8, "product_size": 8, "attention_size": 8, "hidden": [16]}
    training = {"batch_size": 128, "device": "cpu", "threads": 1}
    return load_config(CRITEO, {**data, "data.min_count": 2, "model": sizes, "train": training})


def last_saved(run: Path) -> int:
    return max(RunFolder(run).saved_steps(), default=0)


def differences(run: Path, other: Path) -> list[str]:
    """What is not equal, bit for bit, in two runs' last checkpoints and metrics."""
    ours, theirs = (StoredCheckpoint(RunFolder(r).checkpoint(last_saved(r))) for r in (run, other))
    found = sorted(ours.pieces.keys() ^ theirs.pieces.keys())
    for key in ours.pieces.keys() & theirs.pieces.keys():
        pairs = zip(ours.pieces[key], theirs.pieces[key], strict=True)
        if not all(torch.equal(a.map(), b.map()) for a, b in pairs):
            found.append(key)
    metrics, others = (RunFolder(folder).metrics() or {} for folder in (run, other))
    keys = ("valid", "test", "steps", "best_step")
    return found + [key for key in keys if metrics[key] != others[key]]


def drill(config: Config, folder: Path, kills: int, seed: int) -> tuple[list[Kill], list[str]]:
    return kill_and_compare(_stateful(config, kills), folder, kills, seed, count=2)


def kill_and_compare(
    config: Config, folder: Path, kills: int, seed: int, count: int
) -> tuple[list[Kill], list[str]]:
    """The kills made among `count` ranks, and the `differences` from the undisturbed run."""
    run_ranks(count, train_quietly, config, folder / "undisturbed")
    steps_per_kill = last_saved(folder / "undisturbed") // (kills + 2)
    run, chance, made = folder / "killed", random.Random(seed), []
    partial = RunFolder(run).checkpoints / "partial"
    moments = cycle(["start", "save", "step", "save"])
    for number in range(kills):
        moment = next(moments)
        victims = chance.choice([*([rank] for rank in range(count)), list(range(count))])
        ranks = Ranks(count, train_quietly, config, run)
        if moment == "start":  # while it joins, prepares, plans or loads
            until, saved = time.monotonic() + chance.uniform(0, 1.5), last_saved(run)
            while time.monotonic() < until and last_saved(run) == saved:
                time.sleep(0.002)
        else:
            step = max(last_saved(run) + 1, steps_per_kill * number + chance.randrange(6))
            wait_until(ranks, lambda step=step: last_saved(run) >= step)
            if moment == "save":
                wait_until(ranks, lambda: any(partial.glob("*.safetensors")))
            time.sleep(chance.uniform(0, 0.003 if moment == "save" else 0.05))
        was_saving = moment != "start" and partial.exists()
        for victim in victims:
            ranks.processes[victim].kill()
        for process in ranks.processes:  # as the launcher does with a rank that is left waiting
            process.join(GRACE_SECONDS)
            process.kill()
        outcomes = ranks.outcomes()
        if not all(isinstance(outcomes[victim], EOFError) for victim in victims):
            raise RuntimeError(f"the run ended before it was killed: {outcomes}")
        made.append(Kill(moment, victims, last_saved(run), was_saving))
    run_ranks(count, train_quietly, config, run)
    return made, differences(run, folder / "undisturbed")


def _stateful(config: Config, kills: int) -> Config:
    return load_config(config, {**STATEFUL, "train.max_steps": STEPS_PER_KILL * (kills + 2)})


def train_quietly(config: Config, run: Path) -> None:
    snapshot.SMALLEST_BYTES = 0
    train(config, run, quiet=True)


def wait_until(ranks: Ranks, condition) -> None:
    while not condition():
        if not all(process.is_alive() for process in ranks.processes):
            raise RuntimeError(f"the run ended before it was killed: {ranks.outcomes()}")
        time.sleep(0.002)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "settings", nargs="*", help="a config, which must save often, and overrides"
    )
    options = parser.parse_args()
    files = [one for one in options.settings if "=" not in one]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        source = files[0] if files else _stateful(small_config(folder, 8000), options.kills)
        config = load_config(source, [one for one in options.settings if "=" in one])
        kills, different = kill_and_compare(
            config, folder, options.kills, options.seed, options.ranks
        )
    for kill in kills:
        print(f"{kill.moment:<6} ranks {kill.victims!s:<7} last saved step {kill.saved_step:>4}")
    print(f"{len(kills)} kills, {sum(kill.was_saving for kill in kills)} of them during a save.")
    if different:
        raise SystemExit(f"These differ from the undisturbed run's: {', '.join(different)}")
    print("Weights, optimizer state and metrics equal the undisturbed run's, bit for bit.")


if __name__ == "__main__":
    main()
