"""HSTU (Zhai et al., 2024): gated attention over a user's items, biased by the time between."""

from torch import Tensor, nn

from xcrossnet_rec.layers.hstu import HstuBlock, time_buckets
from xcrossnet_rec.layers.sequential import Drop, causal_mask, keep_all
from xcrossnet_rec.models.retriever import BlockTower


class HSTU(BlockTower):
    def __init__(self, settings: BlockTower.Settings, width: int) -> None:
        super().__init__(settings, width)
        self.blocks = nn.ModuleList(
            HstuBlock(width, settings.heads, settings.max_length) for _ in range(settings.layers)
        )

    def forward(
        self,
        items: Tensor,
        positions: Tensor,
        ages: Tensor,
        profiles: Tensor,
        drop: Drop = keep_all,
    ) -> Tensor:
        values = drop(self.first_norm(items + profiles + self.positions(positions)))
        allowed, buckets = causal_mask(positions), time_buckets(ages)
        for block in self.blocks:
            values = block(values, allowed, buckets, drop)
        return self.last_norm(values)
