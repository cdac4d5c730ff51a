"""Define the keys of `data` that join side tables and derive columns from the log."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.cells.zones import Zone
from xcrossnet_rec.settings import Duration, Files, Keys, Settings, Text, Texts


class JoinConfig(Settings):
    """Describes a side table. It supplies each column in use that it has and the log lacks."""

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
    timezone: Zone | None = None
    """The zone of that column's times, where they state none. Unset: `data.timezone`."""
    prefix: str = ""
    """Put before the names of this table's columns, to tell them from another's."""
    format: FormatConfig | None = None
    """Unset: `data.format`, without its `type` and `names`."""

    @model_validator(mode="after")
    def _keys_pair_up(self) -> Self:
        if self.file_key and len(self.file_key) != len(self.key):
            raise ValueError("file_key must name as many columns as key")
        return self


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
