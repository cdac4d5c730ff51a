"""The `history` section."""

from typing import Literal

from xcrossnet_rec.config.base import Settings


class HistoryConfig(Settings):
    encoder: Literal["attention", "din", "transformer", "mean"] = "attention"
    """What turns a sequence and its target into fields."""
