"""From seconds to the row of an hour, a weekday, a day or a month, here and in the graph."""

import calendar
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.columns.transforms import MISSING, Encoding, FieldTransform

if TYPE_CHECKING:
    from xcrossnet_rec.export.encoding import GraphEncoder

TimePart = Literal["hour", "weekday", "weekend", "day", "month"]

_DAY, _DAYS_IN_400_YEARS = 86_400, 146_097
# Each part repeats after so many steps of so many seconds, and takes these values.
_PARTS = {
    "hour": (24, 3600, [f"{hour:02d}:00" for hour in range(24)]),
    "weekday": (7, _DAY, list(calendar.day_name)),
    "weekend": (7, _DAY, ["Monday to Friday", "weekend"]),
    "day": (_DAYS_IN_400_YEARS, _DAY, [f"day {day}" for day in range(1, 32)]),
    "month": (_DAYS_IN_400_YEARS, _DAY, calendar.month_name[1:]),
}


class Calendar(FieldTransform):
    """Row 0 where missing, and then a row for each of the part's values."""

    type: Literal["calendar"] = "calendar"
    part: TimePart

    def table_rows(self, _: Any) -> int:
        return len(_PARTS[self.part][2]) + 1

    def encode(self, rows: Encoding) -> NDArray[np.integer]:
        return _rows(rows.cells[self.input], self.part)

    def describe(self, result: Any, _: Any) -> str:
        return [MISSING, *_PARTS[self.part][2]][result]


def _rows(seconds: NDArray[np.float64], part: str) -> NDArray[np.integer]:
    missing = np.isnan(seconds)
    days, clock = np.divmod(np.where(missing, 0, seconds).astype(np.int64), _DAY)
    weekday = (days + 3) % 7  # 1970 began on a Thursday
    if part in ("day", "month"):
        dates = days.astype("datetime64[D]")
        months = dates.astype("datetime64[M]")
        value = (dates - months).astype(np.int64) if part == "day" else months.astype(np.int64) % 12
    else:
        value = {"hour": clock // 3600, "weekday": weekday, "weekend": weekday // 5}[part]
    return np.where(missing, 0, value + 1)


def add_calendars(columns: Sequence[Any], raw: str, encoder: "GraphEncoder") -> None:
    """The graph reads rows from one tabulated cycle of each part."""
    graph, fields = encoder.graph, encoder.transforms(Calendar, columns)
    seconds = graph.columns(raw, [one.input for one in fields], [one.name for one in columns])
    cycles: list[NDArray[np.int8]] = []
    starts = {}
    for part in dict.fromkeys(one.part for one in fields):
        (period, step, _), starts[part] = _PARTS[part], sum(map(len, cycles))
        cycles.append(_rows(np.arange(period, dtype=np.float64) * step, part).astype(np.int8))
    periods, steps = np.array([_PARTS[one.part][:2] for one in fields]).T
    known = graph.Less(graph.Abs(seconds), 2.0**53)  # neither NaN nor infinite
    passed = graph.Floor(graph.Div(graph.Where(known, seconds, 0.0), steps.astype(np.float64)))
    places = graph.Mod(graph.cast(passed, np.int64), periods)
    rows = graph.Gather(np.concatenate(cycles), graph.Add(places, [starts[f.part] for f in fields]))
    encoder.add(fields, graph.Mul(graph.cast(rows, np.int64), graph.cast(known, np.int64)))
