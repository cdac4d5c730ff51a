"""AutoInt's interacting layer."""

from torch import Tensor, nn


class FieldSelfAttention(nn.Module):
    """`relu(heads + W_res E)`, each head being `softmax(Q K^T) V` among the fields, unscaled."""

    def __init__(self, dim: int, heads: int, head_size: int) -> None:
        super().__init__()
        self.heads, self.head_size = heads, head_size
        self.project = nn.Linear(dim, 4 * heads * head_size, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        """`[B, N, dim]` to `[B, N, heads head_size]`."""
        projected = self.project(vectors).unflatten(2, (4, self.heads, self.head_size))
        query, key, value, residual = projected.permute(2, 0, 3, 1, 4).unbind()  # [B, heads, N, .]
        attended = (query @ key.transpose(2, 3)).softmax(3) @ value
        return (attended + residual).relu().transpose(1, 2).flatten(2)
