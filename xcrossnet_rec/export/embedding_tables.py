"""Write embedding tables end to end in one file, at the chosen precision."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from xcrossnet_rec.bundle.embedding_store import INT8_LEVELS, Precision, TablesFile
from xcrossnet_rec.columns.id_map import IdMap
from xcrossnet_rec.columns.transforms import Transforms
from xcrossnet_rec.runs.checkpoint.stored import StoredTable

_LARGEST_HALF = float(np.finfo(np.float16).max)


def first_rows(sizes: Mapping[str, int]) -> dict[str, int]:
    """Return where each table starts when they are laid end to end."""
    return dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))


def write_tables(
    path: Path,
    chunks: Iterable[NDArray[np.float32]],
    precision: Precision,
    sizes: Sequence[int] = (),
) -> TablesFile:
    """Stream chunks of rows to a file for a `MappedEmbeddingStore`."""
    rows, peaks = 0, []
    with path.open("wb") as file:
        for chunk in chunks:
            values, peak = _pack(chunk, precision)
            file.write(np.ascontiguousarray(values).data)
            rows += len(chunk)
            peaks += [] if peak is None else [peak.data]
        layout = TablesFile(
            rows=rows, width=chunk.shape[1], precision=precision, sizes=tuple(sizes)
        )
        if peaks:
            file.writelines([bytes(layout.peaks_offset - file.tell()), *peaks])
    return layout


def write_id_maps(path: Path, spec: Transforms, id_maps: Mapping[str, IdMap]) -> None:
    """Write the maps that `spec` reads for `stored_maps`, or no file if it reads none."""
    if spec.capacities:
        with path.open("wb") as file:
            file.writelines(id_maps[table].ids.data for table in spec.capacities)


@dataclass(frozen=True)
class RoundedTable:
    """A table that gives the values which a bundle of this precision holds."""

    table: StoredTable
    precision: Precision

    def take(self, ids: Any) -> torch.Tensor:
        return torch.from_numpy(rounded(self.table.take(ids).numpy(), self.precision))


def rounded(rows: NDArray[np.float32], precision: Precision) -> NDArray[np.float32]:
    """Return what a bundle of this precision gives for the rows `[n, width]`."""
    values, peak = _pack(rows, precision)
    values = values.astype(np.float32, copy=False)
    return values if peak is None else values * (peak.astype(np.float32) / INT8_LEVELS)


def _pack(
    rows: NDArray[np.float32], precision: Precision
) -> tuple[NDArray[Any], NDArray[np.float16] | None]:
    """Return the values to store, and under int8 each row's largest magnitude, `[rows, 1]`."""
    if precision == "fp32":
        return rows, None
    rows = rows.clip(-_LARGEST_HALF, _LARGEST_HALF)
    if precision == "fp16":
        return rows.astype(np.float16), None
    peak = np.abs(rows).max(axis=1, keepdims=True).astype(np.float16)
    peak = peak.clip(min=np.finfo(np.float16).smallest_subnormal)
    levels = np.rint(rows * (INT8_LEVELS / peak.astype(np.float32))).clip(-INT8_LEVELS, INT8_LEVELS)
    return levels.astype(np.int8), peak
