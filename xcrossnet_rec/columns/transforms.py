"""The fitted steps from canonical columns to dense values and table rows.

Each is plain data with a few lines of arithmetic, which the exported graph repeats. Edges are
float32 values, and a number falls in the interval whose index is the count of edges at or below it.
"""

from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from xcrossnet_rec.columns.cells import Tokens
from xcrossnet_rec.columns.vocabulary import Vocabulary
from xcrossnet_rec.config.base import Settings
from xcrossnet_rec.config.data import TimePart
from xcrossnet_rec.hashing import murmur3

CALENDAR_ROWS = {"hour": 25, "weekday": 8, "weekend": 3, "day": 32, "month": 13}


def signed_log(numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.sign(numbers) * np.log(1 + np.abs(numbers))


class _Standardised(Settings):
    name: str
    mean: float
    std: float
    clip: float

    def standardise(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.clip((values - self.mean) / self.std, -self.clip, self.clip)


class Scaled(_Standardised):
    """A number, after `signed_log` if `log`, standardised and clipped in float64."""

    type: Literal["scaled"] = "scaled"
    input: str
    log: bool
    missing: float
    """The result for a missing number."""

    def apply(self, numbers: NDArray[np.float32]) -> NDArray[np.float64]:
        values = numbers.astype(np.float64)
        scaled = self.standardise(signed_log(values) if self.log else values)
        return np.where(np.isnan(numbers), self.missing, scaled)


class _Intervals(Settings):
    edges: tuple[float, ...]

    def interval(self, numbers: NDArray[np.float32]) -> NDArray[np.int64]:
        """From 0 to `len(edges)`, and one more where missing."""
        found = np.searchsorted(np.array(self.edges, np.float32), numbers, side="right")
        return np.where(np.isnan(numbers), len(self.edges) + 1, found)


class Ranked(_Intervals):
    """A number's standardised rank among the training values: one of `values` an interval."""

    type: Literal["ranked"] = "ranked"
    name: str
    input: str
    values: tuple[float, ...]
    missing: float

    def apply(self, numbers: NDArray[np.float32]) -> NDArray[np.float64]:
        return np.array([*self.values, self.missing])[self.interval(numbers)]


class Frequency(_Standardised):
    """`Vocabulary.frequency` at a category's row, standardised and clipped."""

    type: Literal["frequency"] = "frequency"
    field: str
    table: str

    def apply(self, ids: NDArray[np.integer], vocabulary: Vocabulary) -> NDArray[np.float64]:
        return self.standardise(vocabulary.frequency.take(ids).astype(np.float64))


class _Field(Settings):
    name: str
    input: str
    table: str
    pooling: Literal["sum", "mean"] = "sum"


class Lookup(_Field):
    """A category's row in its table's vocabulary, or row 0. For a list, each item's."""

    type: Literal["lookup"] = "lookup"

    def apply(self, tokens: Tokens, vocabulary: Vocabulary) -> NDArray[np.integer]:
        return vocabulary.find(tokens.keys).take(tokens.codes)


class Hashed(_Field):
    """The text's unsigned MurmurHash3, modulo `size`. A missing category is the empty text."""

    type: Literal["hashed"] = "hashed"
    size: int

    def apply(self, tokens: Tokens) -> NDArray[np.integer]:
        return (murmur3(tokens.values) % np.uint32(self.size)).take(tokens.codes)


class Bucketed(_Field, _Intervals):
    """One of `rows` for each interval of a number."""

    type: Literal["bucketed"] = "bucketed"
    rows: tuple[int, ...]
    missing: int

    def apply(self, numbers: NDArray[np.float32]) -> NDArray[np.integer]:
        return np.array([*self.rows, self.missing])[self.interval(numbers)]


class Calendar(_Field):
    """Row 0 where missing. Else the hour + 1; 1 for Monday to 7; 2 at weekends and 1 on other
    days; the day of the month; or the month.
    """

    type: Literal["calendar"] = "calendar"
    part: TimePart

    def apply(self, seconds: NDArray[np.float64]) -> NDArray[np.integer]:
        missing = np.isnan(seconds)
        days, clock = np.divmod(np.where(missing, 0, seconds).astype(np.int64), 86_400)
        weekday = (days + 3) % 7  # 1970 began on a Thursday
        if self.part in ("day", "month"):
            dates = days.astype("datetime64[D]")
            months = dates.astype("datetime64[M]")
            day, month = (dates - months).astype(np.int64), months.astype(np.int64) % 12
            value = day if self.part == "day" else month
        else:
            value = {"hour": clock // 3600, "weekday": weekday, "weekend": weekday // 5}[self.part]
        return np.where(missing, 0, value + 1)


DenseTransform = Annotated[Scaled | Ranked | Frequency, Field(discriminator="type")]
FieldTransform = Annotated[Lookup | Hashed | Bucketed | Calendar, Field(discriminator="type")]
