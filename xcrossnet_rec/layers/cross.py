"""Cross layers, each of which raises the degree of a polynomial in its input by one."""

import torch
from torch import Tensor, nn

from xcrossnet_rec.layers.linear import Linear


class _RankOneLayers(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(layers, width) / width)
        self.bias = nn.Parameter(torch.zeros(layers, width))

    def cross(self, layer: int, first: Tensor, last: Tensor) -> Tensor:
        return torch.addcmul(self.bias[layer], first, last @ self.weight[layer, :, None])


class DenseCross(_RankOneLayers):
    """XCrossNet's Eq. 1: `C_0 = D`, `C_(l+1) = D (C_l . w_l) + b_l`, with every order kept."""

    def forward(self, dense: Tensor) -> Tensor:
        """`[B, M]` to `[B, layers + 1, M]`."""
        orders = [dense]
        # Unlike indexing, unbinding costs the backward pass one operation for all the layers.
        for weight, bias in zip(self.weight[:, :, None].unbind(), self.bias.unbind(), strict=True):
            orders.append(torch.addcmul(bias, dense, orders[-1] @ weight))
        return torch.stack(orders, dim=1)


class VectorCross(_RankOneLayers):
    """Deep & Cross: `x <- x_0 (x . w_l) + b_l + x`, on `[B, width]`."""

    def forward(self, first: Tensor) -> Tensor:
        last = first
        for layer in range(len(self.weight)):
            last = self.cross(layer, first, last) + last
        return last


class MatrixCross(nn.Module):
    """DCNv2: `x <- x_0 * (W_l x + b_l) + x`, on `[B, width]`. With a `rank`, `W = U V`."""

    def __init__(self, width: int, layers: int, rank: int | None = None) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(Linear(width, rank, bias=False), Linear(rank, width))
            if rank
            else Linear(width, width)
            for _ in range(layers)
        )

    def forward(self, first: Tensor) -> Tensor:
        last = first
        for layer in self.layers:
            last = torch.addcmul(last, first, layer(last))
        return last
