"""`kind: timestamp`."""

import re
from collections.abc import Sequence
from datetime import date, timedelta
from functools import lru_cache
from itertools import cycle
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import Field

from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.cells.times import parse_times
from xcrossnet_rec.columns.base import Column, DataSection, TrainingData
from xcrossnet_rec.columns.timestamp.calendar import Calendar, TimePart, add_calendars
from xcrossnet_rec.columns.timestamp.recognition import recognise_timestamp
from xcrossnet_rec.columns.timestamp.trend import Trend, add_trends
from xcrossnet_rec.columns.transforms import Transforms

if TYPE_CHECKING:
    from xcrossnet_rec.export.encoding import GraphEncoder

ANOTHER_MOMENT = re.compile(
    r"birth|born|sign|regist|join|upload|publish|release|expir|first|last|valid"
)
"""What stands in the names of times that are not the row's own."""
_PARSED_SINGLY = 2  # and remembered: an hour such as 14102100 comes again and again
_ISO_TIME = re.compile(r"((?:19|20)\d\d-\d\d-\d\d[ T]\d\d:\d\d:\d\d)(\.\d{1,9})?Z?", re.ASCII)
_EPOCH_TIME = re.compile(r"1[0-8]\d{8}(\d{3})?", re.ASCII)  # seconds or milliseconds


class Timestamp(Column):
    parts: Annotated[tuple[TimePart, ...], Field(min_length=1)] | None = None
    """The fields to make. Unset: hour, weekday and weekend."""
    format: str | None = None
    """A pattern such as `%d/%m/%Y %H:%M`, or `epoch`. Unset: any unambiguous form."""
    trend: bool | None = None
    """Also make a dense value that rises over the training rows, and stays level after them.
    Unset: `data.trend` for the column in `data.split.time`, and else no."""

    tensor: ClassVar[str] = "timestamps"
    datatype: ClassVar[str] = "FP64"
    free_keys: ClassVar[set[str]] = Column.free_keys | {"format"}
    recognise: ClassVar[Any] = staticmethod(recognise_timestamp)

    def defaults(self, name: str, data: DataSection) -> dict[str, Any]:
        has_trend = data.trend and data.split.time in (name, self.source)
        return {"source": name, "parts": ("hour", "weekday", "weekend"), "trend": has_trend or None}

    @property
    def may_date_the_row(self) -> bool:
        return not ANOTHER_MOMENT.search(self.source.lower())

    def parse(self, cells: Any, format: FormatConfig) -> NDArray[np.float64]:
        return parse_times(cells, format, self.format)

    @classmethod
    def shortcut(
        cls, columns: Sequence[Self], cells: list[Any], format: FormatConfig
    ) -> NDArray[np.float64] | None:
        if not set(map(type, cells)) <= {str, int, type(None)}:
            return None
        texts = ("" if cell is None else str(cell) for cell in cells)
        pairs = list(zip(cycle(one.format for one in columns), texts))
        seconds = {pair: _usual_time(*pair, format) for pair in set(pairs)}
        others = [pair for pair, found in seconds.items() if found is None]
        if len(others) > _PARSED_SINGLY or any(len(text) > 64 for _, text in others):
            return None
        seconds |= {pair: _parsed_time(*pair, format) for pair in others}
        return np.array([seconds[pair] for pair in pairs], np.float64).reshape(-1, len(columns))

    def fit(self, training: TrainingData) -> Transforms:
        names = {part: training.free_name(f"{self.name}_{part}") for part in self.parts or ()}
        fields = (Calendar(name=n, input=self.name, table=n, part=p) for p, n in names.items())
        dense = []
        if self.trend:
            name = training.free_name(f"{self.name}_trend")
            dense.append(Trend.fit(name, self.name, training.read(self.name, True)))
        return Transforms(dense=tuple(dense), fields=tuple(fields))

    @classmethod
    def to_graph(cls, columns: Sequence[Self], raw: str, encoder: "GraphEncoder") -> None:
        add_calendars(columns, raw, encoder)
        add_trends(columns, raw, encoder)

    def example(self, row: int, _: Any) -> Any:
        return f"{date(2024, 1, 31) + timedelta(days=row)}T{(row + 12) % 24:02}:00:00"


def timestamps(columns: Sequence[Column]) -> list[Timestamp]:
    return [one for one in columns if isinstance(one, Timestamp)]


def _usual_time(pattern: str | None, text: str, format: FormatConfig) -> float | None:
    """The seconds of ISO 8601 with no offset, or of an epoch time that spells no date."""
    if pattern not in (None, "epoch") or text in format.missing:
        return None
    if match := _ISO_TIME.fullmatch(text):
        return float(np.datetime64(match[1], "s").astype(np.int64))
    return float(text[:10]) if _EPOCH_TIME.fullmatch(text) else None


@lru_cache(1024)
def _parsed_time(pattern: str | None, text: str, format: FormatConfig) -> float:
    return float(parse_times(pa.array([text]), format, pattern)[0])
