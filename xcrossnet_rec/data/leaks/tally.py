"""What all the rows of a key, such as one video, add up to."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_MOST_KEYS = 16_384


@dataclass(frozen=True)
class Part:
    """Some rows, in their order."""

    keys: NDArray[Any]  # [V] ascending
    codes: NDArray[np.integer]  # [B] positions in `keys`
    times: Floats | None  # [B]
    targets: NDArray[np.float32]  # [B, T]
    columns: Sequence[NDArray[Any]]  # C of [B]


@dataclass(frozen=True)
class Tally:
    """A sample of K keys, each with every one of its rows."""

    keys: NDArray[Any]  # [K]
    rows: Floats  # [K]
    moments: Floats  # [K, 3, T]: the known labels' number, sum, and sum of squares
    first: Floats  # [K, 1 + T + C]: the earliest row's time, labels and columns
    last: Floats

    @classmethod
    def of(cls, parts: Iterable[Part]) -> Self:
        """It keeps the lowest keys, which are hashes, so every part agrees on the sample."""
        tally, highest = None, None
        for part in parts:
            keys = part.keys[:_MOST_KEYS] if tally is None else np.union1d(tally.keys, part.keys)
            if len(keys) >= _MOST_KEYS:
                kept = keys[_MOST_KEYS - 1]
                highest = kept if highest is None else min(highest, kept)
            new = cls._of_part(part, highest)
            tally = tally._merged(new, highest) if tally else new
        assert tally is not None
        return tally

    @classmethod
    def _of_part(cls, part: Part, highest: Any) -> Self:
        size = len(part.keys) if highest is None else np.searchsorted(part.keys, highest, "right")
        rows = np.flatnonzero(part.codes < size)
        if part.times is not None:
            rows = rows[np.argsort(part.times[rows], kind="stable")]
        codes, targets = part.codes[rows].astype(np.intp), part.targets[rows].astype(np.float64)
        counts, known = np.bincount(codes, minlength=size), ~np.isnan(targets)
        targets[~known] = 0
        sums = [[np.bincount(codes, x, size) for x in y.T] for y in (known, targets, targets**2)]
        used = counts > 0

        def whole(at: NDArray[np.intp]) -> Floats:
            times = np.zeros(len(at)) if part.times is None else part.times[at]
            return np.column_stack([times, part.targets[at], *(x[at] for x in part.columns)])

        ends = (whole(rows[at[used]]) for at in _ends(codes, int(size)))
        moments = np.transpose(sums, (2, 0, 1))[used]
        return cls(part.keys[:size][used], counts[used].astype(np.float64), moments, *ends)

    def _merged(self, later: Self, highest: Any) -> Self:
        keys = np.union1d(self.keys, later.keys)
        rows, moments = np.zeros(len(keys)), np.zeros((len(keys), *self.moments.shape[1:]))
        first, last = (np.full((len(keys), self.first.shape[1]), x) for x in (np.inf, -np.inf))
        for one in (self, later):
            at = np.searchsorted(keys, one.keys)
            rows[at] += one.rows
            moments[at] += one.moments
            is_first, is_last = one.first[:, 0] < first[at, 0], one.last[:, 0] >= last[at, 0]
            first[at[is_first]], last[at[is_last]] = one.first[is_first], one.last[is_last]
        size = len(keys) if highest is None else np.searchsorted(keys, highest, "right")
        return type(self)(*(one[:size] for one in (keys, rows, moments, first, last)))


def _ends(codes: NDArray[np.intp], size: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Where each code is first found, and last."""
    first, last, places = np.full(size, len(codes)), np.zeros(size, np.intp), np.arange(len(codes))
    np.minimum.at(first, codes, places)
    np.maximum.at(last, codes, places)
    return first, last
