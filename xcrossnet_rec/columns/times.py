"""From the many spellings of a moment to seconds since 1970.

A time with a zone is moved to UTC. One without is taken as it stands.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from xcrossnet_rec.columns.cells import as_array, distinct_categories, refuse
from xcrossnet_rec.config.format import FormatConfig
from xcrossnet_rec.errors import UserError

Seconds = NDArray[np.float64]

_CLOCKS = (" %H:%M:%S%.f", "", " %H:%M:%S%.f%#z", " %H:%M", " %H:%M%#z")
_CLOCKS_OF_12 = (" %I:%M:%S %p", " %I:%M %p")
_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y")
_NAMED_MONTHS = ("%d %B %Y", "%B %d %Y", "%d-%B-%Y", "%d-%B-%y", "%d/%B/%Y")
_EITHER_ORDER = ("%d/%m/%Y", "%d-%m-%Y", "%d/%m/%y")
_UNCLEAR = np.inf
_COMPACT = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_COMPACT |= {17: "%Y%m%d%H%M%S%3f"}
_EARLIEST, _LATEST = -2_208_988_800, 7_258_118_400  # the years 1900 and 2200
_FIX = (
    "Set the column's `format` (or data.split.time_format) to its pattern, such as "
    "'%d/%m/%Y %H:%M', or to `epoch` for seconds since 1970."
)


def parse_times(column: Any, format: FormatConfig, pattern: str | None) -> Seconds:
    """Whole seconds, and NaN where missing. `pattern` goes first, then every unambiguous form."""
    import polars as pl

    column = as_array(column)
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    if pa.types.is_timestamp(column.type):
        ticks = 1000 ** ["s", "ms", "us", "ns"].index(column.type.unit)
        whole = np.asarray(column.cast(pa.int64()).fill_null(0)) // ticks
        return np.where(np.asarray(column.is_null()), np.nan, whole)
    spelled, codes = distinct_categories(column, format)
    texts = pl.Series(spelled)
    seconds = np.full(len(texts), np.nan)
    unread = (texts != "").to_numpy().copy()

    def take(read: Callable[[Any], Seconds]) -> None:
        seconds[unread] = read(texts.filter(unread))
        unread[~np.isnan(seconds)] = False

    if pattern:
        take(_epoch if pattern == "epoch" else partial(_by_pattern, pattern=pattern))
    texts = _tidy(texts) if unread.any() else texts
    # A column mostly has one form, so at first a form is tried on one value before all.
    for thorough, read in product((False, True), _FORMS):
        if not unread.any():
            break
        if thorough or not np.isnan(read(texts.slice(int(unread.argmax()), 1))[0]):
            take(read)
    refuse(
        (seconds == _UNCLEAR)[codes], "may have the day or the month first", _FIX, skippable=False
    )
    refuse(unread[codes], "is not a time in a known form", _FIX)
    return seconds.take(codes)


def _tidy(texts: Any) -> Any:
    """Drop what varies between spellings and says nothing: weekdays, commas, `T`, `3rd`."""
    return (
        texts.str.replace(r"^(?i:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? ", "")
        .str.replace(r"^(\d{8})T(\d{6})Z?$", "$1$2")
        .str.replace(r"(\d)T(\d)", "$1 $2")
        .str.replace(r"(/\d{4}):", "$1 ")
        .str.replace(r"(\d)(st|nd|rd|th)\b", "$1")
        .str.replace(r"(:\d\d),(\d)", "$1.$2")
        .str.replace_all(r",? +", " ")
        .str.replace(r" ?(Z|UTC|GMT)$", "")
        .str.replace(r" ([-+]\d\d:?\d\d)$", "$1")
    )


def _by_pattern(texts: Any, pattern: str) -> Seconds:
    import polars as pl

    pattern = pattern.replace(".%f", "%.f")  # Python's spelling of a fraction
    if ("%H" in pattern or "%I" in pattern) and "%M" not in pattern:  # Polars wants both or neither
        texts, pattern = texts + " 00", pattern + " %M"
    try:
        moments = texts.str.to_datetime(pattern, time_unit="ms", strict=False, cache=False)
    except pl.exceptions.PolarsError as error:
        raise UserError(f"'{pattern}' is not a time pattern: {error}") from None
    seconds = moments.dt.epoch("s").cast(pl.Float64).to_numpy()
    return np.where((seconds >= _EARLIEST) & (seconds < _LATEST), seconds, np.nan)


def _epoch(texts: Any, earliest: float = -np.inf) -> Seconds:
    """Seconds, or by their size milliseconds, microseconds or nanoseconds."""
    numbers = texts.cast(float, strict=False).to_numpy()
    for _ in range(3):
        numbers = np.where(numbers >= 1e11, numbers / 1000, numbers)
    return np.where((numbers > earliest) & (numbers < _LATEST), np.floor(numbers), np.nan)


def _digits(texts: Any) -> Seconds:
    """Bare digits: a date from 1990 on such as 20240131, or else an epoch time from 1973 on."""
    seconds = _epoch(texts, earliest=1e8)
    for width, pattern in _COMPACT.items():
        alike = texts.str.contains(rf"^(199\d|20\d\d)\d{{{width - 4}}}$").to_numpy()
        if alike.any():
            dates = _by_pattern(texts.filter(alike), pattern)
            seconds[alike] = np.where(np.isnan(dates), seconds[alike], dates)
    return seconds


def _by_either_order(texts: Any, pattern: str) -> Seconds:
    day_first = _by_pattern(texts, pattern)
    month_first = _by_pattern(texts, f"%m{pattern[2]}%d{pattern[5:]}")
    return np.where(np.abs(day_first - month_first) > 0, _UNCLEAR, np.fmax(day_first, month_first))


_FORMS: list[Callable[[Any], Seconds]] = [_digits]
_FORMS += [
    partial(_by_either_order if date in _EITHER_ORDER else _by_pattern, pattern=date + clock)
    for clock, date in product(_CLOCKS + _CLOCKS_OF_12, _DATES + _NAMED_MONTHS + _EITHER_ORDER)
]
"""No two read the same text differently: a year of two digits is out of range as `%Y`."""
