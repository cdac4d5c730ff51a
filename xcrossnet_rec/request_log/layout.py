"""Record a request log's columns in its `_log.json`, so that later files keep them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Self

import pyarrow as pa
from pydantic_core import to_json

from xcrossnet_rec.data.read.blocks import plain_name
from xcrossnet_rec.data.served import LAYOUT_FILE
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.settings import Settings
from xcrossnet_rec.storage import StoredFormat
from xcrossnet_rec.tasks.registry import AnyTask

_FORMAT = StoredFormat()

Kind = Literal["empty", "flag", "integer", "number", "time", "text", "list"]
TYPES: dict[Kind, pa.DataType] = {
    "empty": pa.string(),
    "flag": pa.bool_(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "time": pa.timestamp("us", "UTC"),
    "text": pa.string(),
    "list": pa.list_(pa.string()),
}
_KINDS: dict[type, Kind] = {type(None): "empty", bool: "flag", float: "number", list: "list"}


class LogLayout(Settings):
    format_version: int = _FORMAT.version
    user: str | None = None
    item: str | None = None
    time: str = "time"
    tasks: tuple[AnyTask, ...] = ()
    """Main first. Like the three above, the labels are those of the latest server's bundle."""
    columns: dict[str, Kind] = {}  # noqa: RUF012, pydantic copies it
    cleared: dict[str, list[str]] = {}  # noqa: RUF012
    """The forgotten ids of which no file holds a row."""

    @classmethod
    def read(cls, folder: str | Path) -> Self:
        if not (path := Path(folder, LAYOUT_FILE)).is_file():
            raise UserError(f"{folder} is no request log. Name the folder of `serve --log`.")
        return cls.parse(_FORMAT.read(path), f"{path} is damaged, at log")

    def write(self, folder: Path, **changes: Any) -> None:
        _FORMAT.write(folder / LAYOUT_FILE, self.model_copy(update=changes).model_dump(mode="json"))

    def column(self, name: str) -> str | None:
        """Return how the files spell a column's name."""
        return next((one for one in self.columns if plain_name(one) == plain_name(name)), None)


def widened(kind: Kind, cells: Iterable[Any]) -> Kind:
    """Return the narrowest kind that holds this one's cells and these."""
    for cell in cells if kind != "text" else ():
        is_exact = type(cell) is int and abs(cell) < 2**53  # also as a float
        kind = common(kind, "integer" if is_exact else _KINDS.get(type(cell), "text"))
    return kind


def common(first: Kind, second: Kind) -> Kind:
    if first == second or "empty" in (first, second):
        return second if first == "empty" else first
    return "number" if {first, second} == {"integer", "number"} else "text"


def as_column(cells: list[Any], kind: Kind) -> pa.Array:
    if kind == "list":
        cells = [cell and list(map(_text, cell)) for cell in cells]
    elif kind == "text" and not set(map(type, cells)) <= {str, type(None)}:
        cells = list(map(_text, cells))
    elif kind == "time":
        return pa.array(cells, pa.string()).cast(TYPES[kind])
    return pa.array(cells, TYPES[kind])


def _text(cell: Any) -> str | None:
    return cell if cell is None or type(cell) is str else to_json(cell).decode()
