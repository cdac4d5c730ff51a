"""XCrossNet's product layer (Eq. 7-9)."""

import torch
from torch import Tensor, nn

from xcrossnet_rec.layers.linear import Linear, linear
from xcrossnet_rec.layers.pairs import FieldPairs


class ProductLayer(nn.Module):
    """`P1[t] = sum_i <W[t,i], E_i>` and `P2[t] = |sum_i theta[t,i] E_i|^2`."""

    def __init__(self, fields: int, dim: int, size: int) -> None:
        super().__init__()
        self.first_order = Linear(fields * dim, size, bias=False)
        self.theta = nn.Parameter(torch.randn(size, fields) / fields**0.5)
        self.pairs = FieldPairs(fields, diagonal=True)
        # The Gram form multiplies (N + 1) / 2K times as much, but needs no [B, K, T] tensor.
        self.use_gram = fields + 1 <= 4 * dim

    def forward(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Map `[B, N, K]` to P1 and P2, each `[B, T]`."""
        if self.use_gram:
            second = linear(self.pairs(vectors), self.pair_weights())
        else:
            second = (vectors.transpose(1, 2) @ self.theta.T).square().sum(1)
        return self.first_order(vectors.flatten(1)), second

    def pair_weights(self) -> Tensor:
        """`[T, P]`: the weight of `<E_i, E_j>` in `P2[t]`, for each of `pairs`."""
        left, right = self.pairs.sides(self.theta)
        return left * right * (1 + (self.pairs.left != self.pairs.right))
