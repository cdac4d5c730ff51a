"""xDeepFM's compressed interaction network."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from xcrossnet_rec.layers.linear import Linear


class CompressedInteraction(nn.Module):
    """`X_k[h] = sum over i, j of W_k[h,i,j] X_(k-1)[i] * X_0[j]`, each map summed over K."""

    def __init__(self, fields: int, maps: Sequence[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            Linear(before * fields, after, bias=False)
            for before, after in pairwise([fields, *maps])
        )

    def forward(self, vectors: Tensor) -> Tensor:
        """`[B, N, K]` to `[B, sum(maps)]`."""
        first = last = vectors.transpose(1, 2).contiguous()  # [B, K, maps]
        *inner, final = self.layers
        pooled = []
        for layer in inner:
            last = layer((last[..., None] * first[:, :, None]).flatten(2))
            pooled.append(last.sum(1))
        # Only the last layer's sums are needed, and summing first takes a K-th of the work.
        pooled.append(final((last.transpose(1, 2) @ first).flatten(1)))
        return torch.cat(pooled, dim=1)
