"""The keys of `data` that join side tables and derive columns from the log."""

from typing import Literal

from xcrossnet_rec.config.base import Settings


class DeriveKeys(Settings):
    engine: Literal["local", "ray"] = "local"
    """Where block-wise work runs."""
