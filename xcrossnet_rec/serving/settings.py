"""How a server is set up."""

from pathlib import Path

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr

from xcrossnet_rec.settings import Settings

_VALUES, _UNREAD_COLUMNS = 500_000, 20


class ServerSettings(Settings):
    """The arguments of `serve`, checked."""

    bundle: Path
    host: str
    port: int = Field(ge=0, le=65535)
    name: str = Field(pattern=r"^[\w.-]+$")
    workers: PositiveInt
    threads: PositiveInt
    max_rows: PositiveInt
    max_body_mb: PositiveFloat
    max_values: PositiveInt | None
    max_queue: PositiveInt
    client_seconds: PositiveFloat
    poll_seconds: PositiveFloat
    token: SecretStr | None

    @property
    def max_body_bytes(self) -> int:
        return int(self.max_body_mb * 1_000_000)

    def values_allowed(self, columns: int) -> int:
        """Unless `max_values` is set, `max_rows` rows of a model's `columns` always fit."""
        return self.max_values or max(_VALUES, self.max_rows * (columns + _UNREAD_COLUMNS))
