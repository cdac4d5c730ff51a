"""Define the `blend` section of a config."""

from pydantic import PositiveInt

from xcrossnet_rec.settings import Settings


class BlendConfig(Settings):
    """Configures the boosted trees beside the network."""

    trees: bool = False
    """Fit boosted trees beside the network, and weigh the two on validation rows. Unset: yes,
    for small data with no history, unless `model.name` is set."""
    max_rows: PositiveInt = 1_000_000
    """The trees learn from a random sample of this many rows, in the first rank's memory."""
