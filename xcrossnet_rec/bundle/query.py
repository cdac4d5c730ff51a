"""Rows that a program holds, with the context that they share, column by column."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.bundle.rows import BadRows, Cells, Row, RowReader, blamed_on_rows
from xcrossnet_rec.bundle.spelling import given_names
from xcrossnet_rec.data.read.blocks import match_columns, plain_name, table_block
from xcrossnet_rec.data.row_parser import ParsedRows
from xcrossnet_rec.frames import is_frame, to_arrow

_CHARACTERS_A_VALUE = 8


class TooLarge(BadRows):
    """A request that would take more work than a server allows."""


class Budget:
    """The cells and list items that one request may still have parsed."""

    def __init__(self, values: float = np.inf) -> None:
        self._limit, self._spent = values, 0
        self.is_limited = values < np.inf

    def spend(self, values: int) -> None:
        self._spent += values
        if self._spent > self._limit:
            raise TooLarge(
                f"The request amounts to more than {self._limit:,} values, counting each cell and "
                "each item of a list. Split it (--max-values)."
            )


class Query:
    """A row's own value comes first, then the context's, then a side table's."""

    def __init__(
        self,
        reader: RowReader,
        size: int,
        own: dict[str, Cells],
        context: dict[str, Any],
        budget: Budget,
        place: str = "rows[{}]",
    ) -> None:
        self.reader, self.size, self.budget, self.place = reader, size, budget, place
        self.own, self.context = own, context
        self._matched: dict[str, NDArray[np.bool_]] = {}  # by side table, once it was looked in

    @classmethod
    def of(
        cls,
        reader: RowReader,
        rows: Any,
        context: Row | None = None,
        budget: Budget | None = None,
        place: str = "rows[{}]",
        shared: dict[str, Any] | None = None,
    ) -> "Query":
        """From a list of dicts or a table. A column that none of them gives is refused.

        `shared` is the context, if the caller has read it already and added to it.
        """
        shared = reader.fixed | read_context(reader, context) if shared is None else shared
        if is_frame(rows):
            size, own = _table_columns(reader, rows, context)
            if absent := reader.lacking({*own, *shared}):
                raise BadRows(
                    f"The table has no column {quoted(absent)}. Add it there or to the context."
                )
        elif isinstance(rows, list | tuple):
            for at, row in enumerate(() if set(map(type, rows)) <= {dict} else rows):
                if not isinstance(row, Mapping):
                    raise BadRows(
                        f"{place.format(at)} is not an object of column names and values."
                    )
            refuse_misspelt(reader, rows, context, place)
            size, own = len(rows), _row_columns(reader, rows, shared, place)
            own = own if rows else {name: [] for name in reader.lacking(shared)}
        else:
            raise BadRows(
                "Give the rows as a list of dicts, or as a pandas, Polars or Arrow table."
            )
        query = cls(reader, size, own, shared, budget or Budget(), place)
        for name in own.keys() & shared.keys():
            if isinstance(cells := own[name], list):
                query._count_copies(name, sum(cell is shared[name] for cell in cells))
        return query

    @property
    def item_key(self) -> str | None:
        """The column that names each row's item: the catalogue's key, or the rows' only one."""
        key = self.reader.item_key
        return key if key in self.own else next(iter(self.own)) if len(self.own) == 1 else None

    @property
    def needs_adapter(self) -> bool:
        return self.reader.needs_adapter({*self.own, *self.context})

    def cells(self, columns: Collection[str]) -> dict[str, Cells]:
        """These raw columns for every row."""
        reader = self.reader
        stored = [name for name in columns if name in reader.keys and self._has_gaps(name)]
        if not stored:
            return self._given(columns)
        keyed = self._given(reader.with_keys(stored))
        filled, self._matched = reader.fill(keyed, stored, self.place)
        return self._given(set(columns) - set(stored)) | filled

    def listed(self, key: str) -> NDArray[np.bool_] | None:
        """Which rows' ids the catalogue or a join has. None if there is none by this key."""
        if (name := self.reader.listings.get(key)) is None:
            return None
        if name in self._matched:
            return self._matched[name]
        return self.reader.listed(key, self.own[key])

    def parse(self) -> ParsedRows:
        """All the features, read as a file of these rows would be."""
        given = self._given(self.reader.known)
        self.budget.spend(self.size * len(given))
        return self.reader.parse(given, place=self.place)

    def _given(self, columns: Iterable[str]) -> dict[str, Cells]:
        given = {}
        for name in columns:
            if name in self.own:
                given[name] = self.own[name]
            elif name in self.context:
                self._count_copies(name, self.size - 1)
                given[name] = [self.context[name]] * self.size
        return given

    def _count_copies(self, name: str, copies: int) -> None:
        """A long cell of the context is paid for again in each row that it is copied to."""
        if copies > 0 and self.budget.is_limited:
            self.budget.spend(copies * (len(str(self.context[name])) // _CHARACTERS_A_VALUE))

    def _has_gaps(self, name: str) -> bool:
        if name not in self.own:
            return name not in self.context or is_blank(self.context[name])
        return not isinstance(cells := self.own[name], list) or any(map(is_blank, cells))


def is_blank(cell: Any) -> bool:
    """Whether a side table may fill the cell in. In doubt it is asked, and then it decides."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell != cell if isinstance(cell, float) else not isinstance(cell, int | list)


def quoted(columns: Sequence[str]) -> str:
    return ", ".join(map(repr, columns[:20]))


def read_context(reader: RowReader, context: Row | None) -> dict[str, Any]:
    if not isinstance(context, Mapping | None):
        raise BadRows("Give the context as one dict, of column names and values.")
    return _respelled(reader, context or {}, "context")


def refuse_misspelt(
    reader: RowReader, rows: Sequence[Row], context: Row | None, place: str
) -> None:
    """Refuse a key of a row or of the context that nearly matches a column which both lack."""
    shared = list(_keys(reader, context or {}))
    each: Sequence[Iterable[Any]] = (
        [list(_keys(reader, x)) for x in rows] if reader.records else rows
    )
    if not (suspects := reader.spelling.suspects(dict.fromkeys(chain(shared, *each)))):
        return
    given = given_names(shared)

    def slips(keys: Iterable[Any]) -> dict[str, str]:
        pairs = ((name, key) for key in keys for name in suspects.get(key, ()))
        return {name: key for name, key in pairs if plain_name(name) not in given}

    in_context = slips(shared)
    for at, keys in enumerate(each):
        if found := in_context | slips(keys):
            own = given_names(map(str, keys))
            for name, key in found.items():
                if plain_name(name) not in own:
                    where = place.format(at) if key in keys else "The context"
                    raise BadRows(
                        f"{where} has {key!r} and no column {name!r}. Correct the name. If it is "
                        f"something else, leave it out or give {name!r} too."
                    )


def _keys(reader: RowReader, record: Row, prefix: str = "") -> Iterator[str]:
    """A row's keys, and under dotted names the fields of those records that the model reads."""
    for key, cell in record.items():
        yield (name := f"{prefix}{key}")
        if plain_name(name) in reader.records:
            for one in cell if isinstance(cell, list) else [cell]:
                yield from _keys(reader, one, f"{name}.") if isinstance(one, Mapping) else ()


def _row_columns(
    reader: RowReader, rows: Sequence[Row], context: Row, place: str
) -> dict[str, Cells]:
    keys = rows[0].keys() if rows and rows[0].keys() >= reader.known else set().union(*rows)
    names = reader.known & keys
    if not any(map(reader.may_spell, keys - names)) and not reader.lacking({*names, *context}):
        with suppress(KeyError):
            return {name: list(map(itemgetter(name), rows)) for name in names}

    rows = [_respelled(reader, row, place.format(at)) for at, row in enumerate(rows)]
    seen: set[frozenset[str]] = set()
    for at, row in enumerate(rows):
        if (given := frozenset(row)) not in seen and (absent := reader.lacking({*row, *context})):
            raise BadRows(
                f"{place.format(at)} has no column {quoted(absent)}. Add it to the row or to the "
                "context. A missing value is null."
            )
        seen.add(given)
    defaults = {name: context.get(name) for name in set().union(*seen)}
    return {name: [row.get(name, cell) for row in rows] for name, cell in defaults.items()}


def _respelled(reader: RowReader, row: Row, place: str) -> dict[str, Any]:
    """The cells that matter, under the model's names: a row may use another case, or nest them."""
    others = [key for key in row.keys() - reader.known if reader.may_spell(key)]
    exact = {name: row[name] for name in row.keys() & reader.known}
    if not others:
        return exact
    pairs = [*exact.items(), *_flattened(reader, {key: row[key] for key in others})]
    keys = [key for key, _ in pairs]
    with blamed_on_rows():
        positions = match_columns(keys, reader.spelled_by(keys), place)
    return {name: pairs[at][1] for name, at in positions.items()}


def _flattened(reader: RowReader, record: Row, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A record's fields under dotted names. A list of records gives a list for each field."""
    for key, cell in record.items():
        name = f"{prefix}{key}"
        inner = reader.records.get(plain_name(name))
        if inner and isinstance(cell, list) and all(isinstance(one, Mapping) for one in cell):
            items = [dict(_flattened(reader, {key: one}, prefix)) for one in cell or [{}]]
            leaves = {plain_name(leaf): leaf for leaf in items[0]}
            items = [
                {plain_name(leaf): x for leaf, x in item.items()} for item in items[: len(cell)]
            ]
            yield from ((leaf, [one.get(at) for one in items]) for at, leaf in leaves.items())
        elif inner and isinstance(cell, Mapping | None):
            # As in a file, what a record leaves out is a missing value.
            present = {plain_name(str(key)) for key in cell or ()}
            whole = dict.fromkeys(inner - present) | dict(cell or {})
            yield from _flattened(reader, whole, f"{name}.")
        elif reader.may_spell(name):
            yield name, cell


def _table_columns(
    reader: RowReader, frame: Any, context: Row | None
) -> tuple[int, dict[str, Cells]]:
    def choose(names: Sequence[str]) -> list[int]:
        return [at for at, name in enumerate(names) if reader.may_spell(name)]

    with blamed_on_rows():
        whole = to_arrow(frame, choose)
        block = table_block(whole, list(reader.known), "The table")
    refuse_misspelt(reader, [dict.fromkeys(block.header)], context, "The table")
    return len(whole), dict(zip(block.table.column_names, block.table.columns, strict=True))
