"""From the many spellings of a moment to seconds since 1970.

A time with a zone is moved to UTC. One without is taken as it stands.
"""

from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from xcrossnet_rec.config.data import FormatConfig
from xcrossnet_rec.data.cells import as_array, canonical, distinct_texts, refuse
from xcrossnet_rec.errors import UserError

_CLOCKS = (
    " %H:%M:%S%.f",
    "",
    " %H:%M:%S%.f%#z",
    " %H:%M",
    " %H:%M%#z",
    " %I:%M:%S %p",
    " %I:%M %p",
)
_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d %B %Y", "%B %d %Y", "%d-%B-%Y", "%d/%B/%Y")
_SHORT_YEAR_DATES = ("%d-%B-%y", "%d.%m.%y")
_COMPACT = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_COMPACT |= {17: "%Y%m%d%H%M%S%3f"}
_EARLIEST, _LATEST = -2_208_988_800, 7_258_118_400  # the years 1900 and 2200
_FIX = "Set the column's `format` to its pattern, such as '%d/%m/%Y %H:%M', or to `epoch`."


def parse_times(column: Any, format: FormatConfig, pattern: str | None) -> NDArray[np.float64]:
    """Whole seconds, and NaN where missing. `pattern` goes first, then every unambiguous form."""
    import polars as pl

    column = as_array(column)
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    if pa.types.is_timestamp(column.type):
        ticks = 1000 ** ["s", "ms", "us", "ns"].index(column.type.unit)
        whole = np.asarray(column.cast(pa.int64()).fill_null(0)) // ticks
        return np.where(np.asarray(column.is_null()), np.nan, whole)
    spelled, codes = distinct_texts(column, format)
    texts = pl.Series(canonical(spelled))
    seconds = np.full(len(texts), np.nan)
    unread = (texts != "").to_numpy().copy()

    def take(read: Any) -> None:
        if unread.any():
            seconds[unread] = read(texts.filter(unread))
            unread[~np.isnan(seconds)] = False

    if pattern == "epoch":
        take(lambda some: _epoch(some, earliest=-np.inf))
    elif pattern:
        take(lambda some: _by_pattern(some, pattern))
    texts = _tidy(texts)
    take(_digits)
    # The leading figure tells apart 2024-01-02 and 24-01-02, which %Y alone would not.
    for clock, date in product(_CLOCKS, (*_DATES, "%d.%m.%Y", *_SHORT_YEAR_DATES)):
        take(lambda some, form=date + clock: _by_pattern(some, form))
    for clock, (mark, year) in product(_CLOCKS, (("/", "%Y"), ("-", "%Y"), ("/", "%y"))):
        if unread.any():
            day_first, month_first = (
                _by_pattern(texts, mark.join((*order, year)) + clock)
                for order in (("%d", "%m"), ("%m", "%d"))
            )
            unclear = unread & (np.abs(day_first - month_first) > 0)
            refuse(unclear[codes], "may have the day or the month first", _FIX, skippable=False)
            take(lambda _, either=np.fmax(day_first, month_first): either[unread])
    refuse(unread[codes], "is not a time in a known form", _FIX)
    return seconds.take(codes)


def _tidy(texts: Any) -> Any:
    """Drop what varies between spellings and says nothing: weekdays, commas, `T`, `3rd`."""
    return (
        texts.str.replace(r"^(?i:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? ", "")
        .str.replace(r"(\d)T(\d)", "$1 $2")
        .str.replace(r"(\d)(st|nd|rd|th)\b", "$1")
        .str.replace(r"(:\d\d),(\d)", "$1.$2")
        .str.replace_all(r",? +", " ")
        .str.replace(r" ?(Z|UTC|GMT)$", "")
        .str.replace(r" ([-+]\d\d:?\d\d)$", "$1")
    )


def _by_pattern(texts: Any, pattern: str) -> NDArray[np.float64]:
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


def _epoch(texts: Any, earliest: float) -> NDArray[np.float64]:
    """Seconds, or by their size milliseconds, microseconds or nanoseconds."""
    numbers = texts.cast(float, strict=False).to_numpy()
    for _ in range(3):
        numbers = np.where(numbers >= 1e11, numbers / 1000, numbers)
    return np.where((numbers > earliest) & (numbers < _LATEST), np.floor(numbers), np.nan)


def _digits(texts: Any) -> NDArray[np.float64]:
    """Bare digits: a date from 1990 on such as 20240131, or else an epoch time from 1973 on."""
    seconds = _epoch(texts, earliest=1e8)
    for width, pattern in _COMPACT.items():
        alike = texts.str.contains(rf"^(199\d|20\d\d)\d{{{width - 4}}}$").to_numpy()
        if alike.any():
            dates = _by_pattern(texts.filter(alike), pattern)
            seconds[alike] = np.where(np.isnan(dates), seconds[alike], dates)
    return seconds
