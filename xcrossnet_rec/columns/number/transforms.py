"""A number's transforms.

Edges are float32 values, and a number falls in the interval whose index is the count of edges at
or below it.
"""

from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.columns.transforms import (
    MISSING,
    Encoding,
    FieldTransform,
    Standardised,
    Transform,
)


def signed_log(numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.copysign(np.log(1 + np.abs(numbers)), numbers)


class Scaled(Standardised):
    """A number, after `signed_log` if `log`, standardised and clipped in float64."""

    type: Literal["scaled"] = "scaled"
    log: bool
    missing: float
    """The result for a missing number."""

    is_number: ClassVar[bool] = True

    def encode(self, rows: Encoding) -> NDArray[np.float64]:
        return self.apply(rows.cells[self.input])

    def apply(self, numbers: NDArray[np.float32]) -> NDArray[np.float64]:
        values = numbers.astype(np.float64)
        scaled = self.standardise(signed_log(values) if self.log else values)
        return np.where(np.isnan(numbers), self.missing, scaled)

    def describe(self, result: Any, _: Any) -> str:
        if result == self.missing == 0:
            return MISSING  # with `fill` set, the model sees that number
        scaled = result * self.std + self.mean
        if abs(scaled) < 1e-6 * abs(self.mean):  # float32's rounding of a zero
            scaled = 0.0
        number = _spell(float(np.sign(scaled) * np.expm1(abs(scaled))) if self.log else scaled)
        if abs(result) < np.float32(self.clip):
            return number
        return f"{number} or {'more' if result > 0 else 'less'}"


class ByInterval(Transform):
    """One of `results` for each interval of a number."""

    edges: tuple[float, ...]
    missing: float

    @property
    def results(self) -> tuple[float, ...]:
        raise NotImplementedError

    def encode(self, rows: Encoding) -> NDArray[Any]:
        return self.apply(rows.cells[self.input])

    def apply(self, numbers: NDArray[np.float32]) -> NDArray[Any]:
        found = np.searchsorted(np.array(self.edges, np.float32), numbers, side="right")
        return np.array([*self.results, self.missing])[np.where(np.isnan(numbers), -1, found)]

    def describe(self, result: Any, _: Any) -> str:
        places = np.flatnonzero(np.array(self.results, np.float32) == np.float32(result))
        if not len(places):
            return MISSING
        if self.edges and (np.diff(places) > 1).any():  # rare buckets, pooled
            return "(rare)"
        low, high = int(places[0]) - 1, int(places[-1])
        ends = [f"from {_spell(self.edges[low])}"] if low >= 0 else []
        ends += [f"below {_spell(self.edges[high])}"] if high < len(self.edges) else []
        return ", ".join(ends) or "any"


class Ranked(ByInterval):
    """A number's standardised rank among the training values."""

    type: Literal["ranked"] = "ranked"
    values: tuple[float, ...]

    is_number: ClassVar[bool] = True

    @property
    def results(self) -> tuple[float, ...]:
        return self.values


class Bucketed(ByInterval, FieldTransform):
    type: Literal["bucketed"] = "bucketed"
    rows: tuple[int, ...]
    missing: int

    @property
    def results(self) -> tuple[float, ...]:
        return self.rows

    def table_rows(self, _: Any) -> int:
        return max(*self.rows, self.missing) + 1


def _spell(number: float) -> str:
    return f"{float(f'{number:.5g}'):,.10g}"
