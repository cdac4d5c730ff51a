"""A run's best weights in one process, whatever trained them. It needs torch, not TorchRec."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xcrossnet_rec.data.layout import Rows
from xcrossnet_rec.errors import DamagedFile, UserError
from xcrossnet_rec.models.base import History, Inputs
from xcrossnet_rec.models.registry import build_model
from xcrossnet_rec.runs.checkpoint.stored import StoredCheckpoint
from xcrossnet_rec.runs.predictor import Predictor

_ROWS_AT_A_TIME, _ITEMS_AT_A_TIME = 4096, 65_536  # bound the model's temporaries


class TrainedRun(Predictor):
    def __init__(self, path: str | Path, verified: StoredCheckpoint | None = None) -> None:
        """`verified` is its best checkpoint, if ranks have checked that between them."""
        super().__init__(path)
        _refuse_code_from(self.folder.path, self.config.model.name)
        with torch.random.fork_rng([]):  # the caller's random numbers stay as they were
            self.model = build_model(self.config, self.layout).eval()
        self.checkpoint = verified or self._best_checkpoint()
        if verified is None:
            self.checkpoint.verify()
        try:
            self.model.load_state_dict(self.checkpoint.dense_weights())
        except RuntimeError as error:
            raise UserError(f"The model has changed since {path} was trained. {error}") from None
        width = sum(self.model.groups.values())
        self.tables = {
            name: self.checkpoint.table(name, width=width) for name in self.layout.tables
        }

    @property
    def id(self) -> str:
        return self.checkpoint.id

    def embeddings(self, rows: Rows) -> dict[str, Tensor]:
        """Each of the model's groups, `[B, N, width]`."""
        pooled = torch.zeros(len(rows), len(self.layout.fields), sum(self.model.groups.values()))
        ids = _ids_by_key(rows)
        for index, field in enumerate(self.layout.fields):
            owners = torch.from_numpy(np.repeat(np.arange(len(rows)), rows.lengths[index]))
            pooled[:, index].index_add_(0, owners, self.tables[field.table].take(ids[index]))
        if (divisors := rows.divisors(self.layout)) is not None:
            pooled /= torch.from_numpy(divisors)
        return self._by_group(pooled)

    def inputs(self, rows: Rows) -> Inputs:
        ids, histories, vectors = _ids_by_key(rows), {}, {}
        for index, sequence in enumerate(self.layout.sequences, len(self.layout.fields)):
            lengths = rows.lengths[index]
            mask = torch.from_numpy(np.arange(lengths.max(initial=1), 0, -1) <= lengths[:, None])
            items = torch.zeros(*mask.shape, sum(self.model.groups.values()))
            items[mask] = self.tables[sequence.table].take(ids[index])
            histories[sequence.name] = History(self._by_group(items), mask)
        if sizes := self.layout.vectors:
            parts = torch.tensor(rows.vectors).split(list(sizes.values()), dim=1)
            vectors = dict(zip(sizes, parts, strict=True))
        return Inputs(torch.tensor(rows.dense), self.embeddings(rows), histories, vectors)

    @torch.no_grad()
    def raw_outputs(self, rows: Rows) -> NDArray[np.float32]:
        items = sum(sequence.max_length for sequence in self.layout.sequences)
        step = max(1, min(_ROWS_AT_A_TIME, _ITEMS_AT_A_TIME // max(1, items)))
        parts = (rows.cut(start, start + step) for start in range(0, max(1, len(rows)), step))
        return torch.cat([self.model.forward_inputs(self.inputs(p)).logits for p in parts]).numpy()

    def to_graph(self, graph: Any, encoded: Any) -> str:
        return str(encoded.network(self))

    def _by_group(self, values: Tensor) -> dict[str, Tensor]:
        groups = self.model.groups
        return dict(zip(groups, values.split(list(groups.values()), dim=2), strict=True))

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


def _ids_by_key(rows: Rows) -> list[NDArray[np.int64]]:
    return np.split(rows.ids, rows.lengths.sum(axis=1).cumsum()[:-1])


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
