"""What the encoder made of the items that it has met."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST_BYTES = 1 << 28
_LONGEST_ID = 128  # characters
_BYTES_AN_ID = 150  # in a dict, about


class ItemCache:
    """Rows of arrays by id. A slot never changes once it is filled, so reading needs no lock."""

    def __init__(self) -> None:
        self._slots: dict[str, int] = {}
        self._arrays: dict[str, NDArray[Any]] = {}
        self._used = self.capacity = 0
        self._lock = threading.Lock()

    def find(self, ids: Sequence[str]) -> NDArray[np.intp]:
        """Each id's slot. Raises `KeyError` if one has none."""
        return np.fromiter(map(self._slots.__getitem__, ids), np.intp, len(ids))

    def take(self, slots: NDArray[np.intp]) -> dict[str, NDArray[Any]]:
        return {name: array.take(slots, axis=0) for name, array in self._arrays.items()}

    def lacking(self, ids: Sequence[str]) -> list[str] | None:
        """The ids to add. None if one is too long to keep."""
        new = [one for one in dict.fromkeys(ids) if one not in self._slots]
        return new if all(len(one) <= _LONGEST_ID for one in new) else None

    def add(self, ids: Sequence[str], rows: Mapping[str, NDArray[Any]]) -> bool:
        """Whether there was room."""
        with self._lock:
            if not self._arrays:  # their pages take no memory until they are written
                size = MOST_BYTES // (_BYTES_AN_ID + sum(one[0].nbytes for one in rows.values()))
                arrays = {k: np.empty((size, *one.shape[1:]), one.dtype) for k, one in rows.items()}
                self._arrays, self.capacity = arrays, size
            start, stop = self._used, self._used + len(ids)
            if stop > self.capacity:
                return False
            for name, values in rows.items():
                self._arrays[name][start:stop] = values
            self._slots.update(zip(ids, range(start, stop), strict=True))
            self._used = stop
            return True
