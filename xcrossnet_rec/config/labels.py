"""The keys of `data` that name several outcomes."""

from xcrossnet_rec.config.base import Settings


class LabelKeys(Settings):
    pass
