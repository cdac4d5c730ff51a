"""The `blend` section."""

from xcrossnet_rec.config.base import Settings


class BlendConfig(Settings):
    trees: bool = False
    """Fit boosted trees beside the network, and weigh the two on validation rows."""
