"""Answer a history or a counter from a bundle's timeline and the events posted since.

`data/derive/timeline.py` answers whole logs with Polars, whose calls would each cost more than a
request does. Here the posted events lie in a few sorted runs, which are merged as they grow. Sums
add up over the runs, so an event is taken back by adding it with a count of -1.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from xcrossnet_rec.arrays import spans
from xcrossnet_rec.data.derive.clock import DAY, NEVER, Moments, as_moments
from xcrossnet_rec.data.derive.derivations import Derivation
from xcrossnet_rec.data.derive.side_table import KEY, NO_KEY, Hashes, SideTable
from xcrossnet_rec.data.derive.state import ALL_KEYS, COUNT, TIE_BREAK, TIME, VALUE

SINGLE_EVENTS = 100_000
"""So many of the newest stay apart, a day's at most, for requests with an earlier time."""
WINDOW_EVENTS, WINDOW_STEPS = 250_000, 256
"""A window that holds more events than that moves in so many steps."""
_SMALLEST_RUN, _GROWTH = 1024, 6
_SPARE_ITEMS = 8  # beyond a history's length, which move up when others are taken back
_DUST = 1e-9  # what rounding leaves of a count that was taken back

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Run:
    """Holds events in the order of their keys, times and ties."""

    keys: NDArray[Any]
    times: Moments
    counts: Floats
    values: Any  # a counter's amounts, or the texts of a history's items
    ties: Hashes | None = None  # of a history

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, at: Any) -> "Run":
        parts: Any = self.keys, self.times, self.counts, self.values, self.ties
        return Run(*(x if x is None else x.take(at) for x in parts))

    @classmethod
    def joined(cls, runs: Sequence["Run"]) -> Self:
        def join(name: str) -> Any:
            parts = [getattr(one, name) for one in runs]
            concatenate = pa.concat_arrays if isinstance(parts[0], pa.Array) else np.concatenate
            return None if parts[0] is None else concatenate(parts)

        return cls(*map(join, cls.__dataclass_fields__))

    def condensed(self) -> "Run":
        """Sort them, add up those of one key, time and tie, and drop those that cancel."""
        ties = [] if self.ties is None else [self.ties]
        order = self._order()
        starts = np.flatnonzero(_begins(*(x[order] for x in (self.keys, self.times, *ties))))
        counts, first = np.add.reduceat(self.counts[order], starts), self[order[starts]]
        values = first.values if ties else np.add.reduceat(self.values[order], starts)
        whole = Run(first.keys, first.times, counts, values, first.ties)
        kept = counts != 0 if ties else (counts != 0) | (values != 0)
        return whole if kept.all() else whole[np.flatnonzero(kept)]

    def _order(self) -> NDArray[np.intp]:
        """Events mostly come in order, so only a few keys' need more than a merge by key.

        Of a history's copies of an event, one that has its item's text comes first.
        """
        order = np.argsort(self.keys, kind="stable")
        begins, times = _begins(self.keys[order]), self.times[order]
        steps = np.diff(times, prepend=0)
        is_amiss = ~begins & (steps < (0 if self.ties is None else 1))
        if is_amiss.any():
            owners = begins.cumsum()
            at = np.flatnonzero(np.bincount(owners, is_amiss)[owners])
            rows = order[at]
            ties = [] if self.ties is None else [-self.counts[rows], self.ties[rows]]
            order[at] = rows[np.lexsort([*ties, times[at], owners[at]])]
        return order

    def before(self, keys: Hashes, moments: Moments) -> tuple[Any, Any]:
        """Return where each key's rows begin, and where those from before its moment end."""
        starts, ends = self.keys.searchsorted(keys), self.keys.searchsorted(keys, "right")
        at = np.flatnonzero((starts < ends) & (self.times[ends - 1] >= moments))
        if len(at):  # bisect within the rows of those keys that have later ones
            low, size, moments = starts[at], ends[at] - starts[at], moments[at]
            for _ in range(int(size.max() - 1).bit_length()):
                half = size >> 1
                low += half * (self.times[low + half - 1] < moments)
                size -= half
            ends[at] = low
        return starts, ends


