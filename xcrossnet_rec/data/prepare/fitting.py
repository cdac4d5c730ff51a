"""Fitting the encoder to the training rows, a task for each column."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import log
from typing import Any

from xcrossnet_rec.columns.base import Column, TrainingData, take
from xcrossnet_rec.columns.transforms import Transforms
from xcrossnet_rec.columns.vocabulary import Vocabulary
from xcrossnet_rec.config.data import DataConfig
from xcrossnet_rec.data.encoder import EncoderSpec, part_name
from xcrossnet_rec.data.executors.base import Executor
from xcrossnet_rec.data.executors.threads import until_cancelled
from xcrossnet_rec.data.executors.workspace import Workspace
from xcrossnet_rec.data.layout import Layout
from xcrossnet_rec.data.prepare.features import definitions, vocabulary_columns
from xcrossnet_rec.data.prepare.splitting import TrainingRows
from xcrossnet_rec.data.row_parser import Schema
from xcrossnet_rec.data.sides import feature_sides
from xcrossnet_rec.hashing import uniform
from xcrossnet_rec.tasks.outcomes import Outcomes

SAMPLE_ROWS = 1_000_000
"""Scalers and quantiles are fitted to about this many training rows, or to all if fewer."""
_SAMPLE = 3  # keeps this use of the seed apart from the others


@dataclass(frozen=True)
class StoredVocabularies(Mapping[str, Vocabulary]):
    """Each is opened when it is asked for, on whichever machine."""

    folder: Workspace
    tables: Sequence[str]

    def __getitem__(self, table: str) -> Vocabulary:
        if table not in self.tables:
            raise KeyError(table)
        return Vocabulary.load(self.folder.read(part_name("vocabulary", self.tables.index(table))))

    def __iter__(self) -> Iterator[str]:
        return iter(self.tables)

    def __len__(self) -> int:
        return len(self.tables)


def fit_encoder(
    executor: Executor,
    data: DataConfig,
    schema: Schema,
    training: TrainingRows,
    vocabularies: StoredVocabularies,
    parent: EncoderSpec | None,
    side_tables: tuple[str, ...],
    join_keys: Mapping[str, Sequence[str]],
) -> EncoderSpec:
    """A parent's transforms keep their places, and follow what has drifted."""

    def read(name: str, sampled: bool) -> Iterator[Any]:
        share = SAMPLE_ROWS / training.rows if sampled else 1
        for chunk in until_cancelled(training.chunks):
            rows = chunk.rows_of("train")
            if share < 1:
                rows = rows[uniform(chunk.rows_before + rows, data.split.seed, _SAMPLE) < share]
            yield take(chunk.column(name), rows)

    features, cells = data.features, TrainingData(data, training.rows, read, vocabularies)
    new = [one for one in features.values() if not (parent and one.name in parent.definitions)]

    def gather(
        stage: str, fit: Callable[[Column], Transforms], of: list[Column] = new
    ) -> Transforms:
        results = executor.map(lambda one: fit(one).model_dump(mode="json"), of, stage=stage)
        return sum(map(Transforms.parse, results), Transforms())

    outcomes = Outcomes(data.tasks).with_gaps(training.gaps)
    tasks = outcomes.fitted(training.sums, parent.layout.tasks if parent else ())
    fitted = Transforms()
    if parent:
        kept = [features[name] for name in parent.definitions]
        fitted = parent.updated(
            gather("follow", lambda one: one.follow(cells, parent.of_input(one.name)), kept)
        )
    fitted += gather("fit", lambda column: column.fit(cells))
    fitted += gather("extend", lambda column: column.extend(cells, fitted))
    hiding = [x for xs in vocabulary_columns(features).values() for x in xs if data.min_oov_share]
    shares = executor.map(lambda column: column.hidden_share(cells), hiding, stage="unknown ids")
    layout = Layout.of(
        fitted,
        vocabularies,
        training.mean_lengths,
        tasks=tasks,
        positive_rate=training.positives / training.rows,
        logit_offset=log(training.corrected_keep),
        sides=feature_sides(fitted, data, schema.item, join_keys),
    )
    return EncoderSpec(
        **dict(fitted),
        reading=schema.model_copy(update={"tasks": outcomes.tasks}),  # for a bundle's metrics
        layout=layout,
        vocabularies=tuple(vocabularies),
        side_tables=side_tables,
        hidden_shares={x.name: share for x, share in zip(hiding, shares, strict=True) if share},
        generation=parent.generation + 1 if parent else 0,
        definitions=definitions(features),
        negative_keep=training.negative_keep,
        missing_rates=training.missing_rates,
    )
