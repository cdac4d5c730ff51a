"""Encode the staged chunks into shards, and describe what was encoded."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.cells import Tokens
from xcrossnet_rec.columns.vocabulary import IdStatistics, Keys, Vocabulary
from xcrossnet_rec.data.encoder import Encoder, EncoderSpec
from xcrossnet_rec.data.executors.engines import Executor, until_cancelled
from xcrossnet_rec.data.executors.workspace import Workspace
from xcrossnet_rec.data.prepare.inputs import SAMPLE_ROWS, SPLITS, InputFiles, StoredEncoder
from xcrossnet_rec.data.prepare.staging import Chunk, Staged
from xcrossnet_rec.data.row_parser import ParsedRows
from xcrossnet_rec.data.store.columns import write_rows
from xcrossnet_rec.data.store.dataset import (
    PARENT_VALID,
    ColumnDrift,
    ColumnStatistics,
    EventStatistics,
    JoinStatistics,
    StateStatistics,
    Statistics,
    StoredSplit,
)
from xcrossnet_rec.data.store.event_log import EventLog, extent_of, trimmed, with_columns
from xcrossnet_rec.data.store.records import RecordFormat, Shard, ShardWriter
from xcrossnet_rec.data.store.shards import MAX_SHARDS
from xcrossnet_rec.hashing import uniform
from xcrossnet_rec.tasks.influence import or_alone

_SHUFFLE, _SAMPLE = 4, 5  # keep these uses of the seed apart from the others


@dataclass(frozen=True)
class ShardEncoding:
    entry: Workspace
    encoder: StoredEncoder
    parent: StoredEncoder | None
    seed: int
    sizes: Mapping[str, int]  # each split's rows
    columns: Sequence[str]  # that a held-out row keeps
    in_order: bool = False  # whether training rows go by their time, and are not shuffled

    def run(
        self, executor: Executor, chunks: Sequence[Chunk]
    ) -> tuple[dict[str, StoredSplit], Counter[str], list[Any]]:
        """Write the shards, and give the event log the held-out rows that the next run learns.

        Returns the splits, the counts that `describe` reads, and the facts of the log's files.
        """
        size = -(-len(chunks) // MAX_SHARDS)
        groups = [chunks[first : first + size] for first in range(0, len(chunks), size)]
        results = executor.map(self._write, list(enumerate(groups)), stage="encode")
        splits = {}
        for split, encoder in self._encoders.items():
            if shards := [Shard(**x["shards"][split]) for x in results if split in x["shards"]]:
                samples = tuple(name for one in results for name in one["samples"].get(split, ()))
                splits[split] = StoredSplit(
                    record=self._format(encoder.spec), shards=tuple(shards), samples=samples
                )
        counts = sum((Counter(one["counts"]) for one in results), Counter[str]())
        return splits, counts, [facts for one in results for facts in one["held"]]

    @property
    def _encoders(self) -> dict[str, StoredEncoder]:
        own = dict.fromkeys(SPLITS, self.encoder)
        return own | ({PARENT_VALID: self.parent} if self.parent else {})

    def _format(self, spec: EncoderSpec) -> RecordFormat:
        """Lay out rows that were read by the new schema, and are encoded by `spec`."""
        schema, fields = self.encoder.spec.reading, spec.id_fields
        jagged = {one.name for one in spec.reading.inputs if one.is_jagged}
        ids = [np.min_scalar_type(spec.layout.tables[one.table] - 1).str for one in fields]
        ids = ["<i8" if one.capacity else kind for one, kind in zip(fields, ids, strict=True)]
        lists = [at for at, one in enumerate(fields) if one.input in jagged]
        return RecordFormat(
            dense=len(spec.dense),
            fields=tuple("<u2" if at in lists else kind for at, kind in enumerate(ids)),
            lists=tuple(lists),
            item="<i8" if any(fields[at].capacity for at in lists) else "<u4",
            weights=schema.weight is not None,
            groups=schema.group is not None,
            targets=len(schema.tasks) if schema.tasks[0].optional else 0,
            vectors=sum(spec.layout.vectors.values()),
        )

    def _write(self, task: tuple[int, Sequence[Chunk]]) -> dict[str, Any]:
        (number, chunks), schema = task, self.encoder.spec.reading
        encoder, parent = _opened(self.encoder), self.parent and _opened(self.parent)
        encoders = dict.fromkeys(SPLITS, encoder) | ({PARENT_VALID: parent} if parent else {})
        writers: dict[str, ShardWriter] = {}
        samples: dict[str, list[str]] = {}
        counts, held, log = Counter[str](), [], EventLog(self.encoder.folder)
        with ExitStack() as files:
            for chunk in until_cancelled(chunks):
                staged = chunk.read(self.columns)
                if parent:  # which may have a column that is gone since
                    staged = with_columns(staged, parent.spec.reading.inputs, schema.format)
                for split, one in encoders.items():
                    at = chunk.rows_of("valid" if split == PARENT_VALID else split)
                    if not len(at):
                        continue
                    if self.in_order and staged.times is not None:
                        at = at[np.argsort(staged.times[at], kind="stable")]
                    elif split == "train" and not self.in_order:
                        at = self._shuffled(chunk, at)
                    if split not in writers:
                        name, format = f"{split}-{number}", self._format(one.spec)
                        writers[split] = ShardWriter(self.entry / "shards", name, format, files)
                    rows, numbers = staged.take(at), chunk.rows_before + at
                    assert rows.targets is not None
                    positives = int(schema.tasks[0].is_positive(rows.targets[:, 0]).sum())
                    writers[split].append(
                        one.transform(rows, numbers if split == "train" else None), positives
                    )
                    counts.update(_count_unknown(one, rows, split))
                    if parent and split == "train" and not chunk.is_held_back:
                        counts.update(_count_unknown(parent, rows, "parent"))
                    if split in SPLITS[1:] and (sample := self._sample(rows, numbers, split)).size:
                        name, folder = f"{split}-{chunk.name}.arrow", self.entry / "samples"
                        samples.setdefault(split, []).append(name)
                        write_rows(folder, name, sample)
                        # A file of its own stays held out for good.
                        if chunk.source == "train" and not chunk.is_learnt:
                            held.append(extent_of(sample) | {"file": log.add(folder.read(name))})
        shards = {split: writer.shard.model_dump() for split, writer in writers.items()}
        return {"shards": shards, "samples": samples, "counts": counts, "held": held}

    def _shuffled(self, chunk: Chunk, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Shuffle within each block that was read, so that joining blocks changes no order."""
        rows = rows[np.argsort(uniform(chunk.rows_before + rows, self.seed, _SHUFFLE))]
        if len(chunk.blocks) == 1:
            return rows
        return rows[np.argsort(chunk.block_numbers[rows], kind="stable")]

    def _sample(self, rows: ParsedRows, numbers: NDArray[np.int64], split: str) -> ParsedRows:
        """Draw the rows that are kept parsed: whole groups, where there are many."""
        by_group = rows.groups is not None and len(np.unique(rows.groups)) > 1000
        units = or_alone(np.asarray(rows.groups), numbers) if by_group else numbers
        draws = uniform(units, self.seed, _SAMPLE)
        rows = rows.take(np.flatnonzero(draws < SAMPLE_ROWS / self.sizes[split]))
        timestamps = [
            np.asarray(rows.columns[one.name]) for one in self.encoder.spec.reading.timestamps
        ]
        times = next((one for one in (rows.times, *timestamps) if one is not None), None)
        return trimmed(replace(rows, times=times))


