"""Define a server's settings."""

from pathlib import Path

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr

from xcrossnet_rec.settings import Settings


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
