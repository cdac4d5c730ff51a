"""Encoded rows and their layout, which are all that training knows of the data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from xcrossnet_rec.arrays import spans, starts_of
from xcrossnet_rec.columns.standard_transforms import Keyed
from xcrossnet_rec.columns.transforms import Transforms
from xcrossnet_rec.columns.vocabulary import Vocabulary
from xcrossnet_rec.retrieval.packing import Packed
from xcrossnet_rec.settings import Settings
from xcrossnet_rec.tasks.outcomes import Outcomes
from xcrossnet_rec.tasks.registry import AnyTask

Side = Literal["context", "item", "both"]
"""What decides a feature's value. All the candidates of a context share its `context` features."""


class IdField(Settings):
    name: str
    table: str
    ids_per_row: float = 1.0
    """The mean number of ids."""


class SparseField(IdField):
    """One of the N inputs that is looked up in a table, and pooled."""

    pooling: Literal["sum", "mean"] = "sum"
    is_bias: bool = False
    """Whether it is kept from the network, and only adds to the logits."""


class SequenceField(IdField):
    """One of the S ordered lists of ids, oldest first, that reach the model unpooled."""

    max_length: int
    target: str | None = None
    """The field that holds the candidate, in the same table."""
    beside: str | None = None
    """The sequence whose items these describe. The two line up from their newest ends."""


class Layout(Settings):
    """An encoder's output, described without its vocabularies."""

    dense: tuple[str, ...]
    """The names of the M dense values."""
    fields: tuple[SparseField, ...]
    """At least one."""
    tables: dict[str, int]
    """Each table's number of rows."""
    dynamic: dict[str, int] = Field(default_factory=dict)
    """The `min_count` of each table with a capacity. Encoded rows hold keys for such a table."""
    sequences: tuple[SequenceField, ...] = ()
    vectors: dict[str, int] = Field(default_factory=dict)
    """Each vector's length. Together they are V long."""
    tasks: tuple[AnyTask, ...] = ()
    """Fitted, and the main one first. Left out: one binary task at `positive_rate`."""
    positive_rate: float
    """Among the rows that are trained on, so after any down-sampling."""
    logit_offset: float = 0.0
    """Added to a logit outside training, to undo negative down-sampling."""
    sides: dict[str, Side] = Field(default_factory=dict)
    """By the name of a dense value, field, sequence or vector. One that is left out is `both`."""

    @model_validator(mode="before")
    @classmethod
    def _one_task_by_default(cls, values: Any) -> Any:
        click = {"kind": "binary", "name": "label", "mean": dict(values).get("positive_rate")}
        return {"tasks": [click], **dict(values)}

    @property
    def outcomes(self) -> Outcomes:
        return Outcomes(self.tasks, self.logit_offset)

    @property
    def id_fields(self) -> tuple[IdField, ...]:
        """List the N fields and then the S sequences, as `Rows.lengths` does."""
        return (*self.fields, *self.sequences)

    @property
    def biases(self) -> list[int]:
        """List the places of the fields that are kept from the network, which needs one field."""
        places = [at for at, field in enumerate(self.fields) if field.is_bias]
        return places if len(places) < len(self.fields) else []

    def side(self, name: str) -> Side:
        return self.sides.get(name, "both")

    @classmethod
    def of(
        cls,
        fitted: Transforms,
        vocabularies: Mapping[str, Vocabulary],
        mean_lengths: Mapping[str, float],
        **others: Any,
    ) -> Self:
        def described(field: Any, form: type[Settings]) -> dict[str, Any]:
            keys = field.model_dump(include=set(form.model_fields))
            return keys | {"ids_per_row": mean_lengths.get(field.input, 1.0)}

        return cls(
            dense=tuple(value.name for value in fitted.dense),
            fields=tuple(SparseField(**described(one, SparseField)) for one in fitted.fields),
            sequences=tuple(
                SequenceField(**described(one, SequenceField)) for one in fitted.sequences
            ),
            vectors={vector.name: vector.length for vector in fitted.vectors},
            tables={field.table: field.table_rows(vocabularies) for field in fitted.id_fields},
            dynamic={x.table: x.min_count for x in fitted.id_fields if isinstance(x, Keyed)},
            **others,
        )


