"""Counting a table's values over the training rows, and making its vocabulary.

A table with many values is counted in partitions by key. Each passes on only the values that
could get a row or wait for one, so no process holds them all.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from xcrossnet_rec.columns.category import Ids, tokens_uses
from xcrossnet_rec.columns.vocabulary import (
    Admission,
    Counts,
    IdStatistics,
    Keys,
    Vocabulary,
    locate,
    total_counts,
)
from xcrossnet_rec.config.data import DataConfig
from xcrossnet_rec.data.derive.side_table import partition_borders
from xcrossnet_rec.data.encoder import EncoderSpec, part_name
from xcrossnet_rec.data.executors.base import Executor
from xcrossnet_rec.data.executors.threads import until_cancelled
from xcrossnet_rec.data.executors.workspace import Workspace
from xcrossnet_rec.data.prepare.staging import Chunk
from xcrossnet_rec.data.store.columns import open_batches, write_batches

PARTITION_KEYS = 16_000_000
"""A table is partitioned once its chunks' distinct values add up to more."""
_CHUNKS_A_TASK = 512

Counted = tuple[Keys, Counts, pa.Array]
"""Ascending keys, with their counts and texts. A count of 0 is no value."""


@dataclass(frozen=True)
class Counting:
    data: DataConfig
    tables: Mapping[str, Sequence[Ids]]  # in the encoder's order
    chunks: Sequence[Chunk]
    distinct: Mapping[str, int]
    entry: Workspace
    work: Workspace
    parent: tuple[EncoderSpec, Workspace] | None

    def run(self, executor: Executor) -> None:
        """Write each vocabulary and its history into the encoder."""
        large = [table for table in self.tables if self._parts(table) > 1]
        if tasks := [(table, part) for table in large for part in range(self._parts(table))]:
            executor.map(self._deal, tasks, stage="count values")
            executor.map(self._merge, tasks, stage="merge counts")
        executor.map(self._admit, list(self.tables), stage="vocabularies")

    def _parts(self, table: str) -> int:
        distinct = sum(self.distinct.get(column.name, 0) for column in self.tables[table])
        return max(distinct // PARTITION_KEYS, len(self.chunks) // _CHUNKS_A_TASK) + 1

    def _file(self, kind: str, table: str, part: int) -> str:
        return f"{kind}-{list(self.tables).index(table)}-{part}"

    def _of_chunks(self, table: str, chunks: Sequence[Chunk]) -> Iterator[Counted]:
        for column in self.tables[table]:
            for chunk in until_cancelled(chunks):
                tokens: Any = chunk.column(column.name)
                counts = tokens_uses(tokens.take(chunk.rows_of("train")))
                yield (
                    tokens.keys,
                    counts * ~(tokens.is_blank & self.data.missing_is_oov),
                    tokens.values,
                )

    def _of_files(self, kind: str, table: str, batch: int) -> Iterator[Counted]:
        for part in until_cancelled(range(self._parts(table))):
            with open_batches(self.work, self._file(kind, table, part)) as reader:
                keys, counts, texts = reader.get_batch(batch).columns
            yield keys.to_numpy(), counts.to_numpy(), texts

    def _deal(self, task: tuple[str, int]) -> None:
        table, part = task
        parts = self._parts(table)
        counted = partial(self._of_chunks, table, self.chunks[part::parts])
        batch = _with_texts(counted, *_totals(counted()))
        borders = partition_borders(batch["key"].to_numpy(), parts)
        write_batches(self.work, self._file("counts", *task), (batch[a:b] for a, b in borders))

    def _merge(self, task: tuple[str, int]) -> None:
        counted = partial(self._of_files, "counts", *task)
        batch = _with_texts(counted, *self._contenders(task[0], *_totals(counted())))
        write_batches(self.work, self._file("contenders", *task), [batch])

    def _contenders(self, table: str, keys: Keys, counts: Counts) -> tuple[Keys, Counts]:
        """Drop the values that others here outrank in such number that `Admission` would too."""
        rule, (_, history) = self._rule(table), self._former(table)
        new = np.flatnonzero(~locate(keys, history.keys)[1])
        rows = rule.max_size or int((counts[new] >= rule.min_count).sum())
        outranked = new[np.argsort(-counts[new], kind="stable")[rows + rule.max_waiting :]]
        return np.delete(keys, outranked), np.delete(counts, outranked)

    def _rule(self, table: str) -> Admission:
        column = self.tables[table][0]
        generation = self.parent[0].generation + 1 if self.parent else 0
        return Admission(column.min_count or 1, column.max_size, self.data.max_waiting, generation)

    def _former(self, table: str) -> tuple[Vocabulary, IdStatistics]:
        if self.parent is None or table not in self.parent[0].vocabularies:
            return Vocabulary.empty(), IdStatistics.empty()
        position, folder = self.parent[0].vocabularies.index(table), self.parent[1]
        vocabulary, history = (
            folder.read(part_name(x, position)) for x in ("vocabulary", "history")
        )
        return Vocabulary.load(vocabulary), IdStatistics.load(history)

    def _admit(self, table: str) -> None:
        if self._parts(table) == 1:
            counted = partial(self._of_chunks, table, self.chunks)
            totals = _totals(counted())
        else:
            counted, totals = partial(self._of_files, "contenders", table, 0), _totals([])
            for keys, counts, _ in counted():
                totals = self._contenders(
                    table, np.append(totals[0], keys), np.append(totals[1], counts)
                )
        fitted = self._rule(table).apply(*self._former(table), totals, partial(_texts, counted))
        for kind, stored in zip(("vocabulary", "history"), fitted, strict=True):
            name = part_name(kind, list(self.tables).index(table))
            with (self.entry / "encoder").write(name) as path:
                stored.save(path)


def _totals(counted: Iterable[Counted]) -> tuple[Keys, Counts]:
    return total_counts((keys[counts > 0], counts[counts > 0]) for keys, counts, _ in counted)


def _with_texts(counted: Callable[[], Iterator[Counted]], keys: Keys, counts: Counts) -> Any:
    return pa.record_batch({"key": keys, "count": counts, "text": _texts(counted, keys)})


def _texts(counted: Callable[[], Iterator[Counted]], keys: Keys) -> pa.Array:
    """The text of each of these keys. Counting by key alone kept rare texts out of memory."""
    texts, order, found = [pa.array([], pa.large_string())], np.full(len(keys), -1), 0
    for their_keys, _, values in counted():
        if found == len(keys):
            break
        positions, new = locate(their_keys, keys)
        new &= order[positions] < 0
        texts.append(values.take(np.flatnonzero(new)).cast(pa.large_string()))
        order[positions[new]] = found + np.arange(len(texts[-1]))
        found += len(texts[-1])
    return pa.concat_arrays(texts).take(order)
