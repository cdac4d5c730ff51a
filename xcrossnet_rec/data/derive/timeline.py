"""What was known of a key at a moment: the arithmetic of histories and counters.

An event is a row of the log that counts. Every function here looks only at events from before the
moment that it is asked about, so no later row can change its answer.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from xcrossnet_rec.arrays import spans
from xcrossnet_rec.cells import as_array
from xcrossnet_rec.data.derive.side_table import KEY, Hashes

Floats = NDArray[np.float64]

TIME, IDENTITY, VALUE, COUNT = "__time__", "__identity__", "__value__", "__count__"
_SECONDS = 2**34  # either way from 1970, which is more than 500 years


class Timeline:
    """Events that ascend by key, and within a key by time."""

    def __init__(self, events: pa.Table) -> None:
        self.events, self.times = events, events[TIME].to_numpy()
        keys = events[KEY].to_numpy()
        self.is_first = np.append(True, keys[1:] != keys[:-1])[: len(keys)]
        self.starts = np.flatnonzero(self.is_first)
        self.keys = keys[self.starts]
        self._ranks = np.cumsum(self.is_first) - 1
        self._stamps = _stamps(self._ranks, self.times)

    def before(self, keys: Hashes, moments: Floats) -> tuple[Any, Any]:
        """Where each key's events begin, and where those before its moment end."""
        if not len(self.keys):
            return np.zeros(len(keys), np.int64), np.zeros(len(keys), np.int64)
        ranks = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        first = self.starts[ranks]
        end = np.searchsorted(self._stamps, _stamps(ranks, moments))
        return first, np.where(self.keys[ranks] == keys, end, first)

    def followers(self, moment: float) -> NDArray[np.int64]:
        """For each event, how many more its key has before `moment`. Negative for later events."""
        _, ends = self.before(self.keys, np.full(len(self.keys), moment))
        return ends[self._ranks] - np.arange(len(self.times)) - 1

    def values(self, keys: Hashes, moments: Floats) -> pa.Array:
        raise NotImplementedError

    def compacted(self, horizon: float) -> pa.Table:
        """Fewer events, which give the same values at every moment from `horizon` on."""
        raise NotImplementedError


def _stamps(ranks: NDArray[np.int64], times: Floats) -> NDArray[np.int64]:
    return ranks * (2 * _SECONDS) + times.clip(1 - _SECONDS, _SECONDS - 1).astype(np.int64)


class Items(Timeline):
    """Values are each key's newest items, oldest first."""

    def __init__(self, events: pa.Table, length: int) -> None:
        super().__init__(events)
        self._length, self._items = length, as_array(events[VALUE])

    def values(self, keys: Hashes, moments: Floats) -> pa.Array:
        first, end = self.before(keys, moments)
        lengths = np.minimum(end - first, self._length)
        items = self._items.take(spans(end - lengths, lengths))
        return pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths)), items)

    def compacted(self, horizon: float) -> pa.Table:
        return self.events.filter(self.followers(horizon) < self._length)


@dataclass(frozen=True)
class Fading:
    """How events cease to count, in seconds. 0: not in that way."""

    window: int
    half_life: int

    def weights(self, ages: Floats) -> Floats:
        return np.exp2(np.maximum(ages, 0) / -self.half_life)


class Sums(Timeline):
    """Values are each key's count of events, and the total of their values."""

    def __init__(self, events: pa.Table, fading: Fading) -> None:
        super().__init__(events)
        self._fading = fading

    @cached_property
    def running(self) -> Floats:
        """`[2, events + 1]`: each key's count and total just after each event, and then zeros."""
        carried: Any = ~self.is_first
        if self._fading.half_life:
            carried = carried * self._fading.weights(np.diff(self.times, prepend=0))
        running = np.zeros((2, len(carried) + 1))
        for sums, name in zip(running[:, :-1], (COUNT, VALUE), strict=True):
            sums[:] = self.events[name].to_numpy()
            _scan(carried, sums)
        return running

    def _at(self, keys: Hashes, moments: Floats) -> Floats:
        first, end = self.before(keys, moments)
        last = np.where(end > first, end - 1, -1)
        sums = self.running.take(last, axis=1)
        fades = self._fading.half_life and len(self.times)
        return sums * self._fading.weights(moments - self.times[last]) if fades else sums

    def values(self, keys: Hashes, moments: Floats) -> pa.Array:
        sums = self._at(keys, moments)
        if self._fading.window:
            sums -= self._at(keys, moments - self._fading.window)
        return pa.StructArray.from_arrays(list(sums), [COUNT, VALUE])

    def compacted(self, horizon: float) -> pa.Table:
        if self._fading.window:
            return self.events.filter(self.times >= horizon - self._fading.window)
        followers, events = self.followers(horizon), self.events
        for name, running in zip((COUNT, VALUE), self.running, strict=True):
            merged = np.where(followers == 0, running[:-1], events[name].to_numpy())
            events = events.set_column(events.schema.get_field_index(name), name, pa.array(merged))
        return events.filter(followers <= 0)


class Overall(Sums):
    """The `Sums` of all keys as one, from the `times` and `running` of such a timeline."""

    def __init__(self, times: Floats, running: Floats, fading: Fading) -> None:
        self.times, self.running, self._fading = times, running, fading

    def before(self, keys: Hashes, moments: Floats) -> tuple[Any, Any]:
        return 0, np.searchsorted(self.times, moments)


def _scan(factors: Floats, terms: Floats) -> None:
    """`terms[i] += factors[i] * terms[i - 1]` in order, by solving it for pairs first.

    A running sum over all keys would lose a small key's digits to the large ones before it, and
    weights that grow with time in place of the factors would overflow.
    """
    if len(terms) > 1:
        pairs = factors[1::2] * terms[:-1:2] + terms[1::2]
        _scan(factors[1::2] * factors[:-1:2], pairs)
        terms[1::2] = pairs
        terms[2::2] += factors[2::2] * terms[1:-1:2]
