"""Exact metrics of click probabilities, for any number of rows and ranks, in bounded memory.

AUC needs every score in order. Each rank therefore writes sorted runs of tallies (a score, with
the weight of its positives and negatives), and one reader merges the runs a block at a time.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from xcrossnet_rec.errors import UserError
from xcrossnet_rec.storage import read_json, write_json

Metrics = dict[str, Any]
Tallies = NDArray[np.void]

ROWS_IN_MEMORY = 1_000_000
_EPSILON = np.finfo(np.float64).eps  # scikit-learn's clipping

# The fields before the last two are the sort key.
_TALLY = [("score", "<f8"), ("positive", "<f8"), ("negative", "<f8")]
_LAYOUTS = {"auc": np.dtype(_TALLY), "group_auc": np.dtype([("group", "<i8"), *_TALLY])}


def score(
    labels: ArrayLike,
    probabilities: ArrayLike,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> Metrics:
    """The metrics of rows held in memory.

    Gives `auc`, `logloss`, `normalised_entropy` (logloss over that of the positive rate),
    `calibration` (mean probability over the positive rate), `positive_rate` and `rows`. Integer
    `groups` add `group_auc`: the mean AUC within groups that hold both classes, each counting by
    its weight. A metric that the rows leave undefined is None, and `message` says why.
    """
    scores = Scores()
    scores.add(labels, probabilities, weights, groups)
    return scores.summary()


class Scores:
    """Collects one rank's predictions: in `folder`, which it has to itself, or else in memory."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._sums = np.zeros(5)  # rows; the weight of positives, negatives, loss, probability
        self._held: dict[str, list[Tallies]] = {}
        self._held_rows = 0
        self._runs: dict[str, list[str]] = {}
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "scores.json").unlink(missing_ok=True)

    def add(
        self,
        labels: ArrayLike,
        probabilities: ArrayLike,
        weights: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> None:
        """Take a batch: each argument is `[B]`, and labels are 0 or 1."""
        label, probability = np.asarray(labels, np.float64), np.asarray(probabilities, np.float64)
        weight = np.ones_like(label) if weights is None else np.asarray(weights, np.float64)
        if label.ndim != 1 or not label.shape == probability.shape == weight.shape:
            raise ValueError("Labels, probabilities and weights must be vectors of one length.")
        if not np.all((label == 0) | (label == 1)):
            raise ValueError("Labels must be 0 or 1.")
        if not np.all((probability >= 0) & (probability <= 1)):
            raise UserError(
                "The model gave a probability that is not a number from 0 to 1. "
                "If its training diverged, lower train.dense_lr and train.table_lr."
            )
        positive, negative = weight * label, weight * (1 - label)
        likelihood = np.where(label == 1, probability, 1 - probability)
        loss = -np.log(likelihood.clip(_EPSILON, 1 - _EPSILON))
        self._sums += np.array(
            [len(label), positive.sum(), negative.sum(), weight @ loss, weight @ probability]
        )

        columns = {
            "score": probability,
            "positive": positive,
            "negative": negative,
            "group": groups,
        }
        for metric in ("auc",) if groups is None else _LAYOUTS:
            tallies = np.empty(len(label), _LAYOUTS[metric])
            for name in tallies.dtype.names or ():
                tallies[name] = columns[name]
            self._held.setdefault(metric, []).append(tallies)
        self._held_rows += len(label)
        if self._folder and self._held_rows >= ROWS_IN_MEMORY:
            self._spill(self._folder)

    def close(self) -> None:
        """Finish the folder, so that `summarise` can read it."""
        if self._folder:
            self._spill(self._folder)
            index = {"sums": self._sums.tolist(), "runs": self._runs}
            write_json(self._folder / "scores.json", index)

    def summary(self) -> Metrics:
        """The metrics of this collector's rows alone."""
        if self._folder:
            self.close()
            return summarise([self._folder])
        return _report(self._sums, {name: [_sort(held)] for name, held in self._held.items()})

    def _spill(self, folder: Path) -> None:
        for metric, held in self._held.items():
            runs = self._runs.setdefault(metric, [])
            runs.append(f"{metric}-{len(runs)}.bin")
            (folder / runs[-1]).write_bytes(_sort(held).data)
        self._held, self._held_rows = {}, 0


def summarise(folders: Iterable[Path]) -> Metrics:
    """What `score` gives for all the rows in the folders of closed `Scores`."""
    sums = np.zeros(5)
    runs: dict[str, list[Path]] = {}
    for folder in folders:
        index = read_json(folder / "scores.json")
        sums += index["sums"]
        for metric, names in index["runs"].items():
            runs.setdefault(metric, []).extend(folder / name for name in names)
    return _report(sums, {name: _merge(paths, _LAYOUTS[name]) for name, paths in runs.items()})


def _report(sums: NDArray[np.float64], blocks: dict[str, Iterable[Tallies]]) -> Metrics:
    rows, positive, negative, loss, probability = sums.tolist()
    weight = positive + negative
    metrics: Metrics = {
        "auc": None,
        "logloss": loss / weight if weight else None,
        "normalised_entropy": None,
        "calibration": probability / positive if positive else None,
        "positive_rate": positive / weight if weight else None,
        "rows": int(rows),
    }
    metrics |= {metric: _mean_auc(tallies) for metric, tallies in blocks.items()}
    if positive and negative:
        entropy = -positive * np.log(positive / weight) - negative * np.log(negative / weight)
        metrics["normalised_entropy"] = loss / float(entropy)
        if metrics.get("group_auc", 0) is None:
            metrics["message"] = "Grouped AUC is undefined: no group holds both classes."
    elif weight:
        metrics["message"] = (
            f"AUC is undefined: all {int(rows):,} rows are {'posi' if positive else 'nega'}tive. "
            "Use a split that holds both classes."
        )
    else:
        metrics["message"] = "There are no rows to score, or all their weights are zero."
    return metrics


def _sort(parts: Sequence[Tallies]) -> Tallies:
    """Order tallies by key, and add up those that share one."""
    *keys, _, _ = names = parts[0].dtype.names or ()
    columns = {name: np.concatenate([part[name] for part in parts]) for name in names}
    order = np.argsort(columns["score"])
    if "group" in columns:
        order = order[np.argsort(columns["group"][order], kind="stable")]
    columns = {name: column[order] for name, column in columns.items()}
    starts = _starts(*(columns[key] for key in keys))
    tallies = np.empty(len(starts), parts[0].dtype)
    for name, column in columns.items():
        tallies[name] = column[starts] if name in keys else np.add.reduceat(column, starts)
    return tallies


def _starts(*columns: NDArray[Any]) -> NDArray[np.intp]:
    """Where each stretch of equal rows begins."""
    new = np.ones(len(columns[0]), bool)
    new[1:] = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    return np.flatnonzero(new)


def _merge(runs: Sequence[Path], layout: np.dtype[np.void]) -> Iterator[Tallies]:
    """Yield the tallies of sorted files in order, with no key divided between two blocks."""

    def key(tally: np.void) -> tuple[float, ...]:
        return tuple(tally.item()[:-2])

    share = max(ROWS_IN_MEMORY // len(runs), 2)
    windows = [np.empty(0, layout)] * len(runs)
    offsets = [0] * len(runs)
    while True:
        for index, window in enumerate(windows):
            if len(window) <= share // 2:
                more = np.fromfile(runs[index], layout, share - len(window), offset=offsets[index])
                windows[index] = np.concatenate([window, more])
                offsets[index] += more.nbytes
        # Nothing unread can come before the end of the window that ends first.
        bound = min((key(window[-1]) for window in windows if len(window)), default=None)
        if bound is None:
            return
        cuts = [bisect_right(window, bound, key=key) for window in windows]
        yield _sort([window[:cut] for window, cut in zip(windows, cuts, strict=True)])
        windows = [window[cut:] for window, cut in zip(windows, cuts, strict=True)]


def _mean_auc(blocks: Iterable[Tallies]) -> float | None:
    total = weight = 0.0
    for area, positive, negative in _groups(blocks):
        both = (positive > 0) & (negative > 0)
        area, positive, negative = area[both], positive[both], negative[both]
        total += float(area / (positive * negative) @ (positive + negative))
        weight += float((positive + negative).sum())
    return total / weight if weight else None


def _groups(blocks: Iterable[Tallies]) -> Iterator[NDArray[np.float64]]:
    """Yield `[3, G]`: finished groups' weight of rightly ordered pairs, positives and negatives.

    Tallies with no group are all one group.
    """
    last_group, unfinished = None, np.zeros((3, 1))
    for block in filter(len, blocks):
        group = block["group"] if "group" in (block.dtype.names or ()) else np.zeros(len(block))
        positive, negative = block["positive"], block["negative"]
        starts = _starts(group)
        before = np.cumsum(negative) - negative
        below = before - np.repeat(before[starts], np.diff(starts, append=len(block)))
        sums = np.add.reduceat([positive * (below + negative / 2), positive, negative], starts, 1)
        if group[0] == last_group:
            sums[0, 0] += sums[1, 0] * unfinished[2, 0]  # these positives beat earlier negatives
            sums[:, :1] += unfinished
        else:
            yield unfinished
        yield sums[:, :-1]
        last_group, unfinished = group[-1], sums[:, -1:]
    yield unfinished
