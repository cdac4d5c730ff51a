"""Lay out the slots of `vocabulary.bin`, in which `model.onnx` looks ids up. This needs no ONNX."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.storage import replacing

CHOICES = 3  # a value sits in one of so many slots, each in its own part of the table
_ALIGNMENT = 64  # bytes, as `Graph.stored` lays the fingerprints and then the rows
_LOAD = 0.8  # three choices can fill up to 0.91 of the slots


def part_sizes(rows: int) -> NDArray[np.int64]:
    """Return coprime sizes, so that a fingerprint's three remainders are independent."""
    return ((int(rows / _LOAD / CHOICES) + 32) | 1) + np.arange(CHOICES)


def empty_slots(file: Path, sizes: Sequence[int], rows: Mapping[int, NDArray[np.integer]]) -> None:
    """Make some rows unreachable. `rows` goes by a vocabulary's position among `sizes`."""
    starts = np.cumsum([0, *(part_sizes(size).sum() for size in sizes)])
    total = int(starts[-1])
    with replacing(file) as scratch:
        shutil.copyfile(file, scratch)
        keys = np.memmap(scratch, np.int64, "r+", 0, total)
        found = np.memmap(scratch, np.int32, "r+", -(-8 * total // _ALIGNMENT) * _ALIGNMENT, total)
        for at, unwanted in rows.items():
            places = starts[at] + np.isin(found[starts[at] : starts[at + 1]], unwanted).nonzero()[0]
            keys[places], found[places] = 0, 0
        keys.flush()
        found.flush()
