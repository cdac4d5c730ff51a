"""A sampled column, from whose name and cells each kind judges whether it is one of its own."""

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
)
from xcrossnet_rec.config.format import FormatConfig

_TIME_WORDS = re.compile(r".*(time|timestamp|date)|ts|dt|at|day|hour|when")


@dataclass(frozen=True)
class Decision:
    settings: dict[str, Any] | None  # None leaves the column out
    reason: str
    warning: str | None = None


@dataclass(frozen=True)
class Cells:
    """A sampled column, alike whichever format it was stored in."""

    name: str
    texts: pa.Array  # [V] distinct and canonical; the empty text is missing
    codes: NDArray[np.int32]  # [B]
    stored_as_lists: bool = False
    fault: str | None = None  # why the cells cannot be a feature
    named: bool = True  # whether the name came from the file, and so means something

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

    @property
    def is_named_as_time(self) -> bool | None:
        return bool(_TIME_WORDS.fullmatch(self.words[-1])) if self.named else None

    @property
    def is_unique(self) -> bool:
        return len(self.codes) >= 20 and len(self.present) >= 0.99 * len(self.codes)

    def as_category(self, reason: str = "", warning: str | None = None) -> Decision:
        if self.is_unique:
            return Decision(None, "a row id: its values hardly repeat", warning)
        reason = f"{len(self.present):,} values{reason and ', '}{reason}"
        return Decision({"kind": "category"}, reason, warning)

    def share(self, pattern: str) -> float:
        """The share of the filled cells that match."""
        return float(self.counts @ matches(self.texts, pattern) / max(self.counts.sum(), 1))


def list_separator(cells: Cells, format: FormatConfig) -> str | None:
    if cells.stored_as_lists or cells.share(r"^\[.*\]$") > 0.9:
        return "|"
    for mark in "|;,":
        if cells.share(re.escape(mark)) > 0.05 and cells.share(r"^[-+]?[\d. ]*,?[\d.]*$") < 1:
            items = parse_lists(cells.present, format, mark, limit=100)
            # Items recur in many combinations. The halves of "Portland, OR" do not.
            if len(items.values) <= len(cells.present) * (2 if mark == "|" else 0.5):
                return mark
    return None
