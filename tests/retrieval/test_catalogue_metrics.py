"""Counts, scores and ranks equal plain references, whatever the chunks."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from xcrossnet_rec.arrays import Ragged
from xcrossnet_rec.retrieval import metrics, recounting
from xcrossnet_rec.retrieval.counts import Counts
from xcrossnet_rec.retrieval.metrics import Embedded, Queries, gains, summary
from xcrossnet_rec.retrieval.packing import Packing
from xcrossnet_rec.retrieval.scoring import BASELINE_WEIGHTS, ScoreRule, Weights

ITEMS = 300


def histories(random, users, longest=12):
    lengths = random.integers(longest, size=users)
    return Ragged.of(random.zipf(1.3, lengths.sum()) % ITEMS, lengths)


def lists(ragged):
    return [ragged[[at]].flat().tolist() for at in range(len(ragged))]


def all_scores(rule, embedded):
    own = embedded.queries.histories
    scores = rule.queries(embedded.users, own) @ rule.item_matrix(embedded.items).T
    rows, items, values = rule.boosts(own)
    scores[rows, items] += values
    for row, seen in enumerate(lists(own) if rule.drops_seen else ()):
        scores[row, seen] = -np.inf
    return scores


@pytest.mark.parametrize("drops_seen", [False, True])
@pytest.mark.parametrize("chunk", [7, 130, 1000])
@pytest.mark.parametrize(
    "weights", [*BASELINE_WEIGHTS.values(), Weights(network=0.5, follows=1, near=0.5, repeats=2)]
)
def test_ranks_and_pages_are_those_of_a_full_sort(monkeypatch, weights, chunk, drops_seen):
    monkeypatch.setattr(metrics, "_ITEMS_AT_A_TIME", chunk)
    monkeypatch.setattr(metrics, "_QUERIES_AT_A_TIME", 16)
    random = np.random.default_rng(chunk)
    log = histories(random, 80)
    rule = ScoreRule(weights, Counts.of(log, np.ones(len(log.items)), ITEMS), drops_seen)
    queries = Queries(np.arange(40), histories(random, 40), random.zipf(1.2, 40) % ITEMS)
    # Whole numbers, so that products are exact and tie.
    users, items = (random.integers(-2, 3, (n, 4)).astype(np.float32) for n in (40, ITEMS))
    embedded = Embedded(queries, users, items)

    scores = all_scores(rule, embedded)
    order = np.argsort(-scores, axis=1, kind="stable")
    ranks = 1.0 + (order == queries.targets[:, None]).argmax(1)
    ranks[np.isinf(scores[np.arange(40), queries.targets])] = np.inf
    ranking = embedded.ranking(rule, 5)
    assert np.isinf(ranks).any() == drops_seen
    assert ranking.ranks.tolist() == ranks.tolist()
    assert ranking.best.items.tolist() == order[:, :5].ravel().tolist()
    assert summary(ranking, [5], ITEMS)["coverage"] == len(set(order[:, :5].ravel())) / ITEMS


def test_gains_follow_their_definitions():
    ranks = np.array([1, 3, 11, np.inf])
    assert gains("ndcg@10", ranks).tolist() == [1, 0.5, 0, 0]
    assert gains("recall@11", ranks).tolist() == [1, 1, 1, 0]
    assert gains("mrr", ranks).tolist() == [1, 1 / 3, 1 / 11, 0]


def test_transitions_and_repeats_are_counted_within_users(monkeypatch):
    monkeypatch.setattr("xcrossnet_rec.retrieval.counts._EVENTS_AT_A_TIME", 20)
    random = np.random.default_rng(0)
    log, asked = histories(random, 60), histories(random, 20)
    pairs = Counter(pair for own in lists(log) for pair in pairwise(own))
    counts = Counts.of(log, np.ones(len(log.items)), ITEMS)

    def boosts(**weights):
        rows, items, values = ScoreRule(Weights(**weights), counts, False).boosts(asked)
        return dict(zip(zip(rows, items, strict=True), np.expm1(values).round(), strict=True))

    queries = list(enumerate(lists(asked)))
    follows = {(r, b): n for r, own in queries for (a, b), n in pairs.items() if [a] == own[-1:]}
    assert boosts(follows=1) == follows
    assert boosts(repeats=1) == Counter((row, item) for row, own in queries for item in own)


def follows_of(counts):
    own = counts.follows
    rows = np.arange(len(own.ends) - 1).repeat(np.diff(own.ends))
    return dict(zip(zip(rows, own.items, strict=True), own.counts, strict=True))


def test_a_small_log_is_counted_again_exactly_and_a_large_one_where_it_changed(monkeypatch):
    random = np.random.default_rng(0)
    log = histories(random, 2000)
    before = Counts.of(log[:1990], np.ones(log.starts[1990]), ITEMS)
    times = np.arange(len(log.items), dtype=float)
    exact = follows_of(Counts.of(log, times, ITEMS))
    monkeypatch.setattr(recounting, "EVENTS_AN_ITEM", len(times))
    assert follows_of(Counts.of(log, times, ITEMS, former=before)) == exact

    monkeypatch.setattr(recounting, "_FEWEST_PAIRS", 0)
    after = Counts.of(log, times, ITEMS, former=before)
    is_counted = after.counted != before.counted
    assert 0 < after.counted[is_counted].sum() < after.counted.sum() / 10
    kept = {pair: n for pair, n in follows_of(before).items() if not is_counted[pair[0]]}
    assert follows_of(after) == kept | {x: n for x, n in exact.items() if is_counted[x[0]]}


def test_a_common_items_newest_events_stand_for_all(monkeypatch):
    monkeypatch.setattr(recounting, "EVENTS_AN_ITEM", 4)
    log = Ragged.of(np.array([0, 1] * 4 + [0, 2] * 8), np.full(12, 2))
    former = Counts.of(log[:1], np.ones(2), 3)
    counts = Counts.of(log, -np.arange(24.0), 3, former=former)
    assert follows_of(counts) == {(0, 1): 12}


def test_an_item_added_since_the_counts_has_none():
    log = histories(np.random.default_rng(0), 60)
    rule = ScoreRule(Weights(follows=1, near=1), Counts.of(log, log.items * 0.0, ITEMS), True)
    assert not len(rule.boosts(Ragged.of(np.array([ITEMS + 5]), np.array([1]))).items)
    assert not rule.item_matrix(np.zeros((ITEMS + 6, 0), np.float32))[ITEMS:].any()


def test_packing_gives_each_event_a_slot_and_wastes_little():
    lengths = np.minimum(np.random.default_rng(0).geometric(0.15, 200) - 1, 50)
    packing = Packing.of(lengths)
    assert len(set(packing.slots)) == lengths.sum() > 0.9 * np.prod(packing.shape)
    positions = packing.positions
    assert positions.ravel()[packing.slots].tolist() == [at for n in lengths for at in range(n)]
    assert (positions <= np.arange(packing.shape[1])).all()  # no sequence runs on into the next row
    assert (positions.ravel()[packing.last_slots] == lengths - 1)[lengths > 0].all()
