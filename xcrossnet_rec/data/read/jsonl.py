"""JSON Lines: an object a line, whose nested records become dotted columns."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import pyarrow as pa

from xcrossnet_rec.cells import BadCells
from xcrossnet_rec.cells.format import MAX_NESTING
from xcrossnet_rec.cells.values import column_of, float_text
from xcrossnet_rec.data.read.blocks import Block, PendingBlock, ReadRequest, match_columns
from xcrossnet_rec.data.read.files import InputFile
from xcrossnet_rec.data.read.lines import (
    Bytes,
    cut_pieces,
    open_text,
    origin_of,
    read_head,
    wrong_encoding,
)
from xcrossnet_rec.errors import UserError

_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?')
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # which JSON allows, and Arrow does not
_NO_BRACKET = bytes(set(range(256)) - set(b"[]{}"))


def read_jsonl(file: InputFile, request: ReadRequest) -> Iterator[PendingBlock]:
    origin = origin_of(file)
    with open_text(file, request.format.encoding) as read:
        head = read_head(read)
        if origin == file.name and head.lstrip().startswith(b"["):
            raise UserError(f"{origin} is a JSON array. Save it as JSON Lines: an object a line.")
        # Python's objects take far more room than their text.
        size = request.block_bytes // 8 + 1
        for text, line in cut_pieces(head, read, size, line=1, origin=origin):
            yield partial(_parse, text, line, request, origin)


@lru_cache(2**14)
def _fraction(text: str) -> str:
    number = float(text)
    # Left as a float, so that a column of ids is seen to have lost digits.
    return f"{number:.17e}" if 2**53 <= abs(number) < 2**63 else float_text(number)


def _is_too_deep(line: bytes) -> bool:
    if line.count(b"[") + line.count(b"{") <= MAX_NESTING:
        return False
    brackets = _STRING.sub(b"", line).translate(None, _NO_BRACKET)
    return any(
        depth > MAX_NESTING for depth in accumulate(1 if one in b"[{" else -1 for one in brackets)
    )


def _flattened(record: dict[str, Any]) -> dict[str, Any]:
    """With `a.b` beside `a`. A list of records gives a list for each of their fields."""
    fields: dict[str, Any] = {}
    for key, value in record.items():
        if type(value) is dict:
            fields |= {f"{key}.{name}": cell for name, cell in _flattened(value).items()}
        elif type(value) is list and dict in map(type, value):
            items = [_flattened(item) if type(item) is dict else {} for item in value]
            for name in {name: None for item in items for name in item}:
                fields[f"{key}.{name}"] = [item.get(name) for item in items]
    return fields | record if fields else record


def _parse(text: Bytes, first_line: int, request: ReadRequest, origin: str) -> Block:
    # Numbers stay text. Arrow's reader would round long ids, and fail on a column of 7 and "a".
    fraction = str if request.format.verbatim_ids else _fraction
    decoder = json.JSONDecoder(parse_int=str, parse_float=fraction, parse_constant=str)
    lines: list[int] = []
    skipped = []
    cells: dict[str, list[Any]] = {}
    spellings: dict[tuple[str, ...], dict[str, str]] = {}
    for number, line in enumerate(bytes(text).splitlines(), first_line):
        if not line.strip():
            continue
        row, too_deep = None, len(line) > 2 * MAX_NESTING and _is_too_deep(line)
        try:
            row = None if too_deep else decoder.decode(line.decode())
        except UnicodeError:
            raise wrong_encoding(f"{origin}, line {number},", request.format.encoding) from None
        except ValueError:
            pass
        if not isinstance(row, dict):
            fault = (
                f"nested deeper than the limit of {MAX_NESTING} levels"
                if too_deep
                else "not a JSON object"
            )
            skipped.append(f"{origin}, line {number}: the line is {fault}.")
            if request.format.bad_rows == "refuse":
                raise UserError(f"{skipped[0]} Mend it, or set data.format.bad_rows=skip.")
            continue
        row = _flattened(row) if line.count(b"{") > 1 else row
        keys = tuple(row)
        if keys not in spellings:
            wanted = request.wanted(
                [key for key in _leaves(keys) if not _HALF_CHARACTER.search(key)]
            )
            positions = match_columns(keys, wanted, f"{origin}, line {number}")
            spellings[keys] = {name: keys[at] for name, at in positions.items()}
            cells |= {name: [None] * len(lines) for name in positions if name not in cells}
            match_columns(list(cells), (), origin)  # for its limit on columns
        spelling = spellings[keys]
        for name, column in cells.items():
            column.append(row[spelling[name]] if name in spelling else None)
        lines.append(number)
    columns = {name: _column(column) for name, column in cells.items()}
    table = pa.table(columns) if columns else pa.table({"": pa.nulls(len(lines))}).select([])
    header = _leaves(list({key: None for keys in spellings for key in keys}))
    return Block(table, origin, header, lambda row: f"line {lines[row]}", skipped, sparse=True)


def _leaves(keys: Sequence[str]) -> list[str]:
    """Without the records whose fields are among them."""
    parents = {key.rpartition(".")[0] for key in keys}
    return [key for key in keys if key not in parents]


def _column(cells: list[Any]) -> pa.Array:
    def text(cell: Any) -> str | None:
        if cell is None or isinstance(cell, str):
            return cell and cell.encode(errors="replace").decode()  # JSON allows half a character
        return json.dumps(cell)

    with suppress(pa.ArrowException, UnicodeError):
        return pa.array(cells, pa.string())
    types = set(map(type, cells))
    if list not in types:
        return pa.array(map(text, cells), pa.string())
    if types <= {list, type(None)}:
        with suppress(pa.ArrowException, UnicodeError):
            return pa.array(cells, pa.large_list(pa.large_string()))
    with suppress(BadCells):
        return column_of(cells)
    return column_of([[*map(text, one)] if isinstance(one, list) else text(one) for one in cells])
