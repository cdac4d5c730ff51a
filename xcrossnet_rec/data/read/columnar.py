"""Parquet, ORC, Arrow's own files and data frames: typed columns, in groups of rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from xcrossnet_rec.data.read.blocks import (
    LIST_OVERHEAD,
    Block,
    PendingBlock,
    Request,
    leaf_names,
    match_columns,
    plain_name,
    table_block,
)
from xcrossnet_rec.data.read.files import InputFile
from xcrossnet_rec.frames import polars_to_arrow, to_arrow

_ITEM_BYTES = 32  # of memory that a list's item takes while it is parsed


class _Stored:
    """An open file. Its groups of rows can be read apart."""

    schema: pa.Schema
    groups = 1

    def rows_before(self, group: int) -> int | None:
        """None where only reading them would tell."""
        return None if group else 0

    def tables(self, used: list[int], groups: range, request: Request) -> Iterator[pa.Table]:
        """The columns at these positions, in tables of about `request.block_bytes` at most."""
        raise NotImplementedError


class _Parquet(_Stored):
    def __init__(self, stored: Any) -> None:
        from pyarrow import parquet

        self._file = parquet.ParquetFile(stored, buffer_size=2**20, pre_buffer=False)
        self.schema, self.groups = self._file.schema_arrow, self._file.num_row_groups

    def rows_before(self, group: int) -> int:
        return sum(self._file.metadata.row_group(one).num_rows for one in range(group))

    def tables(self, used: list[int], groups: range, request: Request) -> Iterator[pa.Table]:
        names = [self.schema.names[at] for at in used]
        # One reader for all row groups would keep each one's buffers to the end.
        together: list[int] = []
        held, row_bytes = 0, 0.0
        for group in groups:
            together.append(group)
            held += self._file.metadata.row_group(group).num_rows
            row_bytes = max(row_bytes, self._row_bytes(group, names, request.format.rules))
            rows = max(1, int(request.block_bytes // row_bytes))
            if held >= rows or group == groups[-1]:
                yield from map(
                    pa.table, self._file.iter_batches(rows, together, names, use_threads=False)
                )
                together, held, row_bytes = [], 0, 0.0

    def _row_bytes(self, group: int, names: Sequence[str], rules: int) -> float:
        flat, stored = 8 * len(names) + 8, self._file.metadata.row_group(group)
        if rules < 2 or not stored.num_rows:
            return flat
        starts = tuple(f"{name}." for name in names)
        every = map(stored.column, range(stored.num_columns))
        chunks = [one for one in every if f"{one.path_in_schema}.".startswith(starts)]
        items = sum(chunk.num_values - stored.num_rows for chunk in chunks)
        size = sum(chunk.total_uncompressed_size for chunk in chunks)
        return float(max(flat + _ITEM_BYTES * items / stored.num_rows, size / stored.num_rows))


class _Orc(_Stored):
    def __init__(self, stored: Any) -> None:
        from pyarrow import orc

        self._file = orc.ORCFile(stored)
        self.schema, self.groups = self._file.schema, self._file.nstripes

    def rows_before(self, group: int) -> int | None:
        return int(self._file.nrows) if group == self.groups else super().rows_before(group)

    def tables(self, used: list[int], groups: range, request: Request) -> Iterator[pa.Table]:
        batches = self._file.iter_batches(1024, groups, [self.schema.names[at] for at in used])
        return _regrouped(batches, request.block_bytes)


class _Arrow(_Stored):
    def __init__(self, stored: Any) -> None:
        self._stored, self._is_stream = stored, stored.read(6) != b"ARROW1"
        reader = self._open([])
        self.schema, self.groups = (
            reader.schema,
            1 if self._is_stream else reader.num_record_batches,
        )

    def _open(self, used: list[int]) -> Any:
        self._stored.seek(0)
        options = pa.ipc.IpcReadOptions(included_fields=used, use_threads=False)
        return (pa.ipc.open_stream if self._is_stream else pa.ipc.open_file)(
            self._stored, options=options
        )

    def tables(self, used: list[int], groups: range, request: Request) -> Iterator[pa.Table]:
        reader = self._open(used)
        batches = reader if self._is_stream else map(reader.get_batch, groups)
        return _regrouped(map(_validated, batches), request.block_bytes)


def _validated(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Arrow takes its own files' offsets on trust, so a damaged one could crash the process."""
    batch.validate(full=True)
    return batch


