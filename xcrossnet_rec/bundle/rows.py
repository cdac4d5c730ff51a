"""Rows that a program holds, as dicts or as a table, read by the same rules as files."""

from collections.abc import Mapping, Sequence
from datetime import date
from decimal import Decimal
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from xcrossnet_rec.columns.base import Column
from xcrossnet_rec.data.cleaning import Cleaner, CleanRows, Schema
from xcrossnet_rec.data.derive.adapters.registry import find_adapter
from xcrossnet_rec.data.read.blocks import Block, match_columns
from xcrossnet_rec.errors import UserError

Row = Mapping[str, Any]
_SEQUENCES = (list, tuple, np.ndarray)
_FRACTIONS = (float, np.floating, Decimal)


class BadRows(UserError):
    """Rows that cannot be scored. The message names the row, counted from 0, and the column."""


def is_table(rows: Any) -> bool:
    return hasattr(rows, "__arrow_c_stream__")


def with_context(rows: Sequence[Row], context: Row | None) -> Sequence[Row]:
    """The rows, each with those columns of `context` that it does not have itself."""
    if not isinstance(rows, list | tuple):
        raise BadRows("Give the rows as a list of dicts, or as a pandas, Polars or Arrow table.")
    if not set(map(type, rows)) <= {dict}:
        for at, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise BadRows(f"rows[{at}] is not an object of column names and values.")
    return [{**context, **row} for row in rows] if context else rows


def pick(rows: Sequence[Row], columns: Sequence[str]) -> list[Any]:
    """The cells of these columns, row by row."""
    try:
        cells = map(itemgetter(*columns), rows)
        return list(chain.from_iterable(cells) if len(columns) > 1 else cells)
    except KeyError:
        return [row[key] for at, row in enumerate(rows) for key in _keys(row, columns, at)]


def _keys(row: Row, columns: Sequence[str], at: int) -> list[str]:
    """How a row spells the columns, which may be in another case."""
    keys = [key for key in row if isinstance(key, str)]
    try:
        positions = match_columns(keys, columns, f"rows[{at}]")
    except UserError as error:
        raise BadRows(str(error)) from None
    if absent := [repr(column) for column in columns if column not in positions]:
        raise BadRows(
            f"rows[{at}] has no column {', '.join(absent[:20])}. Add it to the row or to the "
            "context. A missing value is null."
        )
    return [keys[positions[column]] for column in columns]


