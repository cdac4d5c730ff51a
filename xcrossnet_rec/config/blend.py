"""Define the `blend` section of a config."""

from pydantic import PositiveInt

from xcrossnet_rec.settings import Settings


class BlendConfig(Settings):
    """Configures what stands beside the network: boosted trees, or a recommender's counts."""

    trees: bool = False
    """Fit boosted trees beside the network, and weigh the two on validation rows. Unset: yes,
    for small data with no history, unless `model.name` is set."""
    max_rows: PositiveInt = 1_000_000
    """The trees learn from a random sample of this many rows, in the first rank's memory."""
    counts: bool = True
    """`next_item`: add popularity, transitions, co-visits and repeats to the network's score, and
    weigh them on validation rows."""
