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
from xcrossnet_rec.columns.cells import as_array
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

    def weights(self, ages: Floats) -> Any:
        return np.exp2(-ages.clip(min=0) / self.half_life) if self.half_life else 1.0


class Sums(Timeline):
    """Values are each key's count of events, and the total of their values."""

    def __init__(self, events: pa.Table, fading: Fading) -> None:
        super().__init__(events)
        self._fading = fading

    @cached_property
    def _running(self) -> Floats:
        """`[2, events + 1]`: each key's count and total just after each event, and then zeros."""
        carried = self._fading.weights(np.diff(self.times, prepend=0)) * ~self.is_first
        sums = [_scan(carried, self.events[name].to_numpy()) for name in (COUNT, VALUE)]
        return np.pad(np.stack(sums), ((0, 0), (0, 1)))

    def _at(self, keys: Hashes, moments: Floats) -> Floats:
        first, end = self.before(keys, moments)
        last = np.where(end > first, end - 1, -1)
        sums = self._running.take(last, axis=1)
        return sums * self._fading.weights(moments - self.times[last]) if len(self.times) else sums

    def values(self, keys: Hashes, moments: Floats) -> pa.Array:
        sums = self._at(keys, moments)
        if self._fading.window:
            sums -= self._at(keys, moments - self._fading.window)
        return pa.StructArray.from_arrays(list(sums), [COUNT, VALUE])

    def compacted(self, horizon: float) -> pa.Table:
        if self._fading.window:
            return self.events.filter(self.times >= horizon - self._fading.window)
        followers, events = self.followers(horizon), self.events
        for name, running in zip((COUNT, VALUE), self._running, strict=True):
            merged = np.where(followers == 0, running[:-1], events[name].to_numpy())
            events = events.set_column(events.schema.get_field_index(name), name, pa.array(merged))
        return events.filter(followers <= 0)


def _scan(factors: Floats, terms: Floats) -> Floats:
    """`y[i] = factors[i] * y[i - 1] + terms[i]`, in linear time, by solving it for pairs first.

    A running sum over all keys would lose a small key's digits to the large ones before it, and
    weights that grow with time in place of the factors would overflow.
    """
    result = terms.copy()
    if len(terms) > 1:
        odd = factors[1::2]
        result[1::2] = _scan(odd * factors[:-1:2], odd * terms[:-1:2] + terms[1::2])
        result[2::2] += factors[2::2] * result[1:-1:2]
    return result
