"""From raw columns to the graph's input tensors.

Cells in their commonest forms go straight in, since parsing a few of them would cost more than
scoring them. All others are parsed as a file's cells are, which also words the errors.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from xcrossnet_rec.arrays import spans, starts_of
from xcrossnet_rec.bundle.manifest import DATATYPES, Tensor, graph_inputs
from xcrossnet_rec.bundle.query import Budget, Query
from xcrossnet_rec.bundle.rows import Cells, RowReader
from xcrossnet_rec.cells import BadCells, Tokens
from xcrossnet_rec.columns.base import Column
from xcrossnet_rec.columns.lists import MAX_PADDED_ITEMS
from xcrossnet_rec.data.row_parser import ParsedRows

Feed = dict[str, Any]
"""Each input's `[B, columns]` array. A list's may still be `Tokens`, which `batches` pads."""

ROWS_AT_A_TIME = 512  # so that the model's temporaries stay small
_FEW_ROWS = 1024  # so few of Arrow's cells are read more quickly as Python's
_LIKE_JSON = {pa.string(), pa.large_string(), pa.int32(), pa.int64(), pa.float32(), pa.float64()}
_LIKE_JSON |= {pa.large_list(one) for one in _LIKE_JSON}


class Feeder:
    """It gives the `hashed` inputs as what `hasher` makes of their texts."""

    def __init__(self, reader: RowReader, hashed: Collection[str] = (), hasher: Any = None) -> None:
        self._reader, self._hashed, self._hasher = reader, hashed, hasher
        self._inputs = {tensor.name: (tensor, ones) for tensor, ones in graph_inputs(reader.schema)}
        self._blanks = {}
        for name, (tensor, _) in self._inputs.items():
            dtype = DATATYPES[tensor.datatype]
            blank = np.full((1, abs(tensor.shape[1])), "" if dtype.hasobject else np.nan, dtype)
            self._blanks[name] = self._finished(name, blank)

    def from_query(self, query: Query, features: Collection[str] | None = None) -> Feed:
        """With all but these `features` missing, which costs next to nothing."""
        reader = self._reader
        if query.needs_adapter:
            return self.from_parsed(query.parse())
        wanted = [one for one in reader.schema.inputs if features is None or one.name in features]
        names, cells = {one.name for one in wanted}, query.cells({one.source for one in wanted})
        if query.budget.is_limited:
            query.budget.spend(sum(_values(one, cells[one.source]) for one in wanted))
        feed = {}
        for name, (tensor, columns) in self._inputs.items():
            places = [at for at, one in enumerate(columns) if one.name in names]
            if len(places) == len(columns):
                feed[name] = self._parse(tensor, columns, cells, query.place)
                continue
            feed[name] = self._blanks[name].repeat(query.size, axis=0)
            if some := [columns[at] for at in places]:
                feed[name][:, places] = self._parse(tensor, some, cells, query.place)
        return feed

    def from_whole_rows(self, rows: Any, budget: Budget) -> Feed | None:
        """The quickest way, for dicts that hold every column in a common form. Else None."""
        if self._reader.keys or type(rows) is not list or set(map(type, rows)) != {dict}:
            return None
        feed, budget = {}, copy(budget)  # the other way counts for itself
        with suppress(KeyError, ValueError, OverflowError, BadCells):
            for name, (tensor, columns) in self._inputs.items():
                picked = map(itemgetter(*tensor.columns), rows)
                cells = list(chain.from_iterable(picked) if columns[1:] else picked)
                if budget.is_limited:
                    budget.spend(_values(columns[0], cells))
                plain = columns[0].shortcut(columns, cells, self._reader.schema.format)
                if plain is None:
                    return None
                feed[name] = self._finished(name, plain)
            return feed
        return None

    def has_one_cell(self, name: str) -> bool:
        """Whether a row of this input is the items of one cell."""
        return self._inputs[name][1][0].width is not None

    def from_cells(self, name: str, cells: list[Any]) -> Any:
        """One input, from its columns' raw cells row by row."""
        tensor, columns = self._inputs[name]
        apart = [one.model_copy(update={"source": one.name}) for one in columns]
        given = {one.name: cells[at :: len(columns)] for at, one in enumerate(columns)}
        return self._parse(tensor, apart, given, "rows[{}]")

    def from_parsed(self, rows: ParsedRows) -> Feed:
        schema = self._reader.schema
        written = {one.name: one.settle(rows.columns, schema.format) for one in schema.inputs}
        rows = replace(rows, columns=written)
        return {
            name: self._stack(tensor, ones, rows) for name, (tensor, ones) in self._inputs.items()
        }

    def _parse(
        self, tensor: Tensor, columns: Sequence[Column], given: Mapping[str, Cells], place: str
    ) -> Any:
        with suppress(ValueError, OverflowError, BadCells):
            lists = [_as_list(given[one.source]) for one in columns]
            cells = list(chain.from_iterable(zip(*lists, strict=True))) if lists[1:] else lists[0]
            plain = columns[0].shortcut(columns, cells, self._reader.schema.format)
            if plain is not None:
                return self._finished(tensor.name, plain)
        return self._stack(tensor, columns, self._reader.parse(given, place, columns))

    def _stack(self, tensor: Tensor, features: Sequence[Column], rows: ParsedRows) -> Any:
        if features[0].width:
            return rows.columns[features[0].name]
        stacked = np.empty((len(features), rows.size), self._blanks[tensor.name].dtype)
        for at, one in enumerate(features):
            column = rows.columns[one.name]
            if isinstance(column, Tokens):  # each distinct value is hashed once
                texts = column.values.to_numpy(zero_copy_only=False)
                column = self._finished(tensor.name, texts)[column.codes]
            stacked[at] = column
        return stacked.T

    def _finished(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        if name not in self._hashed:
            return values
        if not values.size:
            return values.astype(np.int64)
        return np.reshape(self._hasher(values.ravel()), values.shape)


def _as_list(cells: Cells) -> list[Any]:
    if isinstance(cells, list):
        return cells
    if len(cells) > _FEW_ROWS or cells.type not in _LIKE_JSON:
        raise ValueError
    return list(cells.to_pylist())


def _values(column: Column, cells: Cells) -> int:
    """At least the cells and items that parsing would make."""
    if column.width is None:
        return len(cells)
    if not isinstance(cells, list):  # a side table's, whose items are far cheaper than JSON's
        return len(cells) + cells.nbytes // 32
    marks = getattr(column, "separator", None) or ","
    texts = [cell for cell in cells if isinstance(cell, str)]
    printed = "".join(text for text in texts if "[" in text)
    in_texts = "".join(texts).count(marks) + sum(map(printed.count, ", '\"\x1f\t\n")) // 2
    return len(cells) + in_texts + sum(len(cell) for cell in cells if isinstance(cell, list))


def size_of(feed: Feed) -> int:
    first = next(iter(feed.values()))
    return len(_lengths(first) if isinstance(first, Tokens) else first)


def batches(feed: Feed, most: int = ROWS_AT_A_TIME) -> Iterator[tuple[Any, Feed]]:
    """The positions of some rows, and their tensors. Lists of like length go together."""
    lists = {name: value for name, value in feed.items() if isinstance(value, Tokens)}
    size = size_of(feed)
    if not lists:
        for start in range(0, size, most):
            some = slice(start, start + most)
            yield some, {name: value[some] for name, value in feed.items()}
        return
    longest = np.max([_lengths(tokens) for tokens in lists.values()], axis=0)
    order = np.argsort(-longest, kind="stable")
    sliceable = feed | {name: _Padder(tokens) for name, tokens in lists.items()}
    while len(order):
        count = min(most, max(1, MAX_PADDED_ITEMS // max(1, longest[order[0]])))
        rows, order = order[:count], order[count:]
        yield rows, {name: value[rows] for name, value in sliceable.items()}


class _Padder:
    """Takes `[rows, longest]` items from a column of lists, with empty text after each list."""

    def __init__(self, tokens: Tokens) -> None:
        texts = tokens.values.to_numpy(zero_copy_only=False)
        # A missing item that keeps its place is a blank, which the graph tells from padding.
        texts[tokens.is_blank] = " "
        self._items, self._lengths = texts[tokens.codes], _lengths(tokens)
        self._starts = starts_of(self._lengths)

    def __getitem__(self, rows: NDArray[np.intp]) -> NDArray[np.object_]:
        lengths = self._lengths[rows]
        is_item = np.arange(max(1, lengths.max())) < lengths[:, None]
        padded = np.full(is_item.shape, "", object)
        padded[is_item] = self._items[spans(self._starts[rows], lengths)]
        return padded


def _lengths(lists: Tokens) -> NDArray[np.int32]:
    assert lists.lengths is not None
    return lists.lengths
