"""Rank a later log's events in a recommender's whole catalogue, beside the baselines."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.bundle.recommending.activity import Past, one_history
from xcrossnet_rec.bundle.recommending.index import largest
from xcrossnet_rec.bundle.recommending.retriever import CandidateRetriever
from xcrossnet_rec.columns.vocabulary import Keys
from xcrossnet_rec.data.derive.derivations import id_input
from xcrossnet_rec.data.derive.side_table import NO_KEY, hash_tokens
from xcrossnet_rec.data.read.files import Source, source_name
from xcrossnet_rec.data.row_parser import RowParser
from xcrossnet_rec.data.scoring_input import read_parsed
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.retrieval import metrics
from xcrossnet_rec.retrieval.pairs import Pairs
from xcrossnet_rec.retrieval.scoring import BASELINE_WEIGHTS

_QUERIES, _SCORES = (1000, 20_000), 2**30


class RankedLog(NamedTuple):
    users: Keys  # [Q], of the events that were ranked
    ranks: NDArray[np.float64]  # [Q]
    metrics: dict[str, Any]


def rank_events(retriever: CandidateRetriever, source: Source, size: int = 0) -> RankedLog:
    """Each event knows its user's stored events and the earlier ones of `source`.

    The search is exact. Of many events, a fixed sample is ranked. It is smaller for a larger
    catalogue, whose `size` may be given so that two models rank the same one.
    """
    items, top_k = retriever.items, retriever.spec.reading.tasks[0].top_k
    baselines = [replace(retriever.rule, weights=one) for one in BASELINE_WEIGHTS.values()]
    found: list[list[tuple[float, Any]]] = [[] for _ in range(1 + len(baselines))]
    users, most = [], np.clip(_SCORES // (size or len(items)), *_QUERIES)
    for user, past, key in _queries(retriever, source, most):
        users.append(user)
        query, allowed = retriever.query_of(past), items.listed.copy()
        allowed[query.history] &= not retriever.spec.drops_seen
        history, none = one_history(query.history), query.vector[None, :-2] * 0
        vectors = [query.vector, *(rule.queries(none, history)[0] for rule in baselines)]
        boosts = [query.boosts, *(rule.boosts(history)[1:] for rule in baselines)]
        candidates, target = np.flatnonzero(allowed), items.find(key)
        place = np.flatnonzero(candidates == target[0]) if len(target) else target
        for own, vector, (boosted, values) in zip(found, vectors, boosts, strict=True):
            scores = retriever.by_product.scores(vector, slice(None))
            scores[boosted] += values
            scores, rank = scores[candidates], np.inf
            for at in place:
                rank = 1 + (scores[:at] >= scores[at]).sum() + (scores[at:] > scores[at]).sum()
            own.append((rank, candidates[largest(scores, top_k[0])]))

    def summary(own: list[tuple[float, Any]]) -> dict[str, Any]:
        ranks, pages = zip(*own, strict=True)
        rows, shown = np.arange(len(pages)).repeat(list(map(len, pages))), np.concatenate(pages)
        ranking = metrics.EventRanking(np.array(ranks, float), Pairs(rows, shown, shown))
        return metrics.summary(ranking, top_k, int(items.listed.sum()))

    ours, *others = map(summary, found)
    ours["baselines"] = dict(zip(BASELINE_WEIGHTS, others, strict=True))
    return RankedLog(np.array(users), np.array([rank for rank, _ in found[0]], float), ours)


def _queries(
    retriever: CandidateRetriever, source: Source, most: int
) -> Iterator[tuple[np.uint64, Past, Keys]]:
    users, items, times = _events(retriever, source)
    for at in np.random.default_rng(0).permutation(len(users))[:most]:
        past, first = retriever.activity.past(users[at, None]), users.searchsorted(users[at])
        if retriever.spec.reading.time and len(past.items):
            is_last = (past.items[-1], past.times[-1]) == (items[first], times[first])
            if is_last or times[first] < past.times[-1]:
                raise UserError(
                    f"{source_name(source)} has events that the model has stored, or older than "
                    "those. Give later ones. A run's metrics.json has those of its own test rows."
                )
        earlier = np.append(past.items, items[first:at]), np.append(past.times, times[first:at])
        yield users[at], Past(*earlier, past.profile), items[at, None]


def _events(retriever: CandidateRetriever, source: Source) -> tuple[Keys, Keys, Any]:
    """Return the users, items and times of the positive rows, by user and then by time."""
    spec, schema = retriever.spec, retriever.spec.reading
    ids = tuple(id_input(name) for name in (spec.user, spec.item))
    parser = RowParser(schema.model_copy(update={"inputs": ids}), labelled=True)
    parts = []
    for rows, _ in read_parsed(parser, source):
        if schema.time and (rows.times is None or np.isnan(rows.times).any()):
            raise UserError(f"Give each row of {source_name(source)} its '{schema.time.source}'.")
        users, items = (hash_tokens(rows.columns[one.name]) for one in ids)
        times = np.zeros(rows.size) if rows.times is None else rows.times
        kept = (np.asarray(rows.labels) > 0) & (users != NO_KEY) & (items != NO_KEY)
        parts.append((users[kept], items[kept], times[kept]))
    if not any(len(users) for users, _, _ in parts):
        raise UserError(f"{source_name(source)} holds no positive row with a user and an item.")
    users, items, times = map(np.concatenate, zip(*parts, strict=True))
    order = np.lexsort((times, users))
    return users[order], items[order], times[order]
