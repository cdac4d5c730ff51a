"""In the graph: the transforms of numbers, each applied to all its columns at once."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np

from xcrossnet_rec.columns.number.transforms import Bucketed, ByInterval, Ranked, Scaled

if TYPE_CHECKING:
    from xcrossnet_rec.export.encoding import GraphEncoder
    from xcrossnet_rec.export.graph import Graph

_LARGEST = np.finfo(np.float32).max


def add_numbers(columns: Sequence[Any], raw: str, encoder: "GraphEncoder") -> None:
    graph, names = encoder.graph, [column.name for column in columns]
    missing, values = graph.IsNaN(raw), graph.Clip(raw, -_LARGEST, _LARGEST)
    for marker in encoder.format.missing:
        with suppress(ValueError):
            if abs(float(marker)) <= float(_LARGEST):
                missing = graph.Or(missing, graph.Equal(values, np.float32(marker)))
    for sentinels in zip_longest(*(one.missing or () for one in columns), fillvalue=np.nan):
        missing = graph.Or(missing, graph.Equal(values, np.array(sentinels, np.float32)))

    def add(transforms: Sequence[Any], apply: Any, dtype: Any) -> None:
        if transforms:
            wanted = [one.input for one in transforms]
            results = apply(graph, graph.columns(values, wanted, names), transforms, dtype)
            absent = np.array([one.missing for one in transforms], dtype)
            is_missing = graph.columns(missing, wanted, names)
            encoder.add(transforms, graph.Where(is_missing, absent, results))

    scaled = encoder.transforms(Scaled, columns)
    for alike in dict.fromkeys((one.log, one.clip) for one in scaled):
        add([one for one in scaled if (one.log, one.clip) == alike], _scale, np.float32)
    add(encoder.transforms(Ranked, columns), _by_interval, np.float32)
    add(encoder.transforms(Bucketed, columns), _by_interval, np.int64)


def _scale(graph: "Graph", values: str, transforms: Sequence[Scaled], dtype: Any) -> str:
    first, values = transforms[0], graph.cast(values, np.float64)
    if first.log:
        values = graph.Mul(graph.Sign(values), graph.Log(graph.Add(graph.Abs(values), 1.0)))
    values = graph.Sub(values, [one.mean for one in transforms])
    values = graph.Div(values, [one.std for one in transforms])
    return graph.cast(graph.Clip(values, -first.clip, first.clip), dtype)


def _by_interval(graph: "Graph", values: str, transforms: Sequence[ByInterval], dtype: Any) -> str:
    """Each interval's result, by a binary search that all the columns make in step."""
    steps = max(1, *(len(one.edges).bit_length() for one in transforms))
    # Place p of a column holds the edge that opens interval p. Nothing is at least NaN.
    edges = np.full((len(transforms), 1 << steps), np.nan, np.float32)
    results = np.zeros(edges.shape, dtype)
    for at, one in enumerate(transforms):
        edges[at, 1 : len(one.results)], results[at, : len(one.results)] = one.edges, one.results
    all_edges, place = graph.constant(edges.ravel()), np.arange(len(transforms)) << steps
    for step in reversed(range(steps)):
        edge = graph.Gather(all_edges, graph.Add(place, 1 << step))
        passed = graph.cast(graph.GreaterOrEqual(values, edge), np.int64)
        place = graph.Add(place, graph.Mul(passed, 1 << step))
    return graph.Gather(results.ravel(), place)
