"""How long before the end of training a row was, so that a model can follow drift."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.columns.transforms import Encoding, Transform

if TYPE_CHECKING:
    from xcrossnet_rec.export.encoding import GraphEncoder

_FIRST = -3.0  # which gives evenly spread times about the spread of a scaled number


class Trend(Transform):
    """A dense value that rises to 0 over the training rows. Later and missing times stay at 0."""

    type: Literal["trend"] = "trend"
    end: float
    unit: float  # in seconds

    @classmethod
    def fit(cls, name: str, input: str, parts: Iterable[NDArray[np.float64]]) -> Self:
        seconds = np.concatenate([np.zeros(0), *parts])
        known = seconds[~np.isnan(seconds)]
        # Not the extremes, since a log has a few rows from clocks that were set wrongly.
        start, end = np.quantile(known, [0.005, 0.995]) if len(known) else (0.0, 0.0)
        return cls(name=name, input=input, end=end, unit=max(end - start, 1) / -_FIRST)

    def encode(self, rows: Encoding) -> NDArray[np.float64]:
        values = np.nan_to_num((rows.cells[self.input] - self.end) / self.unit)
        return np.asarray(values.clip(_FIRST, 0))


def add_trends(columns: Sequence[Any], raw: str, encoder: "GraphEncoder") -> None:
    if not (trends := encoder.transforms(Trend, columns)):
        return
    graph = encoder.graph
    seconds = graph.columns(raw, [one.input for one in trends], [one.name for one in columns])
    values = graph.Div(graph.Sub(seconds, [t.end for t in trends]), [t.unit for t in trends])
    values = graph.Where(graph.IsNaN(seconds), 0.0, graph.Clip(values, _FIRST, 0.0))
    encoder.add(trends, graph.cast(values, np.float32))
