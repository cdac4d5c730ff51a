"""Products of every pair of fields."""

import torch
from torch import Tensor, nn


class FieldPairs(nn.Module):
    """The P pairs i < j of N fields, or i <= j with `diagonal`, in row-major order."""

    left: Tensor  # [P]
    right: Tensor  # [P]
    flat: Tensor  # [P], positions in a flattened [N, N]

    def __init__(self, fields: int, diagonal: bool = False) -> None:
        super().__init__()
        left, right = torch.triu_indices(fields, fields, offset=0 if diagonal else 1)
        self.count = len(left)
        self.register_buffer("left", left.clone(), persistent=False)
        self.register_buffer("right", right.clone(), persistent=False)
        self.register_buffer("flat", left * fields + right, persistent=False)

    def forward(self, vectors: Tensor) -> Tensor:
        """Each pair's inner product: `[B, N, K]` to `[B, P]`."""
        return (vectors @ vectors.transpose(1, 2)).flatten(1).index_select(1, self.flat)

    def sides(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Each pair's two vectors: `[B, N, K]` to `[B, P, K]` twice."""
        return vectors.index_select(1, self.left), vectors.index_select(1, self.right)


def sum_of_pair_products(vectors: Tensor) -> Tensor:
    """The sum over i < j of `E_i * E_j`, in linear time: `[B, N, K]` to `[B, K]`."""
    return 0.5 * (vectors.sum(1).square() - vectors.square().sum(1))
