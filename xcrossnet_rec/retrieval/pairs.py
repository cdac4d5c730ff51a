"""Sparse values of (query, item) pairs, and the choice of each query's best."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.arrays import starts_of

_ITEMS_A_GROUP = 32


class Pairs(NamedTuple):
    rows: NDArray[np.integer]  # [P], the queries
    items: NDArray[np.integer]  # [P], positions in the catalogue
    values: NDArray[np.float32]  # [P], or [P, terms]

    @classmethod
    def joined(cls, parts: Iterable["Pairs"]) -> "Pairs":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, at: Any) -> "Pairs":
        return Pairs(self.rows[at], self.items[at], self.values[at])

    def summed(self) -> "Pairs":
        """Add up the values of equal pairs. The result ascends by row and then by item."""
        keys, places = np.unique(pair_keys(self.rows, self.items), return_inverse=True)
        return from_keys(keys, np.bincount(places, self.values, len(keys)).astype(np.float32))

    def values_at(self, rows: NDArray[np.integer], items: NDArray[np.integer]) -> Any:
        """Look pairs up among these, which must ascend. One that is not here has 0."""
        keys, asked = np.append(pair_keys(self.rows, self.items), 2**62), pair_keys(rows, items)
        at = keys.searchsorted(asked)
        return np.append(self.values, np.float32(0))[at] * (keys[at] == asked)

    def best(self, count: int) -> "Pairs":
        """Keep each row's highest values, in order. Ties go to the lower item."""
        ordered = self.take(np.lexsort((self.items, -self.values, self.rows)))
        return ordered.take(ordered.places() < count)

    def places(self) -> NDArray[np.int64]:
        """Number each pair within its row, from 0. The rows must ascend."""
        rows = self.rows - self.rows[:1]
        return np.arange(len(rows)) - starts_of(np.bincount(rows))[rows]


def pair_keys(rows: NDArray[np.integer], items: NDArray[np.integer]) -> NDArray[np.int64]:
    """Make one number of each pair, which sorts by row and then by item."""
    return rows.astype(np.int64) << 32 | items


def from_keys(keys: NDArray[np.int64], values: NDArray[np.float32]) -> Pairs:
    return Pairs(keys >> 32, keys & 0xFFFFFFFF, values)


def contenders(scores: NDArray[np.float32], count: int, floors: NDArray[np.float32]) -> Pairs:
    """Find a few of `[B, I]` scores, among which are each row's `count` best above its floor.

    A row's `count` highest group maxima bound its best from below, and cost far less than a sort.
    """
    rows, width = scores.shape
    size = max(1, min(_ITEMS_A_GROUP, width // (4 * count)))
    floor = np.nextafter(floors, np.float32("inf"))[:, None]
    if (groups := width // size) > count:
        maxima = scores[:, : size * groups].reshape(rows, size, groups).max(axis=1)
        floor = np.maximum(floor, np.partition(maxima, -count, axis=1)[:, -count, None])
    found = np.flatnonzero(scores >= floor)
    return Pairs(found // width, found % width, scores.reshape(-1)[found])