class RowReader:
    def __init__(self, schema: Schema, side_tables: Mapping[str, pa.Table]) -> None:
        self.schema = schema
        self._cleaner = Cleaner(schema, side_tables)
        self._adapter = find_adapter(schema.adapter) if schema.adapter else None
        self._sources = tuple(dict.fromkeys(one.source for one in schema.inputs))
        self.columns = self._adapter.inputs if self._adapter else self._sources
        """The raw columns that a row must have."""
        self._numbers = {one.source for one in schema.inputs if one.datatype == "FP32"}
        if schema.format.decimal != ",":  # the usual spelling serves a category as well
            self._numbers -= {one.source for one in schema.inputs if one.datatype != "FP32"}

    def cleaner(self, labelled: bool) -> Cleaner:
        """For files."""
        return Cleaner(self.schema, self._cleaner.side, labelled)

    def needs_adapter(self, columns: Any) -> bool:
        return self._adapter is not None and not set(self._sources) <= set(columns)

    def clean(self, rows: Any, context: Row | None = None) -> CleanRows:
        """The canonical columns of a list of dicts, or of a table."""
        if is_table(rows):
            return _clean(self._cleaner, self._from_table(rows, context or {}))
        rows = with_context(rows, context)
        columns = self._wanted(list(rows[0]) if rows else self._sources)
        cells = pick(rows, columns)
        table = {
            name: self._column(cells[at :: len(columns)], name) for at, name in enumerate(columns)
        }
        return _clean(self._cleaner, pa.table(table))

    def clean_cells(self, features: Sequence[Column], cells: Sequence[Any]) -> CleanRows:
        """The same for some of the features, from their cells row by row."""
        table = {
            one.source: self._column(cells[at :: len(features)], one.source)
            for at, one in enumerate(features)
        }
        schema = self.schema.model_copy(update={"inputs": features, "adapter": None})
        return _clean(Cleaner(schema), pa.table(table))

    def _wanted(self, present: Sequence[Any]) -> tuple[str, ...]:
        if self._adapter is None or not self.needs_adapter(present):
            return self._sources
        optional = match_columns(list(map(str, present)), self._adapter.optional_inputs, "rows")
        return (*self._adapter.inputs, *optional)

    def _from_table(self, rows: Any, context: Row) -> pa.Table:
        is_pandas = hasattr(rows, "iloc")
        rows = rows if is_pandas else pa.table(rows)
        names = [str(name) for name in (rows.columns if is_pandas else rows.column_names)]
        wanted, shared = self._wanted([*names, *context]), list(context)
        own, given = match_columns(names, wanted, "rows"), match_columns(shared, wanted, "context")
        table = {}
        for name in wanted:
            if name in own and is_pandas:
                table[name] = self._from_pandas(rows.iloc[:, own[name]], name)
            elif name in own:
                table[name] = rows.column(own[name])
            elif name in given:
                cell = self._column([context[shared[given[name]]]], name)
                table[name] = cell.take(np.zeros(len(rows), np.int64))
            else:
                raise BadRows(f"The table has no column '{name}'. Add it there or to the context.")
        return pa.table(table)

    def _from_pandas(self, series: Any, name: str) -> pa.Array:
        """A column of Python objects may mix types, which Arrow would refuse or coerce."""
        return self._column(series.tolist(), name) if series.dtype == object else pa.array(series)

    def _column(self, cells: Sequence[Any], name: str) -> pa.Array:
        if name in self._numbers:  # as text, 1.234 might be read as thousands
            cells = [f"{float(c):.17e}" if isinstance(c, _FRACTIONS) else c for c in cells]
        return _text_column(cells, name)


def _clean(cleaner: Cleaner, table: pa.Table) -> CleanRows:
    block = Block(table, "In the input", table.column_names, lambda at: f"rows[{at}]")
    try:
        return cleaner.clean(block, every_row=True).rows
    except UserError as error:
        raise BadRows(str(error)) from None


def _text_column(cells: Sequence[Any], name: str) -> pa.Array:
    """Text, or lists of text if any cell is a list."""
    texts: list[Any] = []
    try:
        for cell in cells:
            texts.append(list(map(_text, cell)) if isinstance(cell, _SEQUENCES) else _text(cell))
    except (ValueError, TypeError, OverflowError):
        raise BadRows(
            f"rows[{len(texts)}], column '{name}': the value is not text, a number or null, "
            "nor a list of those."
        ) from None
    is_list = [isinstance(cell, list) for cell in texts]
    if not any(is_list):
        return pa.array(texts, pa.large_string())
    if any(cell and not listed for cell, listed in zip(texts, is_list, strict=True)):
        raise BadRows(
            f"rows[{is_list.index(True)}], column '{name}': the value is a list, and other rows' "
            "are not. Give them one form."
        )
    return pa.array([cell or None for cell in texts], pa.list_(pa.large_string()))


def _text(cell: Any) -> str | None:
    """A value as a CSV file would hold it."""
    if not isinstance(cell, str | int | float | list | dict):
        cell = pa.scalar(cell, from_pandas=True).as_py()  # NumPy's scalars, pandas' nulls
    if isinstance(cell, str | bytes):
        return (cell.encode() if isinstance(cell, str) else cell).decode()  # or it is not Unicode
    if cell is None or cell != cell:
        return None
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**63:
        return str(int(cell))
    if isinstance(cell, int | float | Decimal | date):
        return str(cell)
    raise TypeError
