"""The keys of `data` that join side tables and derive columns from the log."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from xcrossnet_rec.config.base import Files, Settings, Text, Texts
from xcrossnet_rec.config.format import FormatConfig

_SECONDS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}


def seconds(duration: str) -> int:
    if duration == "0":
        return 0
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)? ?[smhdw]", duration):
        raise ValueError("write a number and a unit (s, m, h, d or w), such as 3d")
    return round(float(duration[:-1]) * _SECONDS[duration[-1]])


def _checked(duration: str) -> str:
    seconds(duration)
    return duration


Duration = Annotated[Text, AfterValidator(_checked)]
Keys = Annotated[Texts, Field(min_length=1, max_length=16)]


class JoinConfig(Settings):
    """A side table. It supplies each column in use that it has and the log lacks."""

    files: Files
    """A file, folder, glob or object-store URL, or a list of them."""
    key: Keys
    """The column, or columns, by which a row finds its match. An earlier join may supply one."""
    file_key: Texts = ()
    """The key's columns in these files, where their names differ."""
    as_of: Text | None = None
    """The column that says from when a row holds. A log row gets the last that held at its time."""
    as_of_format: str | None = None
    """That column's pattern, such as `%d/%m/%Y`. Unset: any unambiguous form."""
    prefix: str = ""
    """Put before the names of this table's columns, to tell them from another's."""
    format: FormatConfig | None = None
    """Unset: `data.format`, without its `type` and `names`."""

    @model_validator(mode="after")
    def _keys_pair_up(self) -> Self:
        if self.file_key and len(self.file_key) != len(self.key):
            raise ValueError("file_key must name as many columns as key")
        return self


class FromLog(Settings):
    """A sequence made of the log's own earlier rows."""

    by: Keys
    """Whose history it is, such as the user's column."""
    item: Text
    """The column whose values it lists."""
    where: Text | None = None
    """A label or column that is 1 in the rows that count. Unset: every row counts."""


class DeriveKeys(Settings):
    joins: Annotated[tuple[JoinConfig, ...], Field(max_length=100)] = ()
    """Side tables, in order."""
    lag: Duration = "1d"
    """How old a row must be before histories and counters know of it: as stale as when served."""
    engine: Literal["local", "ray"] = "local"
    """Where `prepare` runs: on threads, or on Ray (at `RAY_ADDRESS`, or else started here)."""
    local_cache: Text | None = None
    """Where each machine copies a `cache` that is in an object store. Unset: under `TMPDIR`."""

    @model_validator(mode="before")
    @classmethod
    def _one_join(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(values.get("joins"), dict):
            raise ValueError("joins is a list. Write it as [{files: users.csv, key: user_id}]")
        return values
