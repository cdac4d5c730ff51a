"""A column of any Arrow type as its distinct values in text, from which the parsers start."""

import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from xcrossnet_rec.cells.faults import BadCells, refuse
from xcrossnet_rec.cells.format import MAX_CELL_BYTES, FormatConfig

TEXT_OR_ITEMS = pa.struct({"text": pa.large_string(), "items": pa.large_list(pa.large_string())})
"""A column in which some cells are lists and others are not, as JSON allows."""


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


def is_text(column: pa.Array | pa.ChunkedArray) -> bool:
    return column.type in (pa.string(), pa.large_string())


def matches(texts: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(texts, pattern))


def may_hold(texts: pa.Array, characters: bytes) -> bool:
    """False if no text has any of these characters. It costs a hundredth of a pattern."""
    held = _characters(texts)
    lowest = held.min(initial=255)  # marks come before digits, so this mostly settles it
    return any((held == character).any() for character in characters if character >= lowest)


def _characters(texts: pa.Array) -> NDArray[np.uint8]:
    _, offsets, data = texts.buffers()
    if not len(texts) or data is None:
        return np.zeros(0, np.uint8)
    ends = np.frombuffer(
        offsets, np.int32 if texts.type == pa.string() else np.int64, texts.offset + len(texts) + 1
    )
    return np.frombuffer(data, np.uint8)[ends[texts.offset] : ends[-1]]


def respell(
    texts: pa.Array, chosen: NDArray[np.bool_], spell: Callable[[Any], str], source: Any = None
) -> pa.Array:
    """With the chosen texts made anew, one by one, from themselves or from those of `source`."""
    values = (texts if source is None else source).filter(chosen).to_pylist()
    return pc.replace_with_mask(texts, pa.array(chosen), pa.array(map(spell, values), texts.type))


def is_empty(column: Any) -> NDArray[np.bool_]:
    column = as_array(column)
    if is_text(column):
        return np.asarray(pc.binary_length(pc.utf8_trim_whitespace(column.fill_null("")))) == 0
    return np.asarray(column.is_null())


def distinct_texts(column: Any, format: FormatConfig) -> tuple[pa.Array, NDArray[np.int32]]:
    """A column's distinct values as trimmed text, empty where missing, and each row's position."""
    column = as_array(column)
    if pa.types.is_nested(column.type):
        lone, nested = pa.nulls(len(column), pa.string()), column
        if column.type == TEXT_OR_ITEMS:
            lone, nested = column.flatten()
        refuse(np.asarray(nested.is_valid()), "is not a single value", "Make the column a list.")
        column = lone
    if pa.types.is_float16(column.type):
        column = column.cast(pa.float32())
    encoded = pc.dictionary_encode(column, null_encoding="encode")
    codes = encoded.indices.to_numpy()
    texts = pc.utf8_trim_whitespace(_spell(encoded.dictionary, codes, format).fill_null(""))
    sizes = np.asarray(pc.binary_length(texts))
    if sizes.max(initial=0) > MAX_CELL_BYTES:
        reason = f"is longer than the limit of {MAX_CELL_BYTES:,} bytes"
        refuse((sizes > MAX_CELL_BYTES)[codes], reason, "Shorten it.")
    if not format.verbatim_ids and _characters(texts).max(initial=0) >= 0x80:
        texts = respell(texts, ~np.asarray(pc.string_is_ascii(texts)), composed)
    return blank_markers(texts, format), codes


def composed(text: str) -> str:
    """Unicode's form NFC. macOS and some keyboards write an accent apart from its letter."""
    return unicodedata.normalize("NFC", text)


def blank_markers(texts: pa.Array, format: FormatConfig) -> pa.Array:
    absent = pc.is_in(texts, pa.array(format.missing, texts.type))
    return pc.if_else(absent, "", texts) if absent.true_count else texts


def spell_floats(values: pa.Array, *, verbatim: bool = False) -> pa.Array:
    """Whole numbers as integers, and others in their shortest spelling, as Python writes it."""
    numbers = np.asarray(values, np.float64)
    sizes = np.abs(numbers)
    whole = (numbers == np.trunc(numbers)) & (sizes < 2.0**63)
    integers = pa.array(np.where(whole, numbers, 0).astype(np.int64)).cast(pa.string())
    texts = pc.if_else(whole, integers, values.cast(pa.string()))
    if not verbatim:  # Arrow turns to exponents at other sizes
        texts = respell(texts, ~whole & ((sizes < 1e-4) | (sizes >= 1e10)), lambda x: str(float(x)))
    return pc.if_else(np.isnan(numbers), "", texts)


def _spell(values: pa.Array, codes: NDArray[np.int32], format: FormatConfig) -> pa.Array:
    """Values of any type as the text that a CSV file would hold."""
    if pa.types.is_floating(values.type):
        return spell_floats(values, verbatim=format.verbatim_ids)
    if pa.types.is_decimal(values.type) and not format.verbatim_ids:  # Arrow may write 1E-8
        texts = values.cast(pa.string()).fill_null("")
        return respell(texts, matches(texts, "E"), lambda text: f"{Decimal(text):f}")
    if values.type == pa.binary(16):  # how warehouses store a UUID
        return pa.array(map(_uuid_or_text, values.to_pylist()), pa.string())
    if pa.types.is_timestamp(values.type):
        values = values.cast(pa.timestamp(values.type.unit)).cast(pa.string())
        return pc.replace_substring_regex(values, r"\.0+$", "")
    try:
        return values.cast(pa.string())
    except pa.ArrowException:
        reason = f"is of type {values.type}, and not text"
        raise BadCells(np.ones(len(codes), bool), reason, "Store it as UTF-8 text.") from None


def _uuid_or_text(value: bytes | None) -> str | None:
    if value is None:
        return None
    is_text = value.isascii() and value.decode().isprintable()
    return value.decode() if is_text else str(UUID(bytes=value))
