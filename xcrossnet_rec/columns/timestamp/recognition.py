"""Tell whether a column holds times, and find the pattern that an ambiguous form needs."""

import json
import re
import shlex
from typing import Any

import pyarrow as pa

from xcrossnet_rec.cells import BadCells, matches
from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.cells.times import parse_times
from xcrossnet_rec.columns.recognition import Cells, Decision
from xcrossnet_rec.errors import UserError

_EITHER_FIRST = re.compile(r"(\d\d?)([-/])(\d\d?)[-/](\d{4}|\d\d)\b")
_CLOCK_FIELDS = {
    r"\d\d?:\d\d": "%H:%M",
    r"(?<=%M):\d\d([.,]\d+)?": ":%S%.f",
    r"[-+]\d\d:?\d\d$": "%#z",
    r"(?i)[AP]M": "%p",
}


def recognise_timestamp(cells: Cells, format: FormatConfig) -> Decision | None:
    settings = _time_settings(cells.name, cells.present, format, cells.is_named_as_time)
    return Decision(settings, f"such as {cells.example}") if settings else None


def _time_settings(
    name: str, texts: pa.Array, format: FormatConfig, digits_may_be_time: bool | None
) -> dict[str, Any] | None:
    """The settings of a timestamp column with these distinct values, or None if it is not one.

    Bare digits are more often ids, so they need a name that suggests a time. In a file with no
    names (None), they must be Unix times from 1998 to 2033.
    """
    patterns: list[str | None] = [None]
    if matches(texts, r"^\d+(\.\d+)?$").all():
        recent = matches(texts, r"^(9\d{8}|1\d{9})(\d{3})?$").all()
        if not (recent if digits_may_be_time is None else digits_may_be_time):
            return None
        patterns += ["%y%m%d%H"] * bool(matches(texts, r"^\d{8}$").all())  # as in Avazu's logs
    elif not matches(texts, r"\d.*[-/. ].*\d\d").all():
        return None
    elif matches(texts, r"^\d\d?\.\d\d?\.\d\d$").all() and not digits_may_be_time:
        return None  # version numbers
    elif all(found := [_EITHER_FIRST.match(text) for text in texts.to_pylist()]):
        return _with_day_or_month_first(name, texts, format, [one for one in found if one])
    for pattern in patterns:
        if _reads(texts, format, pattern):
            return _settings(pattern)
    return None


def _with_day_or_month_first(
    name: str, texts: pa.Array, format: FormatConfig, dates: list[re.Match[str]]
) -> dict[str, Any] | None:
    mark, year = dates[0][2], "%Y" if len(dates[0][4]) == 4 else "%y"
    clock = dates[0].string[dates[0].end() :].replace("%", "%%")
    for written, field in _CLOCK_FIELDS.items():
        clock = re.sub(written, field, clock, count=1)
    clock = clock.replace("%H", "%I") if "%p" in clock else clock
    fitting = [
        mark.join((*order, year)) + clock
        for order, month in ((("%d", "%m"), 3), (("%m", "%d"), 1))
        if all(int(date[month]) <= 12 for date in dates)
    ]
    fitting = [pattern for pattern in fitting if _reads(texts, format, pattern)]
    if len(fitting) == 2:
        override = "data.columns=" + json.dumps({name: _settings(fitting[0])})
        raise UserError(
            f"The column {name!r} holds dates such as {dates[0].string!r}, which may have the day "
            f"or the month first. Add {shlex.quote(override)} to the command, or the same with "
            f"the format {fitting[1]!r}."
        )
    return _settings(fitting[0]) if fitting else None


def _reads(texts: pa.Array, format: FormatConfig, pattern: str | None) -> bool:
    try:
        parse_times(texts[:20], format, pattern)  # most columns fail here, at little cost
        parse_times(texts, format, pattern)
    except BadCells:
        return False
    return True


def _settings(pattern: str | None) -> dict[str, Any]:
    return {"kind": "timestamp"} | ({"format": pattern} if pattern else {})
