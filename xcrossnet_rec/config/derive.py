"""Define the keys of `data` that join side tables and derive columns from the log."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.cells.zones import Zone
from xcrossnet_rec.settings import Duration, Files, Keys, Settings, Text, Texts, as_several, seconds

LIVE_LAG = 3600
"""A `lag` of fewer seconds means that the server is sent events as they happen."""


def is_live(lag: int) -> bool:
    """No server gets events with no delay at all, so a lag of 0 seconds is not taken for that."""
    return 0 < lag < LIVE_LAG


class PivotConfig(Settings):
    """Turns pairs of a name and a value into a column for each name."""

    names: Text
    """The column that says which property a value belongs to."""
    values: Keys
    """The column of the values. Of several, such as one for each type, the first that is filled."""

    @property
    def record(self) -> str:
        """Return the list of records whose field `names` is."""
        return self.names.rpartition(".")[0]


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
    until: Text | None = None
    """The column that says when a row stops holding. An empty cell or `9999-12-31` means never."""
    until_plus: Duration = "0"
    """Added to `until`: `1d` where that names the last day on which a row holds."""
    as_of_format: str | None = None
    """Those columns' pattern, such as `%d/%m/%Y`. Unset: any unambiguous form."""
    timezone: Zone | None = None
    """The zone of their times, where they state none. Unset: `data.timezone`."""
    pivot: PivotConfig | None = None
    """For a table with a row for each key and property. It supplies a column for each property."""
    prefix: str = ""
    """Put before the names of this table's columns, to tell them from another's."""
    format: FormatConfig | None = None
    """Unset: `data.format`, without its `type` and `names`."""

    @model_validator(mode="after")
    def _keys_pair_up(self) -> Self:
        if self.file_key and len(self.file_key) != len(self.key):
            raise ValueError("file_key must name as many columns as key")
        if self.until and not self.as_of:
            raise ValueError("until needs as_of, the column that says from when a row holds")
        return self


class DeriveKeys(Settings):
    explode: Texts = ()
    """The list of records that holds a line's events, or several lists of one length. Each event
    becomes a row."""
    pivot: Annotated[tuple[PivotConfig, ...], BeforeValidator(as_several)] = ()
    """Lists of named values, such as `{names: params.key, values: params.value}`. Each gives a
    column for each name, such as `params.page`."""
    joins: Annotated[tuple[JoinConfig, ...], Field(max_length=100)] = ()
    """Side tables, in order."""
    event_id: Text | None = None
    """The column that tells a repeated row from a second event. Unset: a row is known by its time
    and all its cells but the labels."""
    repeats: Literal["merge", "keep"] = "merge"
    """`merge` counts and learns an event once, however often it is given. With `keep`, every row
    is an event of its own."""
    lag: Duration = "1d"
    """How old a row must be before histories and counters know of it: as stale as when served.
    `1s` to `59m` means live state, which held-out rows and a recommender's counts see too."""
    engine: Literal["local", "ray"] = "local"
    """Where `prepare` runs: on threads, or on Ray (at `RAY_ADDRESS`, or else started here)."""
    local_cache: Text | None = None
    """Where each machine copies a `cache` that is in an object store. Unset: under `TMPDIR`."""

    @property
    def is_live(self) -> bool:
        return is_live(seconds(self.lag))

    @model_validator(mode="after")
    def _ids_are_used(self) -> Self:
        if self.event_id and self.repeats == "keep":
            raise ValueError("event_id serves to merge repeats. Remove it, or set repeats=merge")
        return self

    @model_validator(mode="before")
    @classmethod
    def _one_join(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(values.get("joins"), dict):
            raise ValueError("joins is a list. Write it as [{files: users.csv, key: user_id}]")
        return values

    @model_validator(mode="after")
    def _pivots_are_lists(self) -> Self:
        if not all(pivot.record for pivot in self.pivot):
            raise ValueError("pivot.names must be a field of a list, such as params.key")
        return self
