"""How far a run has come, and what follows from that: its rates, its best step and its end."""

from dataclasses import dataclass, field
from math import ceil, cos, pi
from typing import Any

from xcrossnet_rec.config.data import DataConfig
from xcrossnet_rec.config.training import TrainConfig
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.tasks.metric import Metric


@dataclass
class Progress:
    """The part of a checkpoint that is not tensors.

    The data position and the random state are functions of the seed and `step`.
    """

    step: int = 0
    rows: int = 0
    seconds: float = 0.0  # spent in training steps
    loss_sum: float = 0.0  # of the steps since the last validation
    plateau_scale: float = 1.0
    stale_validations: int = 0
    best_step: int | None = None
    best_score: float | None = None
    averaged: bool = False  # whether the weights to score with are the moving average
    history: list[dict[str, Any]] = field(default_factory=list)  # one entry a validation

    @property
    def is_validated(self) -> bool:
        return bool(self.history) and self.history[-1]["step"] == self.step

    @property
    def steps_since_validation(self) -> int:
        return self.step - (self.history[-1]["step"] if self.history else 0)

    def forget_best(self) -> None:
        """Start the search for the best weights again, from this step's."""
        self.best_step, self.best_score, self.stale_validations = None, None, 0
        if self.is_validated:
            last = self.history.pop()  # which has it validated again
            self.loss_sum = (last["train_loss"] or 0.0) * self.steps_since_validation

    def diverged(self, what: str) -> UserError:
        return UserError(
            f"{what} was not finite by step {self.step:,}, so training stopped. Any earlier "
            "checkpoint is intact. Lower train.dense_lr or train.table_lr, or set train.clip_norm, "
            "and run again."
        )


class Schedule:
    def __init__(self, settings: TrainConfig, training_rows: int) -> None:
        self._settings, self._rows = settings, training_rows
        self.epoch_steps = ceil(training_rows / settings.batch_size)
        self._validate_every = settings.validate_every or self.epoch_steps
        limits = (settings.max_steps, settings.epochs and settings.epochs * self.epoch_steps)
        self.last_step = min((n for n in limits if n is not None), default=self.epoch_steps)

    def rows_before(self, step: int) -> int:
        epochs, steps = divmod(step, self.epoch_steps)
        return epochs * self._rows + steps * self._settings.batch_size

    def next_validation(self, step: int) -> int:
        return min(step - step % self._validate_every + self._validate_every, self.last_step)

    def owes_validation(self, progress: Progress) -> bool:
        is_due = progress.step > 0 and progress.step % self._validate_every == 0
        return (is_due or progress.step >= self.last_step) and not progress.is_validated

    def is_over(self, progress: Progress) -> bool:
        patience = self._settings.patience
        is_stale = patience is not None and progress.stale_validations >= patience
        return is_stale or progress.step >= self.last_step

    def rate_scale(self, progress: Progress) -> float:
        """What both rates are multiplied by in the coming step."""
        settings, step = self._settings, progress.step
        if step < settings.warmup_steps:
            return progress.plateau_scale * (step + 1) / settings.warmup_steps
        done = (step - settings.warmup_steps) / max(1, self.last_step - settings.warmup_steps)
        left = {"constant": 1, "linear": 1 - done, "cosine": (1 + cos(pi * done)) / 2}
        floor = settings.final_rate
        return progress.plateau_scale * (floor + (1 - floor) * left[settings.schedule])

    def record(
        self, progress: Progress, metrics: dict[str, Any], data: DataConfig | None = None
    ) -> None:
        """Take a validation into account. `data` says what the tasks are. Unset: one label."""
        settings, steps = self._settings, progress.steps_since_validation
        progress.history.append(
            {
                "step": progress.step,
                "epoch": progress.step / self.epoch_steps,
                "seconds": progress.seconds,
                "train_loss": progress.loss_sum / steps if steps else None,
                "valid": metrics,
            }
        )
        progress.loss_sum = 0.0
        score = Metric.of(settings.monitor, data or DataConfig()).score(metrics)
        # Where no validation row has the label yet, the latest weights count as the best.
        if score is None or progress.best_score is None or score > progress.best_score:
            progress.best_step, progress.best_score = progress.step, score
            progress.stale_validations = 0
        # A last validation off the schedule must not count against a run that is later extended.
        elif progress.step % self._validate_every == 0:
            progress.stale_validations += 1
            patience = settings.plateau_patience
            if patience and progress.stale_validations % patience == 0:
                progress.plateau_scale *= settings.plateau_factor
