"""Delimited text, parsed with Arrow."""

import codecs
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice

import pyarrow as pa
from pyarrow import csv as arrow_csv

from xcrossnet_rec.data.read.blocks import Block, PendingBlock, ReadRequest, match_columns
from xcrossnet_rec.data.read.files import InputFile
from xcrossnet_rec.data.read.lines import (
    Bytes,
    cut_pieces,
    open_text,
    origin_of,
    read_head,
    whole_head,
    wrong_encoding,
)
from xcrossnet_rec.data.read.sniffing import Dialect, Sniffed, sniff
from xcrossnet_rec.errors import UserError

_QUOTE_FIX = "Close it, or set data.format.quoted=false if quotes are plain text here."


def read_delimited(file: InputFile, request: ReadRequest) -> Iterator[PendingBlock]:
    format, origin = request.format, origin_of(file)
    with open_text(file, format.encoding) as read:
        head = read_head(read)
        start = head if file.span is None else whole_head(file, format.encoding)
        if not start.strip():
            return
        found = _with_names(start, request, file.name)
        positions = match_columns(found.names, request.wanted(found.names), file.name)
        above = found.above if origin == file.name else 0
        body = head[_size_of_lines(head, above) :]
        quoting = {"quoted": found.dialect.quoted, "escaped": found.dialect.escaped}
        cells = len(found.names)
        for text, line in cut_pieces(
            body, read, request.block_bytes, line=above + 1, origin=origin, cells=cells, **quoting
        ):
            yield partial(
                _parse, text, line, found.dialect, found.names, positions, request, origin
            )


def _with_names(head: bytes, request: ReadRequest, origin: str) -> Sniffed:
    found = sniff(head, request.format, request.columns, origin, request.other_layouts)
    if not found.names:
        raise UserError(
            f"{origin} has no header that names columns such as '{''.join(request.columns[:1])}': "
            f"it begins {head.splitlines()[0].decode(errors='replace').strip()[:80]!r}. If it has "
            "no header, list its columns in data.format.names. Otherwise check data.columns and "
            "data.format.separator."
        )
    return found


def _size_of_lines(head: bytes, lines: int) -> int:
    return sum(map(len, head.splitlines(keepends=True)[:lines])) if lines else 0


def row_test(file: InputFile, request: ReadRequest) -> tuple[int, Callable[[bytes], bool]]:
    """Where the rows begin, and whether a line is a whole row rather than part of a quoted cell.

    A cell could hold a line that passes. Then the piece before it ends in an open quote, and is
    refused.
    """
    head = whole_head(file, request.format.encoding)
    found = _with_names(head, request, file.name)

    def is_row(line: bytes) -> bool:
        dialect = found.dialect
        if dialect.quoted and dialect.normalise(line).count(b'"') % 2:
            return False
        return [len(cells) for _, cells in dialect.records(line.splitlines())] == [len(found.names)]

    return len(codecs.BOM_UTF8) + _size_of_lines(head, found.above), is_row


