"""The third stage: fitting the encoder to the training rows, a task for each table and number."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import log
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from xcrossnet_rec.columns.base import Column, Training, take
from xcrossnet_rec.columns.category.kind import Ids, tokens_uses
from xcrossnet_rec.columns.cells import Tokens
from xcrossnet_rec.columns.transforms import Transforms
from xcrossnet_rec.columns.vocabulary import (
    Admission,
    Counts,
    History,
    Keys,
    Vocabulary,
    locate,
    total_counts,
)
from xcrossnet_rec.config.data import DataConfig
from xcrossnet_rec.data.cleaning import Schema
from xcrossnet_rec.data.encoder import Encoder, EncoderSpec, part_path
from xcrossnet_rec.data.executors.base import Executor
from xcrossnet_rec.data.executors.threads import until_cancelled
from xcrossnet_rec.data.layout import Layout
from xcrossnet_rec.data.prepare.features import definitions, vocabulary_columns
from xcrossnet_rec.data.prepare.splitting import TrainingRows
from xcrossnet_rec.hashing import uniform

SAMPLE_ROWS = 1_000_000
"""Scalers and quantiles are fitted to about this many training rows, or to all if fewer."""
_SAMPLE = 3  # keeps this use of the seed apart from the others


@dataclass(frozen=True)
class Fitting:
    data: DataConfig
    features: dict[str, Column]
    training: TrainingRows
    folder: Path
    parent: Encoder | None

    @property
    def generation(self) -> int:
        return self.parent.spec.generation + 1 if self.parent else 0

    def fit(self, executor: Executor, side_tables: tuple[str, ...]) -> EncoderSpec:
        """Write the vocabularies into `folder`. A parent's transforms stay as they are."""
        features, training, parent = self.features, self.training, self.parent
        counted = vocabulary_columns(features)
        tables = list(dict.fromkeys([*(parent.spec.vocabularies if parent else ()), *counted]))
        executor.map(
            lambda table: self._fit_table(tables.index(table), table, counted[table]),
            tables,
            stage="vocabularies",
        )
        vocabularies = {
            table: Vocabulary.load(part_path(self.folder, "vocabulary", position))
            for position, table in enumerate(tables)
        }
        cells = Training(self.data, training.rows, self._cells, vocabularies)
        new = [c for c in features.values() if not (parent and c.name in parent.spec.definitions)]

        def gather(stage: str, fit: Callable[[Column], Transforms]) -> Transforms:
            results = executor.map(lambda one: fit(one).model_dump(mode="json"), new, stage=stage)
            return sum(map(Transforms.parse, results), Transforms())

        fitted = parent.spec if parent else Transforms()
        fitted += gather("fit", lambda column: column.fit(cells))
        fitted += gather("extend", lambda column: column.extend(cells, fitted))
        sampling = self.data.negative_sampling
        correct = sampling.splits == "train" if sampling.correct is None else sampling.correct
        layout = Layout.of(
            fitted,
            vocabularies,
            training.mean_lengths,
            positive_rate=training.positives / training.rows,
            logit_offset=log(training.negative_keep) if correct else 0.0,
        )
        return EncoderSpec(
            **dict(fitted),
            reading=Schema.of(self.data),
            layout=layout,
            vocabularies=tuple(tables),
            side_tables=side_tables,
            generation=self.generation,
            definitions=definitions(features),
            negative_keep=training.negative_keep,
            missing_rates=training.missing_rates,
        )

    def _cells(self, name: str, sampled: bool) -> Iterator[Any]:
        share = SAMPLE_ROWS / self.training.rows if sampled else 1
        for chunk in until_cancelled(self.training.chunks):
            rows = chunk.rows_of("train")
            if share < 1:
                rows = rows[
                    uniform(chunk.rows_before + rows, self.data.split.seed, _SAMPLE) < share
                ]
            yield take(chunk.column(name), rows)

    def _fit_table(self, position: int, table: str, columns: list[Ids]) -> None:
        def counted() -> Iterator[tuple[Keys, Counts]]:
            for name in names:
                for tokens in self._cells(name, False):
                    counts = tokens_uses(tokens)
                    real = (counts > 0) & ~(tokens.is_blank & self.data.missing_is_oov)
                    yield tokens.keys[real], counts[real]

        column, names = columns[0], [one.name for one in columns]
        parent = self.parent if self.parent and table in self.parent.vocabularies else None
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
