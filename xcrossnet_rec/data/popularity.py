"""The popularity baseline, which ranks items by their labels' total in the training rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.arrays import MappedArrays, write_arrays
from xcrossnet_rec.columns.vocabulary import Keys, locate
from xcrossnet_rec.tasks.base import Floats, Task

POPULARITY_FILE = "popularity.arrow"


@dataclass(frozen=True)
class Popularity:
    keys: Keys  # [I], the items', ascending
    totals: dict[str, Floats]  # [I] by task

    def save(self, path: Path) -> None:
        write_arrays(path, {"keys": self.keys, **{f"task/{k}": v for k, v in self.totals.items()}})

    @classmethod
    def load(cls, folder: Path, tasks: Sequence[Task]) -> Self | None:
        """An encoder's or a bundle's, memory-mapped. None if it has no item."""
        if not (folder / POPULARITY_FILE).exists():
            return None
        arrays = MappedArrays(folder / POPULARITY_FILE)
        return cls(arrays["keys"], {task.name: arrays[f"task/{task.name}"] for task in tasks})

    def scores(self, items: NDArray[np.int64] | None) -> Floats | None:
        """`[B, T]` from `[B]`. They lie in 0 to 1, and so pass for any task's predictions."""
        if items is None:
            return None
        places, found = locate(items.view(np.uint64), self.keys)
        totals = np.zeros((len(items), len(self.totals)))
        totals[found] = np.column_stack([own[places[found]] for own in self.totals.values()])
        return 0.5 + totals / self._scales

    @cached_property
    def _scales(self) -> Floats:
        """`[T]` powers of two, by which dividing rounds nothing."""
        largest = [np.abs(own).max(initial=0) for own in self.totals.values()]
        return np.asarray(np.ldexp(2.0, np.frexp(largest)[1]))