class LiveTimeline:
    """One derived column. One thread at a time adds to it, while any may ask."""

    def __init__(self, derivation: Derivation, stored: SideTable) -> None:
        self.derivation, self._stored = derivation, stored
        self.end = int(as_moments(np.array([stored.header.cutoff]))[0])
        """The bundle holds the events before this moment."""
        self.runs: tuple[Run, ...] = ()
        """The oldest and longest first."""
        self._floor = self.end - derivation.delay

    def add(self, events: Run) -> None:
        if not len(events := events[np.flatnonzero(events.keys != NO_KEY)]):
            return
        runs, parts = list(self.runs), [self._complete(events)]
        while runs and len(runs[-1]) < max(_SMALLEST_RUN, _GROWTH * sum(map(len, parts))):
            parts.append(runs.pop())
        merged = Run.joined(parts[::-1]).condensed()
        if not runs and len(merged) > _SMALLEST_RUN:
            # A median is the present, whatever a few clocks say.
            merged = self._folded(merged, int(np.median(events.times)))
        self.runs = (*runs, *map(self._indexed, filter(len, [merged])))

    def cells(self, keys: Hashes, times: Moments, end: int) -> pa.Array:
        """Return the raw cells of requests at these `times`, when the events reach to `end`."""
        return self._cells(keys, self.derivation.live_moments(times, end).clip(self._floor))

    def _horizon(self, run: Run, now: int) -> int:
        """Return the moment before which no request will ask any more."""
        older = max(len(run) - SINGLE_EVENTS, 0)
        start = max(now - DAY, int(np.partition(run.times, older)[older]) if older else NEVER)
        return min(start, now) - self.derivation.delay

    def _complete(self, events: Run) -> Run:
        return events

    def _indexed(self, run: Run) -> Run:
        return run

    def _folded(self, run: Run, now: int) -> Run:
        """Replace old events with the few that stand for them, so that memory follows the keys."""
        raise NotImplementedError

    def _cells(self, keys: Hashes, moments: Moments) -> pa.Array:
        raise NotImplementedError


class LiveHistory(LiveTimeline):
    def _cells(self, keys: Hashes, moments: Moments) -> pa.Array:
        most, everyone = self.derivation.items, np.arange(len(keys))
        found = [
            Run(everyone[:0], moments[:0], np.zeros(0), pa.array([], "large_string"), keys[:0])
        ]
        for at, run in (*self._stored_runs(keys), *((everyone, run) for run in self.runs)):
            starts, ends = run.before(keys[at], moments[at])
            if (lengths := np.minimum(ends - starts, most + _SPARE_ITEMS)).any():
                own = run[spans(ends - lengths, lengths)]
                found.append(Run(at.repeat(lengths), own.times, own.counts, own.values, own.ties))
        events = Run.joined(found).condensed()
        rows = np.arange(len(events)).repeat(events.counts.clip(0).astype(np.intp))
        ends = events.keys[rows].searchsorted(everyone, "right")
        lengths = np.minimum(np.diff(ends, prepend=0), most)
        items = events.values.take(rows[spans(ends - lengths, lengths)])
        return pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), items)

    def _stored_runs(self, keys: Hashes) -> Iterator[tuple[Any, Run]]:
        for at, batch in self._stored.batches_of(keys):
            known, times, ties = (batch[name].to_numpy() for name in (KEY, TIME, TIE_BREAK))
            yield at, Run(known, times, _Ones(), batch[VALUE], ties)  # type: ignore[arg-type]

    def _folded(self, run: Run, now: int) -> Run:
        is_old = run.times < self._horizon(run, now)
        old, reach = np.flatnonzero(is_old), self.derivation.items + _SPARE_ITEMS
        is_old[old[-reach:]] = False
        is_old[old[:-reach]] = run.keys[old[:-reach]] == run.keys[old[reach:]]
        return run[np.flatnonzero(~is_old)]


class _Ones:
    """The counts of a bundle's events, which take no room."""

    def take(self, at: Any) -> Floats:
        return np.ones(len(at))


