"""From rows to the graph's input tensors.

Cells in their commonest forms go straight in, since parsing a few of them would cost more than
scoring them. All others are parsed as a file's cells are, which also words the errors.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.bundle.manifest import DATATYPES, Tensor, graph_inputs
from xcrossnet_rec.bundle.rows import Row, RowReader, is_table, pick, with_context
from xcrossnet_rec.columns.base import Column
from xcrossnet_rec.columns.cells import BadCells, Tokens
from xcrossnet_rec.columns.lists import MAX_PADDED_ITEMS
from xcrossnet_rec.data.cleaning import CleanRows

Feed = dict[str, Any]
"""Each input's `[B, columns]` array. A list's may still be `Tokens`, which `batches` pads."""

_ROWS_AT_A_TIME = 512  # so that the model's temporaries stay small


class Feeder:
    def __init__(self, reader: RowReader) -> None:
        self._reader = reader
        self._inputs = {tensor.name: (tensor, ones) for tensor, ones in graph_inputs(reader.schema)}

    def from_rows(self, rows: Any, context: Row | None = None) -> Feed:
        """From a list of dicts, or a table."""
        if is_table(rows):
            return self.from_clean(self._reader.clean(rows, context))
        rows = with_context(rows, context)
        if rows and self._reader.needs_adapter(rows[0]):
            return self.from_clean(self._reader.clean(rows))
        return {
            name: self.from_cells(name, pick(rows, tensor.columns))
            for name, (tensor, _) in self._inputs.items()
        }

    def from_cells(self, name: str, cells: list[Any]) -> Any:
        """One input, from its columns' raw cells row by row."""
        tensor, features = self._inputs[name]
        with suppress(ValueError, OverflowError, BadCells):
            plain = features[0].shortcut(features, cells, self._reader.schema.format)
            if plain is not None:
                return plain
        return _stack(tensor, features, self._reader.clean_cells(features, cells))

    def from_clean(self, rows: CleanRows) -> Feed:
        return {name: _stack(tensor, ones, rows) for name, (tensor, ones) in self._inputs.items()}


def batches(feed: Feed) -> Iterator[dict[str, NDArray[Any]]]:
    """Consecutive rows, few enough that padding them to their longest list stays cheap."""
    lists = {name: value for name, value in feed.items() if isinstance(value, Tokens)}
    first = next(iter(feed.values()))
    start, size = 0, len(_lengths(first) if isinstance(first, Tokens) else first)
    sliceable = feed | {name: _Padder(tokens) for name, tokens in lists.items()}
    while start < size:
        stop = min(size, start + _ROWS_AT_A_TIME)
        for tokens in lists.values():
            longest = np.maximum.accumulate(_lengths(tokens)[start:stop])
            padded = longest * np.arange(1, len(longest) + 1)
            stop = start + max(1, int((padded <= MAX_PADDED_ITEMS).sum()))
        yield {name: value[start:stop] for name, value in sliceable.items()}
        start = stop


class _Padder:
    """Slices a column of lists into `[rows, longest]` items, with empty text after each list."""

    def __init__(self, tokens: Tokens) -> None:
        self._items, self._lengths = _texts(tokens), _lengths(tokens)
        self._items[self._items == ""] = " "  # a missing item, where empty text is padding
        self._ends = np.append(0, np.cumsum(self._lengths))

    def __getitem__(self, rows: slice) -> NDArray[np.object_]:
        lengths = self._lengths[rows]
        is_item = np.arange(max(1, lengths.max())) < lengths[:, None]
        padded = np.full(is_item.shape, "", object)
        padded[is_item] = self._items[self._ends[rows.start] : self._ends[rows.stop]]
        return padded


def _stack(tensor: Tensor, features: Sequence[Column], rows: CleanRows) -> Any:
    if features[0].width:
        return rows.columns[features[0].name]
    stacked = np.empty((rows.size, len(features)), DATATYPES[tensor.datatype])
    for at, one in enumerate(features):
        column = rows.columns[one.name]
        stacked[:, at] = _texts(column) if isinstance(column, Tokens) else column
    return stacked


def _texts(tokens: Tokens) -> NDArray[np.object_]:
    return tokens.values.to_numpy(zero_copy_only=False)[tokens.codes]


def _lengths(lists: Tokens) -> NDArray[np.int32]:
    assert lists.lengths is not None
    return lists.lengths
