"""From rows to the graph's input tensors.

Cells in their commonest forms go straight in, since parsing a few of them would cost more than
scoring them. All others are parsed as a file's cells are, which also words the errors.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.bundle.manifest import DATATYPES, Tensor, graph_inputs
from xcrossnet_rec.bundle.rows import BadRows, Row, RowReader, is_table, pick, with_context
from xcrossnet_rec.columns.cells import Tokens
from xcrossnet_rec.config.data import MAX_LIST_LENGTH
from xcrossnet_rec.config.format import MAX_CELL_BYTES
from xcrossnet_rec.data.cleaning import CleanRows, Input

Feed = dict[str, Any]
"""Each input's `[B, columns]` array. A list's may still be `Tokens`, which `batches` pads."""

_ROWS_AT_A_TIME = 512  # so that the model's temporaries stay small
_ITEMS_AT_A_TIME = 1 << 15
_TIMES_PARSED_SINGLY = 2  # and remembered: an hour such as 14102100 comes again and again
_NONE = type(None)
_PLAIN_DIGITS = re.compile(r"[-0-9.]*")
_PRINTED_LIST = re.compile(r"^\[|\x1f")
_ISO_TIME = re.compile(r"((?:19|20)\d\d-\d\d-\d\d[ T]\d\d:\d\d:\d\d)(\.\d{1,9})?Z?", re.ASCII)
_EPOCH_TIME = re.compile(r"1[0-8]\d{8}(\d{3})?", re.ASCII)  # seconds or milliseconds


class Feeder:
    def __init__(self, reader: RowReader) -> None:
        self._reader = reader
        self._inputs = {tensor.name: (tensor, ones) for tensor, ones in graph_inputs(reader.schema)}
        self._points_are_decimal = reader.schema.format.decimal != ","
        self._missing = set(reader.schema.format.missing)
        self._parsed_time = lru_cache(1024)(self._parse_time)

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
        kind = features[0].kind
        plain: NDArray[Any] | None = None
        with suppress(ValueError, OverflowError, BadRows):
            if kind == "category":
                plain = _plain_texts(cells)
            elif kind == "number":
                plain = self._plain_numbers(cells)
            elif kind == "list":
                plain = self._plain_lists(cells, features[0].separator)
            else:
                plain = self._plain_times(cells, features)
        if plain is None:
            return _stack(tensor, features, self._reader.clean_cells(features, cells))
        return plain if kind == "list" else plain.reshape(-1, len(features))

    def from_clean(self, rows: CleanRows) -> Feed:
        return {name: _stack(tensor, ones, rows) for name, (tensor, ones) in self._inputs.items()}

    def _plain_numbers(self, cells: list[Any]) -> NDArray[np.float32] | None:
        kinds = set(map(type, cells))
        if kinds <= {str, _NONE} and self._points_are_decimal:
            if not _PLAIN_DIGITS.fullmatch("".join(filter(None, cells))):
                return None
            cells = [cell or None for cell in cells]
        elif not kinds <= {int, float, _NONE}:
            return None
        with np.errstate(over="ignore"):  # the graph clips infinities
            return np.array(cells, np.float64).astype(np.float32)

    def _plain_lists(self, cells: list[Any], separator: str | None) -> NDArray[np.object_] | None:
        kinds = set(map(type, cells))
        if kinds <= {str, _NONE}:
            texts = [(cell or "").strip() for cell in cells]
            if _plain_texts(texts) is None or any(map(_PRINTED_LIST.search, texts)):
                return None
            cells = [[] if text in self._missing else text.split(separator) for text in texts]
        elif not kinds <= {list, _NONE}:
            return None
        lists = [cell or [] for cell in cells]
        width = max([1, *map(len, lists)])
        if width > MAX_LIST_LENGTH or width * len(lists) > _ITEMS_AT_A_TIME:
            return None
        items = _plain_texts([item for one in lists for item in one + [""] * (width - len(one))])
        return None if items is None else items.reshape(-1, width)

    def _plain_times(self, cells: list[Any], features: list[Input]) -> NDArray[np.float64] | None:
        if not set(map(type, cells)) <= {str, int, _NONE}:
            return None
        pairs = list(zip(cycle(features), cells))
        seconds = {pair: self._usual_time(*pair) for pair in set(pairs)}
        others = [pair for pair, found in seconds.items() if found is None]
        if len(others) > _TIMES_PARSED_SINGLY or any(len(str(cell)) > 64 for _, cell in others):
            return None
        seconds |= {pair: self._parsed_time(*pair) for pair in others}
        return np.array([seconds[pair] for pair in pairs], np.float64)

    def _usual_time(self, feature: Input, cell: Any) -> float | None:
        """The seconds of ISO 8601 with no offset, or of an epoch time that spells no date."""
        text = str(cell)
        if feature.format not in (None, "epoch") or text in self._missing:
            return None
        if match := _ISO_TIME.fullmatch(text):
            return float(np.datetime64(match[1], "s").astype(np.int64))
        return float(text[:10]) if _EPOCH_TIME.fullmatch(text) else None

    def _parse_time(self, feature: Input, cell: Any) -> float:
        return np.asarray(self._reader.clean_cells([feature], [cell]).columns[feature.name])[0]


def _plain_texts(cells: list[Any]) -> NDArray[np.object_] | None:
    """The cells as text, if they are only text, integers and nulls, and none is too long."""
    try:
        joined = "".join(cells)
    except TypeError:
        if not set(map(type, cells)) <= {str, int, _NONE}:
            return None
        cells = ["" if cell is None else str(cell) for cell in cells]
        joined = "".join(cells)
    if len(joined.encode()) > MAX_CELL_BYTES and 4 * max(map(len, cells)) > MAX_CELL_BYTES:
        return None
    return np.fromiter(cells, object, len(cells))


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
            stop = start + max(1, int((padded <= _ITEMS_AT_A_TIME).sum()))
        yield {name: value[start:stop] for name, value in sliceable.items()}
        start = stop


class _Padder:
    """Slices a column of lists into `[rows, longest]` items, with empty text after each list."""

    def __init__(self, tokens: Tokens) -> None:
        self._items, self._lengths = _texts(tokens), _lengths(tokens)
        self._ends = np.append(0, np.cumsum(self._lengths))

    def __getitem__(self, rows: slice) -> NDArray[np.object_]:
        lengths = self._lengths[rows]
        is_item = np.arange(max(1, lengths.max())) < lengths[:, None]
        padded = np.full(is_item.shape, "", object)
        padded[is_item] = self._items[self._ends[rows.start] : self._ends[rows.stop]]
        return padded


def _stack(tensor: Tensor, features: Sequence[Input], rows: CleanRows) -> Any:
    if features[0].kind == "list":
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
