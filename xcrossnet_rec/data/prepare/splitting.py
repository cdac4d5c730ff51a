"""The second stage: which split each row goes to, and which negatives are left out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.columns.base import is_missing
from xcrossnet_rec.columns.cells import Tokens
from xcrossnet_rec.columns.vocabulary import total_counts
from xcrossnet_rec.config.data import SamplingConfig
from xcrossnet_rec.data.executors.base import Executor
from xcrossnet_rec.data.prepare.staging import SPLITS, Chunk
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.hashing import permute, uniform

_CUT, _SAMPLE = 1, 2  # keep the two uses of the seed apart


@dataclass(frozen=True)
class Cut:
    """How `data.train` is divided. A share is 0 where the split has its own files."""

    by: str
    valid: float
    test: float
    seed: int

    def borders(self, rows: int) -> tuple[int, int]:
        """In a line of `rows`, where validation begins and where testing does."""
        test, valid = round(rows * self.test), round(rows * self.valid)
        return rows - test - valid, rows - test


@dataclass(frozen=True)
class TrainingRows:
    """What is known of the training split once the rows are assigned."""

    chunks: list[Chunk]
    rows: int
    positives: int
    negative_keep: float
    missing_rates: dict[str, float]
    mean_lengths: dict[str, float]  # of the lists


def assign_splits(
    executor: Executor,
    chunks: Sequence[Chunk],
    names: Sequence[str],
    cut: Cut,
    sampling: SamplingConfig,
) -> TrainingRows:
    own = [chunk for chunk in chunks if chunk.source == "train"]
    rows, positives = sum(chunk.rows for chunk in own), sum(chunk.positives for chunk in own)
    by_time = cut.by == "time" and (cut.valid or cut.test)
    moments = executor.map(partial(_time_borders, own), [cut], stage="order")[0] if by_time else []

    def splits_of(chunk: Chunk) -> NDArray[np.int8]:
        splits = np.full(chunk.rows, SPLITS.index(chunk.source), np.int8)
        if chunk.source != "train" or not (cut.valid or cut.test):
            return splits
        if cut.by == "time":
            times = chunk.extra("times")
            for moment, tied_from in moments:
                splits += (times > moment) | ((times == moment) & (chunk.row_numbers >= tied_from))
        elif cut.by == "order":
            splits[:] = np.searchsorted(cut.borders(rows), chunk.row_numbers, side="right")
        else:
            negatives_before = chunk.rows_before - chunk.positives_before
            classes = ((rows - positives, negatives_before), (positives, chunk.positives_before))
            for label, (size, before) in enumerate(classes):
                members = np.flatnonzero(chunk.extra("labels") == label)
                places = permute(before + np.arange(len(members)), size, cut.seed, _CUT, label)
                splits[members] = np.searchsorted(cut.borders(size), places, side="right")
        return splits

    def count_classes(chunk: Chunk) -> list[int]:
        labels = chunk.extra("labels")[splits_of(chunk) == 0]
        return [int((labels == label).sum()) for label in (0, 1)]

    keep = sampling.keep or 1.0
    if sampling.positive_rate:
        no, yes = np.sum(executor.map(count_classes, own, stage="count"), axis=0)
        keep = min(1.0, float(yes * (1 / sampling.positive_rate - 1) / max(no, 1))) or 1.0

    def assign(chunk: Chunk) -> dict[str, int]:
        splits, clean = splits_of(chunk), chunk.read(names)
        if keep < 1:
            draws = uniform(chunk.row_numbers, cut.seed, _SAMPLE, SPLITS.index(chunk.source))
            sampled = (splits == 0) | (sampling.splits == "all")
            splits[sampled & (clean.labels == 0) & (draws >= keep)] = -1
        chunk.assign(splits)
        training = splits == 0
        tally = {split: splits == at for at, split in enumerate(SPLITS)}
        tally["positives"] = training & (clean.labels == 1)
        for name, column in clean.columns.items():
            tally[f"missing/{name}"] = is_missing(column) & training
        counts = {key: int(np.count_nonzero(rows)) for key, rows in tally.items()}
        for name, column in clean.columns.items():
            if isinstance(column, Tokens) and column.lengths is not None:
                counts[f"items/{name}"] = int(column.lengths[training].sum())
        return counts

    totals: Counter[str] = Counter()
    for counts in executor.map(assign, chunks, stage="split"):
        totals.update(counts)
    _refuse_useless_splits(totals, cut, rows)
    size = totals["train"]
    return TrainingRows(
        chunks=own,
        rows=size,
        positives=totals["positives"],
        negative_keep=keep,
        missing_rates={name: totals[f"missing/{name}"] / size for name in names},
        mean_lengths={n: totals[f"items/{n}"] / size for n in names if f"items/{n}" in totals},
    )


def _time_borders(chunks: Sequence[Chunk], cut: Cut) -> list[tuple[float, int]]:
    """For each border: its moment, and the first row number at that moment which lies past it."""

    def count(chunk: Chunk) -> Any:
        return np.unique(chunk.extra("times"), return_counts=True)

    moments, counts = total_counts(map(count, chunks), np.float64)
    ends = np.cumsum(counts)
    borders = []
    for place in cut.borders(int(ends[-1])):
        at = min(int(np.searchsorted(ends, place, side="right")), len(ends) - 1)
        staying, tied_from = place - (ends[at] - counts[at]), int(ends[-1])
        for chunk in chunks:
            tied = chunk.row_numbers[chunk.extra("times") == moments[at]]
            if staying < len(tied):
                tied_from = int(tied[staying])
                break
            staying -= len(tied)
        borders.append((float(moments[at]), tied_from))
    return borders


def _refuse_useless_splits(totals: Counter[str], cut: Cut, rows: int) -> None:
    for split in SPLITS:
        if not totals[split] and (split != "test" or cut.test):
            raise UserError(
                f"The {split} split would have no rows, of the {rows:,} in data.train. Give more "
                "rows, or change data.split or data.negative_sampling."
            )
    if totals["positives"] in (0, totals["train"]):
        kind = "positive" if totals["positives"] else "negative"
        raise UserError(
            f"All {totals['train']:,} training rows are {kind}, so there is nothing to learn. "
            "Check data.label and data.positive, and that data.split leaves both classes."
        )