@dataclass(frozen=True)
class _SummedRun(Run):
    running: tuple[Floats, Floats] | None = None
    """Each key's count and total so far, at each of its events."""


class LiveCounter(LiveTimeline):
    def _complete(self, events: Run) -> Run:
        """A mean counts each event under `ALL_KEYS` too."""
        if not self.derivation.has_prior:
            return events
        overall = Run(
            np.full_like(events.keys, ALL_KEYS), events.times, events.counts, events.values
        )
        return Run.joined([overall, events])

    def _indexed(self, run: Run) -> Run:
        return _SummedRun(run.keys, run.times, run.counts, run.values, None, self._running(run))

    def _cells(self, keys: Hashes, moments: Moments) -> pa.Array:
        one, size = self.derivation, len(keys)
        if one.has_prior:
            overall = moments[:1] if (moments == moments[0]).all() else moments
            keys, moments = (
                np.append(keys, np.full(len(overall), ALL_KEYS, "u8")),
                np.append(moments, overall),
            )
        if one.window:
            both = self._sums(np.tile(keys, 2), np.append(moments, moments - one.window))
            sums = both[:, : len(keys)] - both[:, len(keys) :]
        else:
            sums = self._sums(keys, moments)
        sums *= sums[0] > (0 if one.half_life else _DUST)
        own = sums[:, :size]
        if one.has_prior:
            return one.means(*own, *sums[:, size:])
        return pa.array(own[0].astype(np.float32))

    def _sums(self, keys: Hashes, moments: Moments) -> Floats:
        """Return `[2, B]`: the count and the total before each moment."""
        sums, half_life = np.zeros((2, len(keys))), self.derivation.half_life
        runs: list[tuple[Any, Any]] = [(slice(None), run) for run in self.runs]
        for at, batch in self._stored.batches_of(keys):
            known, times, counts, totals = (batch[x].to_numpy() for x in (KEY, TIME, COUNT, VALUE))
            runs.append((at, _SummedRun(known, times, counts, totals, None, (counts, totals))))
        for at, run in runs:
            starts, ends = run.before(keys[at], moments[at])
            last, weights = ends - 1, starts < ends
            if half_life:
                ages = (moments[at] - run.times[last]).clip(0)
                weights = weights * np.exp2(-ages / half_life)
            for row, running in zip(sums, run.running, strict=True):
                row[at] += weights * running[last]
        return sums

    def _running(self, run: Run) -> tuple[Floats, Floats]:
        sums, places = np.stack([run.counts, run.values]), np.arange(len(run))
        firsts = np.maximum.accumulate(places * _begins(run.keys))
        if half_life := self.derivation.half_life:
            # Each pass doubles the number of its key's events that a row has taken in.
            step = 1
            while len(places := places[places - firsts[places] >= step]):
                weights = np.exp2((run.times[places - step] - run.times[places]) / half_life)
                sums[:, places] += weights * sums[:, places - step]
                step *= 2
        else:
            total = sums.cumsum(axis=1)
            sums = total - (total - sums)[:, firsts]
        return sums[0], sums[1]

    def _folded(self, run: Run, now: int) -> Run:
        one, horizon = self.derivation, self._horizon(run, now)
        times, weights = run.times, np.ones(len(run))
        if not one.window:
            times = times.clip(horizon - 1)
            weights = np.exp2((run.times - times) / one.half_life) if one.half_life else weights
        else:
            weights *= times >= horizon - one.window
            if weights.sum() > WINDOW_EVENTS:
                step = max(one.window // WINDOW_STEPS, 1)
                times = np.where(times < horizon, times // step * step, times)
        return Run(run.keys, times, run.counts * weights, run.values * weights).condensed()


def live_timeline(derivation: Derivation, stored: SideTable) -> LiveTimeline:
    return (LiveHistory if derivation.item else LiveCounter)(derivation, stored)


def _begins(*columns: NDArray[Any]) -> NDArray[np.bool_]:
    """Mark the first of each stretch of rows that agree in these columns."""
    marks = np.zeros(len(columns[0]), bool)
    marks[:1] = True
    for column in columns:
        marks[1:] |= column[1:] != column[:-1]
    return marks
