"""Any supported file as a stream of blocks."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from xcrossnet_rec.columns.values import float_text
from xcrossnet_rec.data.read.blocks import Block, PendingBlock, Request, match_columns, table_block
from xcrossnet_rec.data.read.delimited import read_delimited
from xcrossnet_rec.data.read.files import InputFile
from xcrossnet_rec.data.read.lines import Bytes, cut_pieces, open_text, read_head, wrong_encoding
from xcrossnet_rec.errors import UserError


def read_blocks(file: InputFile, request: Request) -> Iterator[PendingBlock]:
    """Cut a file into blocks, in order. Cutting is quick; the work is in calling each one."""
    read = {"text": read_delimited, "parquet": _read_parquet, "jsonl": _read_jsonl}[file.type]
    for pending in read(file, request):
        yield partial(_with_partitions, pending, file, request)


def _with_partitions(pending: PendingBlock, file: InputFile, request: Request) -> Block:
    block = pending()
    table, values = block.table, list(file.partitions.values())
    for name, at in match_columns(list(file.partitions), request.columns, file.name).items():
        if name not in table.column_names:
            table = table.append_column(name, pa.repeat(values[at], table.num_rows))
    return replace(block, table=table)


def _read_parquet(file: InputFile, request: Request) -> Iterator[PendingBlock]:
    from pyarrow import parquet

    with file.open() as stored:
        reader = parquet.ParquetFile(stored, buffer_size=2**20, pre_buffer=False)
        header = reader.schema_arrow.names
        positions = match_columns(header, request.columns, file.name)
        used = [header[position] for position in dict.fromkeys(positions.values())]
        rows, first_row = max(1, request.block_bytes // (8 * len(used) + 8)), 1
        # One reader for all row groups would keep each one's buffers to the end.
        groups: list[int] = []
        for group in range(reader.num_row_groups):
            groups.append(group)
            held = sum(reader.metadata.row_group(one).num_rows for one in groups)
            if held < rows and group + 1 < reader.num_row_groups:
                continue
            for batch in reader.iter_batches(rows, groups, used, use_threads=False):
                block = table_block(pa.table(batch), request.columns, file.name, first_row)
                yield partial(replace, block, header=header)
                first_row += batch.num_rows
            groups = []


def _read_jsonl(file: InputFile, request: Request) -> Iterator[PendingBlock]:
    with open_text(file, request.format.encoding) as read:
        head = read_head(read)
        if head.lstrip().startswith(b"["):
            raise UserError(
                f"{file.name} is a JSON array. Save it as JSON Lines: an object a line."
            )
        size = request.block_bytes // 4 + 1  # Python's objects take far more room than their text
        for text, line in cut_pieces(head, read, size, line=1, quoted=False, origin=file.name):
            yield partial(_parse_jsonl, text, line, request, file.name)


def _objects(text: Bytes, rules: int) -> Iterator[tuple[int, Any]]:
    """Each line's index and value, or the error in reading it.

    Numbers stay text. Arrow's reader would round long ids, and fail on a column of 7 and "a".
    """
    fraction = str if rules < 2 else lambda text: float_text(float(text))
    decoder = json.JSONDecoder(parse_int=str, parse_float=fraction, parse_constant=str)
    for index, line in enumerate(bytes(text).splitlines()):
        if line.strip():
            try:
                yield index, decoder.decode(line.decode())
            except (ValueError, RecursionError) as error:
                yield index, error


def _parse_jsonl(text: Bytes, first_line: int, request: Request, origin: str) -> Block:
    lines, skipped = [], []
    cells: dict[str, list[Any]] = {name: [] for name in request.columns}
    spellings: dict[tuple[str, ...], dict[str, str]] = {}
    for index, row in _objects(text, request.format.rules):
        place = f"{origin}, line {first_line + index}"
        if isinstance(row, UnicodeError):
            raise wrong_encoding(f"{place},", request.format.encoding)
        if not isinstance(row, dict):
            skipped.append(f"{place}: the line is not a JSON object.")
            if request.format.bad_rows == "refuse":
                raise UserError(f"{skipped[0]} Mend it, or set data.format.bad_rows=skip.")
            continue
        keys = tuple(row)
        if keys not in spellings:
            positions = match_columns(keys, request.columns, place)
            spellings[keys] = {name: keys[at] for name, at in positions.items()}
        spelling = spellings[keys]
        for name, column in cells.items():
            column.append(row.get(spelling.get(name)))
        lines.append(first_line + index)
    present = {name for spelling in spellings.values() for name in spelling}
    table = pa.table({name: json_column(column) for name, column in cells.items()})
    table = table.select([name for name in cells if name in present])
    header = list({key: None for keys in spellings for key in keys})
    return Block(table, origin, header, lambda row: f"line {lines[row]}", skipped, sparse=True)


def json_column(cells: list[Any]) -> pa.Array:
    """Text, or lists of text if any cell is a list."""

    def text(cell: Any) -> str | None:
        if cell is None or isinstance(cell, str):
            return cell and cell.encode(errors="replace").decode()  # JSON allows half a character
        return json.dumps(cell)

    try:
        return pa.array(cells, pa.string())
    except (pa.ArrowException, UnicodeError):
        if not any(isinstance(cell, list) for cell in cells):
            return pa.array(map(text, cells), pa.string())
        lists = (cell if isinstance(cell, list) else [cell] for cell in cells)
        return pa.array([list(map(text, items)) for items in lists], pa.list_(pa.string()))
