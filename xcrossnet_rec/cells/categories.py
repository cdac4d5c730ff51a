"""Categories: one spelling for each value, whichever program last saved it."""

import re
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from xcrossnet_rec.arrays import spans, starts_of
from xcrossnet_rec.cells.faults import remark
from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.cells.texts import (
    as_array,
    blank_markers,
    composed,
    distinct_texts,
    is_text,
    matches,
    may_hold,
    spell_floats,
)
from xcrossnet_rec.hashing import text_keys

LOST_DIGITS = "ids were saved as floats too short for them, so different ids may have become one"

_MISSING_KEY = text_keys(pa.array([""]))[0]
# Only with a decimal mark, or R's sign as in 1e+05, since 12e45678 and 1e5 may be hexadecimal.
_SCIENTIFIC = r"\d(?:[.,]\d+[eE]\+?|[eE]\+)\d\d?"
_SIX_DIGITS = r"^-?\d[.,]\d{1,5}E\+(1[1-9]|[2-9]\d)$"  # as spreadsheets save 12 digits and more


@dataclass(frozen=True)
class Tokens:
    """A column of categories, or of lists of them. A missing category is the empty text."""

    values: pa.Array  # [V] distinct texts
    keys: NDArray[np.uint64]  # [V] their `text_keys`, ascending
    codes: NDArray[np.integer]  # positions in `values`: one a row, or every list's end to end
    lengths: NDArray[np.int32] | None = None  # [B], for lists

    @classmethod
    def of(cls, texts: pa.Array, codes: NDArray[np.integer]) -> Self:
        keys = text_keys(texts)
        order = np.argsort(keys)
        keys, first = keys[order], np.ones(len(keys), bool)
        first[1:] = keys[1:] != keys[:-1]
        positions = np.empty(len(keys), np.min_scalar_type(len(keys)))
        positions[order] = np.cumsum(first) - 1
        return cls(texts.take(order[first]), keys[first], positions.take(codes))

    def take(self, rows: NDArray[np.integer]) -> Self:
        if self.lengths is None:
            return replace(self, codes=self.codes.take(rows))
        items = spans(starts_of(self.lengths)[rows], self.lengths[rows])
        return replace(self, codes=self.codes[items], lengths=self.lengths[rows])

    @property
    def is_blank(self) -> NDArray[np.bool_]:
        """Which of `values` is the missing one, if any."""
        return np.asarray(self.keys == _MISSING_KEY)

    @property
    def missing(self) -> NDArray[np.bool_]:
        return self.is_blank.take(self.codes) if self.lengths is None else self.lengths == 0


def canonical(texts: pa.Array) -> pa.Array:
    """Trimmed texts with one spelling a category: `7.0` is `7`, and `True` is `true`."""
    if not may_hold(texts, b".,TF"):
        return texts
    endings = pc.or_(pc.ends_with(texts, "0"), pc.ends_with(texts, "e"))
    suspects = pc.or_(endings, pc.ends_with(texts, "E"))
    spelled = texts.filter(suspects)
    # Trimming what matches is several times as fast as a replacement by captured groups.
    is_whole = pc.match_substring_regex(spelled, r"^-?(?:0|[1-9]\d*)(?:\.0+|,0)$")
    digits = pc.ascii_rtrim(pc.ascii_rtrim(spelled, "0"), ".,")
    respelled = pc.if_else(is_whole, pc.if_else(pc.equal(digits, "-0"), "0", digits), spelled)
    booleans = pc.is_in(respelled, pa.array(["True", "TRUE", "False", "FALSE"], texts.type))
    respelled = pc.if_else(booleans, pc.ascii_lower(respelled), respelled)
    return texts if respelled.equals(spelled) else pc.replace_with_mask(texts, suspects, respelled)


def distinct_categories(column: Any, format: FormatConfig) -> tuple[pa.Array, NDArray[np.int32]]:
    """`distinct_texts` in canonical form, where the marker `-1` makes `-1.0` missing too."""
    texts, codes = distinct_texts(column, format)
    return _respelled(texts, format), codes


def parse_categories(column: Any, format: FormatConfig) -> Tokens:
    texts, codes = distinct_texts(column, format)
    if not is_text(column) or may_hold(texts, b".,+"):
        remark(count_rounded(as_array(column)), LOST_DIGITS)
    return Tokens.of(_respelled(texts, format), codes)


def _respelled(texts: pa.Array, format: FormatConfig) -> pa.Array:
    respelled = canonical(texts if format.verbatim_ids else _without_exponents(texts))
    return texts if respelled is texts else blank_markers(respelled, format)


def _without_exponents(texts: pa.Array) -> pa.Array:
    """Java, Spark and spreadsheets write the id 12345678 as `1.2345678E7`."""
    if not may_hold(texts, b".,+") or not (found := matches(texts, f"^-?{_SCIENTIFIC}$")).any():
        return texts
    numbers = pc.replace_substring(texts.filter(found), ",", ".").cast(pa.float64())
    return pc.replace_with_mask(texts, pa.array(found), spell_floats(numbers).cast(texts.type))


def count_rounded(column: pa.Array) -> int:
    """How many cells are floats that cannot tell a whole number from its neighbours."""
    if pa.types.is_floating(column.type):
        numbers = np.abs(np.asarray(column))
        exact = 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
        return int(np.count_nonzero((numbers >= exact) & np.isfinite(numbers)))
    if not is_text(column) or not may_hold(column, b".,+"):
        return 0
    floats = pc.match_substring_regex(column, rf"^ *-?({_SCIENTIFIC}|\d{{16,}}[.,]0) *$")
    texts = pc.utf8_trim_whitespace(column.filter(floats))
    numbers = np.abs(np.asarray(pc.replace_substring(texts, ",", ".").cast(pa.float64())))
    return int(np.count_nonzero((numbers >= 2.0**53) | matches(texts, _SIX_DIGITS)))


def beyond_graph(text: str, format: FormatConfig) -> bool:
    """Whether cells, joined by line breaks, may need a spelling rule that ONNX cannot hold."""
    if format.verbatim_ids:
        return False
    has_exponent = any(mark in text for mark in ".,+") and bool(re.search(_SCIENTIFIC, text))
    return has_exponent or composed(text) != text
