"""What encoded rows look like: all that training knows of the data."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from xcrossnet_rec.columns.transforms import Transforms
from xcrossnet_rec.columns.vocabulary import Vocabulary
from xcrossnet_rec.settings import Settings
from xcrossnet_rec.tasks.outcomes import Outcomes
from xcrossnet_rec.tasks.registry import AnyTask


class IdField(Settings):
    name: str
    table: str
    ids_per_row: float = 1.0
    """The mean number of ids."""


class SparseField(IdField):
    """One of the N inputs that is looked up in a table, and pooled."""

    pooling: Literal["sum", "mean"] = "sum"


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
    sequences: tuple[SequenceField, ...] = ()
    vectors: dict[str, int] = Field(default_factory=dict)
    """Each vector's length. Together they are V long."""
    tasks: tuple[AnyTask, ...] = ()
    """Fitted, and the main one first. Left out: one binary task at `positive_rate`."""
    positive_rate: float
    """Among the rows that are trained on, so after any down-sampling."""
    logit_offset: float = 0.0
    """Added to a logit outside training, to undo negative down-sampling."""

    @model_validator(mode="before")
    @classmethod
    def _one_task_by_default(cls, values: Any) -> Any:
        click = {"kind": "binary", "name": "label", "mean": dict(values).get("positive_rate")}
        return {"tasks": [click], **dict(values)}

    @property
    def outcomes(self) -> Outcomes:
        return Outcomes(self.tasks, self.logit_offset)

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
            **others,
        )


@dataclass(frozen=True)
class Rows:
    """B encoded rows, with the ids laid out as TorchRec's jagged tensors want them."""

    dense: NDArray[np.float32]  # [B, M]
    ids: NDArray[np.int64]  # [lengths.sum()]: field by field, and within a field row by row
    lengths: NDArray[np.int32]  # [N + S, B]: the fields, then the sequences
    targets: NDArray[np.float32] | None = None  # [B, T], NaN where a label is missing
    weights: NDArray[np.float32] | None = None  # [B]
    groups: NDArray[np.int64] | None = None  # [B], equal where the group column is equal
    vectors: NDArray[np.float32] | None = None  # [B, V], side by side; zeros where missing

    def __len__(self) -> int:
        return len(self.dense)

    @property
    def labels(self) -> NDArray[np.float32] | None:
        """`[B]`, the main task's."""
        return None if self.targets is None else np.ascontiguousarray(self.targets[:, 0])

    def divisors(self, layout: Layout) -> NDArray[np.float32] | None:
        """`[B, N, 1]`, which turns summed embeddings into means. None if no field is a mean."""
        is_mean = np.array([field.pooling == "mean" for field in layout.fields])
        if not is_mean.any():
            return None
        return np.where(is_mean, self.lengths[: len(is_mean)].T.clip(min=1), 1).astype(np.float32)[
            ..., None
        ]

    def cut(self, start: int, stop: int) -> "Rows":
        """The rows from `start` up to `stop`."""
        start, stop = min(start, len(self)), min(stop, len(self))
        firsts = np.arange(len(self.lengths)) * len(self)
        ends = zip(self._offsets[firsts + start], self._offsets[firsts + stop], strict=True)
        columns: list[Any] = [self.targets, self.weights, self.groups, self.vectors]
        return Rows(
            self.dense[start:stop],
            np.concatenate([self.ids[first:last] for first, last in ends]),
            self.lengths[:, start:stop],
            *(None if column is None else column[start:stop] for column in columns),
        )

    @cached_property
    def _offsets(self) -> NDArray[np.int64]:
        return np.append(0, self.lengths.cumsum(dtype=np.int64))
