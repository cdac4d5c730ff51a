"""What kind of feature a column is, judged from its name and a sample of its cells."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from xcrossnet_rec.columns.cells import (
    BadCells,
    as_array,
    canonical,
    distinct_texts,
    matches,
    parse_lists,
    parse_numbers,
)
from xcrossnet_rec.config.format import FormatConfig
from xcrossnet_rec.data.init.dates import time_settings

_ID_WORDS = re.compile(
    r"(?!bid$|.*(paid|valid|grid)$).*id|index|idx|key|hash|.*code|zip|sku|ip|type"
)
_THING_WORDS = re.compile(
    r"category|cat|class|user|item|ad|campaign|advertiser|creative|publisher|site|app|device|pos"
    r"|product|movie|store|shop|brand|city|region|country|channel|os|slot|placement|segment"
)
_QUANTITY_WORDS = re.compile(
    r"n|num|count|cnt|total|sum|age|price|bid|cost|amount|spend|revenue|income|score|rate|size"
    r"|length|duration|clicks|views|visits|impressions|days|hours|minutes|seconds|ms|weight"
)
_TIME_WORDS = re.compile(r".*(time|timestamp|date)|ts|dt|at|day|hour|when")
_WITH_UNIT = r"^(-?\p{Sc} ?-?[\d.,]+|-?[\d.,]+( ?[%\p{Sc}]| \pL{1,10}|ms|s|px|kg|km))$"
_FEW_VALUES = 12


@dataclass(frozen=True)
class Cells:
    """A sampled column, alike whichever format it was stored in."""

    name: str
    texts: pa.Array  # [V] distinct and canonical; the empty text is missing
    codes: NDArray[np.int32]  # [B]
    stored_as_lists: bool = False
    fault: str | None = None  # why the cells cannot be a feature

    @classmethod
    def of(cls, name: str, parts: Sequence[Any], format: FormatConfig) -> Self:
        arrays, lists, fault = [], False, None
        for part in map(as_array, parts):
            if pa.types.is_nested(part.type):
                lists = hasattr(part, "value_lengths") and not pa.types.is_nested(part.values.type)
                fault = None if lists else "holds nested records"
                part = pa.array([str(cell) for cell in part.to_pylist()], pa.string())
            try:
                texts, codes = distinct_texts(part, format)
            except BadCells as bad:
                return cls(name, pa.array([""]), np.zeros(1, np.int32), fault=bad.reason)
            arrays.append(canonical(texts).cast(pa.string()).take(codes))
        encoded = pa.concat_arrays(arrays).dictionary_encode()
        return cls(name, encoded.dictionary, encoded.indices.to_numpy(), lists, fault)

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        """`[V]` rows of each text, and none of the missing one."""
        return np.bincount(self.codes) * np.asarray(pc.not_equal(self.texts, ""))

    @cached_property
    def present(self) -> pa.Array:
        return self.texts.filter(self.counts > 0)

    @cached_property
    def words(self) -> list[str]:
        """The name's words: `AdSlotID2` gives ad, slot and id."""
        words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", self.name)
        return [word.lower() for word in words] or [""]

    @property
    def example(self) -> str:
        return repr(self.present[0].as_py()[:35])

    def share(self, pattern: str) -> float:
        """The share of the filled cells that match."""
        return float(self.counts @ matches(self.texts, pattern) / max(self.counts.sum(), 1))


@dataclass(frozen=True)
class Decision:
    settings: dict[str, Any] | None  # None leaves the column out
    reason: str
    warning: str | None = None


def decide(cells: Cells, format: FormatConfig, named: bool) -> Decision:
    """`named` says whether the column's name came from the file, and so means something."""
    distinct = len(cells.present)
    if cells.fault:
        return Decision(None, cells.fault)
    if len(cells.texts) == 1:
        return Decision(None, "constant" if distinct else "always missing")
    if separator := _list_separator(cells, format):
        unusual = {} if separator == "|" else {"separator": separator}
        return Decision({"kind": "list", **unusual}, f"such as {cells.example}")
    digits_may_be_time = bool(_TIME_WORDS.fullmatch(cells.words[-1])) if named else None
    if time := time_settings(cells.name, cells.present, format, digits_may_be_time):
        return Decision(time, f"such as {cells.example}")

    unique = len(cells.codes) >= 20 and distinct >= 0.99 * len(cells.codes)
    try:
        numbers = parse_numbers(cells.present, format).astype(np.float64)
    except BadCells as fault:
        if not fault.skippable:
            return Decision({"kind": "number"}, "")  # reading the rows names the line and the fix
        reason, warning = "", _spoiled_numbers(cells, fault.rows)
    else:
        reason, warning = _why_ids(cells, numbers, named, unique), None
        if digits_may_be_time and numbers.min() > 30_000 and numbers.max() < 60_000:
            warning = "seems to hold a spreadsheet's day numbers. Save them as dates to get times."
        if not reason:
            span = f"{numbers.min():,.7g} to {numbers.max():,.7g}"
            return Decision({"kind": "number"}, span, warning)
    if unique:
        return Decision(None, "a row id: its values hardly repeat", warning)
    return Decision({"kind": "category"}, f"{distinct:,} values{reason and ', '}{reason}", warning)


