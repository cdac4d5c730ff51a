"""Finding a file's separator and columns with no config, and reading a sample of its rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from math import ceil
from statistics import mode

import numpy as np
import pyarrow as pa

from xcrossnet_rec.columns.cells import is_empty
from xcrossnet_rec.config.format import FormatConfig
from xcrossnet_rec.data.read.blocks import Block, Request, match_columns, plain_name
from xcrossnet_rec.data.read.files import InputFile
from xcrossnet_rec.data.read.formats import read_blocks
from xcrossnet_rec.data.read.lines import open_text, read_head
from xcrossnet_rec.data.read.sniffing import sniff
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.tasks.binary import NEGATIVE_LABELS, POSITIVE_LABELS

CRITEO_NAMES = ("label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27)))

_HEAD_ROWS = 500
_BLOCK_BYTES = 2**20
_MOST_FILES, _BLOCKS_PASSED, _BLOCKS_KEPT = 256, 512, 32


@dataclass(frozen=True)
class Heading:
    """A file's columns, and how they were found."""

    names: Sequence[str]
    label: str
    separator: str | None = None
    has_header: bool = True


@dataclass(frozen=True)
class Sample:
    blocks: list[Block]
    tables: list[pa.Table]  # the blocks' rows, without a spreadsheet's empty ones
    total_rows: int
    extent: str  # how `total_rows` stands to the truth: "", "about" or "at least"


def find_heading(files: Sequence[InputFile], format: FormatConfig, label: str) -> Heading:
    for file in files:  # writers leave empty parts
        if file.type == "text":
            with open_text(file, format.encoding) as read:
                head = read_head(read)
            if head.strip():
                return _delimited_heading(head, format, label, file)
            continue
        for pending in read_blocks(file, Request(format, [label], block_bytes=4 * _BLOCK_BYTES)):
            if header := pending().header:
                return _with_label(header, label, file)
    raise UserError(f"{files[0].name} is empty.")


def _with_label(
    names: Sequence[str], label: str, file: InputFile, separator: str | None = None
) -> Heading:
    names = [name.strip() for name in names]
    names += [key for key in file.partitions if plain_name(key) not in map(plain_name, names)]
    position = match_columns(names, [label], file.name).get(label)
    if position is None and label.isdecimal() and int(label) < len(names):
        position = int(label)
    if position is None:
        close = get_close_matches(label, names, n=1)
        raise UserError(
            f"{file.name} has no column {label!r}: it begins "
            f"{', '.join(repr(name[:30]) for name in names[:20])}. "
            + (f"Did you mean --label {close[0]!r}? " if close else "")
            + "If it has no header, give --label the column's position, counted from 0."
        )
    return Heading(names, names[position], separator)


def _delimited_heading(head: bytes, format: FormatConfig, label: str, file: InputFile) -> Heading:
    found = sniff(head, format, [] if label.isdecimal() else [label], file.name)
    separator = found.dialect.separator
    records = found.dialect.records(head.splitlines(keepends=True)[:_HEAD_ROWS])
    rows = [[cell.strip() for cell in cells] for _, cells in records if "".join(cells).strip()]
    width = len(found.names) or mode(map(len, rows or [[]]))
    if width < 2:
        raise UserError(
            f"{file.name} seems to have one column: it begins "
            f"{head.decode(errors='replace').strip()[:60]!r}. "
            "Name its separator, as in data.format.separator='^'."
        )
    if format.names:
        return Heading(_with_label(format.names, label, file).names, label, separator, False)
    if found.names:
        return _with_label(found.names, label, file, separator)
    rows = [row for row in rows if len(row) == width]
    position = int(label) if label.isdecimal() else len(rows[0])
    if position >= len(rows[0]) or _begins_with_header(rows, position):
        return _with_label(rows[0], label, file, separator)
    names = ["label" if at == position else f"c{at}" for at in range(len(rows[0]))]
    if position == 0 and _is_criteo(rows):
        names = list(CRITEO_NAMES)
    return Heading(names, "label", separator, has_header=False)


def _begins_with_header(rows: list[list[str]], label: int) -> bool:
    """Whether the first row is a data frame's column numbers, or has no label of its own kind."""
    first, later = rows[0][label].lower(), {row[label].lower() for row in rows[1:]}
    if rows[0] == [str(at) for at in range(len(rows[0]))] and len(rows[0]) > 2:
        return True
    known = {*POSITIVE_LABELS, *NEGATIVE_LABELS}
    if first in later or first in ("0", "1", "-1"):
        return False
    return len(later) > 1 or (later <= known and first not in known)


def _is_criteo(rows: list[list[str]]) -> bool:
    layout = re.compile(r"[01](\t(-?\d+)?){13}(\t([0-9a-f]{8})?){26}")
    return all(layout.fullmatch("\t".join(row)) for row in rows)


def read_sample(files: Sequence[InputFile], format: FormatConfig, names: Sequence[str]) -> Sample:
    """Blocks from all along the files, since logs are often sorted by time or by label.

    Every file must have the first of `names`.
    """
    chosen = files[:: ceil(len(files) / _MOST_FILES)]
    allowed = _BLOCKS_PASSED // len(chosen)
    request = Request(format, names, block_bytes=_BLOCK_BYTES)
    kept, stride, passed, cut_short = [], 1, 0, False
    most_kept = max(_BLOCKS_KEPT, len(chosen))
    for file in chosen:
        for at, pending in enumerate(read_blocks(file, request)):
            if at == allowed:
                cut_short = True
                break
            if passed % stride == 0:
                kept.append(pending)
            passed += 1
            if len(kept) > most_kept:
                kept, stride = kept[::2], stride * 2
    blocks = [pending() for pending in kept]
    for block in blocks:
        block.require(names[:1])
    tables = [
        block.table.filter(~np.all([is_empty(column) for column in block.table.columns], axis=0))
        for block in blocks
    ]
    rows = sum(map(len, tables))
    if not rows:
        raise UserError(f"{files[0].name} holds no rows.")
    total = round(rows * passed / len(kept) * len(files) / len(chosen))
    return Sample(blocks, tables, total, "at least" if cut_short else "about" * (total != rows))
