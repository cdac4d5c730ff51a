"""Read a file of any format as a stream of blocks, or cut it into pieces that are read apart."""

from codecs import BOM_UTF8
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

import pyarrow as pa

from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.data.read.blocks import (
    Block,
    PendingBlock,
    ReadRequest,
    match_columns,
    plain_name,
)
from xcrossnet_rec.data.read.columnar import group_spans, read_columnar
from xcrossnet_rec.data.read.delimited import find_dialect, read_delimited
from xcrossnet_rec.data.read.files import InputFile
from xcrossnet_rec.data.read.jsonl import read_jsonl
from xcrossnet_rec.data.read.nesting import reshaped
from xcrossnet_rec.data.read.text import read_head

_OF_LINES = {"text": read_delimited, "jsonl": read_jsonl}


def read_blocks(file: InputFile, request: ReadRequest) -> Iterator[PendingBlock]:
    """Cut a file into blocks, in order. Cutting is quick; the work is in calling each one."""
    without_rows = replace(file, frame=None)  # a block may travel to another process
    for pending in _OF_LINES.get(file.type, read_columnar)(file, request):
        yield partial(_completed, pending, without_rows, request)


def _completed(pending: PendingBlock, file: InputFile, request: ReadRequest) -> Block:
    """Reshape the block, and add its folders' columns and nulls for optional ones."""
    block = reshaped(pending(), request)
    table, keys, values = block.table, list(file.partitions), list(file.partitions.values())
    for name, at in match_columns(keys, request.wanted(keys), file.name).items():
        if name not in table.column_names:
            table = table.append_column(name, pa.repeat(values[at], table.num_rows))
    optional = set(map(plain_name, (*file.optional, *request.format.optional)))
    lacking = [
        name
        for name in dict.fromkeys(request.columns if optional else ())
        if name not in table.column_names
        and {plain_name(name), plain_name(name).partition(".")[0]} & optional
    ]
    for name in lacking:
        table = table.append_column(name, pa.nulls(table.num_rows, pa.string()))
    size = None if request.explode or request.pivot else block.size
    return replace(block, table=table, lacking=lacking, size=size)


def is_blank(file: InputFile, format: FormatConfig) -> bool:
    """Tell whether a file lacks even a header."""
    return file.type in _OF_LINES and not read_head(file, format.encoding).strip()


def split_file(file: InputFile, request: ReadRequest, piece_bytes: int) -> list[InputFile]:
    """Cut a file into pieces of about `piece_bytes`, whose rows are the file's, in order.

    Compressed text can only be read from its start.
    """
    format = request.format
    size = 0 if file.frame is not None else file.system.size(file.path)
    if size <= piece_bytes:
        return [file]
    if file.type not in _OF_LINES:
        spans = group_spans(file, round(size / piece_bytes))
    elif file.compression or format.encoding != "utf-8":
        return [file]
    else:
        spans = [range(*ends) for ends in pairwise(_row_borders(file, request, size, piece_bytes))]
    return [replace(file, span=span) for span in spans] if len(spans) > 1 else [file]


def _row_borders(file: InputFile, request: ReadRequest, size: int, step: int) -> list[int]:
    """Return a text file's two ends, and a row's start after every `step` bytes if one is near."""
    dialect, first, borders = None, 0, {0, size}
    if file.type == "text":
        dialect = find_dialect(head := read_head(file, "utf-8"), request, file.name)
        first = len(BOM_UTF8) + dialect.header_bytes(head)
    with file.open() as stored:
        for offset in range(first + step, size, step):
            stored.seek(offset)
            for rest, line in pairwise(stored.read(2**18).split(b"\n")[:-1]):
                offset += len(rest) + 1
                if dialect is None or dialect.is_row(line):
                    borders.add(offset)
                    break
    return sorted(borders)
