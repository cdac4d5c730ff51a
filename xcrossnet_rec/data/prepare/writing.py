"""The last stage: staged chunks through the fitted encoder into shards, counted on the way."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.cells import Tokens
from xcrossnet_rec.columns.base import Parsed
from xcrossnet_rec.columns.vocabulary import Keys, Vocabulary
from xcrossnet_rec.data.encoder import HELD_BACK, Encoder, EncoderSpec, part_name
from xcrossnet_rec.data.executors.base import Executor
from xcrossnet_rec.data.executors.threads import until_cancelled
from xcrossnet_rec.data.executors.workspace import Workspace
from xcrossnet_rec.data.prepare.staging import SPLITS, Chunk
from xcrossnet_rec.data.prepare.statistics import count_unknown
from xcrossnet_rec.data.row_parser import ParsedRows
from xcrossnet_rec.data.store.columns import write_rows
from xcrossnet_rec.data.store.dataset import PARENT_VALID, StoredSplit
from xcrossnet_rec.data.store.records import RecordFormat, Shard, ShardWriter
from xcrossnet_rec.data.store.shards import MAX_SHARDS
from xcrossnet_rec.hashing import uniform

SAMPLE_ROWS = 250_000
"""About so many rows of each held-out split are also kept parsed, for other encoders to score."""
_SHUFFLE, _SAMPLE = 4, 5  # keep these uses of the seed apart from the others


@dataclass(frozen=True)
class Writing:
    entry: Workspace
    spec: EncoderSpec
    parent: tuple[EncoderSpec, Workspace] | None
    seed: int
    sizes: Mapping[str, int]  # each split's rows

    def run(
        self, executor: Executor, chunks: Sequence[Chunk]
    ) -> tuple[dict[str, StoredSplit], Counter[str]]:
        """The stored splits, and the counts that `describe_columns` and `describe_drift` read."""
        size = -(-len(chunks) // MAX_SHARDS)
        groups = [chunks[first : first + size] for first in range(0, len(chunks), size)]
        results = executor.map(self._write, list(enumerate(groups)), stage="encode")
        splits = {}
        for split, (spec, _) in self._encoders.items():
            if shards := [Shard(**x["shards"][split]) for x in results if split in x["shards"]]:
                samples = tuple(name for one in results for name in one["samples"].get(split, ()))
                splits[split] = StoredSplit(
                    record=self._format(spec), shards=tuple(shards), samples=samples
                )
        return splits, sum((Counter(one["counts"]) for one in results), Counter[str]())

    @property
    def _encoders(self) -> dict[str, tuple[EncoderSpec, Workspace]]:
        own = dict.fromkeys(SPLITS, (self.spec, self.entry / "encoder"))
        return own | ({PARENT_VALID: self.parent} if self.parent else {})

    def _format(self, spec: EncoderSpec) -> RecordFormat:
        """For rows that were read by the new schema, and are encoded by `spec`."""
        schema, fields = self.spec.reading, spec.id_fields
        jagged = {one.name for one in schema.inputs if one.is_jagged}
        ids = [np.min_scalar_type(spec.layout.tables[one.table] - 1).str for one in fields]
        lists = [at for at, one in enumerate(fields) if one.input in jagged]
        return RecordFormat(
            dense=len(spec.dense),
            fields=tuple("<u2" if at in lists else kind for at, kind in enumerate(ids)),
            lists=tuple(lists),
            weights=schema.weight is not None,
            groups=schema.group is not None,
            targets=len(schema.tasks) if schema.tasks[0].optional else 0,
            vectors=sum(spec.layout.vectors.values()),
            checked=True,
        )

    def _write(self, task: tuple[int, Sequence[Chunk]]) -> dict[str, Any]:
        (number, chunks), schema = task, self.spec.reading
        encoder, parent = (
            _opened(self.spec, self.entry / "encoder"),
            self.parent and _opened(*self.parent),
        )
        encoders = dict.fromkeys(SPLITS, encoder) | ({PARENT_VALID: parent} if parent else {})
        writers: dict[str, ShardWriter] = {}
        samples: dict[str, list[str]] = {}
        counts: Counter[str] = Counter()
        with ExitStack() as files:
            for chunk in until_cancelled(chunks):
                staged = chunk.read([one.name for one in schema.inputs])
                for split, one in encoders.items():
                    at = chunk.rows_of("valid" if split == PARENT_VALID else split)
                    if not len(at):
                        continue
                    if split == "train":
                        at = at[np.argsort(uniform(chunk.rows_before + at, self.seed, _SHUFFLE))]
                    if split not in writers:
                        writers[split] = ShardWriter(
                            self.entry / "shards",
                            f"{split}-{number}",
                            self._format(one.spec),
                            files,
                        )
                    rows, numbers = staged.take(at), chunk.rows_before + at
                    assert rows.targets is not None
                    positives = int(schema.tasks[0].is_positive(rows.targets[:, 0]).sum())
                    writers[split].append(
                        one.transform(rows, numbers if split == "train" else None), positives
                    )
                    counts.update(count_unknown(one, rows, split))
                    if parent and split == "train" and not chunk.is_held_back:
                        counts.update(count_unknown(parent, rows, "parent"))
                    if split in SPLITS[1:] and (sample := self._sample(rows, numbers, split)).size:
                        samples.setdefault(split, []).append(f"{split}-{chunk.name}.arrow")
                        write_rows(self.entry / "samples", samples[split][-1], sample)
                        if chunk.source == "train":  # a file of its own stays held out for good
                            write_rows(
                                self.entry / "encoder", HELD_BACK + samples[split][-1], sample
                            )
        shards = {split: writer.shard.model_dump() for split, writer in writers.items()}
        return {"shards": shards, "samples": samples, "counts": counts}

    def _sample(self, rows: ParsedRows, numbers: NDArray[np.int64], split: str) -> ParsedRows:
        """Of whole groups, where there are many."""
        by_group = rows.groups is not None and len(np.unique(rows.groups)) > 1000
        draws = uniform(np.asarray(rows.groups if by_group else numbers), self.seed, _SAMPLE)
        rows = rows.take(np.flatnonzero(draws < SAMPLE_ROWS / self.sizes[split]))
        timestamps = [np.asarray(rows.columns[one.name]) for one in self.spec.reading.timestamps]
        times = next((one for one in (rows.times, *timestamps) if one is not None), None)
        return trimmed(replace(rows, times=times))


def _opened(spec: EncoderSpec, folder: Workspace) -> Encoder:
    for position in range(len(spec.vocabularies)):
        folder.read(part_name("vocabulary", position))
    encoder = Encoder(spec, folder.folder)
    encoder.vocabularies = {x: _Remembering(**vars(one)) for x, one in encoder.vocabularies.items()}
    return encoder


@dataclass(frozen=True)
class _Remembering(Vocabulary):
    """A chunk's splits share its distinct keys, which are then looked up once and not six times."""

    recent: deque[tuple[Keys, NDArray[np.int32]]] = field(default_factory=lambda: deque(maxlen=4))

    def find(self, keys: Keys) -> NDArray[np.int32]:
        for asked, rows in self.recent:
            if asked is keys:
                return rows
        self.recent.append((keys, super().find(keys)))
        return self.recent[-1][1]


def trimmed(rows: ParsedRows) -> ParsedRows:
    """Without the values that none of these rows has."""
    return replace(rows, columns={name: _trimmed(cells) for name, cells in rows.columns.items()})


def _trimmed(column: Parsed) -> Parsed:
    if not isinstance(column, Tokens):
        return column
    used = np.bincount(column.codes, minlength=len(column.keys)) > 0
    codes = (np.cumsum(used) - 1).astype(column.codes.dtype).take(column.codes)
    return Tokens(column.values.filter(used), column.keys[used], codes, column.lengths)
