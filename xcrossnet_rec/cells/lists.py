"""Lists of categories, from real ones and from the ways in which they are written as text."""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from xcrossnet_rec.arrays import spans, starts_of
from xcrossnet_rec.cells.categories import Tokens, parse_categories
from xcrossnet_rec.cells.faults import BadCells, refuse, remark
from xcrossnet_rec.cells.format import MAX_LIST_LENGTH, FormatConfig
from xcrossnet_rec.cells.texts import (
    TEXT_OR_ITEMS,
    as_array,
    distinct_texts,
    matches,
    may_hold,
    respell,
)

_BRACKETED = r"""^\[(\s*['"].*|[^\[\]]*)\]$"""
_OTHER_BRACKETS = r"^(?:\{([^{}:]*)\}|\(([^()]*,[^()]*)?\))$"  # PostgreSQL's arrays, and tuples
_JOINED_IDS = r"^[\w-]*\d\w*([|^;, \x02][\w-]*\d\w*)+$"
_ESCAPED_JSON = r'^\[\s*".*\\.*\]$'
# Quoted either way; a number before a space, as NumPy prints them; or all up to a comma.
_NUMBER = r"-?\d+(?:\.\d*e[-+]\d+|\.\d+)?|nan"
_LIST_ITEM = rf"""\s*(?:"([^"]*)"|'([^']*)'|({_NUMBER})\.?(?:\s+|$)|([^,]+))\s*,?"""


def parse_lists(
    column: Any,
    format: FormatConfig,
    separator: str,
    limit: int | None,
    *,
    keep_last: bool = False,
    keep_missing: bool = False,
) -> Tokens:
    """Lists of at most `limit` categories: the first ones, or with `keep_last` the last.

    Missing items are left out, or with `keep_missing` stay in their places as the empty text.
    """
    lists = as_lists(column, format, separator)
    lengths = np.asarray(lists.value_lengths().fill_null(0), np.int64)
    try:
        items = parse_categories(lists.flatten(), format)
    except BadCells as fault:
        rows = _count_by_list(fault.rows, lengths) > 0
        raise BadCells(rows, f"has an item that {fault.reason}", "Mend it.") from None
    codes = items.codes
    if not keep_missing and items.is_blank.any():
        present = ~items.missing
        codes, lengths = codes[present], _count_by_list(present, lengths)
        remark(len(present) - len(codes), "list items are missing, and are left out")
    kept = np.minimum(lengths, limit or MAX_LIST_LENGTH)
    if limit is None:
        reason = f"has more than the limit of {MAX_LIST_LENGTH:,} items"
        refuse(lengths > kept, reason, "Set the column's max_length to keep some of them.")
    if (kept < lengths).any():
        codes = codes[spans(starts_of(lengths) + keep_last * (lengths - kept), kept)]
    return replace(items, codes=codes, lengths=kept.astype(np.int32))


def _count_by_list(items: NDArray[np.bool_], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.diff(np.searchsorted(np.flatnonzero(items), np.cumsum(lengths)), prepend=0)


def holds_lists(column: pa.Array) -> bool:
    """Whether the column is stored as lists, in all of its rows or in some."""
    is_list = hasattr(column, "value_lengths") and not pa.types.is_map(column.type)
    return is_list or column.type == TEXT_OR_ITEMS


def as_lists(column: Any, format: FormatConfig, separator: str) -> pa.Array:
    """Arrow lists from real ones, from `a|b`, or from `["a", "b"]`. A missing cell is null."""
    column = as_array(column)
    if column.type == TEXT_OR_ITEMS:
        texts, items = column.flatten()
        return pc.coalesce(items, as_lists(texts, format, separator).cast(items.type))
    if holds_lists(column):
        return column
    texts, codes = distinct_texts(column, format)
    if not format.verbatim_ids and may_hold(texts, b"{("):
        texts = pc.replace_substring_regex(texts, _OTHER_BRACKETS, r"[\1\2]")
    if (bracketed := matches(texts, _BRACKETED)).any():
        fix = "Save the column as real lists, in Parquet or JSON Lines."
        cut_short = bracketed & matches(texts, r"\s\.\.\.\s")
        refuse(cut_short[codes], "is a printed array with `...` for most of its items", fix)
        inner = pc.utf8_trim_whitespace(pc.utf8_slice_codeunits(texts, 1, -1))
        items = pc.replace_substring_regex(inner, _LIST_ITEM, "\\1\\2\\3\\4\x1f")
        items = pc.replace_substring_regex(items, "\x1f$", "")
        if not format.verbatim_ids and may_hold(texts, b"\\"):
            items = respell(items, matches(texts, _ESCAPED_JSON), _json_items, source=texts)
        texts = pc.if_else(bracketed, items, pc.replace_substring(texts, separator, "\x1f"))
        separator = "\x1f"
    elif not pc.any(pc.match_substring(texts, separator)).as_py():
        joined = matches(texts, _JOINED_IDS)[codes].sum()
        remark(joined, f"cells count as one item each, as no {separator!r} splits them")
    return pc.split_pattern(pc.if_else(pc.equal(texts, ""), None, texts), separator).take(codes)


def _json_items(text: str) -> str:
    """JSON's writers spell an accent as `\\u00e9`, and a quote with a backslash."""
    try:
        items = json.loads(text, parse_int=str, parse_float=str)
        return "\x1f".join(item or "" for item in items).encode(errors="replace").decode()
    except (ValueError, TypeError, RecursionError):
        return text
