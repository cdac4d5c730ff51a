"""How a model reads raw columns that a program holds: by the same rules as files."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from xcrossnet_rec.bundle.spelling import Spelling
from xcrossnet_rec.cells import BadCells
from xcrossnet_rec.cells.values import column_of
from xcrossnet_rec.columns.base import Column
from xcrossnet_rec.data.derive.feature_lookup import SideTables
from xcrossnet_rec.data.derive.side_table import hash_cells
from xcrossnet_rec.data.read.blocks import Block, plain_name, table_block
from xcrossnet_rec.data.row_parser import ParsedRows, RowParser, Schema
from xcrossnet_rec.errors import UserError

Row = Mapping[str, Any]
Cells = Any
"""One raw column: a list of Python values, or an Arrow array."""

CATALOGUE = "item catalogue"
"""The name of the side table that `export --items` stores."""


class BadRows(UserError):
    """Rows that cannot be scored. The message names the row, counted from 0, and the column."""


class RowReader:
    def __init__(self, schema: Schema, side_tables: Mapping[str, pa.Table]) -> None:
        self.schema, self.side_tables = schema, side_tables
        self.tables = SideTables(side_tables, schema.format)
        self._row_parser = RowParser(schema, side_tables)
        self._adapter = None
        if schema.adapter:
            from xcrossnet_rec.data.derive.adapters.registry import find_adapter  # and Polars

            self._adapter = find_adapter(schema.adapter)
        self.sources = tuple(dict.fromkeys(one.source for one in schema.inputs))
        self.fixed = {one.source: one.serve_as for one in schema.inputs if one.serve_as is not None}
        """What ranking sets, and other scoring assumes of a column that it is not given."""
        self.time = schema.time.source if schema.time else None
        """The column that says when a row happened, if side tables depend on that."""
        catalogue = self.tables.tables.get(CATALOGUE)
        self.item_key = None if catalogue is None else catalogue.keys[0]

        self.keys: dict[str, list[tuple[str, ...]]] = {}
        """For each stored column, the key of each side table that has it."""
        self.timed: set[str] = set()
        """Those that depend on the row's time as well, where it has one."""
        self.listings: dict[str, str] = {}
        """By key, the table that should have all its values. State lacks those with no event."""
        for name, table in self.tables.tables.items():
            if len(table.keys) == 1 and table.header.cutoff is None:
                self.listings.setdefault(table.keys[0], name)
            for column in table.columns:
                self.keys.setdefault(column, []).append(table.keys)
            self.timed.update(table.columns if table.is_as_of else ())
        adapted = (*self._adapter.inputs, *self._adapter.optional_inputs) if self._adapter else ()
        self.known = frozenset(self.with_keys([*self.sources, *adapted]))
        """All raw columns that can bear on a score."""
        self.columns = self.lacking(self.fixed)
        """The raw columns that a row must have."""

        self.spelling = Spelling(self.known, schema.log_columns)
        self._plain = {plain_name(name) for name in self.known}
        self.records: dict[str, set[str]] = {}
        """The keys within each record that dotted columns lie in, all as plain names."""
        for parts in (name.split(".") for name in self._plain):
            for depth in range(1, len(parts)):
                self.records.setdefault(".".join(parts[:depth]), set()).add(parts[depth])
        self._numbers = {one.source for one in schema.inputs if one.datatype == "FP32"}
        if schema.format.decimal != ",":  # the usual spelling serves a category as well
            self._numbers -= {one.source for one in schema.inputs if one.datatype != "FP32"}

    def row_parser(self, labelled: bool) -> RowParser:
        """For files."""
        return RowParser(self.schema, self.side_tables, labelled)

    def may_spell(self, key: Any) -> bool:
        plain = plain_name(key) if isinstance(key, str) else None
        return plain in self._plain or plain in self.records

    def spelled_by(self, keys: Iterable[str]) -> list[str]:
        plain = set(map(plain_name, keys))
        return [name for name in self.known if plain_name(name) in plain]

    def with_keys(self, columns: Iterable[str]) -> set[str]:
        """The columns, and all by which they may be looked up."""
        found = set(columns)
        for table in reversed(self.tables.tables.values()):
            if not found.isdisjoint(table.columns):
                found.update(table.keys, [self.time] if table.is_as_of and self.time else ())
        return found

    def needs_adapter(self, given: Collection[str]) -> bool:
        return self._adapter is not None and bool(self._lacking(self.sources, given))

    def lacking(self, given: Collection[str]) -> tuple[str, ...]:
        """What a row of these columns must still be given."""
        is_raw = self._adapter and self.needs_adapter(given)
        return self._lacking(
            self._adapter.inputs if self._adapter and is_raw else self.sources, given
        )

    def _lacking(self, wanted: Iterable[str], given: Collection[str]) -> tuple[str, ...]:
        lacking: dict[str, None] = {}
        for name in wanted:
            if name not in given:
                ways = [self._lacking(key, given) for key in self.keys.get(name, ())]
                shortest = min(ways, key=len) if ways else (name,)
                lacking |= dict.fromkeys(shortest)
        return tuple(lacking)

    def listed(self, key: str, cells: Cells) -> NDArray[np.bool_]:
        """Which cells the key's listing has."""
        hashes = hash_cells(self._table({key: cells}, "rows[{}]")[key], self.schema.format)
        return self.tables.tables[self.listings[key]].lookup([hashes], ())[1]

    def likely_items(self) -> tuple[str, pa.ChunkedArray] | None:
        """The column that bare ids most likely stand for, and all the ids that are listed."""
        for key, name in self.listings.items():
            ids = self.tables.tables[name].ids
            is_item = key == self.item_key or (key != self.schema.group and key not in self.keys)
            if is_item and ids is not None:
                return key, ids
        return None

    def fill(
        self, given: Mapping[str, Cells], wanted: Sequence[str], place: str
    ) -> tuple[dict[str, Cells], dict[str, NDArray[np.bool_]]]:
        """The wanted columns with their gaps filled, and by table the rows that matched."""
        table, times = self._table(given, place), None
        if self.schema.time and self.time in given:
            (parsed,) = self.parse(given, place, [self.schema.time]).columns.values()
            times = np.asarray(parsed)
        with blamed_on_rows():
            table, matched = self.tables.fill(table, wanted, times, place.format)
        return {name: table[name] for name in wanted}, matched

    def parse(
        self, given: Mapping[str, Cells], place: str, features: Sequence[Column] | None = None
    ) -> ParsedRows:
        """All the features, through the adapter and the side tables, or else these as given."""
        row_parser = self._row_parser
        if features is not None:
            alone = {"inputs": features, "adapter": None, "time": None}
            row_parser = RowParser(self.schema.model_copy(update=alone), as_written=True)
            given = {one.source: given[one.source] for one in features}
        table = self._table(given, place)
        with blamed_on_rows():
            block = Block(table, "In the input", table.column_names, place.format)
            return row_parser.parse(block, every_row=True).rows

    def _table(self, given: Mapping[str, Cells], place: str) -> pa.Table:
        columns = dict(given)
        for name, cells in given.items():
            try:
                if isinstance(cells, list):
                    columns[name] = column_of(cells, numbers=name in self._numbers)
            except BadCells as fault:
                where = f"{place.format(fault.rows.argmax())}, column '{name}'"
                raise BadRows(f"{where}: the value {fault.reason}. {fault.fix}") from None
        return table_block(pa.table(columns), list(columns), "The input").table


@contextmanager
def blamed_on_rows() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise BadRows(str(error)) from None