def _spoiled_numbers(cells: Cells, unreadable: NDArray[np.bool_]) -> str | None:
    """A warning, if the column would be numbers but for a stray word or a unit."""
    example = repr(cells.present[unreadable.argmax()].as_py()[:30])
    counts = cells.counts[cells.counts > 0]
    if counts @ unreadable < 0.02 * counts.sum() and (~unreadable).sum() > _FEW_VALUES:
        return (
            f"holds numbers, but also {example}. "
            "If that means missing, add it to data.format.missing and make the column a number."
        )
    if len(counts) > _FEW_VALUES and cells.share(_WITH_UNIT) > 0.9:
        return f"holds numbers with a unit, such as {example}. Remove the unit to get numbers."
    return None


def _list_separator(cells: Cells, format: FormatConfig) -> str | None:
    if cells.stored_as_lists or cells.share(r"^\[.*\]$") > 0.9:
        return "|"
    for mark in "|;,":
        if cells.share(re.escape(mark)) > 0.05 and cells.share(r"^[-+]?[\d. ]*,?[\d.]*$") < 1:
            items = parse_lists(cells.present, format, mark, limit=100)
            # Items recur in many combinations. The halves of "Portland, OR" do not.
            if len(items.values) <= len(cells.present) * (2 if mark == "|" else 0.5):
                return mark
    return None


def _why_ids(cells: Cells, numbers: NDArray[np.float64], named: bool, unique: bool) -> str:
    """Why numbers are codes rather than quantities, or nothing if they seem to be quantities."""
    if cells.share(r"^([-+]?\d+|(?i:true|false))$") < 1:
        # Hexadecimal ids can all look like numbers: 12e45678.
        return "ids that only look like numbers" * (cells.share(r"^\d+e\d{3,}$") > 0)
    if cells.share(r"^0\d") > 0:
        return "integers with leading zeros"
    if cells.share(r"^(?i:true|false)$") > 0:
        return "true or false"
    if named:
        counted = any(_QUANTITY_WORDS.fullmatch(word) for word in cells.words)
        last = cells.words[-1]
        if _ID_WORDS.fullmatch(last) or (_THING_WORDS.fullmatch(last) and not counted):
            return "integers named as ids"
        if counted:
            return ""
    if np.median(np.abs(numbers)) >= 1e9:
        return "very long integers"
    order = np.argsort(numbers)
    values, counts = numbers[order], cells.counts[cells.counts > 0][order]
    shares = counts / counts.sum()
    if len(values) <= _FEW_VALUES:
        is_count = values[0] == 0 and np.all(np.diff(counts[:3]) < 0)
        return "" if is_count else "a few integers"
    # Quantities pile up somewhere. Numbers that were handed out fill their range evenly.
    unevenness = np.abs(np.cumsum(shares) - (values - values[0] + 1) / (np.ptp(values) + 1)).max()
    if unevenness < 0.03 + 1 / np.sqrt(counts.sum()):
        counted_off = unique and np.all(np.diff(numbers) >= 0)
        return "evenly spread integers" * bool(counted_off or counts.mean() >= 2)
    # A common quantity has common neighbours, unless it is a round number. A popular id need not.
    adjacent = np.diff(values) == 1
    below, above = np.append(0, counts[:-1] * adjacent), np.append(counts[1:] * adjacent, 0)
    below[0] = counts[0]
    lonely = (counts >= 10) & (np.minimum(below, above) * 5 < counts) & (values % 5 != 0)
    return "integers whose counts jump about" * bool(shares @ lonely > 0.25)
