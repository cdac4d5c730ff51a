"""Define the `blend` section of a config."""

from typing import Annotated

from pydantic import BeforeValidator, Field, PositiveInt, field_validator

from xcrossnet_rec.settings import Duration, Settings, as_several, seconds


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
    windows: Annotated[tuple[Duration, ...], BeforeValidator(as_several), Field(max_length=8)] = ()
    """`next_item` with a `data.lag` under `1h`: the spans, such as `[10m, 1h]`, over which trending
    items are counted. Unset: by how fast the log's items turn over, and none if they stay."""

    @field_validator("windows")
    @classmethod
    def _hold_events(cls, windows: tuple[str, ...]) -> tuple[str, ...]:
        if not all(map(seconds, windows)):
            raise ValueError("a window must be a second or more")
        return windows
