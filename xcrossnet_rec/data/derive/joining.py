"""Turn a join's files into a side table. They are sorted in partitions, so may exceed memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.types import is_primitive

from xcrossnet_rec import cells
from xcrossnet_rec.cells import BadCells, as_array, distinct_categories
from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.cells.texts import is_text
from xcrossnet_rec.cells.times import parse_times
from xcrossnet_rec.config.derive import JoinConfig
from xcrossnet_rec.data.derive.feature_lookup import as_text
from xcrossnet_rec.data.derive.side_table import (
    BYTES,
    KEY,
    NO_KEY,
    SINCE,
    SPELLED,
    Header,
    SideTable,
    hash_cells,
    key_columns,
)
from xcrossnet_rec.data.executors.workspace import Shuffle, Workspace
from xcrossnet_rec.data.read.blocks import Block, ReadRequest, refuse_absent
from xcrossnet_rec.data.read.expansion import row_bytes
from xcrossnet_rec.data.read.files import InputFile
from xcrossnet_rec.data.read.formats import read_blocks
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.hashing import key_starts

Parser = Callable[[Any, FormatConfig], Any]

SORTED_BYTES = 64 * 2**20  # at a time, unless one of the partitions is larger
_PARTITIONS = 256
_SHORT_ROW_BYTES = 256


def write_join(
    path: Path,
    join: JoinConfig,
    files: Sequence[InputFile],
    format: FormatConfig,
    wanted: Mapping[str, Sequence[Parser]],
) -> tuple[list[str], list[str]]:
    """Store the `wanted` columns that the files have. Returns their names, and all columns' names.

    Each column's parsers are tried on it here, where a bad cell's line is known.
    """
    keys = join.file_key or join.key
    names = {
        name.removeprefix(join.prefix): name
        for name in wanted
        if name.startswith(join.prefix) and name not in join.key
    }
    required = [*keys, *filter(None, [join.as_of])]
    request = ReadRequest(format, list(dict.fromkeys([*required, *names])))
    absent: list[list[str]] = []
    header = {join.prefix + name for file in files for name in file.partitions}

    def tables() -> Iterator[pa.Table]:
        first: Block | None = None
        for pending in (one for file in files for one in read_blocks(file, request)):
            block = pending()
            if not (block.table.num_rows or block.header):
                continue
            absent.append([name for name in required if name not in block.table.column_names])
            header.update(join.prefix + name for name in block.header)
            block = block.filled(required)
            block.require(required)
            if not block.sparse:  # what one file has, all must
                first = first or replace(block, table=block.table[:0])
                block.require(first.table.column_names)
                first.require(block.table.column_names)
            yield _keyed(block, join, names, wanted, format)

    origin = files[0].name if len(files) == 1 else str(join.files)
    distinct = partial(_without_repeats, join=join, origin=origin)
    stored = write_sorted(path, join.key, tables(), format, distinct)
    refuse_absent(absent, origin)
    if not stored:
        raise UserError(f"{origin} holds no row that has {', '.join(keys)}. Check the file.")
    return [name for name in wanted if name in stored], sorted(header)


def write_sorted(
    path: Path,
    keys: tuple[str, ...],
    tables: Iterable[pa.Table],
    format: FormatConfig,
    distinct: Callable[[pa.Table], pa.Table],
) -> list[str]:
    """Store tables that have a `KEY` as one side table. Returns its columns, if it has any row.

    Their columns and types may differ. `distinct` settles the repeated keys of each sorted part.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=".sorting-") as scratch:
        shuffle = Shuffle(Workspace(scratch), KEY, key_starts(_PARTITIONS))
        types: dict[str, set[pa.DataType]] = {KEY: {pa.uint64()}}
        senders = size = count = 0
        for table in tables:
            shuffle.send(senders, [table])
            senders, size, count = senders + 1, size + table.nbytes, count + len(table)
            for name, column in zip(table.column_names, table.columns, strict=True):
                found = types.setdefault(name, set())
                if column.null_count < len(table):
                    found.add(column.type)
        schema = pa.schema({name: _common_type(found) for name, found in types.items()})
        order = [(name, "ascending") for name in (KEY, SINCE) if name in types]

        def sorted_part(partitions: Any) -> pa.Table:
            rows = (_conformed(x, schema, format) for x in shuffle.receive(senders, *partitions))
            return distinct(pa.concat_tables(rows).sort_by(order))

        parts = np.array_split(range(_PARTITIONS), min(size // SORTED_BYTES + 1, _PARTITIONS))
        SideTable.write(path, Header(keys=keys), schema, map(sorted_part, parts if count else ()))
    return schema.names if count else []


def _keyed(
    block: Block,
    join: JoinConfig,
    names: Mapping[str, str],
    wanted: Mapping[str, Sequence[Parser]],
    format: FormatConfig,
) -> pa.Table:
    """Return the block's rows that have a key, under the log's names for their columns."""
    if block.sparse and format.decimal == ",":  # JSON's numbers have a point in any country
        format = format.model_copy(update={"decimal": None})

    notes = cells.Notes()

    def refusal(name: str, fault: BadCells) -> UserError:
        row = int(fault.rows.argmax())
        place = f"{block.origin}, {block.locate(row)}, column '{name}'"
        shown = repr(str(block.table[name][row].as_py() or "")[:60])
        return UserError(f"{place}: {shown} {fault.reason}. {fault.fix}")

    def read(name: str, parse: Parser) -> Any:
        try:
            with notes.column(name):
                return parse(block.table[name], format)
        except BadCells as fault:
            raise refusal(name, fault) from None

    keys = join.file_key or join.key
    columns: dict[str, Any] = key_columns([read(key, hash_cells) for key in keys])
    has_key = columns[KEY] != NO_KEY
    texts = [texts.take(codes) for texts, codes in (read(key, distinct_categories) for key in keys)]
    columns[SPELLED] = pc.binary_join_element_wise(*(x.cast("string") for x in texts), ", ")

    def since(column: Any, format: FormatConfig) -> Any:
        try:
            times = parse_times(column, format, join.as_of_format, join.timezone)
        except BadCells as fault:
            fault.fix = "Set the join's `as_of_format` to its pattern, such as '%d/%m/%Y %H:%M'."
            raise
        cells.refuse(np.isnan(times) & has_key, "gives no time for as_of", "Fill it in.")
        return times

    if join.as_of:
        columns[SINCE] = read(join.as_of, since)
    for theirs, name in names.items():
        if theirs not in block.table.column_names or theirs in block.lacking:
            continue
        # This file's decimal mark and missing markers may not be the log's: settle them here.
        parsed, column = (
            [read(theirs, parse) for parse in wanted[name]],
            as_array(block.table[theirs]),
        )
        if parsed and all(getattr(one, "dtype", 0) == "f4" and one.ndim == 1 for one in parsed):
            column = pa.array(parsed[0], from_pandas=True)
        elif is_text(column):
            distinct, codes = read(theirs, cells.distinct_texts)
            column = distinct.take(codes)
        columns[name] = column
    for conflict in notes.conflicts():
        raise refusal(*conflict)
    table = pa.table(columns)
    varying = [x for x in names.values() if x in columns and not is_primitive(table[x].type)]
    if (sizes := row_bytes(table.select(varying))).max(initial=0) > _SHORT_ROW_BYTES:
        table = table.append_column(BYTES, pa.array(sizes))
    return table.filter(has_key)


def _without_repeats(table: pa.Table, join: JoinConfig, origin: str) -> pa.Table:
    repeated = np.diff(table[KEY].to_numpy()) == 0
    if join.as_of:
        repeated &= np.diff(table[SINCE].to_numpy()) == 0
    if repeated.any():
        keys, cell = ", ".join(join.file_key or join.key), str(table[SPELLED][repeated.argmax()])
        fix = f" with the same {join.as_of}. Keep one of them."
        if not join.as_of:
            fix = ". Keep one, widen the key, or name in `as_of` the time from which each holds."
        raise UserError(f"{origin} has repeated keys: several rows for {keys} {cell[:80]!r}{fix}")
    return table


def _conformed(table: pa.Table, schema: pa.Schema, format: FormatConfig) -> pa.Table:
    def column(field: pa.Field) -> Any:
        if field.name not in table.column_names or table[field.name].null_count == len(table):
            return pa.nulls(len(table), field.type)
        if table[field.name].type == field.type:
            return table[field.name]
        return as_text(as_array(table[field.name]), format, flat=field.type == pa.large_string())

    return pa.table(list(map(column, schema)), schema=schema)


def _common_type(types: set[pa.DataType]) -> pa.DataType:
    if len(types) == 1:
        return types.pop()
    are_lists = types and all(hasattr(pa.nulls(0, one), "value_lengths") for one in types)
    return pa.large_list(pa.large_string()) if are_lists else pa.large_string()
