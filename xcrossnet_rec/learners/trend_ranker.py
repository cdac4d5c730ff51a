"""Fit the boost of trending items on validation queries, on top of the rest of the score."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from xcrossnet_rec.retrieval.counts import seen_items
from xcrossnet_rec.retrieval.live_counts import MOST_TRENDING, stacked
from xcrossnet_rec.retrieval.metrics import Embedded
from xcrossnet_rec.retrieval.pairs import Pairs
from xcrossnet_rec.retrieval.scoring import ScoreRule
from xcrossnet_rec.retrieval.trends import TrendRanker, raw_boosts

_UNITS, _RIVALS, _FEWEST_QUERIES = 32, 100, 200
_STEPS, _BATCH, _CHECKS = 800, 128, 8
_LEARNING_RATE, _WEIGHT_DECAY = 0.02, 0.02
_ABSENT = -1e4  # the score of padding


class _Choices(NamedTuple):
    """Each of Q queries chooses one of its K trending items or, in the last place, any other."""

    features: Tensor  # [Q, K, F]
    scores: Tensor  # [Q, K + 1], before the boost
    chosen: Tensor  # [Q]

    def take(self, at: Any) -> "_Choices":
        return _Choices(*(one[at] for one in self))


def fit_trends(
    embedded: Embedded, rule: ScoreRule, windows: Sequence[float], earlier: TrendRanker | None
) -> TrendRanker | None:
    """Go on from any `earlier` one. Call it on every rank; all get the same.

    With too few queries nothing is learnt.
    """
    choices = _choices(embedded, rule)
    if (choices.chosen < MOST_TRENDING).sum() < _FEWEST_QUERIES:
        return earlier
    return embedded.each(lambda: _fit(choices, windows, earlier))[0]


def _choices(embedded: Embedded, rule: ScoreRule) -> _Choices:
    _, histories, targets, live = embedded.queries
    assert live is not None
    trending = stacked([one.trending for one in live], np.float16)
    if rule.drops_seen:
        trending = trending.take(seen_items(histories).summed().values_at(*trending[:2]) == 0)
    (rows, items, values), places = trending, trending.places()
    features = np.zeros((len(targets), MOST_TRENDING, values.shape[1]), np.float16)
    scores = np.full((len(targets), MOST_TRENDING + 1), _ABSENT, np.float32)
    features[rows, places], scores[rows, places] = values, embedded.scores(rule, rows, items)
    chosen, is_target = np.full(len(targets), MOST_TRENDING), items == targets[rows]
    chosen[rows[is_target]] = places[is_target]

    ranks, best = embedded.ranking(rule, _RIVALS)
    marks = Pairs(rows, items, np.ones(len(rows), np.float32)).summed()
    rivals = best.take(marks.values_at(best.rows, best.items) == 0)
    np.logaddexp.at(scores[:, -1], rivals.rows, rivals.values)
    # A target that is further down than the rivals is missed whatever the boosts are.
    is_near = (chosen < MOST_TRENDING) | (ranks <= _RIVALS)
    return _Choices(*(torch.from_numpy(one[is_near]) for one in (features, scores, chosen)))


def _fit(choices: _Choices, windows: Sequence[float], earlier: TrendRanker | None) -> TrendRanker:
    """Minimise the softmax loss with Adam. An eighth of the queries say which step is best."""
    random = torch.Generator().manual_seed(0)
    start = earlier or _untrained(choices.take(slice(2000)), windows, random)
    centres, scales = torch.tensor(start.centres), torch.tensor(start.scales)
    weights = [torch.tensor(one, requires_grad=True) for one in (start.hidden, start.output)]
    border = len(choices.chosen) // 8
    judging, learning = choices.take(slice(border)), choices.take(slice(border, None))

    def loss(batch: _Choices) -> Tensor:
        inputs = (batch.features.float() - centres) / scales
        boosts = softplus(raw_boosts(weights[0], weights[1], inputs))
        scores = batch.scores + torch.nn.functional.pad(boosts, (0, 1))
        return torch.nn.functional.cross_entropy(scores, batch.chosen)

    steps = _CHECKS * min(len(learning.chosen) // 32 + 1, _STEPS // _CHECKS)
    rate = _LEARNING_RATE / (10 if earlier else 1)
    optimizer = torch.optim.AdamW(weights, rate, weight_decay=_WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    best, lowest = start, loss(judging).item()
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        batch = torch.randint(len(learning.chosen), (_BATCH,), generator=random)
        loss(learning.take(batch)).backward()
        optimizer.step()
        schedule.step()
        if step % (steps // _CHECKS) == 0 and (judged := loss(judging).item()) < lowest:
            hidden, output = (one.detach().double().round(decimals=5).tolist() for one in weights)
            best = TrendRanker(**dict(start) | {"hidden": hidden, "output": output})
            lowest = judged
    return best


def _untrained(sample: _Choices, windows: Sequence[float], random: torch.Generator) -> TrendRanker:
    features = sample.features[sample.scores[:, :-1] > _ABSENT].float()
    count = features.shape[1]
    hidden = torch.randn(count + 1, _UNITS, generator=random) / count**0.5
    return TrendRanker(
        windows=tuple(windows),
        centres=features.mean(0).tolist(),
        scales=features.std(0).clip(min=0.5).tolist(),
        hidden=hidden.tolist(),
        output=(0.0,) * (_UNITS + count + 1),
    )
