"""Any supported file as a stream of blocks, or as pieces that can be read apart."""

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
from xcrossnet_rec.data.read.delimited import read_delimited, row_test
from xcrossnet_rec.data.read.files import InputFile
from xcrossnet_rec.data.read.jsonl import read_jsonl
from xcrossnet_rec.data.read.lines import row_starts, whole_head

_OF_LINES = {"text": read_delimited, "jsonl": read_jsonl}


def read_blocks(file: InputFile, request: ReadRequest) -> Iterator[PendingBlock]:
    """Cut a file into blocks, in order. Cutting is quick; the work is in calling each one."""
    without_rows = replace(file, frame=None)  # a block may travel to another process
    for pending in _OF_LINES.get(file.type, read_columnar)(file, request):
        yield partial(_completed, pending, without_rows, request)


def _completed(pending: PendingBlock, file: InputFile, request: ReadRequest) -> Block:
    """With the columns that the file's folders stand for, and nulls for optional ones."""
    block = pending()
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
    return replace(block, table=table, lacking=lacking)


def is_blank(file: InputFile, format: FormatConfig) -> bool:
    """Whether it lacks even a header."""
    return file.type in _OF_LINES and not whole_head(file, format.encoding).strip()


def split_file(file: InputFile, request: ReadRequest, piece_bytes: int) -> list[InputFile]:
    """Pieces of about `piece_bytes`, whose rows are the file's when read one after another.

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
        first, is_row = row_test(file, request) if file.type == "text" else (0, lambda _: True)
        starts = row_starts(file, range(first + piece_bytes, size, piece_bytes), is_row)
        spans = [range(*ends) for ends in pairwise(sorted({0, *starts, size}))]
    return [replace(file, span=span) for span in spans] if len(spans) > 1 else [file]
