"""The score of an item for a user: one inner product, plus a sparse boost that is never negative.

So an index over `item_matrix` finds the best items among those with no boost, and the few with one
are scored beside them. An item is known by its position in the catalogue, and the lower wins a tie.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeFloat

from xcrossnet_rec.arrays import Ragged
from xcrossnet_rec.retrieval.counts import TERMS, Counts
from xcrossnet_rec.retrieval.pairs import Pairs
from xcrossnet_rec.settings import Settings
from xcrossnet_rec.storage import read_json, write_json

Vectors = NDArray[np.float32]

RULE_FILE, COUNTS_FILE = "score-rule.json", "counts.arrow"


class Weights(Settings):
    """What each term of the score is multiplied by. A count enters as the log of one more."""

    network: NonNegativeFloat = 0.0
    """The product of the user's vector and the item's."""
    recent: float = 0.0
    """The item's events, faded by their age."""
    total: float = 0.0
    """All of the item's events."""
    follows: NonNegativeFloat = 0.0
    """How often it came next after the user's last item."""
    near: NonNegativeFloat = 0.0
    """How often it came soon after the user's last few, against how common they and it are."""
    repeats: NonNegativeFloat = 0.0
    """How often this user has had it."""


NETWORK_ALONE = Weights(network=1)
BASELINE_WEIGHTS = {
    "popularity": Weights(recent=1),
    "covisitation": Weights(follows=1, recent=0.01),  # popularity settles equal counts
}
PAPERS_BASELINE_WEIGHTS = {
    "popularity": Weights(total=1),
    "covisitation": Weights(follows=1, total=0.01),
}
"""Those under `leave_one_out`, where an event counts the same whenever it happened."""


@dataclass(frozen=True)
class ScoreRule:
    """Scores are `queries(...) @ item_matrix(...).T`, to which `boosts(...)` are added.

    A history lists all of a user's earlier items, oldest first.
    """

    weights: Weights
    counts: Counts
    drops_seen: bool
    """Whether a history's items are left out of its recommendations."""

    def item_matrix(self, vectors: Vectors, start: int = 0) -> Vectors:
        """Widen the `[I, D]` vectors of the items from `start` on to `[I, D + 2]`.

        Items past the end of the counts have had no events.
        """
        matrix = np.zeros((len(vectors), vectors.shape[1] + 2), np.float32)
        popularity = self.counts.popularity[start : start + len(vectors)]
        matrix[:, :-2], matrix[: len(popularity), -2:] = vectors, popularity
        return matrix

    def queries(self, vectors: Vectors, histories: Ragged) -> Vectors:
        """Widen users' `[B, D]` vectors likewise. With no history, recent popularity decides."""
        queries = np.zeros((len(vectors), vectors.shape[1] + 2), np.float32)
        queries[:, :-2] = vectors * np.float32(self.weights.network)
        queries[:, -2:] = self.weights.recent, self.weights.total
        is_new = histories.lengths == 0
        queries[is_new] = 0
        queries[is_new, -2] = 1
        return queries

    def boosts(self, histories: Ragged) -> Pairs:
        """Return what is added to the scores of distinct pairs, by row and then by item."""
        weights = np.array([getattr(self.weights, term) for term in TERMS], np.float32)
        rows, items, terms = self.counts.terms(histories, weights > 0)
        return Pairs(rows, items, sum(map(np.multiply, terms.T, weights)))

    def save(self, folder: Path) -> None:
        self.counts.save(folder / COUNTS_FILE)
        rule = {"weights": self.weights.model_dump(), "drops_seen": self.drops_seen}
        write_json(folder / RULE_FILE, rule)

    @classmethod
    def load(cls, folder: Path) -> Self:
        rule = read_json(folder / RULE_FILE)
        weights = Weights.parse(rule["weights"], f"{folder / RULE_FILE} is damaged, at weights")
        return cls(weights, Counts.load(folder / COUNTS_FILE), rule["drops_seen"])
