"""What a log's events say by being counted: popularity, transitions and co-visits."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from xcrossnet_rec.arrays import MappedArrays, Ragged, spans, starts_of, write_arrays
from xcrossnet_rec.retrieval.pairs import Pairs, from_keys, pair_keys

NEIGHBOURS = 100
"""The most items that each item keeps counts of."""
WINDOW = 5
"""Events up to this many places apart are co-visits, and a query reads this many of its newest."""
TERMS = ("follows", "near", "repeats")


@dataclass(frozen=True)
class Neighbours:
    """Each item's most counted others."""

    ends: NDArray[np.int64]  # [I + 1]
    items: NDArray[np.int32]
    counts: NDArray[np.float32]

    @classmethod
    def of(cls, pairs: Pairs, size: int) -> Self:
        """Add up the pairs' values, for a catalogue of `size` items."""
        keys, places = np.unique(pair_keys(pairs.rows, pairs.items), return_inverse=True)
        sums = np.bincount(places, pairs.values).astype(np.float32)
        rows, items, counts = from_keys(keys, sums).best(NEIGHBOURS)
        return cls(rows.searchsorted(np.arange(size + 1)), items.astype(np.int32), counts)

    def around(self, sources: Pairs) -> Pairs:
        """Replace each pair by its item's neighbours, whose counts its value multiplies."""
        starts, ends = (self.ends.take(sources.items + x, mode="clip") for x in (0, 1))
        at, sizes = spans(starts, ends - starts), ends - starts
        values = self.counts[at] * sources.values.repeat(sizes)
        return Pairs(sources.rows.repeat(sizes), self.items[at], values)


@dataclass(frozen=True)
class Counts:
    popularity: NDArray[np.float32]  # [I, 2]: the logs of each item's recent events, and of all
    follows: Neighbours  # what came next
    near: Neighbours  # what came within `WINDOW` places, before or after

    @classmethod
    def of(cls, histories: Ragged, recency: NDArray[np.float64], size: int) -> Self:
        """Count users' events. `recency` says what each still counts for, from 1 down to 0."""
        items, users = histories.flat(), np.arange(len(histories)).repeat(histories.lengths)
        total, recent = np.bincount(items, None, size), np.bincount(items, recency, size)
        recent += total / (total.max(initial=0) + 1)  # which orders those with nothing recent

        def apart(gap: int) -> Pairs:
            at = np.flatnonzero(users[gap:] == users[:-gap])
            return Pairs(items[at], items[at + gap], np.full(len(at), gap**-0.5, np.float32))

        later = Pairs.joined(map(apart, range(1, WINDOW + 1)))
        both_ways = Pairs.joined([later, Pairs(later.items, later.rows, later.values)])
        popularity = np.log1p(np.stack([recent, total], axis=1)).astype(np.float32)
        return cls(popularity, Neighbours.of(apart(1), size), Neighbours.of(both_ways, size))

    def terms(self, histories: Ragged, wanted: NDArray[np.bool_]) -> Pairs:
        """Compute `[P, TERMS]` for distinct pairs, in order. Only the `wanted` terms are filled."""
        parts = {
            at: source(histories)
            for at, source in enumerate((self._following, self._nearby, seen_items))
            if wanted[at]
        }
        keys = [np.zeros(0, np.int64), *(pair_keys(x.rows, x.items) for x in parts.values())]
        distinct, places = np.unique(np.concatenate(keys), return_inverse=True)
        values, start = np.zeros((len(distinct), len(TERMS)), np.float32), 0
        for at, part in parts.items():
            own = places[start : (start := start + len(part.rows))]
            values[:, at] = np.log1p(np.bincount(own, part.values, len(distinct)))
        return from_keys(distinct, values)

    def _following(self, histories: Ragged) -> Pairs:
        return self.follows.around(_newest(histories, 1))

    def _nearby(self, histories: Ragged) -> Pairs:
        return self.near.around(_newest(histories, WINDOW))

    def save(self, path: Path) -> None:
        parts = {"follows": vars(self.follows), "near": vars(self.near)}
        arrays = {f"{name}/{key}": x for name, own in parts.items() for key, x in own.items()}
        write_arrays(path, {"popularity": self.popularity.ravel(), **arrays})

    @classmethod
    def load(cls, path: Path, content: pa.Buffer | None = None) -> Self:
        """Map the file into memory, unless its `content` is given."""
        arrays = MappedArrays(path, content)
        follows, near = (
            Neighbours(*(arrays[f"{name}/{key}"] for key in ("ends", "items", "counts")))
            for name in ("follows", "near")
        )
        return cls(arrays["popularity"].reshape(-1, 2), follows, near)


def seen_items(histories: Ragged) -> Pairs:
    """List every event of the histories, with a value of 1."""
    rows = np.arange(len(histories)).repeat(histories.lengths)
    return Pairs(rows, histories.flat(), np.ones(len(rows), np.float32))


def newest(histories: Ragged, count: int) -> Ragged:
    """Keep each history's last `count` events."""
    lengths = np.minimum(histories.lengths, count)
    return Ragged(histories.items, histories.starts + histories.lengths - lengths, lengths)


def _newest(histories: Ragged, count: int) -> Pairs:
    """List those events, each worth half of the next."""
    rows, items, _ = seen_items(kept := newest(histories, count))
    places_back = (starts_of(kept.lengths) + kept.lengths - 1)[rows] - np.arange(len(rows))
    return Pairs(rows, items, np.exp2(-places_back).astype(np.float32))
