"""Exploration's propensities are the true chances, and the estimate that rests on them is sound."""

from collections import Counter

import numpy as np
import pytest

from tests.recommending.bookshop import BOOKS, NEW_BOOKS
from xcrossnet_rec import UserError, load
from xcrossnet_rec.bundle.recommending import exploration
from xcrossnet_rec.request_log.estimate import self_normalised

USER = {"reader": "r5", "device": "x"}


pytestmark = pytest.mark.usefixtures("seeded_lots")


@pytest.mark.parametrize(
    ("novelty", "share", "most"),
    [
        ([1, 1, 0.2, 0, 0.05], 0.4, np.inf),
        ([9, 0.1], 1.0, np.inf),
        ([1, 1, 1], 0.8, 1),
        ([], 0.5, 1),
    ],
)
def test_a_propensity_is_the_chance_of_that_item_in_that_slot(novelty, share, most):
    page, runners_up, trials = np.arange(3), np.arange(3 + len(novelty))[::-1], 4000
    counts, stated = Counter(), {}
    for _ in range(trials):
        weights = np.array([0, 0, 0, *novelty], float)
        slots = exploration.explore_page(page, runners_up, weights, share, most)
        assert len(set(slots.items)) == 3 and slots.is_explored.sum() <= most
        for pair, propensity in zip(enumerate(slots.items), slots.propensities, strict=True):
            counts[pair] += 1
            assert stated.setdefault(pair, propensity) == propensity
    assert len(stated) == 3 * (3 + np.count_nonzero(novelty))
    assert sum(stated.values()) == pytest.approx(3)
    for pair, chance in stated.items():
        assert abs(counts[pair] - trials * chance) < 4 * (trials * chance * (1 - chance)) ** 0.5


def test_explored_slots_go_mostly_to_new_items_until_those_are_known(both_bundle):
    model = load(both_bundle)
    pages = [model.recommend(USER, 5, explore=0.2) for _ in range(150)]
    explored = [one for page in pages for one in page if one["source"] == "explore"]
    are_new = [one["item"] >= NEW_BOOKS[0]["book"] for one in explored]
    assert len(explored) == 150
    assert sum(are_new[:20]) >= 6 and sum(are_new[-75:]) < sum(are_new[:75])  # 4 of 123 books
    scores = {x["item"]: x["score"] for x in model.rank(USER, [x["item"] for x in explored])}
    assert [x["score"] for x in explored] == pytest.approx([scores[x["item"]] for x in explored])


@pytest.mark.parametrize("name", ["books_bundle", "ranker_bundle"])
def test_an_explored_page_keeps_the_rules(name, request):
    model = load(request.getfixturevalue(name))
    books = {row["book"]: row for row in BOOKS + NEW_BOOKS}
    rules = {"filter": {"in_stock": 1}, "exclude": [1001], "max_per": {"author": 1}}
    allowed = {x["item"] for x in model.recommend(USER, 200, **rules | {"max_per": None})}
    for _ in range(30):
        page = [x["item"] for x in model.recommend(USER, 6, explore=1, **rules)]
        assert set(page) <= allowed and len({books[x]["author"] for x in page}) == 6
    assert model.recommend(USER, 0, explore=0.5) == []
    assert model.recommend(USER, filter={"book": []}, explore=0.5) == []


def test_rank_explores_among_the_candidates_that_it_would_leave_out(ranker_bundle):
    model, candidates = load(ranker_bundle), [*range(10), "new"]
    best = [x["item"] for x in model.rank(USER, candidates, 2)]
    shown = [x for _ in range(40) for x in model.rank(USER, candidates, 2, explore=0.5)]
    assert all((x["item"] not in best) == ("source" in x) for x in shown)
    assert all(candidates[x["index"]] == x["item"] and 0 < x["propensity"] < 1 for x in shown)
    assert sum("source" in x for x in shown) == 40
    assert model.rank(USER, [], explore=0.5) == []
    for share in (-0.1, 2, True, "some", float("nan")):
        with pytest.raises(UserError, match="explore must be a share"):
            model.recommend(USER, explore=share)


def test_the_interval_covers_the_truth_and_admits_what_the_log_cannot_know():
    draw, slots = np.random.default_rng(0), 4000
    chances, rates = np.array([0.7, 0.04, 0.005]), np.array([0.1, 0.2, 0.3])

    def estimate(chances):
        kinds = draw.integers(3, size=slots)
        weights = (draw.random(slots) < chances[kinds]) / np.maximum(chances[kinds], 1e-9)
        rewards = (draw.random(slots) < rates[kinds]).astype(float)
        return self_normalised(weights, rewards, np.arange(slots) // 4)

    found = [estimate(chances) for _ in range(300)]
    assert 0.92 < np.mean([one.low <= 0.2 <= one.high for one in found]) < 0.995
    assert np.mean([one.value for one in found]) == pytest.approx(0.2, abs=0.015)
    blind = estimate(np.array([1.0, 0, 0]))
    assert blind.support < 0.4 and blind.value < 0.15 < 0.6 < blind.high
    assert self_normalised(np.zeros(3), np.ones(3), np.arange(3)) is None
