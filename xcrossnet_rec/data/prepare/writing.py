"""The last stage: staged chunks through the fitted encoder into shards, counted on the way."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from xcrossnet_rec.columns.cells import Tokens
from xcrossnet_rec.data.cleaning import CleanRows
from xcrossnet_rec.data.encoder import Encoder
from xcrossnet_rec.data.executors.base import Executor
from xcrossnet_rec.data.executors.threads import until_cancelled
from xcrossnet_rec.data.prepare.staging import SPLITS, Chunk
from xcrossnet_rec.data.store.dataset import (
    PARENT_VALID,
    ColumnDrift,
    ColumnStatistics,
    StoredSplit,
)
from xcrossnet_rec.data.store.shards import MAX_SHARDS, RecordFormat, Shard, ShardWriter
from xcrossnet_rec.hashing import uniform

_SHUFFLE = 4  # keeps this use of the seed apart from the others


def write_shards(
    executor: Executor,
    chunks: Sequence[Chunk],
    folder: Path,
    encoder: Encoder,
    parent: Encoder | None,
    seed: int,
) -> tuple[dict[str, StoredSplit], Counter[str]]:
    """The stored splits, and the counts that `describe_columns` and `describe_drift` read."""
    encoders = dict.fromkeys(SPLITS, encoder) | ({PARENT_VALID: parent} if parent else {})
    formats = {name: _record_format(encoder, one) for name, one in encoders.items()}
    names = [one.name for one in encoder.spec.reading.inputs]

    def write(number: int) -> dict[str, Any]:
        writers: dict[str, ShardWriter] = {}
        counts: Counter[str] = Counter()
        with ExitStack() as files:
            for chunk in until_cancelled(chunks[number * size : (number + 1) * size]):
                staged = chunk.read(names)
                for split, one in encoders.items():
                    at = chunk.rows_of("valid" if split == PARENT_VALID else split)
                    if not len(at):
                        continue
                    if split == "train":
                        at = at[np.argsort(uniform(chunk.rows_before + at, seed, _SHUFFLE))]
                    if split not in writers:
                        path = folder / f"{split}-{number}"
                        writers[split] = ShardWriter(path, formats[split], files)
                    rows = staged.take(at)
                    writers[split].append(one.transform(rows))
                    counts.update(_count_unknown(one, rows, split))
                    if parent and split == "train":
                        counts.update(_count_unknown(parent, rows, "parent"))
        shards = {split: writer.shard.model_dump() for split, writer in writers.items()}
        return {"shards": shards, "counts": counts}

    size = -(-len(chunks) // MAX_SHARDS)
    results = executor.map(write, range(-(-len(chunks) // size)), stage="encode")
    splits, totals = {}, Counter[str]()
    for result in results:
        totals.update(result["counts"])
    for split, format in formats.items():
        if shards := [Shard(**one["shards"][split]) for one in results if split in one["shards"]]:
            splits[split] = StoredSplit(record=format, shards=tuple(shards))
    return splits, totals


def _record_format(reader: Encoder, encoder: Encoder) -> RecordFormat:
    """For rows that were read by `reader`'s schema, and are encoded by `encoder`."""
    schema, fields = reader.spec.reading, encoder.spec.id_fields
    listed = {one.name for one in schema.inputs if one.is_jagged}
    ids = [np.min_scalar_type(encoder.layout.tables[field.table] - 1).str for field in fields]
    lists = [at for at, field in enumerate(fields) if field.input in listed]
    return RecordFormat(
        dense=len(encoder.spec.dense),
        fields=tuple("<u2" if at in lists else kind for at, kind in enumerate(ids)),
        lists=tuple(lists),
        weights=schema.weight is not None,
        groups=schema.group is not None,
    )


def _count_unknown(encoder: Encoder, rows: CleanRows, split: str) -> dict[str, int]:
    """For each vocabulary's column, its values that are not missing, and those with no row."""
    counts = {}
    for field in encoder.spec.id_fields:
        tokens = rows.columns.get(field.input)
        if field.vocabulary and isinstance(tokens, Tokens):
            uses = np.bincount(tokens.codes, minlength=len(tokens.keys)) * ~tokens.is_blank
            used = np.flatnonzero(uses)
            unknown = encoder.vocabularies[field.table].find(tokens.keys[used]) == 0
            counts[f"{split}/values/{field.input}"] = int(uses.sum())
            counts[f"{split}/unknown/{field.input}"] = int(uses[used[unknown]].sum())
    return counts


def _oov_rate(counts: Counter[str], split: str, name: str) -> float | None:
    if f"{split}/values/{name}" not in counts:
        return None
    return counts[f"{split}/unknown/{name}"] / max(counts[f"{split}/values/{name}"], 1)


def describe_columns(encoder: Encoder, counts: Counter[str]) -> tuple[ColumnStatistics, ...]:
    table_rows: Counter[str] = Counter()
    for field in encoder.spec.id_fields:
        table_rows[field.input] += encoder.layout.tables[field.table]
    columns = []
    for one in encoder.spec.reading.inputs:
        rates = {split: _oov_rate(counts, split, one.name) for split in SPLITS}
        columns.append(
            ColumnStatistics(
                name=one.name,
                kind=one.kind,
                table_rows=table_rows[one.name],
                missing_rate=encoder.spec.missing_rates[one.name],
                oov_rates={split: rate for split, rate in rates.items() if rate is not None},
            )
        )
    return tuple(columns)


def describe_drift(
    encoder: Encoder, parent: Encoder, counts: Counter[str]
) -> tuple[ColumnDrift, ...]:
    tables = {field.input: field.table for field in encoder.spec.id_fields if field.vocabulary}
    drift = []
    for name, missing_rate in encoder.spec.missing_rates.items():
        fresh, former_rows = np.zeros(0, np.int32), 0
        if name in tables:
            fresh = encoder.history(tables[name]).fresh_rows
            former_rows = parent.layout.tables[tables[name]]
        drift.append(
            ColumnDrift(
                name=name,
                oov_rate=_oov_rate(counts, "parent", name),
                missing_rate=missing_rate,
                parent_missing_rate=parent.spec.missing_rates[name],
                added=len(fresh),
                evicted=int((fresh < former_rows).sum()),
            )
        )
    return tuple(drift)
