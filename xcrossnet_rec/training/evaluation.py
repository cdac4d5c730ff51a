"""Exact metrics over a whole split, however its rows are spread over the ranks."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from xcrossnet_rec.cluster.world import World
from xcrossnet_rec.runs.progress import Progress
from xcrossnet_rec.runs.trained import to_probabilities
from xcrossnet_rec.tasks.metrics import Scores, summarise
from xcrossnet_rec.training.engine import Engine

if TYPE_CHECKING:
    from xcrossnet_rec.data.store.shards import Split


def evaluate_split(
    engine: Engine,
    split: "Split",
    batch_size: int,
    progress: Progress,
    scratch: Path,
    world: World,
    after_batch: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """Each rank sorts its scores into `scratch`, and rank 0 merges them."""
    folders = [scratch / f"scores-{rank}" for rank in range(world.size)]
    scores, is_finite = Scores(folders[world.rank]), True
    rows = split.batches(batch_size, rank=world.rank, world=world.size)
    with engine.averaged(progress.averaged):
        for batch, logits, _ in engine.run(rows, training=False):
            probabilities = to_probabilities(logits, engine.layout)
            is_finite &= not np.isnan(probabilities).any()
            if is_finite:  # a rank that left the loop now would leave the others waiting
                weights, groups = (
                    None if column is None else column.cpu().numpy()
                    for column in (batch.weights, batch.groups)
                )
                scores.add(batch.labels.cpu().numpy(), probabilities, weights, groups)
            after_batch()

    def close() -> None:
        if not is_finite:
            raise progress.diverged("A prediction")
        scores.close()

    def merge() -> dict[str, Any]:
        metrics = summarise(folders)
        shutil.rmtree(scratch)
        return metrics

    world.each(close)
    return world.first(merge)
