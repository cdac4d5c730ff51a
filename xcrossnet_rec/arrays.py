"""Store named arrays in one memory-mapped Arrow file, and gather from ragged arrays."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from xcrossnet_rec.errors import UserError
from xcrossnet_rec.storage import replacing


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Store NumPy or Arrow arrays as one row, with a list column for each."""
    columns = [
        pa.LargeListArray.from_arrays(np.array([0, len(array)]), array) for array in arrays.values()
    ]
    batch = pa.record_batch(columns, names=list(arrays))
    with replacing(path) as scratch, pa.ipc.new_file(str(scratch), batch.schema) as writer:
        writer.write_batch(batch)


class MappedArrays:
    """Reads what `write_arrays` stored, with no copy: numbers as NumPy arrays, text as Arrow's."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with pa.memory_map(str(path)) as file:
                self._batch = pa.ipc.open_file(file).get_batch(0)
        except (OSError, ValueError, pa.ArrowException) as error:
            raise UserError(f"{path} is missing or damaged: {error}") from error

    def __getitem__(self, name: str) -> Any:
        try:
            array = self._batch.column(name).values
            array.validate()
        except (KeyError, pa.ArrowException) as error:
            raise UserError(f"{self._path} is damaged: {error}") from error
        return array.to_numpy() if pa.types.is_primitive(array.type) else array

    def get(self, name: str) -> Any:
        return self[name] if self._batch.schema.get_field_index(name) >= 0 else None


def starts_of(lengths: NDArray[np.integer]) -> NDArray[np.int64]:
    """Find where each of these runs begins, when they are laid end to end in C order."""
    return np.cumsum(lengths, dtype=np.int64).reshape(lengths.shape) - lengths.astype(np.int64)


def spans(starts: NDArray[np.int64], lengths: NDArray[np.integer]) -> NDArray[np.int64]:
    """Lay `range(start, start + length)` for each pair end to end, in C order."""
    counts = lengths.astype(np.int64).ravel()
    return np.repeat(starts.ravel() - starts_of(counts), counts) + np.arange(counts.sum())