def _parse(
    text: Bytes,
    first_line: int,
    dialect: Dialect,
    header: Sequence[str],
    positions: dict[str, int],
    request: ReadRequest,
    origin: str,
) -> Block:
    def lines_of_rows(well_formed: bool) -> Iterator[int]:
        for start, cells in dialect.records(text.splitlines(keepends=True)):
            blank = not "".join(cells).strip()
            if (len(cells) == len(header)) == well_formed and (well_formed or not blank):
                yield first_line + start

    def locate(row: int) -> str:
        return f"line {next(islice(lines_of_rows(True), row, None), first_line + row)}"

    widths: list[int] = []

    def note_malformed(row: arrow_csv.InvalidRow) -> str:
        if not row.text.strip(f'{dialect.delimiter} \t"'):
            return "skip"
        widths.append(row.actual_columns)
        return "skip" if request.format.bad_rows == "skip" else "error"

    if not text.isascii():
        try:
            text.decode()
        except UnicodeDecodeError as error:
            line = first_line + text.count(b"\n", 0, error.start)
            raise wrong_encoding(f"{origin}, line {line},", request.format.encoding) from None
    plain = dialect.normalise(text)
    has_quotes = dialect.quoted and b'"' in plain
    if has_quotes:
        _refuse_open_quote(plain, first_line, dialect, origin)
    used = [str(position) for position in dict.fromkeys(positions.values())]
    rules = arrow_csv.ParseOptions(
        delimiter=dialect.delimiter,
        quote_char='"' if dialect.quoted else False,
        newlines_in_values=dialect.quoted,
        invalid_row_handler=note_malformed,
    )
    types = arrow_csv.ConvertOptions(
        check_utf8=False, include_columns=used, column_types=dict.fromkeys(used, pa.string())
    )
    numbered = [str(position) for position in range(len(header))]
    # Steps that fit the CPU's cache are twice as fast, but fail on a row that is longer than one.
    for step in (2**18, len(plain) + 2**18):
        widths.clear()
        steps = arrow_csv.ReadOptions(use_threads=False, block_size=step, column_names=numbered)
        try:
            table = arrow_csv.read_csv(pa.BufferReader(plain), steps, rules, types)
            break
        except pa.ArrowInvalid as error:
            if widths and request.format.bad_rows == "refuse":
                break
            if step > 2**18:
                raise UserError(f"{origin}, from line {first_line}: {error}") from error
    faults = []
    if widths:
        line = next(lines_of_rows(False), first_line)
        faults = [f"{origin}, line {line}: the row has {widths[0]} cells, not {len(header)}."]
        if request.format.bad_rows == "refuse":
            raise UserError(
                f"{faults[0]} Mend it, check data.format.separator and data.format.names, "
                "or set data.format.bad_rows=skip."
            )
    if has_quotes and len(lines := text.splitlines(keepends=True)) != table.num_rows:
        _refuse_swallowed_rows(lines, first_line, dialect, len(header), request, origin)
    columns = {name: table[str(position)] for name, position in positions.items()}
    return Block(
        pa.table(columns) if columns else table.select([]),
        origin,
        header,
        locate,
        faults * len(widths),
    )


def _refuse_open_quote(plain: Bytes, first_line: int, dialect: Dialect, origin: str) -> None:
    """Parsers let such a cell run on to the next quote, or to the end of the file."""
    if (at := dialect.first_open_quote(plain)) is None:
        return
    place = f"{origin}, line {first_line + len((plain[:at] + b'.').splitlines()) - 1}"
    if not dialect.escaped and re.match(rb'"[^"]*\\"', plain[at:]):
        raise UserError(
            f"{place}: a quote within a cell has a backslash before it. If such are escapes, as "
            "in Spark's files, set data.format.escaped=true."
        )
    raise UserError(f"{place}: a quote opens a cell, and none closes it at its end. {_QUOTE_FIX}")


def _refuse_swallowed_rows(
    lines: Sequence[Bytes],
    first_line: int,
    dialect: Dialect,
    width: int,
    request: ReadRequest,
    origin: str,
) -> None:
    """Two stray quotes make one cell of the rows between them, and no parser minds."""

    def spans_rows(cell: str, malformed: bool) -> bool:
        breaks = sum(1 for line in re.split("[\r\n]", cell)[1:] if line.strip())
        marks = cell.count(dialect.delimiter)
        # Skipping a malformed one would count several rows as one.
        return breaks > 0 and (marks == breaks * (width - 1) > 0 or (malformed and marks > 0))

    for start, cells in dialect.records(lines):
        malformed = len(cells) != width
        if any(spans_rows(cell, malformed) for cell in cells):
            raise UserError(
                f"{origin}, line {first_line + start}: a quote opens a cell that takes in the rows "
                f"after it. {_QUOTE_FIX}"
            )
