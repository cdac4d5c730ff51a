"""The training loop, the same in the debug mode, on one GPU and on many nodes."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import count, islice
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from xcrossnet_rec.cluster.stopping import Stopped, StopRequest
from xcrossnet_rec.cluster.world import World
from xcrossnet_rec.config import Config
from xcrossnet_rec.data.layout import Rows
from xcrossnet_rec.errors import DamagedFile, Interrupted
from xcrossnet_rec.learners.base import OnValidation
from xcrossnet_rec.migrations.metrics import redefined_metrics
from xcrossnet_rec.runs.checkpoint.manager import CheckpointManager
from xcrossnet_rec.runs.checkpoint.stored import StoredCheckpoint
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.runs.progress import Progress, Schedule
from xcrossnet_rec.runs.training_log import TrainingLog
from xcrossnet_rec.tasks.metric import Metric
from xcrossnet_rec.training.acceleration import matmul_precision
from xcrossnet_rec.training.allocator import keeping_freed_memory
from xcrossnet_rec.training.engine import Engine
from xcrossnet_rec.training.evaluation import evaluate_split
from xcrossnet_rec.training.profiling import tracing

if TYPE_CHECKING:
    from xcrossnet_rec.data.store.dataset import Prepared

_STEPS_BETWEEN_LOOKS = {"cpu": 10, "cuda": 100}  # reading the loss makes the host wait for the GPU


def _ignore(*_: object) -> None:
    pass


class Trainer:
    def __init__(
        self, config: Config, data: "Prepared", run: RunFolder, world: World, monitor: TrainingLog
    ) -> None:
        self._config, self._splits, self._run = config, data.splits, run
        self._world, self._monitor = world, monitor
        self._checkpoints = CheckpointManager(run, config.checkpoint.keep, world)
        self._schedule = Schedule(config.train, data.splits["train"].rows)
        self._stop = StopRequest(world)
        self._unread_losses: list[Tensor] = []
        self._clock = time.perf_counter()
        self.engine = Engine(config, data.layout, world)
        self.engine.stopwatch.charge(self._stop, "check", self.engine.stopwatch.exchange)
        self.progress = Progress()
        for table in self.engine.placement:
            if "note" in table:
                monitor.say(table["note"])

    def resume(self) -> bool:
        """Take up the newest sound checkpoint, if there is one."""
        if (checkpoint := self._checkpoints.newest(self._monitor.warn)) is None:
            return False
        self.engine.restore(checkpoint)
        self.progress = progress = checkpoint.progress
        self._monitor.say(f"Resuming from step {progress.step:,}.")
        if progress.best_step is not None and progress.best_step != progress.step:
            best = self._checkpoints.open(progress.best_step)
            if isinstance(best, DamagedFile):
                self._monitor.warn(f"{best} It held the best weights, which will be chosen anew.")
                progress.forget_best()
        self._rescore_best(checkpoint)
        return True

    def _rescore_best(self, newest: StoredCheckpoint) -> None:
        """An earlier release's NDCG, recall or MRR counted more groups, and would stay unbeaten."""
        progress, monitor = (
            self.progress,
            Metric.of(self._config.train.monitor, self._config.data),
        )
        for entry in (entry for entry in progress.history if entry["step"] == progress.best_step):
            if redefined_metrics(entry["valid"]) or monitor.is_outdated(entry["valid"]):
                best = StoredCheckpoint(self._run.checkpoint(entry["step"]))
                self.engine.restore(best)
                entry["valid"] = self._evaluate("valid", best.progress)
                progress.best_score = monitor.score(entry["valid"])
                self.engine.restore(newest)

    def fit(self, on_validation: OnValidation | None = None) -> None:
        progress, schedule = self.progress, self._schedule
        watching = self._monitor.watch(self._run.tensorboard, progress, schedule.last_step)
        settings = self._config.checkpoint
        first_save = min(settings.every_steps or math.inf, schedule.next_validation(progress.step))
        will_copy = settings.background and first_save < schedule.last_step
        saving = self._checkpoints.saving(self.engine.state() if will_copy else None)
        with watching, saving, self._saving_when_stopped(), keeping_freed_memory():
            while True:
                if schedule.owes_validation(progress):
                    metrics = self._validate()
                    self._world.agree(partial(on_validation or _ignore, progress.step, metrics))
                if schedule.is_over(progress):
                    return
                with matmul_precision(self._config.train.precision):
                    self._train_until(schedule.next_validation(progress.step))

    def results(self) -> dict[str, Any]:
        """The best weights' metrics, and how training went. It leaves those weights loaded."""
        progress = best = self.progress
        if progress.best_step is not None and progress.best_step != progress.step:
            checkpoint = self._checkpoints.open(progress.best_step)
            if isinstance(checkpoint, DamagedFile):
                raise self._world.once(checkpoint)
            self.engine.restore(checkpoint)
            best = checkpoint.progress
        metrics = {"valid": next(x["valid"] for x in progress.history if x["step"] == best.step)}
        if "test" in self._splits:
            metrics["test"] = self._evaluate("test", best)
        tables = self.engine.tables
        return metrics | {
            "best_step": best.step,
            "steps": progress.step,
            "stopped_early": progress.step < self._schedule.last_step,
            "train_seconds": progress.seconds,
            "rows_per_second": progress.rows / progress.seconds if progress.seconds else 0.0,
            "step_milliseconds": self.engine.stopwatch.milliseconds_a_step(),
            "parameters": {
                "dense": sum(parameter.numel() for parameter in self.engine.model.parameters()),
                "tables": sum(tables.layout.tables.values()) * tables.width,
            },
            "history": progress.history,
        }

    @contextmanager
    def _saving_when_stopped(self) -> Iterator[None]:
        try:
            with self._stop.listening():
                yield
        except Stopped:
            self._read_losses()
            self._save(is_last=True)
            message = f"Stopped by a signal, and saved at step {self.progress.step:,}."
            raise self._world.once(Interrupted(f"{message} Run it again to resume.")) from None

    def _train_until(self, last_step: int) -> None:
        """The rows end at `last_step`, so that the pipeline is empty for the validation."""
        progress, engine = self.progress, self.engine
        save_every, watch = self._config.checkpoint.every_steps, engine.stopwatch
        look_every = _STEPS_BETWEEN_LOOKS[self._world.device.type]
        trace = self._run.path / "profile" / f"rank{self._world.rank}.json"
        is_traced = self._config.train.profile and watch.steps == 0
        rows = islice(self._training_rows(progress.step), last_step - progress.step)
        self._clock = time.perf_counter()
        self._prepare_step()
        with (
            tracing(trace if is_traced else None, last_step - progress.step) as end_step,
            watch.running("dense"),
            closing(engine.run(rows, training=True)) as steps,
        ):
            for scored in steps:
                progress.step += 1
                progress.averaged |= engine.sweep(progress.step)
                self._unread_losses.append(scored.loss)
                self._stop.check()
                is_saving = (
                    save_every and progress.step % save_every == 0 and progress.step < last_step
                )
                if is_saving or progress.step % look_every == 0:
                    self._read_losses()
                if is_saving:
                    self._save()
                self._prepare_step()
                watch.lap()
                if is_traced:
                    with watch.running(None):
                        end_step()
        self._read_losses()

    def _training_rows(self, step: int) -> Iterator[Rows]:
        settings, world = self._config.train, self._world
        first_epoch, start = divmod(step, self._schedule.epoch_steps)
        for epoch in count(first_epoch):
            yield from self._splits["train"].batches(
                settings.batch_size,
                rank=world.rank,
                world=world.size,
                seed=settings.seed,
                epoch=epoch,
                start=start if epoch == first_epoch else 0,
            )

    def _prepare_step(self) -> None:
        """Set the coming step's rates and random numbers, both functions of its number alone."""
        step, device = self.progress.step, self._world.device
        self.engine.optimizer.schedule(step, self._schedule.rate_scale(self.progress))
        entropy = np.random.SeedSequence([self._config.train.seed, step, self._world.rank])
        seed = int(entropy.generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _read_losses(self) -> None:
        """Every rank holds the global loss, so all of them find a bad one at the same step."""
        if not self._unread_losses:
            return
        progress = self.progress
        losses, self._unread_losses = torch.stack(self._unread_losses).tolist(), []
        if not math.isfinite(sum(losses)):
            raise self._world.once(progress.diverged("The loss"))
        rows = self._schedule.rows_before(progress.step) - progress.rows
        seconds, self._clock = time.perf_counter() - self._clock, time.perf_counter()
        progress.rows += rows
        progress.seconds += seconds
        progress.loss_sum += sum(losses)
        scale = self._schedule.rate_scale(progress)
        self._monitor.trained(progress.step, sum(losses) / len(losses), rows / seconds, scale)

    def _validate(self) -> dict[str, Any]:
        metrics = self._evaluate("valid", self.progress, self._stop.check)
        self._schedule.record(self.progress, metrics, self._config.data)
        self._save(is_last=self._schedule.is_over(self.progress))
        self._monitor.validated(self.progress, metrics)
        return metrics

    def _evaluate(
        self, split: str, progress: Progress, after_batch: Callable[[], None] = lambda: None
    ) -> dict[str, Any]:
        rows, batch_size = self._splits[split], self._config.train.batch_size
        scratch, world = self._run.scratch, self._world
        with matmul_precision("fp32"):  # so that reported metrics are those of the shipped model
            return evaluate_split(
                self.engine, rows, batch_size, progress, scratch, world, after_batch
            )

    def _save(self, is_last: bool = False) -> None:
        in_background = self._config.checkpoint.background and not is_last
        save = self._checkpoints.start_saving if in_background else self._checkpoints.save
        with self.engine.stopwatch.running(None), self.engine.shards.reading():
            save(self.engine.state(), self.progress)
        self._clock = time.perf_counter()
