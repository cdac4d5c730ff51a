"""Look up a bundle's embeddings, whose tables lie end to end in one file, at any precision."""

from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from xcrossnet_rec.arrays import Ragged
from xcrossnet_rec.settings import Settings

Precision = Literal["fp32", "fp16", "int8"]

VALUE_TYPES = {"fp32": np.float32, "fp16": np.float16, "int8": np.int8}
INT8_LEVELS = np.float32(127)
_ALIGNMENT = 64  # bytes


class TablesFile(Settings):
    """A file of `[rows, width]` values. Under int8, the rows' peaks follow in fp16."""

    rows: int
    width: int
    precision: Precision

    @property
    def peaks_offset(self) -> int:
        return -(-self.rows * self.width // _ALIGNMENT) * _ALIGNMENT


class MappedEmbeddingStore:
    """Reads rows straight from the file's pages, which all the workers of a server share."""

    def __init__(self, layout: TablesFile, file: pa.Buffer) -> None:
        values = np.frombuffer(file, VALUE_TYPES[layout.precision], layout.rows * layout.width)
        self._values, self._peaks = values.reshape(layout.rows, layout.width), None
        if layout.precision == "int8":
            self._peaks = np.frombuffer(file, np.float16, layout.rows, layout.peaks_offset)

    def lookup(self, rows: NDArray[np.integer]) -> NDArray[np.float32]:
        """Return `[..., width]` for rows `[...]`."""
        vectors = self._values.take(rows, axis=0).astype(np.float32, copy=False)
        if self._peaks is not None:
            vectors *= self._peaks.take(rows).astype(np.float32)[..., None] / INT8_LEVELS
        return vectors

    def pooled(self, ids: Ragged, first_row: int, is_mean: bool) -> NDArray[np.float64]:
        """Return `[B, width]`, the sum or mean of each list's rows of the table at `first_row`.

        Sums are in float64, as a run's trees take them, so that no split flips on a last bit.
        """
        rows, is_item = ids.padded()
        vectors = self.lookup((rows * is_item).T + np.int64(first_row))
        vectors[~is_item.T] = 0
        sums: NDArray[Any] = vectors.sum(axis=0, dtype=np.float64)
        return sums / np.maximum(ids.lengths, 1)[:, None] if is_mean else sums

    def padded(self, ids: Ragged, first_row: int) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Return the vectors `[B, L, width]`, aligned at the lists' ends, and the mask `[B, L]`."""
        rows, is_item = ids.padded(at_end=True)
        return self.lookup(rows * is_item + np.int64(first_row)), is_item
