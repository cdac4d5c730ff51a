"""Python's and JSON's values as an Arrow column of the text that a CSV file would hold."""

from collections.abc import Callable, Sequence
from datetime import date
from decimal import Decimal
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from xcrossnet_rec.arrays import starts_of
from xcrossnet_rec.cells import BadCells

_LISTS = (list, tuple, np.ndarray)
_FRACTIONS = (float, np.floating, Decimal)


def column_of(cells: Sequence[Any], *, numbers: bool = False) -> pa.Array:
    """Text, lists of text, or where the cells are of both forms a struct of `text` and `items`.

    A float counts as its shortest spelling. With `numbers` it is spelled so that its point cannot
    be taken for a thousands separator. Raises `BadCells` for the first cell of any other type.
    """
    spell = _number_text if numbers else _text
    types = set(map(type, cells))
    if not any(issubclass(one, _LISTS) for one in types):
        return _texts(cells, types, spell, owner=lambda at: at)
    listed = np.array([isinstance(cell, _LISTS) for cell in cells])
    lists = [cell if is_list else () for cell, is_list in zip(cells, listed, strict=True)]
    items = list(chain.from_iterable(lists))
    offsets = starts_of(np.array([*map(len, lists), 0]))
    texts = _texts(
        items, set(map(type, items)), spell, lambda at: np.searchsorted(offsets, at, "right") - 1
    )
    column = pa.LargeListArray.from_arrays(offsets, texts, mask=pa.array(~listed))
    others = [None if is_list else cell for cell, is_list in zip(cells, listed, strict=True)]
    lone = column_of(others, numbers=numbers)
    if lone.null_count == len(lone):
        return column
    return pa.StructArray.from_arrays([lone, column], ["text", "items"])


def _texts(
    cells: Sequence[Any],
    types: set[type],
    spell: Callable[[Any], str | None],
    owner: Callable[[int], Any],
) -> pa.Array:
    """`owner` gives the row that a cell belongs to."""
    texts: list[str | None] = []
    try:
        if types <= {str, type(None)}:
            return pa.array(cells, pa.large_string())
        if types <= {int, type(None)}:
            return pa.array(cells, pa.int64()).cast(pa.large_string())
    except (ValueError, OverflowError):  # half a character, or an integer past 64 bits
        pass
    try:
        for cell in cells:
            texts.append(spell(cell))
    except (ValueError, TypeError, OverflowError, pa.ArrowException):
        row = owner(len(texts))
        reason = "is not text, a number or null, nor a list of those"
        raise BadCells(np.arange(row + 1) == row, reason, "Mend it.") from None
    return pa.array(texts, pa.large_string())


def float_text(number: float) -> str:
    return str(int(number)) if number.is_integer() and abs(number) < 2**63 else str(number)


def _text(cell: Any) -> str | None:
    if type(cell) is float:  # JSON's own types first, since the tests below cost microseconds
        return float_text(cell) if cell == cell else None
    if cell is None or type(cell) is int or (type(cell) is str and cell.isascii()):
        return None if cell is None else str(cell)
    if isinstance(cell, np.float32):  # as a double, 0.1 would gain digits
        cell = float(cell if cell.is_integer() else str(cell))
    elif not isinstance(cell, str | int | float | Decimal | list | dict | None):
        cell = pa.scalar(cell, from_pandas=True).as_py()  # NumPy's scalars, pandas' nulls
    if isinstance(cell, str | bytes):
        return (cell.encode() if isinstance(cell, str) else cell).decode()  # or it is not Unicode
    if cell is None or cell != cell:
        return None
    if isinstance(cell, float):
        return float_text(cell)
    if isinstance(cell, Decimal) and abs(cell.adjusted()) < 100:
        return f"{cell:f}"
    if isinstance(cell, int | Decimal | date) or hasattr(cell, "urn"):  # the last is a UUID
        return str(cell)
    raise TypeError


def _number_text(cell: Any) -> str | None:
    is_fraction = isinstance(cell, _FRACTIONS) and cell == cell
    return f"{float(cell):.17e}" if is_fraction else _text(cell)
