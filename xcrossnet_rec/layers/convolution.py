"""Convolutions along the fields."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from xcrossnet_rec.layers.linear import Linear
from xcrossnet_rec.layers.normalisation import GlobalBatchNorm


class PooledConvolutions(nn.Module):
    """CCPM: wide convolutions, each followed by order-keeping p-max pooling and tanh.

    Each of the K coordinates has its own filters.
    """

    def __init__(self, fields: int, dim: int, kernel: int, maps: Sequence[int]) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList()
        self.kept: list[int] = []
        length, before, depth = fields, 1, len(maps)
        for layer, after in enumerate(maps, start=1):
            self.convolutions.append(
                nn.Conv1d(dim * before, dim * after, kernel, padding=kernel - 1, groups=dim)
            )
            wanted = 3 if layer == depth else (1 - (layer / depth) ** (depth - layer)) * fields
            length, before = min(max(int(wanted), 1), length + kernel - 1), after
            self.kept.append(length)
        self.width = dim * before * length

    def forward(self, vectors: Tensor) -> Tensor:
        """`[B, N, K]` to `[B, width]`."""
        values = vectors.transpose(1, 2)
        for convolution, kept in zip(self.convolutions, self.kept, strict=True):
            values = convolution(values)
            largest = values.detach().topk(kept, dim=2).indices
            values = values.gather(2, largest.sort(dim=2).values).tanh()
        return values.flatten(1)


class FeatureGeneration(nn.Module):
    """FGCNN: each round convolves, max-pools pairs of fields, and recombines into new fields."""

    def __init__(
        self, fields: int, dim: int, kernel: int, maps: Sequence[int], new: int, batch_norm: bool
    ) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList()
        self.recombinations = nn.ModuleList()
        self.new_fields = 0
        before = 1
        for after in maps:
            fields = (fields + 1) // 2
            self.convolutions.append(
                nn.Sequential(
                    nn.Conv2d(
                        before, after, (kernel, 1), padding=(kernel // 2, 0), bias=not batch_norm
                    ),
                    GlobalBatchNorm(after) if batch_norm else nn.Identity(),
                    nn.MaxPool2d((2, 1), ceil_mode=True),
                    nn.Tanh(),  # rising, so it may follow the pooling
                )
            )
            self.recombinations.append(
                nn.Sequential(
                    nn.Flatten(),
                    Linear(after * fields * dim, new * fields * dim),
                    nn.Tanh(),
                    nn.Unflatten(1, (new * fields, dim)),
                )
            )
            self.new_fields += new * fields
            before = after

    def forward(self, vectors: Tensor) -> Tensor:
        """`[B, N, K]` to `[B, new_fields, K]`."""
        values, generated = vectors[:, None], []
        for convolution, recombination in zip(self.convolutions, self.recombinations, strict=True):
            values = convolution(values)
            generated.append(recombination(values))
        return torch.cat(generated, dim=1)
