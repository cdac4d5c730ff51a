"""What any model makes of its columns, measured by giving rows the values of other rows."""

from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xcrossnet_rec.data.layout import Rows
from xcrossnet_rec.experiments.columns import Column
from xcrossnet_rec.experiments.held_out import weights_of
from xcrossnet_rec.experiments.significance import Floats, losses, paired_mean
from xcrossnet_rec.runs.trained import TrainedRun, to_probabilities
from xcrossnet_rec.tasks.metrics import score


class Inputs(NamedTuple):
    dense: Tensor  # [B, M]
    embeddings: dict[str, Tensor]  # each [B, N, width]

    def take(self, rows: Tensor) -> "Inputs":
        return Inputs(self.dense[rows], {k: v[rows] for k, v in self.embeddings.items()})

    def shifted(self) -> "Inputs":
        """Each row's donor: the row half a block away, which is never itself."""
        return self.take(torch.arange(len(self.dense)).roll(max(1, len(self.dense) // 2)))


class Probe:
    """Scores rows in which some columns come from a donor."""

    def __init__(self, run: TrainedRun, columns: Sequence[Column]) -> None:
        self.run, self.columns = run, columns
        self._dense_owner = torch.zeros(len(run.layout.dense), dtype=torch.int64)
        self._field_owner = torch.zeros(len(run.layout.fields), dtype=torch.int64)
        for at, column in enumerate(columns):
            self._dense_owner[column.dense] = at
            self._field_owner[column.fields] = at

    def inputs(self, rows: Rows) -> Inputs:
        return Inputs(torch.tensor(rows.dense), self.run.embeddings(rows))

    @torch.no_grad()
    def mixed(self, own: Inputs, donor: Inputs, given: Tensor) -> Tensor:
        """Logits `[B]`, with the donor's columns wherever `given`, `[B or 1, columns]`, is true."""
        fields = given[:, self._field_owner, None]
        dense = torch.where(given[:, self._dense_owner], donor.dense, own.dense)
        embeddings = {
            group: torch.where(fields, donor.embeddings[group], values)
            for group, values in own.embeddings.items()
        }
        return self.run.model(dense, embeddings).logits

    def swapped(self, own: Inputs, donor: Inputs, *columns: int) -> Tensor:
        given = torch.zeros(1, len(self.columns), dtype=torch.bool)
        given[0, list(columns)] = True
        return self.mixed(own, donor, given)


def importance(probe: Probe, blocks: Iterable[Rows]) -> list[dict[str, Any]]:
    """How each column's shuffling changes logloss and AUC, the costliest first."""
    swaps = [(), *((at,) for at in range(len(probe.columns)))]
    logits, labels, row_weights = [], [], []
    for rows in blocks:
        own = probe.inputs(rows)
        donor = own.shifted()
        logits.append(torch.stack([probe.swapped(own, donor, *swap) for swap in swaps]))
        labels.append(np.asarray(rows.labels) == 1)
        row_weights.append(weights_of(rows))
    positive, weights = np.concatenate(labels), np.concatenate(row_weights)
    intact, *shuffled = to_probabilities(torch.cat(logits, dim=1), probe.run.layout)
    auc, loss = score(positive, intact, weights)["auc"], losses(positive, intact)
    found: list[dict[str, Any]] = []
    for column, scores in zip(probe.columns, shuffled, strict=True):
        rise = paired_mean(losses(positive, scores) - loss, weights)
        found.append(
            {
                "column": column.name,
                "logloss": rise.difference if rise else 0.0,
                "logloss_error": rise.error if rise else 0.0,
                "auc": None if auc is None else score(positive, scores, weights)["auc"] - auc,
            }
        )
    return sorted(found, key=lambda one: -one["logloss"])


def interactions(probe: Probe, rows: Rows, among: Sequence[int]) -> Floats:
    """`[C, C]`: for each pair, the spread of the part of the logit that needs both columns.

    Swapping both, less swapping each alone, cancels whatever is additive. For a term u v of two
    independent, centred columns, half the root mean square of the rest is the term's deviation.
    """
    own = probe.inputs(rows)
    donor = own.shifted()
    intact = probe.swapped(own, donor)
    alone = [probe.swapped(own, donor, column) for column in among]
    strengths = np.zeros((len(among), len(among)))
    for i, j in combinations(range(len(among)), 2):
        joint = probe.swapped(own, donor, among[i], among[j]) - alone[i] - alone[j] + intact
        strengths[i, j] = strengths[j, i] = joint.square().mean().sqrt().item() / 2
    return strengths


def shapley(probe: Probe, row: Rows, background: Rows) -> tuple[NDArray[np.float64], float]:
    """Each column's share of one row's logit, and the mean background logit that they add to.

    Every background row is turned into `row` a column at a time, in an order of its own.
    """
    typical, count = probe.inputs(background), len(probe.columns)
    target = probe.inputs(row).take(torch.zeros(len(background), dtype=torch.int64))
    random = torch.Generator().manual_seed(0)
    turn = torch.rand(len(background), count, generator=random).argsort(dim=1)
    steps = [probe.mixed(typical, target, turn < done) for done in range(count + 1)]
    path = torch.stack(steps, dim=1).double()  # [B, C + 1]
    return path.diff(dim=1).gather(1, turn).mean(0).numpy(), path[:, 0].mean().item()
