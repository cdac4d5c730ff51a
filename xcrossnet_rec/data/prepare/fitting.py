"""The third stage: fitting the encoder to the training rows, a task for each table and number."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import log
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from xcrossnet_rec.columns import scalers
from xcrossnet_rec.columns.cells import Tokens
from xcrossnet_rec.columns.transforms import (
    CALENDAR_ROWS,
    Bucketed,
    Calendar,
    Frequency,
    Hashed,
    Lookup,
)
from xcrossnet_rec.columns.vocabulary import (
    Admission,
    Counts,
    History,
    Keys,
    Vocabulary,
    locate,
    total_counts,
)
from xcrossnet_rec.config.data import ColumnConfig, DataConfig
from xcrossnet_rec.data.cleaning import Schema
from xcrossnet_rec.data.encoder import Encoder, EncoderSpec, part_path
from xcrossnet_rec.data.layout import Layout, SparseField
from xcrossnet_rec.data.prepare.executor import Crew
from xcrossnet_rec.data.prepare.features import (
    bucket_field,
    calendar_field,
    definitions,
    shared_tables,
)
from xcrossnet_rec.data.prepare.splitting import TrainingRows
from xcrossnet_rec.hashing import uniform

SAMPLE_ROWS = 1_000_000
"""Scalers and quantiles are fitted to about this many training rows, or to all if fewer."""
_SAMPLE = 3  # keeps this use of the seed apart from the others


@dataclass(frozen=True)
class Fitting:
    data: DataConfig
    features: dict[str, ColumnConfig]
    training: TrainingRows
    crew: Crew
    folder: Path
    parent: Encoder | None

    @property
    def generation(self) -> int:
        return self.parent.spec.generation + 1 if self.parent else 0

    def fit(self, side_tables: tuple[str, ...]) -> EncoderSpec:
        """Write the vocabularies into `folder`. A parent's transforms stay as they are."""
        features, training, parent = self.features, self.training, self.parent
        feeding = shared_tables(features)
        tables = [table for table in feeding if not features[feeding[table][0]].hash_size]
        tables = list(parent.spec.vocabularies) if parent else tables
        numbers = [] if parent else [name for name in features if features[name].kind == "number"]
        tasks = [partial(self._fit_table, at, one, feeding[one]) for at, one in enumerate(tables)]
        results = self.crew.share("fit", [*tasks, *(partial(self._fit_number, n) for n in numbers)])
        sizes = dict(zip(tables, results, strict=False))
        fitted = dict(zip(numbers, results[len(tables) :], strict=True))

        fields = parent.spec.fields if parent else tuple(self._fields(fitted))
        dense = (
            parent.spec.dense if parent else [x["dense"] for x in fitted.values() if "dense" in x]
        )
        if not (dense or parent) and self.data.frequency_dense:
            plain = [x for x in fields if x.table in sizes and features[x.input].kind == "category"]
            weighing = [partial(self._fit_frequency, x, tables.index(x.table)) for x in plain]
            dense = self.crew.share("weigh", weighing)
        sampling = self.data.negative_sampling
        correct = sampling.splits == "train" if sampling.correct is None else sampling.correct
        layout = Layout(
            dense=tuple(dict(value)["name"] for value in dense),
            fields=tuple(
                SparseField(
                    name=field.name,
                    table=field.table,
                    pooling=field.pooling,
                    ids_per_row=training.mean_lengths.get(field.input, 1.0),
                )
                for field in fields
            ),
            tables={field.table: sizes.get(field.table) or _fixed_rows(field) for field in fields},
            positive_rate=training.positives / training.rows,
            logit_offset=log(training.negative_keep) if correct else 0.0,
        )
        return EncoderSpec(
            reading=Schema.of(self.data),
            dense=tuple(dense),
            fields=fields,
            layout=layout,
            vocabularies=tuple(tables),
            side_tables=side_tables,
            generation=self.generation,
            definitions=definitions(features),
            negative_keep=training.negative_keep,
            missing_rates=training.missing_rates,
        )

    def _fields(self, fitted: dict[str, Any]) -> Iterator[Any]:
        for name, column in self.features.items():
            if column.table is not None:
                keys: Any = {"name": name, "input": name, "table": column.table}
                keys["pooling"] = column.pooling or "sum"
                yield Hashed(size=column.hash_size, **keys) if column.hash_size else Lookup(**keys)
            for part in column.parts or ():
                field = calendar_field(name, part)
                yield Calendar(name=field, input=name, table=field, part=part)
            if "buckets" in fitted.get(name, ()):
                yield Bucketed(**fitted[name]["buckets"])

    def _numbers(self, name: str, share: float = 1.0) -> Iterator[scalers.Numbers]:
        for chunk in self.crew.checked(self.training.chunks):
            rows = chunk.rows_of("train")
            if share < 1:
                rows = rows[
                    uniform(chunk.rows_before + rows, self.data.split.seed, _SAMPLE) < share
                ]
            yield np.asarray(chunk.column(name))[rows]

    def _fit_number(self, name: str) -> dict[str, Any]:
        column, field = self.features[name], bucket_field(name)
        sample = np.concatenate(list(self._numbers(name, SAMPLE_ROWS / self.training.rows)))
        fitted: dict[str, Any] = {}
        if column.scale != "none":
            fitted["dense"] = scalers.fit_scaler(name, column, sample, self.data.clip)
        if column.buckets == "quantile":
            fitted["buckets"] = scalers.fit_quantile_buckets(field, name, sample, column.bins or 2)
        elif column.buckets == "fcn":
            numbers = self._numbers(name)
            fitted["buckets"] = scalers.fit_fcn_buckets(field, name, numbers, self.data.min_count)
        return {key: transform.model_dump() for key, transform in fitted.items()}

    def _counts(self, name: str) -> Iterator[tuple[Tokens, Counts]]:
        """Each chunk's distinct values, and how often its training rows hold each."""
        for chunk in self.crew.checked(self.training.chunks):
            tokens = chunk.column(name)
            assert isinstance(tokens, Tokens)
            codes = tokens.take(chunk.rows_of("train")).codes
            yield tokens, np.bincount(codes, minlength=len(tokens.keys))

    def _fit_table(self, position: int, table: str, names: list[str]) -> int:
        def counted() -> Iterator[tuple[Keys, Counts]]:
            for name in names:
                for tokens, counts in self._counts(name):
                    real = (counts > 0) & ~(tokens.is_blank & self.data.missing_is_oov)
                    yield tokens.keys[real], counts[real]

        column, parent = self.features[names[0]], self.parent
        rule = Admission(
            column.min_count or 1, column.max_size, self.data.max_waiting, self.generation
        )
        vocabulary, history = rule.apply(
            parent.vocabularies[table] if parent else Vocabulary.empty(),
            parent.history(table) if parent else History.empty(),
            total_counts(counted()),
            partial(self._texts, names),
        )
        vocabulary.save(part_path(self.folder, "vocabulary", position))
        history.save(part_path(self.folder, "history", position))
        return len(vocabulary)

    def _texts(self, names: list[str], keys: Keys) -> pa.Array:
        """The text of each of these keys. Counting by key alone kept rare texts out of memory."""
        texts, order = [pa.array([], pa.large_string())], np.full(len(keys), -1)
        found = 0
        for chunk, name in ((chunk, name) for chunk in self.training.chunks for name in names):
            if found == len(keys):
                break
            tokens = chunk.column(name)
            assert isinstance(tokens, Tokens)
            positions, new = locate(tokens.keys, keys)
            new &= order[positions] < 0
            texts.append(tokens.values.take(np.flatnonzero(new)).cast(pa.large_string()))
            order[positions[new]] = found + np.arange(len(texts[-1]))
            found += len(texts[-1])
        return pa.concat_arrays(texts).take(order)

    def _fit_frequency(self, field: Any, position: int) -> dict[str, Any]:
        vocabulary = Vocabulary.load(part_path(self.folder, "vocabulary", position))
        uses = np.zeros(len(vocabulary), np.int64)
        for tokens, counts in self._counts(field.input):
            np.add.at(uses, vocabulary.find(tokens.keys), counts)
        spread = scalers.moments(vocabulary.frequency[uses > 0].astype(np.float64), uses[uses > 0])
        name, clip = f"{field.name}_frequency", self.data.clip
        return Frequency(
            name=name, field=field.name, table=field.table, clip=clip, **spread
        ).model_dump()


def _fixed_rows(field: Any) -> int:
    if isinstance(field, Calendar):
        return CALENDAR_ROWS[field.part]
    return int(field.size if isinstance(field, Hashed) else max(*field.rows, field.missing) + 1)
