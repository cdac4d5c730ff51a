"""From cells as people save them to canonical numbers, categories, lists and labels.

Each parser takes a column of any Arrow type. Most work on its distinct values, which in click
logs are far fewer than its rows.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from xcrossnet_rec.arrays import spans, starts_of
from xcrossnet_rec.config.format import MAX_CELL_BYTES, MAX_LIST_LENGTH, FormatConfig
from xcrossnet_rec.hashing import text_keys

POSITIVE_LABELS = ("1", "true", "yes", "t", "y")
NEGATIVE_LABELS = ("0", "-1", "false", "no", "f", "n")

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_FINITE = r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?"
_NUMBER = rf"^({_FINITE}|[-+]?(?i:inf|infinity|nan))$"
_DIGIT_GAP = "[ '\u00a0\u202f\u2019]"
_BRACKETED = r"""^\[(\s*['"].*|[^\[\]]*)\]$"""
# Quoted either way; an integer before a space, as NumPy prints them; or all up to a comma.
_LIST_ITEM = r"""\s*(?:"([^"]*)"|'([^']*)'|(-?\d+)\.?(?:\s|$)|([^,]+))\s*,?"""
_UNCLEAR = "may be a decimal or thousands"
_TEXT_OR_ITEMS = pa.struct({"text": pa.large_string(), "items": pa.large_list(pa.large_string())})
_MISSING_KEY = text_keys(pa.array([""]))[0]


class BadCells(Exception):
    """The rows of a column that cannot be read, and why, worded to follow the cell's value."""

    def __init__(self, rows: NDArray[np.bool_], reason: str, fix: str, *, skippable: bool = True):
        super().__init__(reason)
        self.rows, self.reason, self.fix, self.skippable = rows, reason, fix, skippable


def refuse(rows: NDArray[np.bool_], reason: str, fix: str, *, skippable: bool = True) -> None:
    if rows.any():
        raise BadCells(rows, reason, fix, skippable=skippable)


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


def as_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One plain array, whatever layout the column's writer chose."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if pa.types.is_dictionary(column.type):
        column = as_array(column.dictionary).take(column.indices)
    if pa.types.is_string_view(column.type) or pa.types.is_null(column.type):
        column = column.cast(pa.large_string())
    return column


def matches(texts: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(texts, pattern))


def is_empty(column: Any) -> NDArray[np.bool_]:
    column = as_array(column)
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        return np.asarray(pc.binary_length(pc.utf8_trim_whitespace(column.fill_null("")))) == 0
    return np.asarray(column.is_null())


def distinct_texts(column: Any, format: FormatConfig) -> tuple[pa.Array, NDArray[np.int32]]:
    """A column's distinct values as trimmed text, empty where missing, and each row's position."""
    column = as_array(column)
    if pa.types.is_nested(column.type):
        lone, nested = pa.nulls(len(column), pa.string()), column
        if column.type == _TEXT_OR_ITEMS:
            lone, nested = column.flatten()
        refuse(np.asarray(nested.is_valid()), "is not a single value", "Make the column a list.")
        column = lone
    if pa.types.is_float16(column.type):
        column = column.cast(pa.float32())
    encoded = pc.dictionary_encode(column, null_encoding="encode")
    codes = encoded.indices.to_numpy()
    texts = pc.utf8_trim_whitespace(_spell(encoded.dictionary, codes).fill_null(""))
    sizes = np.asarray(pc.binary_length(texts))
    if sizes.max(initial=0) > MAX_CELL_BYTES:
        reason = f"is longer than the limit of {MAX_CELL_BYTES:,} bytes"
        refuse((sizes > MAX_CELL_BYTES)[codes], reason, "Shorten it.")
    return _blank_markers(texts, format), codes


def _blank_markers(texts: pa.Array, format: FormatConfig) -> pa.Array:
    absent = pc.is_in(texts, pa.array(format.missing, texts.type))
    return pc.if_else(absent, "", texts) if absent.true_count else texts


def _spell(values: pa.Array, codes: NDArray[np.int32]) -> pa.Array:
    """Values of any type as the text that a CSV file would hold."""
    if pa.types.is_floating(values.type):
        numbers = np.asarray(values, np.float64)
        whole = (numbers == np.trunc(numbers)) & (np.abs(numbers) < 2.0**63)
        integers = pa.array(np.where(whole, numbers, 0).astype(np.int64)).cast(pa.string())
        texts = pc.if_else(whole, integers, values.cast(pa.string()))
        return pc.if_else(np.isnan(numbers), "", texts)
    if pa.types.is_timestamp(values.type):
        values = values.cast(pa.timestamp(values.type.unit)).cast(pa.string())
        return pc.replace_substring_regex(values, r"\.0+$", "")
    try:
        return values.cast(pa.string())
    except pa.ArrowException:
        reason = f"is of type {values.type}, and not text"
        raise BadCells(np.ones(len(codes), bool), reason, "Store it as UTF-8 text.") from None


def canonical(texts: pa.Array) -> pa.Array:
    """Trimmed texts with one spelling a category: `7.0` is `7`, and `True` is `true`."""
    endings = pc.or_(pc.ends_with(texts, "0"), pc.ends_with(texts, "e"))
    suspects = pc.or_(endings, pc.ends_with(texts, "E"))
    spelled = texts.filter(suspects)
    respelled = pc.replace_substring_regex(spelled, r"^(?:-?(0)|(-?[1-9]\d*))(?:\.0+|,0)$", r"\1\2")
    booleans = pc.is_in(respelled, pa.array(["True", "TRUE", "False", "FALSE"], texts.type))
    respelled = pc.if_else(booleans, pc.ascii_lower(respelled), respelled)
    return texts if respelled.equals(spelled) else pc.replace_with_mask(texts, suspects, respelled)


def distinct_categories(column: Any, format: FormatConfig) -> tuple[pa.Array, NDArray[np.int32]]:
    """`distinct_texts` in canonical form, where the marker `-1` makes `-1.0` missing too."""
    texts, codes = distinct_texts(column, format)
    respelled = canonical(texts)
    return (texts if respelled is texts else _blank_markers(respelled, format)), codes


def parse_categories(column: Any, format: FormatConfig) -> Tokens:
    return Tokens.of(*distinct_categories(column, format))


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
    return hasattr(column, "value_lengths") or column.type == _TEXT_OR_ITEMS


def as_lists(column: Any, format: FormatConfig, separator: str) -> pa.Array:
    """Arrow lists from real ones, from `a|b`, or from `["a", "b"]`. A missing cell is null."""
    column = as_array(column)
    if hasattr(column, "value_lengths"):
        return column
    if column.type == _TEXT_OR_ITEMS:
        texts, items = column.flatten()
        return pc.coalesce(items, as_lists(texts, format, separator).cast(items.type))
    texts, codes = distinct_texts(column, format)
    bracketed = matches(texts, _BRACKETED)
    if bracketed.any():
        inner = pc.utf8_trim_whitespace(pc.utf8_slice_codeunits(texts, 1, -1))
        items = pc.replace_substring_regex(inner, _LIST_ITEM, "\\1\\2\\3\\4\x1f")
        items = pc.replace_substring_regex(items, "\x1f$", "")
        texts = pc.if_else(bracketed, items, pc.replace_substring(texts, separator, "\x1f"))
        separator = "\x1f"
    return pc.split_pattern(pc.if_else(pc.equal(texts, ""), None, texts), separator).take(codes)


def parse_numbers(column: Any, format: FormatConfig) -> NDArray[np.float32]:
    """Finite numbers, and NaN where missing. Those past float32's range take its limit."""
    column = as_array(column)
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return _as_float32(np.asarray(column.cast(pa.float64(), safe=False)), format)
    texts, codes = distinct_texts(column, format)
    blank = np.asarray(pc.binary_length(texts)) == 0
    if format.decimal == "," or not (matches(texts, _NUMBER) | blank).all():
        texts = _without_local_marks(texts, codes, format)
        fix = "Mend it, add it to data.format.missing, or make the column a category."
        refuse(~(matches(texts, _NUMBER) | blank)[codes], "is not a number", fix)
    numbers = np.asarray(pc.if_else(blank, "nan", texts).cast(pa.float64()))
    return _as_float32(numbers, format).take(codes)


def _as_float32(numbers: NDArray[np.float64], format: FormatConfig) -> NDArray[np.float32]:
    narrow = np.clip(numbers, -_FLOAT32_MAX, _FLOAT32_MAX).astype(np.float32)
    if markers := [float(text) for text in format.missing if re.fullmatch(_FINITE, text)]:
        narrow[np.isin(narrow, np.array(markers, np.float32))] = np.nan
    return narrow


def _without_local_marks(
    texts: pa.Array, codes: NDArray[np.int32], format: FormatConfig
) -> pa.Array:
    """Rewrite decimal commas, digit grouping and booleans as plain numbers."""
    texts = pc.replace_substring(texts, "\u2212", "-")
    by_spaces = matches(texts, rf"^[-+]?\d{{1,3}}({_DIGIT_GAP}\d{{3}})+([.,]\d*)?$")
    texts = pc.if_else(by_spaces, pc.replace_substring_regex(texts, _DIGIT_GAP, ""), texts)
    for word, digit in (("true", "1"), ("false", "0")):
        texts = pc.replace_substring_regex(texts, f"(?i)^{word}$", digit)
    by_commas = matches(texts, r"^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$")
    by_points = matches(texts, r"^[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?$")
    with_comma = matches(texts, r"^[-+]?\d*,\d+([eE][-+]?\d+)?$")
    with_point = matches(texts, _NUMBER)
    if format.decimal is None:
        unclear = by_commas & with_comma
        if ((with_comma & ~by_commas) | (by_points & ~with_point)).any():
            unclear |= by_points & with_point
        fix = "Set data.format.decimal to the decimal mark, ',' or '.'."
        refuse(unclear[codes], _UNCLEAR, fix, skippable=False)
        by_points &= ~with_point
    elif format.decimal == ".":
        by_points = with_comma = np.zeros_like(by_points)
    else:
        by_commas = np.zeros_like(by_commas)
        if matches(texts.filter(~by_points), r"^[-+]?\d*\.\d+$").any():
            fix = "Other cells have a decimal point. Use only the mark in data.format.decimal."
            refuse((by_points & with_point)[codes], _UNCLEAR, fix, skippable=False)
    texts = pc.if_else(by_commas, pc.replace_substring(texts, ",", ""), texts)
    texts = pc.if_else(by_points, pc.replace_substring(texts, ".", ""), texts)
    return pc.if_else(by_points | with_comma, pc.replace_substring(texts, ",", "."), texts)


def label_spelling(texts: pa.Array) -> pa.Array:
    """How labels are compared: in lower case, with no sign of plus and no final full stop."""
    bare = pc.replace_substring_regex(pc.utf8_trim_whitespace(texts), r"^\+|\.$", "")
    return canonical(pc.utf8_lower(bare))


def parse_labels(
    column: Any, format: FormatConfig, positive: Sequence[str], negative: Sequence[str]
) -> tuple[NDArray[np.float32], set[str]]:
    """Ones and zeros, and the spellings that were read."""
    yes, no = (
        label_spelling(pa.array(values, pa.string())).to_pylist() for values in (positive, negative)
    )
    # A declared value is a label even if it would be missing elsewhere, such as `None`.
    markers = tuple(marker for marker in format.missing if marker.lower() not in (*yes, *no))
    texts, codes = distinct_texts(column, format.model_copy(update={"missing": markers}))
    texts = label_spelling(texts)

    def among(values: Sequence[str]) -> NDArray[np.bool_]:
        return np.asarray(pc.is_in(texts, pa.array(values, texts.type)))

    refuse((among([""]) & ~among([*yes, *no]))[codes], "is no label", "Fill it in.")
    if yes and no:
        fix = "Add it to data.positive or data.negative."
        refuse(~among([*yes, *no])[codes], "is not one of the labels", fix)
    elif not (yes or no):
        reason = "is not a binary label (0/1, -1/1, true/false or yes/no)"
        fix = "Mend it, or list the positive values in data.positive."
        refuse(~among(POSITIVE_LABELS + NEGATIVE_LABELS)[codes], reason, fix)
        return among(POSITIVE_LABELS).astype(np.float32).take(codes), set(texts.to_pylist())
    return (among(yes) if yes else ~among(no)).astype(np.float32).take(codes), set()