@dataclass(frozen=True)
class Rows:
    """B encoded candidates of C contexts, with the ids laid out as jagged tensors want them.

    A context's candidates follow one another, a row each. The first of them holds the ids of the
    context's own fields and sequences, and in the others those are empty.
    """

    dense: NDArray[np.float32]  # [B, M]
    ids: NDArray[np.int64]  # [lengths.sum()]: field by field, and within a field row by row
    lengths: NDArray[np.int32]  # [N + S, B]: the fields, then the sequences
    targets: NDArray[np.float32] | None = None  # [B, T], NaN where a label is missing
    weights: NDArray[np.float32] | None = None  # [B]
    groups: NDArray[np.int64] | None = None  # [B], equal where the group column is equal
    vectors: NDArray[np.float32] | None = None  # [B, V], side by side; zeros where missing
    candidates: NDArray[np.int32] | None = None  # [C], each 1 or more. None: one a context
    packed: Packed | None = None  # for a recommender, whose rows are items and users
    sightings: NDArray[np.int64] | None = None  # [B], for which a row's ids count. None: 1 each

    def __len__(self) -> int:
        return len(self.dense)

    @property
    def labels(self) -> NDArray[np.float32] | None:
        """Return the main task's labels, `[B]`."""
        return None if self.targets is None else np.ascontiguousarray(self.targets[:, 0])

    def ids_by_feature(self) -> list[NDArray[np.int64]]:
        """Split the ids into those of each field and then of each sequence."""
        return np.split(self.ids, self.lengths.sum(axis=1).cumsum()[:-1])

    def mask(self, feature: int, length: int | None = None) -> NDArray[np.bool_]:
        """Mark a feature's ids in `[B, length]`, right-aligned. By default, pad to the longest."""
        lengths = self.lengths[feature]
        return np.arange(length or lengths.max(initial=1), 0, -1) <= lengths[:, None]

    def divisors(self, layout: Layout) -> NDArray[np.float32] | None:
        """Return the `[B, N, 1]` that turns sums into means, or None if no field is a mean."""
        is_mean = np.array([field.pooling == "mean" for field in layout.fields])
        if not is_mean.any():
            return None
        counts = self.lengths[: len(is_mean)].T.clip(min=1)
        return np.where(is_mean, counts, 1).astype(np.float32)[..., None]

    def holders(self, layout: Layout) -> NDArray[np.int64] | None:
        """Find the row that holds each row's ids, `[N + S, B]`, or None if all hold their own."""
        if self.candidates is None:
            return None
        is_shared = np.array([layout.side(one.name) == "context" for one in layout.id_fields])
        firsts = np.repeat(starts_of(self.candidates), self.candidates)
        return np.where(is_shared[:, None], firsts, np.arange(len(self)))

    def flattened(self, layout: Layout) -> "Rows":
        """Give each candidate a copy of its context."""
        if (holders := self.holders(layout)) is None:
            return self
        starts = np.take_along_axis(starts_of(self.lengths), holders, axis=1)
        lengths = np.take_along_axis(self.lengths, holders, axis=1)
        return replace(self, ids=self.ids[spans(starts, lengths)], lengths=lengths, candidates=None)

    def cut(self, start: int, stop: int) -> "Rows":
        """Take the contexts from `start` up to `stop`."""
        candidates = self.candidates
        if candidates is not None:
            candidates, start, stop = (
                candidates[start:stop],
                int(candidates[:start].sum()),
                int(candidates[:stop].sum()),
            )
        start, stop = min(start, len(self)), min(stop, len(self))
        firsts = np.arange(len(self.lengths)) * len(self)
        ends = zip(self._offsets[firsts + start], self._offsets[firsts + stop], strict=True)
        columns: list[Any] = [self.targets, self.weights, self.groups, self.vectors]
        columns = [*(None if one is None else one[start:stop] for one in columns), candidates]
        ids = np.concatenate([self.ids[first:last] for first, last in ends])
        return Rows(self.dense[start:stop], ids, self.lengths[:, start:stop], *columns)

    @cached_property
    def _offsets(self) -> NDArray[np.int64]:
        return np.append(0, self.lengths.cumsum(dtype=np.int64))
