"""XCrossNet's attention between dense and sparse crosses (Eq. 10-11)."""

import torch
from torch import Tensor, nn


class CrossAttention(nn.Module):
    """Pools the pairs `[C_i; P_j]` by one softmax over `q . tanh(W_C C_i + W_P P_j + b)`."""

    def __init__(self, dense_width: int, sparse_width: int, size: int) -> None:
        super().__init__()
        self.from_dense = nn.Linear(dense_width, size, bias=False) if dense_width else None
        self.from_sparse = nn.Linear(sparse_width, size)
        self.query = nn.Linear(size, 1, bias=False)

    def forward(self, dense: Tensor, sparse: Tensor) -> tuple[Tensor, Tensor]:
        """From `[B, I, M]` and `[B, J, T]`, the pooled `[B, M + T]` and the weights `[B, I, J]`."""
        hidden = self.from_sparse(sparse)[:, None]
        if self.from_dense is not None:
            hidden = hidden + self.from_dense(dense)[:, :, None]
        scores = self.query(hidden.tanh()).squeeze(3)
        weights = scores.flatten(1).softmax(1).view_as(scores)
        pooled = (weights.sum(1)[:, :, None] * sparse).sum(1)
        if self.from_dense is not None:
            pooled = torch.cat([(weights.sum(2)[:, :, None] * dense).sum(1), pooled], dim=1)
        return pooled, weights
