"""Encoded rows on disk, and seeded batches of them.

A shard is a file of fixed-size records, so any run of rows is one read. The items of list fields
lie in a second file, row after row.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.arrays import spans, starts_of
from xcrossnet_rec.config.base import Settings
from xcrossnet_rec.data.layout import Rows
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.hashing import permute, uniform
from xcrossnet_rec.storage import replacing

MAX_SHARDS = 128
"""A split's files stay open while it is read, so there are few of them however large it is."""

_RUNS_PER_BATCH = 100  # from as many places in the split: enough to mix, few enough to be quick
_RUNS_PER_WINDOW = 4096  # are permuted at once
_ITEM = np.dtype("<u4")


class RecordFormat(Settings):
    dense: int
    fields: tuple[str, ...]
    """The NumPy type of each field's id, or of its length if it is a list."""
    lists: tuple[int, ...]
    """Which fields are lists."""
    weights: bool
    groups: bool

    @property
    def dtype(self) -> np.dtype[Any]:
        parts: list[Any] = [("dense", "<f4", (self.dense,)), ("label", "u1")]
        parts += [(str(at), kind) for at, kind in enumerate(self.fields)]
        extras = (("weight", "<f4"), ("group", "<i8"), ("items", "<i8"))
        wanted = (self.weights, self.groups, self.lists)
        return np.dtype(parts + [extra for extra, want in zip(extras, wanted, strict=True) if want])


class Shard(Settings):
    name: str
    rows: int
    positives: int
    items: int


class ShardWriter:
    """Appends rows to a shard, which appears when `files` closes without an error."""

    def __init__(self, path: Path, format: RecordFormat, files: ExitStack) -> None:
        self._format = format
        self._records, self._items = (
            files.enter_context(files.enter_context(replacing(path.with_suffix(end))).open("wb"))
            if wanted
            else None
            for end, wanted in ((".rows", True), (".items", format.lists))
        )
        self.shard = Shard(name=path.name, rows=0, positives=0, items=0)

    def append(self, rows: Rows) -> None:
        format, lists, items = self._format, list(self._format.lists), 0
        records = np.empty(len(rows), format.dtype)
        records["dense"], records["label"] = rows.dense, rows.labels
        field_starts = starts_of(rows.lengths.sum(axis=1))
        for at, start in enumerate(field_starts):
            single = at not in lists
            records[str(at)] = rows.ids[start : start + len(rows)] if single else rows.lengths[at]
        if format.weights:
            records["weight"] = rows.weights
        if format.groups:
            records["group"] = rows.groups
        if self._items:
            lengths = rows.lengths[lists]
            starts = field_starts[lists, None] + np.cumsum(lengths, axis=1) - lengths
            records["items"] = self.shard.items + starts_of(lengths.sum(axis=0))
            self._items.write(rows.ids[spans(starts.T, lengths.T)].astype(_ITEM).data)
            items = int(lengths.sum())
        assert self._records
        self._records.write(records.view(np.uint8).data)
        self.shard = Shard(
            name=self.shard.name,
            rows=self.shard.rows + len(rows),
            positives=self.shard.positives + int(records["label"].sum()),
            items=self.shard.items + items,
        )


