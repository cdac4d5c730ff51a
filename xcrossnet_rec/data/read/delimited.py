"""Delimited text: finding its header and separator, and parsing it with Arrow."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import pyarrow as pa
from pyarrow import csv as arrow_csv

from xcrossnet_rec.data.read.blocks import Block, PendingBlock, Request, match_columns, plain_name
from xcrossnet_rec.data.read.files import InputFile
from xcrossnet_rec.data.read.lines import Bytes, cut_pieces, open_text, read_head, wrong_encoding
from xcrossnet_rec.errors import UserError

SEPARATORS = (",", "\t", ";", "|")
_HEAD_LINES = 50
_STAND_IN = "\x1f"  # for a separator such as `::`, since parsers take a single byte

csv.field_size_limit(max(csv.field_size_limit(), 2**30))


@dataclass(frozen=True)
class _Dialect:
    separator: str
    quoted: bool

    @property
    def delimiter(self) -> str:
        return self.separator if len(self.separator.encode()) == 1 else _STAND_IN

    def normalise(self, text: Bytes) -> Bytes:
        """The text with a one-byte separator, and no space between it and an opening quote."""
        delimiter = self.delimiter.encode()
        if self.delimiter != self.separator:
            text = text.replace(self.separator.encode(), delimiter)
        if self.quoted and delimiter != b" " and b'"' in text and b' "' in text:
            opening = rb'(?<![^%s\r\n]) +(?="[^"]|""[%s\r\n])' % ((re.escape(delimiter),) * 2)
            text = re.sub(opening, b"", text)
        return text

    def records(self, lines: Sequence[Bytes]) -> Iterator[tuple[int, list[str]]]:
        """Each row's cells, with the index of its first line. Slow: for headers and messages."""
        texts = (self.normalise(line).decode(errors="replace") for line in lines)
        reader = csv.reader(texts, delimiter=self.delimiter, quotechar='"' if self.quoted else None)
        start = 0
        for cells in reader:
            yield start, cells
            start = reader.line_num


def read_delimited(file: InputFile, request: Request) -> Iterator[PendingBlock]:
    format = request.format
    with open_text(file, format.encoding) as read:
        head = read_head(read)
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise wrong_encoding(file.name, format.encoding)
        if head.startswith((b"PAR1", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")):
            raise UserError(
                f"{file.name} is not plain text. End its name in .parquet, .gz or .zst to say "
                "what it is, or unpack it."
            )
        if not head.strip():
            return
        lines = head.splitlines(keepends=True)[:_HEAD_LINES]
        dialect, header, above = _find_layout(lines, request, file.name)
        positions = match_columns(header, request.columns, file.name)
        body = head[sum(map(len, lines[:above])) :]
        for text, line in cut_pieces(
            body, read, request.block_bytes, line=above + 1, quoted=format.quoted, origin=file.name
        ):
            yield partial(_parse, text, line, dialect, header, positions, request, file.name)


def _find_layout(
    lines: list[bytes], request: Request, origin: str
) -> tuple[_Dialect, Sequence[str], int]:
    """The dialect, the columns, and how many lines stand above the first row.

    Nothing is guessed: a header is a line that names the wanted columns, and without one the
    separator is that which gives rows as many cells as `format.names` has.
    """
    format = request.format
    given = [format.separator.strip(" ") or " "] if format.separator else []
    dialects = [_Dialect(mark, format.quoted) for mark in dict.fromkeys([*given, *SEPARATORS])]
    rows = {
        dialect: [next(dialect.records(lines[at:]))[1] for at in range(len(lines))]
        for dialect in dialects
    }
    # Names such as `0` and `1` would make a header of any row.
    names_given = (*request.columns, *format.names)
    known = {plain_name(name) for name in names_given if not (format.names and name.isdigit())}
    named, dialect, at = max(
        (
            (len(known.intersection(map(plain_name, cells))), dialect, at)
            for dialect in dialects
            for at, cells in enumerate(rows[dialect])
        ),
        key=lambda candidate: candidate[0],
    )
    header = rows[dialect][at]
    if named > (min(len(known), len(header)) // 2 if format.names else 0):
        if "\ufffd" in "".join(header):
            raise wrong_encoding(f"{origin}, line {at + 1},", format.encoding)
        return dialect, header, at + len(",".join([*header, "."]).encode().splitlines())
    if not format.names:
        raise UserError(
            f"{origin} has no header that names columns such as '{request.columns[0]}': it begins "
            f"{lines[0].decode(errors='replace').strip()[:80]!r}. If it has no header, list its "
            "columns in data.format.names. Otherwise check data.columns and data.format.separator."
        )
    widths = {dialect: Counter(map(len, rows[dialect])) for dialect in dialects}
    dialect, names = max(
        ((one, names) for names in (format.names, *request.other_layouts) for one in dialects),
        key=lambda candidate: widths[candidate[0]][len(candidate[1])],
    )
    return dialect, names, 0


def _parse(
    text: Bytes,
    first_line: int,
    dialect: _Dialect,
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
    text: Bytes, rows: int, first_line: int, dialect: _Dialect, width: int, origin: str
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
