"""In the graph: the transforms of numbers and times, each applied to all its columns at once."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from xcrossnet_rec.columns.transforms import Bucketed, Calendar, Ranked, Scaled
from xcrossnet_rec.export.graph import Graph

_LARGEST = np.finfo(np.float32).max
_DAY = 86_400
_DAYS_IN_400_YEARS = 146_097
# Each part of a time repeats after so many steps of so many seconds.
_CYCLES = {
    "hour": (24, 3600),
    "weekday": (7, _DAY),
    "weekend": (7, _DAY),
    "day": (_DAYS_IN_400_YEARS, _DAY),
    "month": (_DAYS_IN_400_YEARS, _DAY),
}


@dataclass(frozen=True)
class Numbers:
    """`[B, len(names)]` values, and which of them are missing."""

    graph: Graph
    names: Sequence[str]
    values: str
    missing: str

    @classmethod
    def read(cls, graph: Graph, names: Sequence[str], raw: str, markers: Sequence[str]) -> Self:
        missing = graph.IsNaN(raw)
        values = graph.Clip(raw, -_LARGEST, _LARGEST)
        for marker in markers:
            with suppress(ValueError):
                if abs(float(marker)) <= float(_LARGEST):
                    missing = graph.Or(missing, graph.Equal(values, np.float32(marker)))
        return cls(graph, names, values, missing)

    def scaled(self, transforms: Sequence[Scaled]) -> str:
        """float32. The transforms agree on `log` and `clip`."""
        graph, first = self.graph, transforms[0]
        values, missing = self._columns(transforms)
        values = graph.cast(values, np.float64)
        if first.log:
            values = graph.Mul(graph.Sign(values), graph.Log(graph.Add(graph.Abs(values), 1.0)))
        values = graph.Sub(values, [one.mean for one in transforms])
        values = graph.Div(values, [one.std for one in transforms])
        values = graph.cast(graph.Clip(values, -first.clip, first.clip), np.float32)
        return graph.Where(missing, np.array([one.missing for one in transforms], "f4"), values)

    def ranked(self, transforms: Sequence[Ranked]) -> str:
        return self._by_interval(transforms, [one.values for one in transforms], np.float32)

    def bucketed(self, transforms: Sequence[Bucketed]) -> str:
        return self._by_interval(transforms, [one.rows for one in transforms], np.int64)

    def _by_interval(
        self, transforms: Sequence[Ranked | Bucketed], results: Sequence[Any], dtype: DTypeLike
    ) -> str:
        """Each interval's result, by a binary search that all the columns make in step."""
        graph = self.graph
        values, missing = self._columns(transforms)
        steps = max(1, *(len(one.edges).bit_length() for one in transforms))
        # Place p of a column holds the edge that opens interval p. Nothing is at least NaN.
        edges = np.full((len(transforms), 1 << steps), np.nan, np.float32)
        outcomes = np.zeros(edges.shape, dtype)
        for at, (one, result) in enumerate(zip(transforms, results, strict=True)):
            edges[at, 1 : len(result)], outcomes[at, : len(result)] = one.edges, result
        all_edges, place = graph.constant(edges.ravel()), np.arange(len(transforms)) << steps
        for step in reversed(range(steps)):
            edge = graph.Gather(all_edges, graph.Add(place, 1 << step))
            passed = graph.cast(graph.GreaterOrEqual(values, edge), np.int64)
            place = graph.Add(place, graph.Mul(passed, 1 << step))
        absent = np.array([one.missing for one in transforms], dtype)
        return graph.Where(missing, absent, graph.Gather(outcomes.ravel(), place))

    def _columns(self, transforms: Sequence[Scaled | Ranked | Bucketed]) -> tuple[str, str]:
        wanted = [one.input for one in transforms]
        values, missing = (
            self.graph.columns(part, wanted, self.names) for part in (self.values, self.missing)
        )
        return values, missing


def calendar_rows(graph: Graph, seconds: str, transforms: Sequence[Calendar]) -> str:
    """`[B, n]` seconds to int64 rows, read from one tabulated cycle of each part."""
    cycles: dict[str, NDArray[np.int8]] = {}
    starts = {}
    for one in transforms:
        if one.part not in cycles:
            period, step = _CYCLES[one.part]
            starts[one.part] = sum(map(len, cycles.values()))
            cycles[one.part] = one.apply(
                np.arange(0, period * step, step, dtype=np.float64)
            ).astype(np.int8)
    periods, steps = np.array([_CYCLES[one.part] for one in transforms]).T
    known = graph.Less(graph.Abs(seconds), 2.0**53)  # neither NaN nor infinite
    passed = graph.Floor(graph.Div(graph.Where(known, seconds, 0.0), steps.astype(np.float64)))
    places = graph.Mod(graph.cast(passed, np.int64), periods)
    places = graph.Add(places, [starts[one.part] for one in transforms])
    rows = graph.Gather(np.concatenate(list(cycles.values())), places)
    return graph.Mul(graph.cast(rows, np.int64), graph.cast(known, np.int64))
