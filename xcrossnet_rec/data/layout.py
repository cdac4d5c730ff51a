"""What encoded rows look like: all that training knows of the data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from xcrossnet_rec.columns.transforms import Transforms
from xcrossnet_rec.columns.vocabulary import Vocabulary
from xcrossnet_rec.config.base import Settings


class SparseField(Settings):
    """One of the N inputs that is looked up in a table."""

    name: str
    table: str
    pooling: Literal["sum", "mean"] = "sum"
    ids_per_row: float = 1.0
    """The mean number of ids, which only a list makes other than one."""


class SequenceField(Settings):
    """One of the S ordered lists of ids, oldest first, that reach the model unpooled."""

    name: str
    table: str
    max_length: int
    target: str | None = None
    """The field that holds the candidate, in the same table."""
    beside: str | None = None
    """The sequence whose items these describe. The two line up from their newest ends."""
    ids_per_row: float = 1.0
    """The mean length."""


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
    positive_rate: float
    """Among the rows that are trained on, so after any down-sampling."""
    logit_offset: float = 0.0
    """Added to a logit outside training, to undo negative down-sampling."""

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
            tables={field.table: field.table_rows(vocabularies) for field in fitted.id_fields},
            **others,
        )


@dataclass(frozen=True)
class Rows:
    """B encoded rows, with the ids laid out as TorchRec's jagged tensors want them."""

    dense: NDArray[np.float32]  # [B, M]
    ids: NDArray[np.int64]  # [lengths.sum()]: field by field, and within a field row by row
    lengths: NDArray[np.int32]  # [N + S, B]: the fields, then the sequences
    labels: NDArray[np.float32] | None = None  # [B]
    weights: NDArray[np.float32] | None = None  # [B]
    groups: NDArray[np.int64] | None = None  # [B], equal where the group column is equal
    vectors: NDArray[np.float32] | None = None  # [B, V], side by side; zeros where missing

    def __len__(self) -> int:
        return len(self.dense)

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
        wanted = np.zeros(self.lengths.shape, dtype=bool)
        wanted[:, start:stop] = True
        columns: list[Any] = [self.labels, self.weights, self.groups, self.vectors]
        return Rows(
            self.dense[start:stop],
            self.ids[np.repeat(wanted, self.lengths.reshape(-1))],
            self.lengths[:, start:stop],
            *(None if column is None else column[start:stop] for column in columns),
        )