def _opened(stored: StoredEncoder) -> Encoder:
    for table in stored.spec.vocabularies:
        stored.part("vocabulary", table)  # which downloads it
    encoder = Encoder(stored.spec, stored.folder.folder)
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


def _count_unknown(encoder: Encoder, rows: ParsedRows, split: str) -> dict[str, int]:
    """Count each vocabulary's column's values that are not missing, and those with no row."""
    counts = {}
    for one in encoder.spec.id_fields:
        tokens = rows.columns.get(one.input)
        if one.vocabulary and isinstance(tokens, Tokens):
            unknown = encoder.vocabularies[one.table].find(tokens.keys) == 0
            blanks = np.flatnonzero(tokens.is_blank).tolist()
            unknown[blanks] = False
            missing = sum(np.count_nonzero(tokens.codes == blank) for blank in blanks)
            counts[f"{split}/values/{one.input}"] = len(tokens.codes) - int(missing)
            counts[f"{split}/unknown/{one.input}"] = int(
                np.count_nonzero(unknown.take(tokens.codes))
            )
    return counts


def _oov_rate(counts: Counter[str], split: str, name: str) -> float | None:
    if f"{split}/values/{name}" not in counts:
        return None
    return counts[f"{split}/unknown/{name}"] / max(counts[f"{split}/values/{name}"], 1)


def describe(
    inputs: InputFiles,
    staged: Staged,
    encoder: StoredEncoder,
    counts: Counter[str],
    state: StateStatistics | None,
    events: EventStatistics,
) -> Statistics:
    """Gather what `prepare` reports."""
    spec, rows = encoder.spec, sum(chunk.rows for chunk in staged.chunks)
    table_rows: Counter[str] = Counter()
    for one in spec.id_fields:
        table_rows[one.input] += spec.layout.tables[one.table]
    columns = (
        ColumnStatistics(
            name=one.name,
            kind=one.kind,
            table_rows=table_rows[one.name],
            missing_rate=spec.missing_rates[one.name],
            oov_rates={x: r for x in SPLITS if (r := _oov_rate(counts, x, one.name)) is not None},
        )
        for one in spec.reading.inputs
    )
    joins = (
        JoinStatistics(
            origin=inputs.files[name][0].name.rpartition("/")[2],
            key=inputs.joins[name].key,
            columns=tuple(supplied),
            match_rate=staged.matched[name] / rows,
        )
        for name, supplied in staged.supplied.items()
    )
    return Statistics(
        columns=tuple(columns),
        skipped_rows=staged.skipped,
        first_skipped=staged.first_fault,
        negative_keep=spec.negative_keep,
        drift=tuple(_drift(encoder, inputs.parent, counts)) if inputs.parent else (),
        joins=tuple(joins),
        state=state,
        events=events,
        remarks=staged.remarks,
    )


def _drift(own: StoredEncoder, parent: EncoderSpec, counts: Counter[str]) -> Iterator[ColumnDrift]:
    tables = {one.input: one.table for one in own.spec.id_fields if one.vocabulary}
    for name, missing_rate in own.spec.missing_rates.items():
        fresh, former_rows = np.zeros(0, np.int32), 0
        if name in tables:
            fresh = IdStatistics.load(own.part("history", tables[name])).fresh_rows
            former_rows = parent.layout.tables.get(tables[name], 0)
        yield ColumnDrift(
            name=name,
            oov_rate=_oov_rate(counts, "parent", name),
            missing_rate=missing_rate,
            parent_missing_rate=parent.missing_rates.get(name, missing_rate),
            added=len(fresh),
            evicted=int((fresh < former_rows).sum()),
        )
