"""What every reader takes and gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import pyarrow as pa

from xcrossnet_rec.config.format import MAX_COLUMNS, FormatConfig
from xcrossnet_rec.errors import UserError


@dataclass(frozen=True)
class Request:
    """What to read from a file."""

    format: FormatConfig
    columns: Sequence[str]
    """The columns wanted. Those that the file lacks are left out of its blocks."""
    other_layouts: Sequence[Sequence[str]] = ()
    """What a file with no header may hold in place of `format.names`."""
    block_bytes: int = 16 * 2**20


@dataclass(frozen=True)
class Block:
    """Consecutive rows of a file, as they are stored."""

    table: pa.Table  # the wanted columns, under the names by which they were asked for
    origin: str  # the file's name
    header: Sequence[str]  # all of the file's columns
    locate: Callable[[int], str]  # a row's place, such as "line 7"
    skipped: list[str] = field(default_factory=list)  # why each malformed row was left out
    sparse: bool = False  # as JSON is, whose writers leave out null values

    def filled(self, names: Sequence[str]) -> Self:
        """With null columns for those that a sparse block has no value of."""
        table = self.table
        for name in dict.fromkeys(names) if self.sparse else ():
            if table.schema.get_field_index(name) < 0:
                table = table.append_column(name, pa.nulls(table.num_rows, pa.string()))
        return replace(self, table=table)

    def require(self, names: Sequence[str]) -> None:
        present = set(self.table.column_names)
        absent = [name for name in dict.fromkeys(names) if name not in present]
        if absent:
            raise UserError(
                f"{self.origin} has no column {_some(absent)}. Its columns are "
                f"{_some(self.header)}. Add what it lacks, or correct the name."
            )


PendingBlock = Callable[[], Block]
"""Parses a block when called, in any thread."""


def refuse_absent(absent_from_each_block: Sequence[Sequence[str]], origin: str) -> None:
    """A sparse block may lack a column, but one that all lack is a mistake."""
    if absent := sorted(set.intersection(*map(set, absent_from_each_block or [()]))):
        raise UserError(
            f"No row of {origin} has the column {_some(absent)}. Add it, if only as null, "
            "or correct the name."
        )


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:60]) for name in names[:50]) or "none"
    return shown + (f" and {len(names) - 50:,} more" if len(names) > 50 else "")


def plain_name(name: str) -> str:
    return name.strip().casefold()


def match_columns(header: Sequence[str], wanted: Sequence[str], origin: str) -> dict[str, int]:
    """The position of each wanted column: spelled the same, or else but for case and spaces."""
    if len(header) > MAX_COLUMNS:
        raise UserError(
            f"{origin} has {len(header):,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Keep only those that the model needs."
        )
    alike: dict[str, list[int]] = {}
    for position, name in enumerate(header):
        alike.setdefault(plain_name(name), []).append(position)
    positions = {}
    for name in wanted:
        found = alike.get(plain_name(name), [])
        found = [position for position in found if header[position].strip() == name] or found
        if len(found) > 1:
            raise UserError(
                f"{origin} has {len(found)} columns named '{name}'. Rename all but one."
            )
        if found:
            positions[name] = found[0]
    return positions


def table_block(table: pa.Table, wanted: Sequence[str], origin: str, first_row: int = 1) -> Block:
    positions = match_columns(table.column_names, wanted, origin)
    columns = [_without_views(table.column(position)) for position in positions.values()]
    chosen = pa.table(columns, names=list(positions)) if columns else table.select([])
    return Block(chosen, origin, table.column_names, lambda row: f"row {first_row + row}")


def _without_views(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Polars holds text as views, from which Arrow cannot take rows."""

    def plain(type: pa.DataType) -> pa.DataType:
        if pa.types.is_list(type) or pa.types.is_large_list(type):
            return pa.large_list(plain(type.value_type))
        views = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
        return next((other for view, other in views.items() if type == view), type)

    return column.cast(plain(column.type))
