"""FCN's cross networks."""

import torch
from torch import Tensor, nn

from xcrossnet_rec.layers.linear import Linear
from xcrossnet_rec.layers.normalisation import GlobalBatchNorm


class MaskedCross(nn.Module):
    """`g(x) = [c; c * relu(layer_norm(c))] + b` with `c = W x`, on `[B, heads, D]`."""

    def __init__(self, width: int, heads: int, batch_norm: bool) -> None:
        super().__init__()
        self.project = Linear(width, width // 2, bias=False)
        nn.init.xavier_normal_(self.project.weight)
        self.batch_norm = GlobalBatchNorm(heads) if batch_norm else nn.Identity()
        self.layer_norm = nn.LayerNorm(width // 2)
        self.bias = nn.Parameter(torch.rand(width))

    def forward(self, values: Tensor) -> Tensor:
        crossed = self.batch_norm(self.project(values))
        return torch.cat([crossed, crossed * self.layer_norm(crossed).relu()], dim=2) + self.bias


class MaskedCrossNetwork(nn.Module):
    """ECN (`x <- x * g(x) + x`) if `exponential`, else LCN (`x <- x_0 * g(x) + x`), to a logit."""

    def __init__(
        self,
        width: int,
        heads: int,
        layers: int,
        exponential: bool,
        batch_norm: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.exponential = exponential
        self.layers = nn.ModuleList(MaskedCross(width, heads, batch_norm) for _ in range(layers))
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(width, 1)

    def forward(self, first: Tensor) -> Tensor:
        """`[B, heads, D]` to the heads' mean logit `[B]`."""
        last = first
        for layer in self.layers:
            anchor = last if self.exponential else first
            last = self.dropout(torch.addcmul(last, anchor, layer(last)))
        return self.output(last).squeeze(2).mean(1)
