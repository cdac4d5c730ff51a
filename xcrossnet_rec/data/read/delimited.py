"""Delimited text, parsed with Arrow."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import pyarrow as pa
from pyarrow import csv as arrow_csv

from xcrossnet_rec.data.read.blocks import Block, PendingBlock, Request, match_columns
from xcrossnet_rec.data.read.files import InputFile
from xcrossnet_rec.data.read.lines import Bytes, cut_pieces, open_text, read_head, wrong_encoding
from xcrossnet_rec.data.read.sniffing import Dialect, sniff
from xcrossnet_rec.errors import UserError


def read_delimited(file: InputFile, request: Request) -> Iterator[PendingBlock]:
    format = request.format
    with open_text(file, format.encoding) as read:
        head = read_head(read)
        if not head.strip():
            return
        found = sniff(head, format, request.columns, file.name, request.other_layouts)
        lines = head.splitlines(keepends=True)
        if not found.names:
            raise UserError(
                f"{file.name} has no header that names columns such as '{request.columns[0]}': it "
                f"begins {lines[0].decode(errors='replace').strip()[:80]!r}. If it has no header, "
                "list its columns in data.format.names. Otherwise check data.columns and "
                "data.format.separator."
            )
        positions = match_columns(found.names, request.columns, file.name)
        body, first = b"".join(lines[found.above :]), found.above + 1
        for text, line in cut_pieces(
            body, read, request.block_bytes, line=first, quoted=format.quoted, origin=file.name
        ):
            yield partial(
                _parse, text, line, found.dialect, found.names, positions, request, file.name
            )


def _parse(
    text: Bytes,
    first_line: int,
    dialect: Dialect,
    header: Sequence[str],
    positions: dict[str, int],
    request: Request,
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
    if dialect.quoted and b'"' in plain:
        _refuse_swallowed_rows(text, table.num_rows, first_line, dialect, len(header), origin)
    columns = {name: table[str(position)] for name, position in positions.items()}
    return Block(pa.table(columns), origin, header, locate, faults * len(widths))


def _refuse_swallowed_rows(
    text: Bytes, rows: int, first_line: int, dialect: Dialect, width: int, origin: str
) -> None:
    """A stray opening quote makes one cell of the rows that follow it, and no parser minds."""

    def spans_rows(cell: str) -> bool:
        breaks = sum(1 for line in cell.split("\n")[1:] if line.strip())
        return breaks > 0 and cell.count(dialect.delimiter) == breaks * (width - 1) > 0

    lines = text.splitlines(keepends=True)
    if len(lines) == rows:
        return
    for start, cells in dialect.records(lines):
        if any(map(spans_rows, cells)):
            raise UserError(
                f"{origin}, line {first_line + start}: a quote opens a cell that takes in the rows "
                "after it. Close it, or set data.format.quoted=false if quotes are plain text here."
            )
