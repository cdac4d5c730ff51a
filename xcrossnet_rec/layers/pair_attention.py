"""AFM's attention over pairs of fields."""

from torch import Tensor, nn

from xcrossnet_rec.layers.pairs import FieldPairs


class PairAttention(nn.Module):
    """Pools the products `E_i * E_j` by a softmax over `h . relu(W (E_i * E_j) + b)`."""

    def __init__(self, fields: int, dim: int, size: int, temperature: float = 1.0) -> None:
        super().__init__()
        self.pairs = FieldPairs(fields)
        self.hidden = nn.Linear(dim, size)
        self.query = nn.Linear(size, 1, bias=False)
        self.temperature = temperature

    def forward(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """From `[B, N, K]`, the pooled `[B, K]` and the weights `[B, P]`."""
        left, right = self.pairs.sides(vectors)
        products = left * right
        scores = self.query(self.hidden(products).relu()).squeeze(2)
        weights = (scores / self.temperature).softmax(1)
        return (weights[:, None] @ products).squeeze(1), weights
