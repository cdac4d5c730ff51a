"""SASRec (Kang and McAuley, 2018): causal self-attention over a user's items."""

import torch
from torch import Tensor, nn

from xcrossnet_rec.layers.sequential import Drop, TransformerBlock, causal_mask, keep_all
from xcrossnet_rec.models.retriever import BlockTower


class SASRec(BlockTower):
    def __init__(self, settings: BlockTower.Settings, width: int) -> None:
        super().__init__(settings, width)
        self.blocks = nn.ModuleList(
            TransformerBlock(width, settings.heads, width) for _ in range(settings.layers)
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
        bias = torch.where(causal_mask(positions), 0.0, -torch.inf)[:, None]
        for block in self.blocks:
            values = block(values, bias, drop)
        return self.last_norm(values)
