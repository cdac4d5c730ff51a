"""What a run shows while it trains: a progress bar, a line a validation, and curves."""

import math
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from rich import progress as bars
from rich.console import Console
from torch.utils.tensorboard import SummaryWriter

from xcrossnet_rec.runs.progress import Progress

_SECONDS_BETWEEN_LINES = 15  # in a log file, where a bar cannot be drawn


class Monitor:
    """Silent, and writing nothing, on all ranks but the first."""

    def __init__(self, is_first_rank: bool, quiet: bool) -> None:
        self._is_first_rank = is_first_rank
        self._console = Console(
            stderr=True,
            quiet=quiet or not is_first_rank,
            markup=False,
            highlight=False,
            soft_wrap=True,
        )
        self._warnings = Console(stderr=True, quiet=not is_first_rank, markup=False, soft_wrap=True)
        self._curves: SummaryWriter | None = None
        self._last_line = -math.inf

    def say(self, text: str) -> None:
        self._console.print(text)

    def warn(self, text: str) -> None:
        self._warnings.print(f"Warning: {text}", highlight=False)

    def preparing(self, stage: str, done: int, total: int) -> None:
        self._now_and_then(f"Preparing the data: {stage}, {done:,}/{total:,}")

    def watch(self, folder: Path, progress: Progress, last_step: int) -> Self:
        """Show training from `progress` on, for the length of a `with` block."""
        if self._is_first_rank:  # curves past the checkpoint belong to an attempt that was lost
            self._curves = SummaryWriter(str(folder), purge_step=progress.step + 1)
        self._last_step, self._last_line = last_step, time.monotonic()
        self._bar = bars.Progress(
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TextColumn("{task.description}"),
            bars.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal or self._console.quiet,
            auto_refresh=False,  # pdb needs the real stdout, and no thread drawing over it
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=last_step, completed=progress.step)
        return self

    def __enter__(self) -> None:
        if not self._bar.disable:
            self._bar.start()

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
        if self._curves is not None:
            with suppress(OSError):  # it would hide the error that is ending the run
                self._curves.close()

    def trained(self, step: int, loss: float, rows_per_second: float, rate_scale: float) -> None:
        status = f"loss {loss:.4f}  {rows_per_second:,.0f} rows/s"
        self._bar.update(self._task, completed=step, description=status, refresh=True)
        if self._bar.disable:
            self._now_and_then(f"step {step:,}/{self._last_step:,}  {status}")
        values = {"loss": loss, "rows_per_second": rows_per_second, "rate_scale": rate_scale}
        self._plot("train", step, values)

    def validated(self, progress: Progress, metrics: dict[str, Any]) -> None:
        auc = "undefined" if metrics["auc"] is None else f"{metrics['auc']:.4f}"
        self.say(
            f"step {progress.step:,}  epoch {progress.history[-1]['epoch']:.2f}  "
            f"valid AUC {auc}  logloss {metrics['logloss']:.4f}"
            + ("  best" if progress.best_step == progress.step else "")
        )
        self._plot("valid", progress.step, metrics)

    def _now_and_then(self, text: str) -> None:
        if time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self.say(text)

    def _plot(self, section: str, step: int, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if self._curves is not None and isinstance(value, float):
                try:
                    self._curves.add_scalar(f"{section}/{name}", value, step)
                except OSError as error:  # the disk may have room again by the next save
                    self._curves = None
                    self.warn(f"The TensorBoard curves end at step {step:,}: {error}.")
