"""How well scores order a binary label: AUC, and within groups also NDCG, recall and MRR.

Tied rows count as in every order alike, as in scikit-learn's `ndcg_score`.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.tasks.influence import Judged
from xcrossnet_rec.tasks.tallies import (
    Columns,
    Floats,
    Metrics,
    Run,
    Sorter,
    Tallies,
    before,
    groups_of,
    starts_of,
    tally,
)

_CELLS_AT_A_TIME = 1 << 20


def top_metrics(top_k: Sequence[int]) -> list[str]:
    return [*(f"{name}@{k}" for k in top_k for name in ("ndcg", "recall")), "mrr"]


def columns(targets: Floats, scores: Floats, weights: Floats, grouped: bool) -> Columns:
    """What is tallied. Scores are negated, so that the best come first."""
    classes = {"positive": weights * targets, "negative": weights * (1 - targets)}
    counts = {"rows": np.ones_like(targets), "hits": targets} if grouped else {}
    return {"score": -scores, **classes, **counts}


def pooled(sorter: Sorter, runs: Sequence[Run]) -> Metrics:
    area = positive = negative = 0.0
    for part in sorter.scan(runs, lambda blocks: sum(one.sum(1) for one in _groups(blocks, ()))):
        area += part[0] + positive * part[2]  # earlier ranks' positives beat these negatives
        positive, negative = positive + part[1], negative + part[2]
    return {"auc": float(area / (positive * negative)) if positive and negative else None}


def grouped(sorter: Sorter, runs: Sequence[Run], top_k: Sequence[int]) -> Metrics:
    """AUC over the groups with both classes, by weight. The rest over those with a positive."""
    totals, counts = np.sum(sorter.scan(runs, partial(_sum_over_groups, top_k=top_k)), axis=0)
    names = ["group_auc", *top_metrics(top_k)]
    return {n: float(t / c) if c else None for n, t, c in zip(names, totals, counts, strict=True)}


def by_group(metric: str, top_k: Sequence[int], rows: Judged) -> Floats:
    """One of `top_metrics` for each group of rows in memory. NaN where it has no positive."""
    block = tally({"group": rows.groups, **columns(*rows[:3], grouped=True)})
    sums = np.hstack(list(_groups([block], top_k)))
    return np.asarray(_top_values(sums, top_k)[top_metrics(top_k).index(metric)])


def _sum_over_groups(blocks: Iterable[Tallies], top_k: Sequence[int]) -> Floats:
    """`[2, metrics]`: the sums of the groups' values, and of their weights."""
    totals = np.zeros((2, 2 + 2 * len(top_k)))
    for sums in _groups(blocks, top_k):
        area, positive, negative = sums[:3, (sums[1] > 0) & (sums[2] > 0)]
        weight, values = positive + negative, _top_values(sums, top_k)
        totals[:, 0] += area / (positive * negative) @ weight, weight.sum()
        totals[:, 1:] += np.nansum(values, axis=1), np.isfinite(values).sum(axis=1)
    return totals


def _top_values(sums: Floats, top_k: Sequence[int]) -> Floats:
    """`[top_metrics, G]`, from what `_groups` yields."""
    hits, reciprocal, *tops = sums[4:]
    values, least_one = [], hits.clip(min=1)
    for k, gain, found in zip(top_k, tops[::2], tops[1::2], strict=True):
        values += [gain / _discounts(k)[least_one.clip(max=k).astype(int)], found / least_one]
    return np.where(hits > 0, [*values, reciprocal], np.nan)


def _groups(blocks: Iterable[Tallies], top_k: Sequence[int]) -> Iterator[Floats]:
    """Yield `[sums, G]` of finished groups.

    The sums: the weight of rightly ordered pairs, positives and negatives. With groups, also rows,
    positive rows, the reciprocal rank, and each k's discounted gain and positives found.
    """
    last_group, unfinished = None, np.zeros((6 + 2 * len(top_k), 1))
    for block in blocks:
        group = groups_of(block)
        starts = starts_of(group)
        if group[0] != last_group:
            if last_group is not None:
                yield unfinished
            unfinished = np.zeros_like(unfinished)

        positive, negative = block["positive"], block["negative"]
        above = partial(_above, starts=starts)
        terms = [negative * (above(positive, unfinished[1]) + positive / 2), positive, negative]
        if "rows" in (block.dtype.names or ()):
            rows, hits = block["rows"], block["hits"]
            place, first = (
                above(rows, unfinished[3]),
                (above(hits, unfinished[4]) == 0) & (hits > 0),
            )
            reciprocal = np.zeros(len(block))
            reciprocal[first] = _reciprocal_rank(place[first], rows[first], hits[first])
            terms += [rows, hits, reciprocal]
            for k in top_k:
                start, stop = (np.minimum(end, k).astype(int) for end in (place, place + rows))
                gain = _discounts(k)
                terms += [hits / rows * (gain[stop] - gain[start]), hits / rows * (stop - start)]
        sums = np.zeros((len(unfinished), len(starts)))
        sums[: len(terms)] = [np.add.reduceat(term, starts) for term in terms]
        sums[:, :1] += unfinished
        yield sums[:, :-1]
        last_group, unfinished = group[-1], sums[:, -1:]
    yield unfinished


def _above(values: Floats, carried: Any, starts: NDArray[np.intp]) -> Floats:
    """The sum over each tally's betters in its group. `carried` is the first group's so far."""
    sums = before(values, starts)
    sums[: starts[1] if len(starts) > 1 else None] += carried
    return sums


def _discounts(k: int) -> Floats:
    """The discounted gain of 0 to `k` positives in a row from the top."""
    return np.append(0, np.cumsum(1 / np.log2(np.arange(k) + 2)))


def _reciprocal_rank(place: Floats, rows: Floats, hits: Floats) -> Floats:
    """The mean of 1 / the first positive's rank, where `hits` of `rows` tie after `place` rows."""
    mean, none_yet = np.zeros(len(place)), np.ones(len(place))
    left, done = np.arange(len(place)), 0
    while len(left):
        steps = done + np.arange(min(done + 1, max(_CELLS_AT_A_TIME // len(left), 1)))
        chance = hits[left, None] / np.maximum(rows[left, None] - steps, hits[left, None])
        none = none_yet[left, None] * np.cumprod(1 - chance, axis=1)
        reached = np.column_stack([none_yet[left], none[:, :-1]])
        mean[left] += (reached * chance / (place[left, None] + steps + 1)).sum(axis=1)
        none_yet[left] = none[:, -1]
        left, done = left[none[:, -1] > 1e-18], done + len(steps)
    return mean
