"""Finding a delimited file's separator and header from its first lines."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.compute as pc

from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.data.read.blocks import plain_name
from xcrossnet_rec.data.read.lines import Bytes, wrong_encoding
from xcrossnet_rec.errors import UserError

_SEPARATORS = (",", "\t", ";", "::", "|", "\x01", " ")
_HEAD_LINES = 50
_STAND_IN = "\x1f"  # for a separator such as `::`, since parsers take a single byte
_NOT_TEXT = (b"PAR1", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"PK\x03\x04", b"ARROW1\0", b"Obj\x01")
_TYPED_NAME = re.compile(r"(.+):(token|token_seq|float|float_seq)")
_VALUE = rb"[-+]?[\d.]+(?:[eE][-+]?\d+)?"
_SPARSE_ROWS = {
    "libffm's field:index:value": rb"%s(?:\s+\w+:\w+:%s){2,}+" % (_VALUE, _VALUE),
    "libsvm's index:value": rb"%s(?:\s+qid:\d+)?(?:\s+\d+:%s)++(?:\s*#.*)?" % (_VALUE, _VALUE),
    "Vowpal Wabbit's": rb"%s(?: %s)? (?:'\S* ?)?\|\w+ [^\s|][^\t]*" % (_VALUE, _VALUE),
}

csv.field_size_limit(max(csv.field_size_limit(), 2**30))


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool
    escaped: bool = False  # whether a quote within quotes follows a backslash

    @property
    def delimiter(self) -> str:
        return self.separator if len(self.separator.encode()) == 1 else _STAND_IN

    def normalise(self, text: Bytes) -> Bytes:
        """The text with a one-byte separator, no space before an opening quote, and no escapes."""
        delimiter = self.delimiter.encode()
        if self.delimiter != self.separator:
            text = text.replace(self.separator.encode(), delimiter)
        if self.quoted and delimiter != b" " and b'"' in text and b' "' in text:
            opening = rb'(?<![^%s\r\n]) +(?="[^"]|""[%s\r\n])' % ((re.escape(delimiter),) * 2)
            text = re.sub(opening, b"", text)
        if self.escaped and b"\\" in text:
            cell = rb'(?<![^%s\r\n])"(?:[^"\\]|\\.|"")*+"' % re.escape(delimiter)
            text = re.sub(cell, _without_escapes, text, flags=re.DOTALL)
        return text

    def first_open_quote(self, plain: Bytes) -> int | None:
        """Where, in normalised text, a quote opens a cell that does not end at its closing one."""
        mark = f"\\x{ord(self.delimiter):02x}"
        cell = rf'(?:"[^"]*(?:""[^"]*)*"[ \t]*|[^"{mark}\r\n][^{mark}\r\n]*|)'
        cell = cell.replace(r"[ \t]", " " if self.delimiter == "\t" else r"[ \t]")
        cells = rf"(?:{cell}[{mark}\r\n])*"
        whole = pa.array([bytes(plain) + b"\n"], pa.large_binary())
        if pc.match_substring_regex(whole, rf"\A{cells}\z")[0].as_py():  # many times Python's speed
            return None
        return next(re.finditer(f"{cells}+".encode(), plain)).end()

    def records(self, lines: Sequence[Bytes]) -> Iterator[tuple[int, list[str]]]:
        """Each row's cells, with the index of its first line. Slow: for headers and messages."""
        plain = (
            self.normalise(b"".join(lines)).splitlines(keepends=True)
            if self.escaped
            else map(self.normalise, lines)
        )
        texts = (line.decode(errors="replace") for line in plain)
        reader = csv.reader(texts, delimiter=self.delimiter, quotechar='"' if self.quoted else None)
        start = 0
        for cells in reader:
            yield start, cells
            start = reader.line_num


def _without_escapes(cell: re.Match[bytes]) -> bytes:
    return cell[0][:1] + re.sub(rb'\\(["\\])', _unescaped, cell[0][1:-1]) + b'"'


def _unescaped(escape: re.Match[bytes]) -> bytes:
    return b'""' if escape[1] == b'"' else escape[1]


@dataclass(frozen=True)
class Sniffed:
    dialect: Dialect
    names: Sequence[str]  # the header's, or else those given, if any
    above: int = 0  # the lines before the first row: none, unless there is a header
    types: Mapping[str, str] = field(default_factory=dict)  # from a header such as `user_id:token`


