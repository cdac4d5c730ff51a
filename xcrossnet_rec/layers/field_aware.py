"""FFM's and ONN's interaction."""

from torch import Tensor, nn

from xcrossnet_rec.layers.pairs import FieldPairs


class FieldAwareProducts(nn.Module):
    """`v_(i,j) * v_(j,i)` for each pair i < j, where field i has a vector for each other j."""

    forth: Tensor
    back: Tensor

    def __init__(self, fields: int, dim: int) -> None:
        super().__init__()
        self.others, self.dim = fields - 1, dim
        pairs = FieldPairs(fields)
        # A field has no vector for itself, so those for later fields stand one place earlier.
        self.register_buffer("forth", pairs.left * self.others + pairs.right - 1, persistent=False)
        self.register_buffer("back", pairs.right * self.others + pairs.left, persistent=False)

    def forward(self, vectors: Tensor) -> Tensor:
        """`[B, N, (N - 1) dim]` to `[B, P, dim]`."""
        vectors = vectors.unflatten(2, (self.others, self.dim)).flatten(1, 2)
        return vectors.index_select(1, self.forth) * vectors.index_select(1, self.back)
