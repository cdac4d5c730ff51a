"""The `compare` and `tune` sections."""

from xcrossnet_rec.config.base import Settings


class CompareConfig(Settings):
    pass


class TuneConfig(Settings):
    pass
