"""A network and boosted trees, whose raw outputs are averaged by shares chosen on validation."""

import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.config import Config
from xcrossnet_rec.data.layout import Rows
from xcrossnet_rec.learners.base import FitJob
from xcrossnet_rec.learners.forest import Forest
from xcrossnet_rec.learners.gbdt import GbdtSettings, fit_forest
from xcrossnet_rec.learners.regression import Regression, sample
from xcrossnet_rec.learners.tabular import held_out_metrics
from xcrossnet_rec.learners.window import renew_window
from xcrossnet_rec.runs.trained import TrainedRun
from xcrossnet_rec.tasks.base import Floats, Metrics
from xcrossnet_rec.tasks.metric import headline

_SHARES = np.arange(21) / 20
_SHARE_SPREAD = 0.15
_VALIDATION_ROWS = 500_000


class BlendedRun(TrainedRun):
    """A network with trees. Its `id` is the network's, which a later day finds and continues."""

    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self.forest = Forest.load(self.folder, self.layout)
        self.shares = self.forest.arrays["shares"]

    def raw_outputs(self, rows: Rows) -> NDArray[Any]:
        return _mix(super().raw_outputs(rows), self.forest.raw_outputs(rows), self.shares)

    def to_graph(self, graph: Any, encoded: Any) -> str:
        network = graph.cast(super().to_graph(graph, encoded), np.float64)
        trees = self.forest.to_graph(graph, encoded)
        return str(graph.Add(graph.Mul(network, 1 - self.shares), graph.Mul(trees, self.shares)))


def add_trees(config: Config, job: FitJob, of_network: Metrics, parent: Metrics | None) -> Metrics:
    """Fit trees beside the run's trained network, and return the metrics that this changes.

    After a warm start, `parent` is its report, and the trees are fitted anew to the latest rows.
    """
    data, started, names = job.data, time.perf_counter(), job.data.layout.outcomes.names
    rows, _ = sample(config, data, "train", config.blend.max_rows)
    rows = renew_window(rows, data, job.run, config.blend.max_rows)
    job.log.say(f"Fitting trees on {len(rows):,} rows.")
    settings = GbdtSettings(max_rows=config.blend.max_rows)
    forest, *_ = fit_forest(config, data, settings, "blend.max_rows", rows)
    seconds = time.perf_counter() - started

    network = TrainedRun(job.run.path)
    if parent:  # its validation rows are to judge the run, so they choose nothing
        shares = np.array([parent["tree_shares"].get(name, 0.5) for name in names])
    else:
        held, tasks = sample(config, data, "valid", _VALIDATION_ROWS)
        parts = zip(tasks, network.raw_outputs(held).T, forest.raw_outputs(held).T, strict=True)
        shares = np.array([best_share(*part) for part in parts])
    Forest(data.layout, forest.arrays | {"shares": shares}).save(job.run)

    def outputs(rows: Rows) -> list[Floats]:
        trees = forest.raw_outputs(rows)
        return [_mix(network.raw_outputs(rows), trees, shares), trees]

    blended, of_trees = held_out_metrics(data, job.run, outputs, 2)
    parts_metrics = {"network": {name: of_network[name] for name in blended}, "trees": of_trees}
    for name, metrics in (*parts_metrics.items(), ("blend", blended)):
        job.log.say(f"{name:<8} valid {headline(metrics['valid'])}")
    by_task = dict(zip(names, shares.tolist(), strict=True))
    return blended | {
        "train_seconds": of_network["train_seconds"] + seconds,
        "blend": {"tree_shares": by_task, "tree_seconds": seconds, **parts_metrics},
    }


def _mix(network: NDArray[Any], trees: Floats, shares: Floats | float) -> Floats:
    return network.astype(np.float64) * (1 - shares) + trees * shares


def best_share(task: Regression, network: NDArray[np.float32], trees: Floats) -> float:
    """Choose the trees' likeliest share, given a prior about a half: few rows choose badly."""
    row_weight = task.weights.sum() / max(1, np.count_nonzero(task.weights))

    def cost(share: float) -> float:
        prior = ((share - 0.5) / _SHARE_SPREAD) ** 2 / 2
        return float(task.losses(_mix(network, trees, share)).sum() + row_weight * prior)

    return float(min(_SHARES, key=cost))
