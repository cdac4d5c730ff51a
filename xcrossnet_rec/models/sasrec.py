"""SASRec (Kang and McAuley, 2018): causal self-attention over a user's items."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from xcrossnet_rec.layers.sequential import Drop, TransformerBlock, causal_mask, keep_all
from xcrossnet_rec.models.retriever import UserTower


class SASRec(UserTower):
    class Settings(UserTower.Settings):
        layers: PositiveInt = 2
        """The transformer's blocks. Unset: 1 where items have few events."""
        heads: PositiveInt = 1
        """The attention's heads."""

    def __init__(self, settings: Settings, width: int) -> None:
        super().__init__(settings, width)
        self.positions = nn.Embedding(settings.max_length, width)
        nn.init.normal_(self.positions.weight, std=0.01)
        self.first_norm, self.last_norm = nn.LayerNorm(width), nn.LayerNorm(width)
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
