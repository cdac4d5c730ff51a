"""Define `kind: counter`, a number that is made of the log's earlier rows."""

from typing import Any, ClassVar, Self

from pydantic import NonNegativeFloat, model_validator

from xcrossnet_rec.columns.number.kind import Number
from xcrossnet_rec.settings import Duration, Keys, Text, seconds


class Counter(Number):
    by: Keys
    """The columns, such as the item's, by whose values rows are counted."""
    of: Text | None = None
    """A label or column, whose smoothed mean this is. Unset: it is the count of rows."""
    window: Duration | None = None
    """Count only the rows of this last stretch of time, such as `7d`."""
    half_life: Duration | None = None
    """In place of a window: a row's weight halves in this time."""
    smoothing: NonNegativeFloat | None = None
    """With `of`: how many rows' worth of the overall mean each mean begins with. Unset: 10."""
    age: bool | None = None
    """In place of a count: the seconds since the first such row, and 0 if there is none."""

    own_defaults: ClassVar[dict[str, Any]] = {"buckets": "none"}  # as fields they gain nothing
    recognise: ClassVar[Any] = staticmethod(lambda cells, format: None)

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        if self.window and self.half_life:
            raise ValueError("set window or half_life, not both")
        if (span := self.window or self.half_life) and not seconds(span):
            raise ValueError("a window or half_life must be a second or more")
        if self.smoothing is not None and self.of is None:
            raise ValueError("smoothing applies to a mean. Set `of`, or remove it")
        if self.age and (self.of or span):
            raise ValueError("an age takes no `of`, window or half_life. Remove that")
        return self

    @property
    def derivation(self) -> Self:
        return self
