"""The exact and the Faiss index, on vectors alone."""

import numpy as np
import pytest

from xcrossnet_rec.bundle.recommending import index
from xcrossnet_rec.bundle.recommending.index import ExactIndex, FaissIndex, largest

DRAW = np.random.default_rng(0)
CLUSTERS = DRAW.integers(40, size=30_000)
CENTRES = DRAW.standard_normal((40, 9))
VECTORS = (CENTRES[CLUSTERS] + 0.5 * DRAW.standard_normal((30_000, 9)) + 3).astype(np.float32)
QUERIES = (CENTRES + 0.5 * DRAW.standard_normal((2, 40, 9))).astype(np.float32)
EVERY = np.ones(len(VECTORS), bool)


@pytest.fixture(scope="module")
def stored():
    built = FaissIndex.build(ExactIndex(VECTORS), QUERIES[0], EVERY)
    return FaissIndex.load(ExactIndex(VECTORS), built.serialized().tobytes(), built.tuning)


def test_the_largest_scores_come_in_order_and_the_first_of_equals_wins():
    for _ in range(200):
        scores, count = DRAW.integers(5, size=DRAW.integers(30)).astype(float), DRAW.integers(35)
        assert (
            largest(scores, count).tolist() == np.argsort(-scores, kind="stable")[:count].tolist()
        )


@pytest.mark.parametrize(
    "allowed",
    [EVERY, *(np.arange(30_000) % x > y for x, y in [(150, 0), (2, 0), (10, 8)]), CLUSTERS >= 36],
    ids=["all", "nearly all", "half of each cluster", "a tenth of each", "other clusters"],
)
def test_faiss_finds_the_exact_best_under_any_filter(stored, allowed, monkeypatch):
    monkeypatch.setattr(index, "EXACT_UP_TO", 0)
    monkeypatch.setattr(index, "_GATHER_COST", 100)  # or the narrow ones are searched exactly
    assert stored.tuning.recall >= 0.95
    assert stored.tuning.probes < 173  # of its lists
    recalls = []
    for query in QUERIES[1, :20]:
        found = stored.search(query, 100, allowed)
        assert len(set(found)) == 100
        assert allowed[found].all()
        best = np.argsort(np.where(allowed, -(VECTORS @ query), np.inf))[:100]
        recalls.append(np.isin(best, found).mean())
    assert np.mean(recalls) >= 0.95


def test_rare_bestsellers_are_found_though_no_code_fits_them(monkeypatch):
    monkeypatch.setattr(index, "EXACT_UP_TO", 0)
    vectors, queries = VECTORS.copy(), QUERIES.copy()
    vectors[:, 0], queries[:, :, 0] = 0, 1
    vectors[::3000, 0] = 100
    built = FaissIndex.build(ExactIndex(vectors), queries[0], EVERY)
    for query in queries[1]:
        assert sorted(built.search(query, 10, EVERY)) == list(range(0, 30_000, 3000))


def test_a_narrow_filter_is_searched_exactly(stored):
    allowed = np.arange(30_000) % 1000 == 0
    expected = 1000 * np.argsort(-(VECTORS[::1000] @ QUERIES[1, 0]))
    assert stored.search(QUERIES[1, 0], 100, allowed).tolist() == expected.tolist()


def test_no_index_is_kept_that_misses_the_best_items(monkeypatch):
    """With a shortlist no longer than the answer, 4-bit codes of random vectors miss many."""
    monkeypatch.setattr(index, "_SHORTLISTS", (1,))
    vectors = DRAW.standard_normal((14_000, 16)).astype(np.float32)
    assert FaissIndex.build(ExactIndex(vectors), vectors[:20], np.ones(14_000, bool)) is None
