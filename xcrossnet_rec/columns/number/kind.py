"""`kind: number`."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field

from xcrossnet_rec.cells import parse_numbers
from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.columns.base import Column, DataSection, TrainingData
from xcrossnet_rec.columns.number import fitting, following, graph
from xcrossnet_rec.columns.number.recognition import recognise_number
from xcrossnet_rec.columns.number.transforms import Bucketed, Ranked, Scaled
from xcrossnet_rec.columns.transforms import Transforms
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.settings import as_several

Scale = Literal["log", "standard", "quantile", "none"]
Buckets = Literal["none", "fcn", "quantile"]
Bins = Annotated[int, Field(ge=2, le=10_000)]

_PLAIN_DIGITS = re.compile(r"[-0-9.]*")


class Number(Column):
    scale: Scale | None = None
    """Unset: `data.scale`."""
    fill: float | None = None
    """Unset: `data.fill`."""
    buckets: Buckets | None = None
    """Unset: `data.buckets`."""
    bins: Bins | None = None
    """Unset: `data.bins`."""
    missing: Annotated[tuple[float, ...], BeforeValidator(as_several)] | None = None
    """Numbers that stand for none, such as `[-1]` for "never". They stay off the scale."""

    tensor: ClassVar[str] = "numbers"
    datatype: ClassVar[str] = "FP32"
    recognise: ClassVar[Any] = staticmethod(recognise_number)
    to_graph: ClassVar[Any] = staticmethod(graph.add_numbers)

    def resolve(self, name: str, data: DataSection) -> Self:
        resolved = super().resolve(name, data)
        columns = filter(None, data.columns.values())
        if all(isinstance(c, Number) and (c.buckets or data.buckets) == "none" for c in columns):
            return resolved.model_copy(update={"buckets": "quantile"})  # a model needs a field
        if resolved.scale == resolved.buckets == "none":
            raise UserError(f"data.columns.{name} has neither a scale nor buckets. Give it one.")
        return resolved

    def parse(self, cells: Any, format: FormatConfig) -> NDArray[np.float32]:
        numbers = parse_numbers(cells, format)
        is_sentinel = np.isin(numbers, np.array(self.missing or (), np.float32))
        return np.where(is_sentinel, np.float32("nan"), numbers) if self.missing else numbers

    @classmethod
    def shortcut(
        cls, columns: Sequence[Self], cells: list[Any], format: FormatConfig
    ) -> NDArray[np.float32] | None:
        types = set(map(type, cells)) - {type(None)}
        if types <= {str} and format.decimal != ",":
            if not _PLAIN_DIGITS.fullmatch("".join(filter(None, cells))):
                return None
            cells = [cell or None for cell in cells]
        elif not types <= {int, float}:
            return None
        with np.errstate(over="ignore"):  # the graph clips infinities
            return np.array(cells, np.float64).astype(np.float32).reshape(-1, len(columns))

    def fit(self, training: TrainingData) -> Transforms:
        name, field = self.name, training.free_name(f"{self.name}_bucket")
        sample = np.concatenate([np.zeros(0, np.float32), *training.read(name, True)])
        dense, fields = [], []
        if self.scale != "none":
            dense.append(
                fitting.fit_scaler(name, sample, self.scale, self.fill, training.data.clip)
            )
        if self.buckets == "quantile":
            fields.append(fitting.fit_quantile_buckets(field, name, sample, self.bins or 2))
        elif self.buckets == "fcn":
            numbers = training.read(name, False)
            fields.append(fitting.fit_fcn_buckets(field, name, numbers, training.data.min_count))
        return Transforms(dense=tuple(dense), fields=tuple(fields))

    def follow(self, training: TrainingData, earlier: Transforms) -> Transforms:
        sample = np.concatenate([np.zeros(0, np.float32), *training.read(self.name, True)])

        def moved(one: Any) -> Any:
            if isinstance(one, Scaled):
                return following.follow_scaler(one, sample, self.fill)
            is_ranked = isinstance(one, Ranked) or (
                isinstance(one, Bucketed) and self.buckets == "quantile"
            )
            return following.follow_edges(one, sample) if is_ranked else one

        return Transforms(
            dense=tuple(map(moved, earlier.dense)), fields=tuple(map(moved, earlier.fields))
        )

    def example(self, row: int, _: Any) -> Any:
        return row**2 + 1
