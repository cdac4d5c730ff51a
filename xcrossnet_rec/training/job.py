"""`train`: from a config to a finished run folder, on however many ranks were started."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from xcrossnet_rec.cluster.shared_storage import require_shared
from xcrossnet_rec.cluster.world import World, join
from xcrossnet_rec.config import Config, ConfigSource, Overrides, load_config
from xcrossnet_rec.data.prepare.fingerprint import parent_rules, with_rules
from xcrossnet_rec.data.prepare.job import prepare
from xcrossnet_rec.data.store.dataset import Prepared
from xcrossnet_rec.embedding.planning import check_kernels
from xcrossnet_rec.errors import DamagedFile
from xcrossnet_rec.models.registry import GBDT, resolve
from xcrossnet_rec.runs.checkpoint.manager import CheckpointManager
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.runs.progress import Schedule
from xcrossnet_rec.runs.trained import TrainedRun
from xcrossnet_rec.storage import explained_os_errors, write_json
from xcrossnet_rec.tasks.metrics import Scores
from xcrossnet_rec.training.inheritance import inherit_groups
from xcrossnet_rec.training.library_logs import quiet_libraries
from xcrossnet_rec.training.loop import OnValidation, Trainer
from xcrossnet_rec.training.monitor import Monitor
from xcrossnet_rec.training.parent import Parent


@explained_os_errors()
def train(
    config: ConfigSource,
    out: str | Path,
    overrides: Overrides = (),
    *,
    quiet: bool = False,
    on_validation: OnValidation | None = None,
    test: bool = True,
) -> dict[str, Any]:
    """Prepare the data if needed, train or resume in `out`, and return what `metrics.json` holds.

    Under torchrun, call it on every rank. `on_validation(step, metrics)` may raise to stop.
    Without `test`, the test split is neither scored nor reported.
    """
    config = load_config(config, overrides)
    config = config.model_copy(update={"model": resolve(config.model)})
    run = RunFolder(out)
    with quiet_libraries(), join(config) as world, ExitStack() as held:
        monitor = Monitor(world.rank == 0, quiet)
        world.first(lambda: check_kernels(config, world.device.type))
        world.first(lambda: held.enter_context(run.locked()))
        require_shared("--out", run.path, world)
        require_shared("data.cache", Path(config.data.cache).expanduser(), world)
        config = with_rules(config, world.first(lambda: _stored_rules(run, config)))
        changes = world.first(lambda: run.check_settings(config))
        parent = None
        if config.train.init_from and not world.first(run.has_results):
            parent = Parent(config, world)
        data = world.agree(lambda: prepare(run.self_contained(config), report=monitor.preparing))
        world.first(lambda: run.check_data(config, data.fingerprint))
        if not test:
            data.splits.pop("test", None)

        metrics = world.first(lambda: _final_metrics(run, config, data))
        if metrics is not None and not _has_damaged_weights(run, metrics, world):
            if changes:
                raise world.once(run.refusal("that has finished, with other settings", changes))
            monitor.say(f"{run.path} has already finished. Nothing was trained.")
            return metrics
        if skipped := data.statistics.skipped_rows:
            monitor.warn(f"Skipped {skipped:,} bad rows, such as {data.statistics.first_skipped}")
        for change in changes:
            monitor.warn(f"{change}.")
        return _fit(config, data, run, world, monitor, on_validation, parent)


def _stored_rules(run: RunFolder, config: Config) -> int | None:
    return run.header()["reading_rules"] if run.has_results() else parent_rules(config)


def _final_metrics(run: RunFolder, config: Config, data: Prepared) -> dict[str, Any] | None:
    """The run's metrics, if `config` asks for no more training than it has had."""
    if (metrics := run.metrics()) is None or config.model.name == GBDT:
        return metrics
    if metrics["stopped_early"] and config.train.patience == run.config().train.patience:
        return metrics
    last_step = Schedule(config.train, data.splits["train"].rows).last_step
    return metrics if metrics["steps"] >= last_step else None


def _has_damaged_weights(run: RunFolder, metrics: dict[str, Any], world: World) -> bool:
    """Such a run is not finished after all: resuming it is the way to get weights back."""
    if metrics.get("best_step") not in world.first(run.saved_steps):
        return False
    return isinstance(CheckpointManager(run, 1, world).open(metrics["best_step"]), DamagedFile)


def _fit(
    config: Config,
    data: Prepared,
    run: RunFolder,
    world: World,
    monitor: Monitor,
    on_validation: OnValidation | None = None,
    parent: Parent | None = None,
) -> dict[str, Any]:
    if config.model.name == GBDT:
        run.begin(config, data)
        metrics = _fit_yardstick(config, data, run)
    else:
        trainer = Trainer(config, data, run, world, monitor)
        engine = trainer.engine
        plan = {"ranks": world.size, "device": world.device.type, "tables": engine.placement}
        is_resumed = trainer.resume()
        world.first(lambda: run.begin(config, data))
        world.first(lambda: write_json(run.plan_file, plan))
        if parent is not None:
            parent.hand_over(engine, data, run, monitor)
        elif not is_resumed:
            engine.shards.initialise(config.train.seed, config.train.table_init_std)
            if (first := engine.model.pretraining()) is not None:
                earlier = config.model_copy(update={"model": resolve(first)})
                inherit_groups(engine.shards, _pretrain(earlier, data, run, world, monitor))
        kinds = ", ".join(sorted({table["type"] for table in engine.placement})) or "debug mode"
        monitor.say(
            f"Training {config.model.name} on {data.splits['train'].rows:,} rows: "
            f"{sum(data.layout.tables.values()):,} table rows, {kinds}, "
            f"{world.size} {world.device.type} rank{'s' * (world.size > 1)}."
        )
        trainer.fit(on_validation)
        metrics = trainer.results()
    world.first(lambda: write_json(run.metrics_file, metrics))
    return metrics


def _pretrain(
    config: Config, data: Prepared, parent: RunFolder, world: World, monitor: Monitor
) -> TrainedRun:
    """A run of its own inside the parent's folder, which resumes like any other."""
    run = RunFolder(parent.pretraining)
    world.first(lambda: run.check_settings(config))
    world.first(lambda: run.check_data(config, data.fingerprint))
    if world.first(run.metrics) is None:
        _fit(config, data, run, world, monitor)
    return world.agree(lambda: TrainedRun(run.path))


def _fit_yardstick(config: Config, data: Prepared, run: RunFolder) -> dict[str, Any]:
    from xcrossnet_rec.training.gbdt import fit_gbdt

    started = time.perf_counter()
    predictions = fit_gbdt(config, data)
    seconds = time.perf_counter() - started
    run.predictions.mkdir(exist_ok=True)
    metrics: dict[str, Any] = {}
    for name, probabilities in predictions.items():
        np.save(run.predictions / f"{name}.npy", probabilities)
        scores, start = Scores(), 0
        for rows in data.splits[name].batches(config.train.batch_size):
            assert rows.labels is not None
            scores.add(
                rows.labels, probabilities[start : start + len(rows)], rows.weights, rows.groups
            )
            start += len(rows)
        metrics[name] = scores.summary()
    rows_per_second = data.splits["train"].rows / seconds
    return metrics | {"train_seconds": seconds, "rows_per_second": rows_per_second, "history": []}
