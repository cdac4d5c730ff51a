"""The fitted steps from parsed cells to dense values and table rows.

Each is plain data with a few lines of arithmetic, which the exported graph repeats.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, SerializeAsAny

from xcrossnet_rec.columns.vocabulary import Vocabulary
from xcrossnet_rec.settings import Settings

if TYPE_CHECKING:
    from xcrossnet_rec.export.encoding import GraphEncoder

MISSING = "(missing)"


@dataclass(frozen=True)
class Encoding:
    """Rows on their way through an encoder."""

    cells: Mapping[str, Any]  # by column
    vocabularies: Mapping[str, Vocabulary]
    ids: dict[str, NDArray[np.integer]] = field(default_factory=dict)  # of the fields so far


class Transform(Settings):
    """A subclass is stored under the default of its `type`."""

    type: str
    name: str
    input: str
    """The column that it comes from."""

    types: ClassVar[dict[str, Any]] = {}
    is_number: ClassVar[bool] = False
    """Whether its dense value rises with the cell's number."""

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        if not (stored_as := cls.model_fields["type"]).is_required():
            cls.types[stored_as.default] = cls

    @property
    def columns(self) -> tuple[str, ...]:
        """Those whose cells decide its result."""
        return (self.input,)

    def encode(self, rows: Encoding) -> NDArray[Any]:
        """Dense values `[B]`, or a field's ids: one a row, or all rows' end to end."""
        raise NotImplementedError

    def describe(self, result: Any, vocabularies: Mapping[str, Vocabulary]) -> str:
        """The raw value that one result stands for."""
        return f"({self.type} {result:g})"


class FieldTransform(Transform):
    table: str
    pooling: Literal["sum", "mean"] = "sum"

    @property
    def vocabulary(self) -> str | None:
        """Its table, if that has a vocabulary."""
        return None

    def table_rows(self, vocabularies: Mapping[str, Vocabulary]) -> int:
        raise NotImplementedError

    def combine_in_graph(self, encoder: "GraphEncoder") -> None:
        """For one that is made from other fields: append it, once their columns have been."""


class VectorTransform(Transform):
    """Its result is `[B, length]`."""

    length: int


def _of_its_type(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    if values.get("type") not in Transform.types:
        raise ValueError(f"no kind of column here makes a transform '{values.get('type')}'")
    return Transform.types[values["type"]].model_validate(values)


AnyTransform = Annotated[SerializeAsAny[Transform], BeforeValidator(_of_its_type)]
AnyField = Annotated[SerializeAsAny[FieldTransform], BeforeValidator(_of_its_type)]
AnyVector = Annotated[SerializeAsAny[VectorTransform], BeforeValidator(_of_its_type)]


class Transforms(Settings):
    """What one column, or all, come to."""

    dense: tuple[AnyTransform, ...] = ()
    fields: tuple[AnyField, ...] = ()
    sequences: tuple[AnyField, ...] = ()
    vectors: tuple[AnyVector, ...] = ()

    @property
    def id_fields(self) -> tuple[FieldTransform, ...]:
        """All that are looked up in a table, in the order of `Rows.lengths`."""
        return self.fields + self.sequences

    def of_input(self, name: str) -> "Transforms":
        parts = {part: getattr(self, part) for part in Transforms.model_fields}
        return Transforms(**{k: tuple(x for x in xs if x.input == name) for k, xs in parts.items()})

    def updated(self, other: "Transforms") -> "Transforms":
        """With each of `other`'s in the place of its namesake."""
        parts = {}
        for part in Transforms.model_fields:
            own = (*getattr(self, part), *getattr(other, part))
            parts[part] = tuple({one.name: one for one in own}.values())
        return Transforms(**parts)

    def __add__(self, other: "Transforms") -> "Transforms":
        parts = Transforms.model_fields
        return Transforms(**{part: getattr(self, part) + getattr(other, part) for part in parts})


class Standardised(Transform):
    mean: float
    std: float
    clip: float

    def standardise(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.clip((values - self.mean) / self.std, -self.clip, self.clip)


def moments(values: NDArray[Any], weights: NDArray[Any] | None = None) -> dict[str, Any]:
    """The mean and standard deviation, which is 1 where the values do not vary."""
    if not len(values) or values.min() == values.max():
        return {"mean": float(values[0]) if len(values) else 0.0, "std": 1.0}
    mean = float(np.average(values, weights=weights))
    return {"mean": mean, "std": float(np.average((values - mean) ** 2, weights=weights)) ** 0.5}
