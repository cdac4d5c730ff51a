"""The `data` section."""

from xcrossnet_rec.config.base import Settings


class DataConfig(Settings):
    train: str | None = None
    valid: str | None = None
    test: str | None = None
    cache: str = "~/.cache/xcrossnet"
