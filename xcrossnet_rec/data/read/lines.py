"""A text file as UTF-8 pieces that end where a row ends, so that threads can parse them apart."""

import codecs
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from xcrossnet_rec.data.read.blocks import LIST_OVERHEAD
from xcrossnet_rec.data.read.files import InputFile
from xcrossnet_rec.errors import UserError

MAX_LINE_BYTES = 16 * 2**20
_SAMPLE_BYTES = 2**18
_PLAIN_CELL_BYTES = 16  # text beyond this, on average, is taken for lists
_LEAST_ROW_BYTES = 128  # a shorter row counts as this long

Bytes = bytes | bytearray
Read = Callable[[int], bytes]


@contextmanager
def open_text(file: InputFile, encoding: str) -> Iterator[Read]:
    """Yield a function that reads the next bytes, decompressed and in UTF-8."""
    with file.open() as stored:
        if span := file.span:
            stored.seek(span.start)
            yield lambda size: stored.read(min(size, span.stop - stored.tell()))
            return
        stream = pa.input_stream(stored, compression=file.compression)
        try:
            yield pa.transcoding_input_stream(stream, encoding, "utf-8").read
        except UnicodeError as error:
            raise wrong_encoding(file.name, encoding) from error


def origin_of(file: InputFile) -> str:
    """What lines are counted from. A piece does not know how many came before it."""
    return (
        f"{file.name} from byte {file.span.start}" if file.span and file.span.start else file.name
    )


def row_starts(
    file: InputFile, offsets: Iterable[int], is_row: Callable[[bytes], bool]
) -> Iterator[int]:
    """For each offset, the start of the next line that is a whole row, if one is near."""
    with file.open() as stored:
        for offset in offsets:
            stored.seek(offset)
            for rest, line in pairwise(stored.read(2**18).split(b"\n")[:-1]):
                offset += len(rest) + 1
                if is_row(line):
                    yield offset
                    break


def wrong_encoding(place: str, encoding: str) -> UserError:
    return UserError(
        f"{place} is not {encoding} text. Set data.format.encoding to the file's encoding, "
        "such as latin-1 or utf-16."
    )


def read_head(read: Read) -> bytes:
    """Enough of the start to find a header in, without a byte-order mark."""
    return read(2**20).removeprefix(codecs.BOM_UTF8)


def whole_head(file: InputFile, encoding: str) -> bytes:
    """The head of the file that this may be a piece of."""
    with open_text(replace(file, span=None), encoding) as read:
        return read_head(read)


def cut_pieces(
    head: bytes,
    read: Read,
    size: int,
    *,
    line: int,
    origin: str,
    quoted: bool = False,
    escaped: bool = False,
    cells: int | None = None,
) -> Iterator[tuple[bytearray, int]]:
    """Yield pieces of about `size` bytes, each with the number of its first line.

    Given the `cells` of a row, pieces that would take unusual memory are smaller.
    """
    held = bytearray(head)

    def holds_more_than(count: int) -> bool:
        while len(held) <= count and (more := read(2**20)):
            held.extend(more)
        return len(held) > count

    def end_within(reach: int) -> int:
        return _last_row_end(held, reach, quoted, escaped) if holds_more_than(reach) else len(held)

    while holds_more_than(_SAMPLE_BYTES) or held:
        reach = _fitted_size(size, held, cells) if cells else size
        while not (end := end_within(reach)):
            if reach >= MAX_LINE_BYTES:
                raise UserError(
                    f"{origin}, line {line}: the line is longer than the limit of "
                    f"{MAX_LINE_BYTES >> 20} MB. Check that this is a text file with a row a line."
                )
            reach *= 2
        piece, held = held, held[end:]
        del piece[end:]
        yield piece, line
        line += _count_lines(piece, end)


def _fitted_size(size: int, text: bytearray, cells: int) -> int:
    """Short rows, and the lists that long cells often are, take far more memory than their text."""
    sample = min(len(text), _SAMPLE_BYTES)
    lines = _count_lines(text, sample)
    in_lists = max(0, 1 - lines * cells * _PLAIN_CELL_BYTES / sample)
    cost = max(1 + LIST_OVERHEAD * in_lists, lines * _LEAST_ROW_BYTES / sample)
    return max(1, int(size / cost))


def _last_row_end(text: bytearray, reach: int, quoted: bool, escaped: bool) -> int:
    """The end of the last line within `reach` that does not end inside a quoted cell, or 0."""
    newline = b"\n" if b"\n" in text else b"\r"
    last = end = text.rfind(newline, 0, reach - (newline == b"\r")) + 1
    if not (quoted and b'"' in text):
        return last
    if escaped:
        text = text.replace(b"\\\\", b"..").replace(b'\\"', b"..")
    quotes = _count(text, b'"', end)
    while quotes % 2:  # step back to the line before that of the last quote
        before = text.rfind(newline, 0, text.rfind(b'"', 0, end)) + 1
        quotes, end = quotes - text.count(b'"', before, end), before
    # A quote that stays open for longer than any cell is a stray one, as in `5" disk`.
    return last if last - end > 2**20 else end


def _count_lines(text: bytearray, end: int) -> int:
    return _count(text, b"\n", end) or _count(text, b"\r", end)


def _count(text: bytearray, character: bytes, end: int) -> int:
    codes = np.frombuffer(text, np.uint8, end)  # several times as fast as `text.count`
    steps = range(0, end, 2**18)
    return sum(int(np.count_nonzero(codes[at : at + 2**18] == ord(character))) for at in steps)