class _WideIntegers(_Stored):
    """A file with integers of 128 bits, which Polars writes and Arrow cannot open."""

    def __init__(self, file: InputFile, stored: Any) -> None:
        import polars as pl

        stored.seek(0)
        source = file.path if file.is_local else stored.read()
        scan = pl.scan_parquet if file.type == "parquet" else pl.scan_ipc
        self._rows = scan(source, glob=False, hive_partitioning=False)
        self.schema = polars_to_arrow(self._rows.head(0).collect()).schema

    def tables(self, used: list[int], groups: range, request: Request) -> Iterator[pa.Table]:
        frames = self._rows.select(self.schema.names[at] for at in used).collect_batches()
        return _regrouped(map(polars_to_arrow, frames), request.block_bytes)


class _Frame(_Stored):
    def __init__(self, file: InputFile, request: Request) -> None:
        def needed(names: Sequence[str]) -> list[int]:
            wanted = [plain_name(name) for name in request.wanted(names)]
            return [
                at
                for at, name in enumerate(names)
                if any(f"{one}.".startswith(f"{plain_name(name)}.") for one in wanted)
            ]

        self._table = to_arrow(file.frame, needed)
        self.schema = self._table.schema

    def tables(self, used: list[int], groups: range, request: Request) -> Iterator[pa.Table]:
        return _regrouped([self._table.select(used)], request.block_bytes)


def _regrouped(parts: Any, block_bytes: int) -> Iterator[pa.Table]:
    """Small batches or tables joined, and large ones cut."""
    held: list[pa.Table] = []
    size = 0
    for part in map(pa.table, parts):
        lists = [one for one in part.columns if pa.types.is_nested(one.type)]
        cost = part.nbytes + sum(LIST_OVERHEAD * one.nbytes for one in lists) + 8 * len(part)
        rows = max(1, len(part) * block_bytes // max(cost, 1))
        for start in range(0, len(part), rows):
            held.append(part.slice(start, rows))
            size += cost * len(held[-1]) // len(part)
            if 2 * size > block_bytes:
                yield pa.concat_tables(held)
                held, size = [], 0
    if held:
        yield pa.concat_tables(held)


def _opened(file: InputFile, stored: Any) -> _Stored:
    try:
        return {"parquet": _Parquet, "orc": _Orc, "arrow": _Arrow}[file.type](stored)
    except pa.ArrowNotImplementedError as error:
        if "more than 64 bits" not in str(error):
            raise
        return _WideIntegers(file, stored)


def read_columnar(file: InputFile, request: Request) -> Iterator[PendingBlock]:
    if file.frame is not None:
        yield from _blocks(_Frame(file, request), file, request)
        return
    with file.open() as stored:
        yield from _blocks(_opened(file, stored), file, request)


def _blocks(stored: _Stored, file: InputFile, request: Request) -> Iterator[PendingBlock]:
    leaves = [(name, at) for at, field in enumerate(stored.schema) for name in leaf_names(field)]
    header = [name for name, _ in leaves]
    wanted = request.wanted(header)
    used = {leaves[at][1] for at in match_columns(header, wanted, file.name).values()}
    used |= set(match_columns(stored.schema.names, wanted, file.name).values())
    groups = file.span or range(stored.groups)
    before = stored.rows_before(groups.start)
    origin = file.name if before is not None else f"{file.name} from row group {groups.start}"
    first_row = (before or 0) + 1
    # With no column at all, some readers would give every one and others no rows.
    for table in stored.tables(sorted(used or range(len(stored.schema))[:1]), groups, request):
        yield partial(_block, table, wanted, header, origin, first_row)
        first_row += len(table)


def _block(
    table: pa.Table, wanted: Sequence[str], header: Sequence[str], origin: str, first_row: int
) -> Block:
    return replace(table_block(table, wanted, origin, first_row), header=header)


def stated_rows(file: InputFile) -> int | None:
    """How many rows a file says that it has."""
    if file.type not in ("parquet", "orc"):
        return None
    with file.open() as stored:
        opened = _opened(file, stored)
        return opened.rows_before(opened.groups)


def group_spans(file: InputFile, pieces: int) -> list[range]:
    with file.open() as stored:
        groups = _opened(file, stored).groups
    step = max(1, round(groups / pieces))
    return [range(start, min(start + step, groups)) for start in range(0, groups, step)]
