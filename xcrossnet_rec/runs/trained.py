"""A run's best weights in one process, whatever trained them. It needs torch, not TorchRec."""

import sys
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xcrossnet_rec.data.encoder import Encoder, EncoderSpec
from xcrossnet_rec.data.layout import Layout, Rows
from xcrossnet_rec.errors import DamagedFile, UserError
from xcrossnet_rec.models.base import Output
from xcrossnet_rec.models.registry import build_model
from xcrossnet_rec.runs.checkpoint.stored import StoredCheckpoint
from xcrossnet_rec.runs.folder import RunFolder

_ROWS_AT_A_TIME = 4096


def to_probabilities(logits: Tensor, layout: Layout) -> NDArray[np.float64]:
    """In float64, where logits that differ stay apart, and corrected for down-sampling."""
    return (logits.cpu().double() + layout.logit_offset).sigmoid().numpy()


class TrainedRun:
    def __init__(self, path: str | Path) -> None:
        self.folder = RunFolder(path)
        self.config = self.folder.config()
        self.layout = EncoderSpec.load(self.folder.encoder).layout
        self.metrics = self.folder.metrics()
        _refuse_code_from(self.folder.path, self.config.model.name)
        with torch.random.fork_rng([]):  # the caller's random numbers stay as they were
            self.model = build_model(self.config, self.layout).eval()
        self.checkpoint = self._best_checkpoint()
        self.checkpoint.verify()
        try:
            self.model.load_state_dict(self.checkpoint.dense_weights())
        except RuntimeError as error:
            raise UserError(f"The model has changed since {path} was trained. {error}") from None
        width = sum(self.model.groups.values())
        self.tables = {
            name: self.checkpoint.table(name, width=width) for name in self.layout.tables
        }

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder.load(self.folder.encoder)

    def embeddings(self, rows: Rows) -> dict[str, Tensor]:
        """Each of the model's groups, `[B, N, width]`."""
        widths = list(self.model.groups.values())
        pooled = torch.zeros(len(rows), len(self.layout.fields), sum(widths))
        ids = np.split(rows.ids, rows.lengths.sum(axis=1).cumsum()[:-1])
        for index, field in enumerate(self.layout.fields):
            owners = torch.from_numpy(np.repeat(np.arange(len(rows)), rows.lengths[index]))
            pooled[:, index].index_add_(0, owners, self.tables[field.table].take(ids[index]))
        if (divisors := rows.divisors(self.layout)) is not None:
            pooled /= torch.from_numpy(divisors)
        return dict(zip(self.model.groups, pooled.split(widths, dim=2), strict=True))

    @torch.no_grad()
    def output(self, rows: Rows) -> Output:
        return self.model(torch.tensor(rows.dense), self.embeddings(rows))

    def probabilities(self, rows: Rows) -> NDArray[np.float64]:
        starts = range(0, max(1, len(rows)), _ROWS_AT_A_TIME)  # bounds the model's temporaries
        logits = [self.output(rows.cut(start, start + _ROWS_AT_A_TIME)).logits for start in starts]
        return to_probabilities(torch.cat(logits), self.layout)

    def _best_checkpoint(self) -> StoredCheckpoint:
        if self.metrics is not None:
            return StoredCheckpoint(self.folder.checkpoint(self.metrics["best_step"]))
        for step in reversed(self.folder.saved_steps()):
            try:
                best = StoredCheckpoint(self.folder.checkpoint(step)).progress.best_step
            except DamagedFile:
                continue
            return StoredCheckpoint(self.folder.checkpoint(step if best is None else best))
        raise UserError(f"{self.folder.path} holds no sound checkpoint yet. Let it train further.")


def _refuse_code_from(run: Path, model_name: str) -> None:
    """A run names its model's module, which must not lead Python into the run's own files."""
    if ":" not in model_name:
        return
    parts = model_name.partition(":")[0].split(".")
    for root in {*sys.path, "."}:
        for depth in range(1, len(parts) + 1):
            stem = Path(root, *parts[:depth])
            if (
                not stem.parent.resolve().is_relative_to(run.resolve())
                and stem.resolve() != run.resolve()
            ):
                continue
            if stem.is_dir() or any(stem.parent.glob(f"{stem.name}.*")):
                raise UserError(
                    f"{run} names the model '{model_name}', whose code lies inside that folder. "
                    "Code is never run from a run folder: if you trust it, move it elsewhere."
                )
