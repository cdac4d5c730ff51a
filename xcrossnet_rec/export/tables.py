"""All of a run's tables as one tensor beside the graph, at the chosen precision."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from xcrossnet_rec.bundle.manifest import Precision
from xcrossnet_rec.export.graph import Graph
from xcrossnet_rec.runs.checkpoint.stored import StoredTable

_LARGEST_HALF = float(np.finfo(np.float16).max)
_LEVELS = np.float32(127)


def first_rows(sizes: Mapping[str, int]) -> dict[str, int]:
    """Where each table starts when they are laid end to end."""
    return dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))


def store_tables(
    graph: Graph, tables: Mapping[str, StoredTable], precision: Precision, file: Path
) -> Callable[[str], str]:
    """Stream the tables to `file`. Returns what turns ids `[...]` into float32 `[..., width]`."""
    peaks = []

    def chunks() -> Iterator[NDArray[Any]]:
        for table in tables.values():
            for chunk in table.chunks():
                values, peak = _pack(chunk.numpy(), precision)
                if peak is not None:
                    peaks.append(peak)
                yield values

    stored = graph.stored(file, chunks())
    stored_peaks = graph.stored(file, peaks) if peaks else None

    def look_up(ids: str) -> str:
        vectors = graph.cast(graph.Gather(stored, ids), np.float32)
        if stored_peaks is None:
            return vectors
        steps = graph.Div(graph.cast(graph.Gather(stored_peaks, ids), np.float32), _LEVELS)
        return graph.Mul(vectors, steps)

    return look_up


@dataclass(frozen=True)
class RoundedTable:
    """A table that gives the values which a bundle of this precision holds."""

    table: StoredTable
    precision: Precision

    def take(self, ids: Any) -> torch.Tensor:
        values, peak = _pack(self.table.take(ids).numpy(), self.precision)
        step = 1 if peak is None else peak.astype(np.float32) / _LEVELS
        return torch.from_numpy(values.astype(np.float32) * step)


def _pack(
    rows: NDArray[np.float32], precision: Precision
) -> tuple[NDArray[Any], NDArray[np.float16] | None]:
    """The values to store, and under int8 each row's largest magnitude, `[rows, 1]`."""
    if precision == "fp32":
        return rows, None
    rows = rows.clip(-_LARGEST_HALF, _LARGEST_HALF)
    if precision == "fp16":
        return rows.astype(np.float16), None
    peak = np.abs(rows).max(axis=1, keepdims=True).astype(np.float16)
    peak = peak.clip(min=np.finfo(np.float16).smallest_subnormal)
    levels = np.rint(rows * (_LEVELS / peak.astype(np.float32))).clip(-_LEVELS, _LEVELS)
    return levels.astype(np.int8), peak
