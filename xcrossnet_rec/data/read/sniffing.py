"""Finding a delimited file's separator and header from its first lines."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xcrossnet_rec.config.format import FormatConfig
from xcrossnet_rec.data.read.blocks import plain_name
from xcrossnet_rec.data.read.lines import Bytes, wrong_encoding
from xcrossnet_rec.errors import UserError

_SEPARATORS = (",", "\t", ";", "::", "|", " ")
_HEAD_LINES = 50
_STAND_IN = "\x1f"  # for a separator such as `::`, since parsers take a single byte

csv.field_size_limit(max(csv.field_size_limit(), 2**30))


@dataclass(frozen=True)
class Dialect:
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


@dataclass(frozen=True)
class Sniffed:
    dialect: Dialect
    names: Sequence[str]  # the header's, or else those given, if any
    above: int = 0  # the lines before the first row: none, unless there is a header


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
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise wrong_encoding(origin, format.encoding)
    if head.startswith((b"PAR1", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")):
        raise UserError(
            f"{origin} is not plain text. End its name in .parquet, .gz or .zst to say "
            "what it is, or unpack it."
        )
    lines = head.splitlines(keepends=True)[:_HEAD_LINES]
    given = [format.separator.strip(" ") or " "] if format.separator else []
    dialects = [Dialect(mark, format.quoted) for mark in dict.fromkeys([*given, *_SEPARATORS])]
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
        named = len(known.intersection(map(plain_name, cells)))
        return named, len(cells) == usual[place[0]][0], 2 * sum(map(bool, cells)) >= len(cells)

    dialect, at = max(((one, at) for one in dialects for at in range(len(lines))), key=fitness)
    header = rows[dialect][at]
    if fitness((dialect, at))[0] > (min(len(known), len(header)) // 2 if format.names else 0):
        if "\ufffd" in "".join(header):
            raise wrong_encoding(f"{origin}, line {at + 1},", format.encoding)
        return Sniffed(dialect, header, at + len(",".join([*header, "."]).encode().splitlines()))
    if not format.names:
        return Sniffed(max(dialects, key=regularity), ())
    layouts = (Sniffed(one, names) for names in (format.names, *other_layouts) for one in dialects)
    return max(layouts, key=lambda layout: widths[layout.dialect][len(layout.names)])