@dataclass(frozen=True)
class Split:
    folder: Path
    format: RecordFormat
    shards: Sequence[Shard]
    lease: object = field(default=None, repr=False, compare=False)  # keeps `prune` away

    @cached_property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @property
    def positives(self) -> int:
        return sum(shard.positives for shard in self.shards)

    def is_whole(self) -> bool:
        """Whether every file is there, at its full size."""
        sizes = {f"{one.name}.rows": one.rows * self.format.dtype.itemsize for one in self.shards}
        if self.format.lists:
            sizes |= {f"{one.name}.items": one.items * _ITEM.itemsize for one in self.shards}
        paths = {self.folder / name: size for name, size in sizes.items()}
        return all(path.exists() and path.stat().st_size == size for path, size in paths.items())

    def batches(
        self,
        batch_size: int,
        *,
        rank: int = 0,
        world: int = 1,
        seed: int | None = None,
        epoch: int = 0,
        start: int = 0,
    ) -> Iterator[Rows]:
        """This rank's slice, perhaps empty, of each global batch from number `start` on.

        The global batches are the same for any `world`. With no seed they are in stored order.
        """
        order = None if seed is None else _Shuffle(self.rows, batch_size, seed, epoch)
        with closing(_Reader(self)) as reader:
            for first in range(start * batch_size, self.rows, batch_size):
                size = min(batch_size, self.rows - first)
                places = np.arange(first + size * rank // world, first + size * (rank + 1) // world)
                yield reader.read(order.positions(places) if order else places)


class _Shuffle:
    """An epoch's order: short runs of stored rows, permuted over the whole split.

    Training rows were shuffled within each chunk when they were stored, and the runs begin at
    another row each epoch.
    """

    def __init__(self, rows: int, batch_size: int, seed: int, epoch: int) -> None:
        self._rows, self._seeds = rows, (seed, epoch)
        self._run = max(1, min(batch_size, rows) // _RUNS_PER_BATCH)
        self._shift = int(uniform(np.zeros(1, np.int64), seed, epoch)[0] * rows)
        self._first, self._window = 0, np.zeros(0, np.int64)

    def positions(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        if not len(places):
            return places
        runs, within = np.divmod(places, self._run)
        if runs[-1] >= self._first + len(self._window):
            whole = self._rows // self._run  # a last, short run stays where it is
            self._first = int(runs[0])
            coming = np.arange(self._first, min(runs[-1] + _RUNS_PER_WINDOW, whole))
            self._window = np.append(permute(coming, whole, *self._seeds), whole)
        return (self._window[runs - self._first] * self._run + within + self._shift) % self._rows


class _Reader:
    """Reads with `pread`: unlike mapped pages, what was read does not stay in the process."""

    def __init__(self, split: Split) -> None:
        self._split, self._dtype = split, split.format.dtype
        self._firsts = starts_of(np.array([shard.rows for shard in split.shards]))
        self._files: dict[tuple[int, str], int] = {}

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])

    def read(self, positions: NDArray[np.int64]) -> Rows:
        format, lists = self._split.format, list(self._split.format.lists)
        shards = np.searchsorted(self._firsts, positions, side="right") - 1
        breaks = (np.diff(positions, prepend=-2) != 1) | (np.diff(shards, prepend=-1) != 0)
        runs = np.flatnonzero(breaks)
        shards, sizes = shards[runs], np.diff(runs, append=len(positions))
        offsets = positions[runs] - self._firsts[shards]
        records = self._gather("rows", self._dtype, shards, offsets, sizes)

        ids = np.empty((len(format.fields), len(records)), np.int64)
        for at in range(len(ids)):
            ids[at] = records[str(at)]
        lengths = np.ones(ids.shape, np.int32)
        if lists and len(records):
            counts = lengths[lists] = ids[lists]
            totals = np.add.reduceat(counts.sum(axis=0), runs)
            items = self._gather("items", _ITEM, shards, records["items"][runs], totals)
            starts = dict(zip(lists, starts_of(counts.T).T, strict=True))
            fields = (
                items[spans(starts[at], x)] if at in starts else x for at, x in enumerate(ids)
            )
            ids = np.concatenate(list(fields), dtype=np.int64)
        return Rows(
            dense=records["dense"].copy(),
            ids=ids.ravel(),
            lengths=lengths,
            targets=records["label"].astype(np.float32)[:, None],
            weights=records["weight"].copy() if format.weights else None,
            groups=records["group"].copy() if format.groups else None,
        )

    def _gather(
        self, kind: str, dtype: np.dtype[Any], shards: Any, offsets: Any, sizes: Any
    ) -> NDArray[Any]:
        width, folder = dtype.itemsize, self._split.folder
        try:
            for shard in set(shards.tolist()):
                if (shard, kind) not in self._files:
                    path = folder / f"{self._split.shards[shard].name}.{kind}"
                    self._files[shard, kind] = os.open(path, os.O_RDONLY)
            runs = zip(shards.tolist(), offsets.tolist(), sizes.tolist(), strict=True)
            data = b"".join(
                [
                    os.pread(self._files[one, kind], size * width, at * width)
                    for one, at, size in runs
                ]
            )
        except OSError as error:
            raise UserError(f"Cannot read the prepared data in {folder}: {error}") from error
        if len(data) != sizes.sum() * width:
            raise UserError(f"A shard in {folder} is cut short. Delete the cache and run again.")
        return np.frombuffer(data, dtype)