def sniff(
    head: bytes,
    format: FormatConfig,
    wanted: Sequence[str],
    origin: str,
    other_layouts: Sequence[Sequence[str]] = (),
) -> Sniffed:
    """A header is the line that names the most wanted columns.

    Without one, the separator is that which gives rows as many cells as `format.names` or one of
    `other_layouts` has, or with no names that which gives the most regular table.
    """
    _refuse_other_content(head, format, origin)
    lines = head.splitlines(keepends=True)[:_HEAD_LINES]
    given = [format.separator.strip(" ") or " "] if format.separator else []
    dialects = [_dialect(mark, head, format) for mark in dict.fromkeys([*given, *_SEPARATORS])]
    rows = {one: [next(one.records(lines[at:]))[1] for at in range(len(lines))] for one in dialects}
    widths = {one: Counter(len(row) for row in rows[one] if any(row)) for one in dialects}
    usual = {one: (widths[one].most_common(1) or [(0, 0)])[0] for one in dialects}

    def regularity(dialect: Dialect) -> tuple[object, ...]:
        (width, count), mark = usual[dialect], dialect.separator
        # On a tie a comma loses, since it may be a decimal mark.
        return width > 1, mark in given, width > 1 and mark != " ", count, width, mark != ","

    # Names such as `0` and `1` would make a header of any row.
    known = {
        plain_name(name)
        for name in (*wanted, *format.names)
        if not (format.names and name.isdigit())
    }

    def fitness(place: tuple[Dialect, int]) -> tuple[int, bool, bool]:
        """A title may hold a name too, but it is narrow, or padded with empty cells."""
        cells = rows[place[0]][place[1]]
        named = len(known.intersection(map(plain_name, [*cells, *header_types(cells)])))
        return named, len(cells) == usual[place[0]][0], 2 * sum(map(bool, cells)) >= len(cells)

    dialect, at = max(((one, at) for one in dialects for at in range(len(lines))), key=fitness)
    header = rows[dialect][at]
    if fitness((dialect, at))[0] > (min(len(known), len(header)) // 2 if format.names else 0):
        if "\ufffd" in "".join(header):
            raise wrong_encoding(f"{origin}, line {at + 1},", format.encoding)
        above = at + len(",".join([*header, "."]).encode().splitlines())
        if any(_is_like(row, rows[dialect][above:]) for row in rows[dialect][:at]):
            raise UserError(
                f"{origin} has its header on line {at + 1}, below rows of data, as after sorting "
                "or shuffling its lines. Move the header to the top."
            )
        types = {} if known.intersection(map(plain_name, header)) else header_types(header)
        return Sniffed(dialect, list(types) or header, above, types)
    if not format.names:
        return Sniffed(max(dialects, key=regularity), ())
    layouts = (Sniffed(one, names) for names in (format.names, *other_layouts) for one in dialects)
    return max(layouts, key=lambda layout: widths[layout.dialect][len(layout.names)])


def _dialect(separator: str, head: bytes, format: FormatConfig) -> Dialect:
    """Backslashes are escapes if the quotes in the head pair up only so."""
    plain = Dialect(separator, format.quoted, format.quoted and bool(format.escaped))
    if format.escaped is not None or not (format.quoted and b'\\"' in head):
        return plain

    # The head may end within a cell.
    def reach(one: Dialect) -> int:
        text = one.normalise(head)
        return text.count(b"\n", 0, one.first_open_quote(text))

    return max(plain, replace(plain, escaped=True), key=reach)


def header_types(header: Sequence[str]) -> dict[str, str]:
    """RecBole's types, by the columns' bare names, if every name has one."""
    typed = [_TYPED_NAME.fullmatch(name.strip()) for name in header]
    types = {one[1]: one[2] for one in typed if one}
    return types if len(types) == len(header) else {}


def _is_like(row: Sequence[str], others: Sequence[Sequence[str]]) -> bool:
    """Whether a line has numbers in the same cells as a row of data, and so is no title."""

    def shape(cells: Sequence[str]) -> list[bool]:
        return [bool(re.match(r" *[-+]?\.?\d", cell)) for cell in cells]

    return (
        any(shape(row)) and 2 * sum(map(bool, row)) > len(row) and shape(row) in map(shape, others)
    )


def _refuse_other_content(head: bytes, format: FormatConfig, origin: str) -> None:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise wrong_encoding(origin, format.encoding)
    if head.startswith(_NOT_TEXT):
        raise UserError(
            f"{origin} is not plain text. End its name in .parquet, .orc, .arrow, .gz or .zst to "
            "say what it is, or save it as one of those."
        )
    if re.match(rb'\{ ?"[^\n]*\}\r?(\n|$)', head):
        raise UserError(f"{origin} is JSON Lines. Name it .jsonl, or set data.format.type=jsonl.")
    lines = [line.strip() for line in head[: 2**16].splitlines()[:_HEAD_LINES] if line.strip()]
    for name, row in _SPARSE_ROWS.items():
        if lines and all(re.fullmatch(row, line) for line in lines[: max(1, len(lines) - 1)]):
            raise UserError(
                f"{origin} holds rows in {name} format, which is not read. Save them as CSV or "
                "Parquet, with a column for each field and its raw value in each cell."
            )
