"""FinalMLP's fusion of two streams."""

import torch
from torch import Tensor, nn


class BilinearFusion(nn.Module):
    """`b + w . [x; y] + sum_h x_h^T W_h y_h`, where each stream is cut into equal heads."""

    def __init__(self, first: int, second: int, heads: int) -> None:
        super().__init__()
        self.linear = nn.Linear(first + second, 1)
        self.weight = nn.Parameter(
            torch.randn(heads, first // heads, second // heads) * (heads / first / second) ** 0.5
        )

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """`[B, first]` and `[B, second]` to `[B]`."""
        by_head = first.unflatten(1, self.weight.shape[:2]).transpose(0, 1)
        projected = (by_head @ self.weight).transpose(0, 1).flatten(1)
        linear = self.linear(torch.cat([first, second], dim=1)).squeeze(1)
        return linear + (projected * second).sum(1)
