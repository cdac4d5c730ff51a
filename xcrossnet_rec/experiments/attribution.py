"""Measure how a model uses its columns, by giving rows the values of other rows."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from xcrossnet_rec.data.layout import Rows
from xcrossnet_rec.experiments.columns import columns_of
from xcrossnet_rec.models.base import History, Inputs
from xcrossnet_rec.runs.trained import TrainedRun
from xcrossnet_rec.tasks.base import Floats
from xcrossnet_rec.tasks.held_out import HeldOut
from xcrossnet_rec.tasks.significance import paired


def _take(inputs: Inputs, rows: Tensor) -> Inputs:
    def each(named: Any) -> dict[str, Tensor]:
        return {name: values[rows] for name, values in named.items()}

    histories = {n: History(each(h.embeddings), h.mask[rows]) for n, h in inputs.sequences.items()}
    return Inputs(inputs.dense[rows], each(inputs.embeddings), histories, each(inputs.vectors))


def _donors(inputs: Inputs) -> Inputs:
    """Give each row the row half a block away as its donor."""
    rows = len(inputs.dense)
    return _take(inputs, torch.arange(rows).roll(max(1, rows // 2)))


def _choose(given: Tensor, donor: Tensor, own: Tensor) -> Tensor:
    """Take the donor's values where `given` is true. The shorter of two histories is padded."""
    length = max(donor.shape[1], own.shape[1])
    donor, own = (pad(v, (0, 0) * (v.ndim - 2) + (length - v.shape[1], 0)) for v in (donor, own))
    return torch.where(given.view(-1, *[1] * (own.ndim - 1)), donor, own)


class Probe:
    """Scores rows in which some columns come from a donor, for the task at position `task`."""

    def __init__(self, run: TrainedRun, task: int) -> None:
        self.run, self.columns, self.task = run, columns_of(run.encoder), task
        spec, place = run.encoder.spec, {column.name: at for at, column in enumerate(self.columns)}
        self._dense_owner = [place[value.input] for value in spec.dense]
        self._field_owner = [place[field.input] for field in spec.fields]
        self._owner = {one.name: place[one.input] for one in spec.sequences}
        self._owner |= {one.name: place[one.input] for one in spec.vectors}

    @torch.no_grad()
    def mixed(self, own: Inputs, donor: Inputs, given: Tensor) -> Tensor:
        """Score `[B, T]` with the donor's columns where `given`, `[B or 1, columns]`, is true."""
        fields = given[:, self._field_owner, None]
        dense = torch.where(given[:, self._dense_owner], donor.dense, own.dense)
        embeddings = {
            group: torch.where(fields, donor.embeddings[group], values)
            for group, values in own.embeddings.items()
        }
        histories, vectors = {}, {}
        for name, ours in own.sequences.items():
            rows, theirs = given[:, self._owner[name]], donor.sequences[name]
            items = {g: _choose(rows, theirs.embeddings[g], v) for g, v in ours.embeddings.items()}
            histories[name] = History(items, _choose(rows, theirs.mask, ours.mask))
        for name, values in own.vectors.items():
            vectors[name] = _choose(given[:, self._owner[name]], donor.vectors[name], values)
        return self.run.model.forward_inputs(Inputs(dense, embeddings, histories, vectors)).logits

    def swapped(self, own: Inputs, donor: Inputs, *columns: int) -> Tensor:
        given = torch.zeros(1, len(self.columns), dtype=torch.bool)
        given[0, list(columns)] = True
        return self.mixed(own, donor, given)

    def predict(self, raw: Tensor) -> Floats:
        """Turn all tasks' raw outputs into this task's `[B]` predictions."""
        return self.run.layout.outcomes.predict(raw.numpy())[:, self.task]


def importance(probe: Probe, blocks: Iterable[Rows]) -> list[dict[str, Any]]:
    """Measure how shuffling each column changes the task's metrics, the costliest first."""
    swaps = [(), *((at,) for at in range(len(probe.columns)))]
    task, parts = probe.run.layout.tasks[probe.task], []
    for rows in blocks:
        own = probe.run.inputs(rows)
        donor = _donors(own)
        scores = np.stack([probe.predict(probe.swapped(own, donor, *swap)) for swap in swaps], 1)
        part = HeldOut.of([task], rows, scores)
        parts.append(replace(part, targets=part.targets[:, [probe.task]], groups=None))
    whole = HeldOut.joined(parts)
    intact, *shuffled = (replace(whole, predictions=one[:, None]) for one in whole.predictions.T)
    error, order = intact.influence(0, task.error), intact.metrics()[task.ordering]
    groups = intact.judged(0).groups
    found: list[dict[str, Any]] = []
    for column, scored in zip(probe.columns, shuffled, strict=True):
        rise = paired(scored.influence(0, task.error), error, groups)
        found.append(
            {
                "column": column.name,
                task.error: rise.difference if rise else 0.0,
                f"{task.error}_error": rise.error if rise else 0.0,
                task.ordering: None if order is None else scored.metrics()[task.ordering] - order,
            }
        )
    return sorted(found, key=lambda one: -one[task.error])


def interactions(probe: Probe, rows: Rows, among: Sequence[int]) -> Floats:
    """Measure for each pair, `[C, C]`, the spread of the part of the logit that needs both.

    Swapping both, less swapping each alone, cancels whatever is additive. For a term u v of two
    independent, centred columns, half the root mean square of the rest is the term's deviation.
    """
    own = probe.run.inputs(rows)
    donor = _donors(own)
    intact = probe.swapped(own, donor)
    alone = [probe.swapped(own, donor, column) for column in among]
    strengths = np.zeros((len(among), len(among)))
    for i, j in combinations(range(len(among)), 2):
        joint = probe.swapped(own, donor, among[i], among[j]) - alone[i] - alone[j] + intact
        strengths[i, j] = strengths[j, i] = joint[:, probe.task].square().mean().sqrt().item() / 2
    return strengths


def shapley(probe: Probe, row: Rows, background: Rows) -> tuple[Floats, Tensor]:
    """Return each column's share of one row's logit, and the background's mean logits `[1, T]`.

    Every background row is turned into `row` a column at a time, in an order of its own.
    """
    typical, count = probe.run.inputs(background), len(probe.columns)
    target = _take(probe.run.inputs(row), torch.zeros(len(background), dtype=torch.int64))
    random = torch.Generator().manual_seed(0)
    turn = torch.rand(len(background), count, generator=random).argsort(dim=1)
    steps = [probe.mixed(typical, target, turn < done) for done in range(count + 1)]
    path = torch.stack(steps, dim=1).double()  # [B, C + 1, T]
    return path[..., probe.task].diff(dim=1).gather(1, turn).mean(0).numpy(), path[:, :1].mean(0)
