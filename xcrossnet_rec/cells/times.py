"""Parse the many spellings of a moment into seconds since 1970.

A time with a zone is moved to UTC. One without is taken as it stands.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from xcrossnet_rec.cells import as_array, distinct_categories, refuse
from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.errors import UserError

Seconds = NDArray[np.float64]

_DATES = ("%Y-%m-%d", "%d.%m.%Y", "%d.%m.%y", "%d %B %Y", "%B %d %Y", "%d-%B-%y")
_CLOCKS = ("%H:%M:%S%.f", "%H:%M", "%H:%M:%S%.f%#z", "%H:%M%#z", "%I:%M:%S%p", "%I:%M%p")
_UNCLEAR = np.inf
_COMPACT = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_COMPACT |= {17: "%Y%m%d%H%M%S%3f"}
_EARLIEST, _LATEST = -2_208_988_800, 7_258_118_400  # the years 1900 and 2200
_ISO = re.compile(r"(19|20)\d\d-\d\d-\d\d[ T]\d\d:\d\d(:\d\d(\.\d{1,9})?Z?)?", re.ASCII)
_EPOCH = re.compile(r"1[0-8]\d{8}(\d{3})?", re.ASCII)  # seconds or milliseconds, and no date
_FEW, _REMEMBERED_CHARACTERS = 1024, 128
_FIX = (
    "Set the column's `format` (or data.split.time_format) to its pattern, such as "
    "'%d/%m/%Y %H:%M', or to `epoch` for seconds since 1970."
)


def parse_times(column: Any, format: FormatConfig, pattern: str | None) -> Seconds:
    """Return whole seconds, or NaN. `pattern` is tried first, then every unambiguous form."""
    if not isinstance(column, list):
        column = as_array(column)
        if pa.types.is_date(column.type):
            column = column.cast(pa.timestamp("ms"))
        if pa.types.is_timestamp(column.type):
            ticks = 1000 ** ["s", "ms", "us", "ns"].index(column.type.unit)
            whole = np.asarray(column.cast(pa.int64()).fill_null(0)) // ticks
            return np.where(np.asarray(column.is_null()), np.nan, whole)
    spelled, codes = distinct_categories(column, format)
    few = tuple(spelled.to_pylist()) if len(spelled) <= _FEW else None
    if few is not None and (seconds := _usual(few, pattern)) is not None:
        return seconds.take(codes)
    if few is not None and sum(map(len, few)) <= _REMEMBERED_CHARACTERS:
        seconds = _remembered(few, pattern)
    else:
        seconds = _in_any_form(spelled, pattern)
    refuse(
        (seconds == _UNCLEAR)[codes], "may have the day or the month first", _FIX, skippable=False
    )
    unread = np.isnan(seconds) & (np.asarray(pc.binary_length(spelled)) > 0)
    refuse(unread[codes], "is not a time in a known form", _FIX)
    return seconds.take(codes)


def _usual(texts: tuple[str, ...], pattern: str | None) -> Seconds | None:
    """Return the seconds of texts that are all plain ISO 8601, or all recent epoch times.

    Trying every form takes milliseconds, however few the texts are.
    """
    if pattern not in (None, "epoch"):
        return None
    if all(map(_EPOCH.fullmatch, texts)):
        return np.array([text[:10] for text in texts], np.float64)
    if all(map(_ISO.fullmatch, texts)):
        with suppress(ValueError):  # such as the 30th of February
            return np.array([text[:19] for text in texts], "datetime64[s]").astype(np.float64)
    return None


@lru_cache(1024)
def _remembered(texts: tuple[str, ...], pattern: str | None) -> Seconds:
    """Cache the result, since an hour such as 14102100 comes in request after request."""
    return _in_any_form(pa.array(texts, pa.string()), pattern)


def _in_any_form(texts: pa.Array, pattern: str | None) -> Seconds:
    import polars as pl

    own = [_epoch if pattern == "epoch" else pattern] if pattern else []
    return _first_of(pl.Series(texts), [*own, _digits, _date_and_clock])


def _first_of(texts: Any, forms: Iterable[str | Callable[[Any], Seconds]]) -> Seconds:
    """Read each text by the first pattern or function that reads it."""
    seconds, filled = np.full(len(texts), np.nan), (texts != "").to_numpy()
    for form in forms:
        if (unread := filled & np.isnan(seconds)).any():
            read = partial(_by_pattern, pattern=form) if isinstance(form, str) else form
            seconds[unread] = read(texts.filter(unread))
    return seconds


def _date_and_clock(texts: Any) -> Seconds:
    """Read the two halves apart, so that any form of one may go with any of the other."""
    halves = texts.str.replace(r"(?:T|, +| +|(/\d{4}):)(\d\d?:)", "$1\n$2").str.splitn("\n", 2)
    dates, clocks = halves.struct.unnest().fill_null("0:00")
    seconds = np.zeros(len(texts))
    for half, read in ((dates, _dates), (clocks, _clocks)):
        encoded = half.to_arrow().dictionary_encode()
        seconds += read(type(half)(encoded.dictionary)).take(encoded.indices)
    return seconds


def _dates(texts: Any) -> Seconds:
    for written, plain in {
        r"^(?i:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +| ?(Z|UTC|GMT)$": "",
        r"(\d)(st|nd|rd|th)\b": "$1",
        r",? +": " ",
        r"^(\d{4})[/.](\d+)[/.]": "$1-$2-",
        r"^(\d+)[-/](\pL+)[-/](\d{4})$": "$1 $2 $3",
        r"^(\d\d?)-(\d+)-(\d{4})$": "$1/$2/$3",
    }.items():
        texts = texts.str.replace_all(written, plain)
    return _first_of(texts, [*_DATES, _in_either_order])


def _in_either_order(texts: Any) -> Seconds:
    day_first, month_first = (
        _first_of(texts, (f"{order}/%Y", f"{order}/%y")) for order in ("%d/%m", "%m/%d")
    )
    return np.where(abs(day_first - month_first) > 0, _UNCLEAR, np.fmax(day_first, month_first))


def _clocks(texts: Any) -> Seconds:
    texts = texts.str.replace_all(r",? |(Z|UTC|GMT)$", "").str.replace(",", ".")
    return _first_of("1970-01-01 " + texts, [f"%F {clock}" for clock in _CLOCKS])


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
    """Read seconds, or by their size milliseconds, microseconds or nanoseconds."""
    numbers = texts.cast(float, strict=False).to_numpy()
    for _ in range(3):
        numbers = np.where(numbers >= 1e11, numbers / 1000, numbers)
    return np.where((numbers > earliest) & (numbers < _LATEST), np.floor(numbers), np.nan)


def _digits(texts: Any) -> Seconds:
    """Read bare digits as a date from 1990 on, such as 20240131, or an epoch from 1973 on."""
    texts = texts.str.replace(r" ?(Z|UTC|GMT)$", "").str.replace(r"^(\d{8})T(\d{6})$", "$1$2")
    seconds = _epoch(texts, earliest=1e8)
    for width, pattern in _COMPACT.items():
        alike = texts.str.contains(rf"^(199\d|20\d\d)\d{{{width - 4}}}$").to_numpy()
        if alike.any():
            dates = _by_pattern(texts.filter(alike), pattern)
            seconds[alike] = np.where(np.isnan(dates), seconds[alike], dates)
    return seconds
