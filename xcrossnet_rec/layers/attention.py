"""XCrossNet's attention between dense and sparse crosses (Eq. 10-11)."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from xcrossnet_rec.layers.linear import Linear, is_eager_cpu

_CHUNK_VALUES = 1 << 18  # a thread, which keeps the hidden values in the CPU's cache


class CrossAttention(nn.Module):
    """Pools the pairs `[C_i; P_j]` by one softmax over `q . tanh(W_C C_i + W_P P_j + b)`."""

    def __init__(self, dense_width: int, sparse_width: int, size: int) -> None:
        super().__init__()
        self.from_dense = nn.Linear(dense_width, size, bias=False) if dense_width else None
        self.from_sparse = Linear(sparse_width, size)
        self.query = nn.Linear(size, 1, bias=False)

    def forward(self, dense: Tensor, sparse: Tensor) -> tuple[Tensor, Tensor]:
        """From `[B, I, M]` and `[B, J, T]`, the pooled `[B, M + T]` and the weights `[B, I, J]`."""
        scores = self._scores(dense, self.from_sparse(sparse))
        weights = scores.flatten(1).softmax(1).view_as(scores)
        pooled = (weights.sum(1)[:, :, None] * sparse).sum(1)
        if self.from_dense is not None:
            pooled = torch.cat([(weights.sum(2)[:, :, None] * dense).sum(1), pooled], dim=1)
        return pooled, weights

    def _scores(self, dense: Tensor, projected: Tensor) -> Tensor:
        """`[B, I, J]`, up to a constant, from `[B, I, M]` and `W_P P_j + b` as `[B, J, Z]`."""
        hidden, query = projected[:, None], self.query.weight[0]
        if self.from_dense is not None:
            if is_eager_cpu(dense):
                return _ChunkedScores.apply(dense, projected, self.from_dense.weight, query)
            hidden = hidden + self.from_dense(dense)[:, :, None]
        # Unlike a matrix product, this sum fuses with the tanh when it is compiled.
        if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
            return (hidden.tanh() * query).sum(3)
        return self.query(hidden.tanh()).squeeze(3)


class _ChunkedScores(torch.autograd.Function):
    """The scores, a few rows at a time, with no gradient of the `[B, I, J, Z]` values in full.

    `tanh(x)` is `2 sigmoid(2x) - 1`. The sigmoid is three times as fast, and the softmax that
    follows ignores the constant.
    """

    @staticmethod
    def forward(
        context: Any, dense: Tensor, projected: Tensor, weight: Tensor, query: Tensor
    ) -> Tensor:
        row_values = dense.shape[1] * projected.shape[1] * len(query)
        rows = max(1, _CHUNK_VALUES * torch.get_num_threads() // row_values)
        weight_2, query_2 = 2 * weight.T.contiguous(), 2 * query
        hidden, scores = [], []
        for orders, sparse in zip(dense.split(rows), projected.split(rows), strict=True):
            doubled = torch.add((orders @ weight_2)[:, :, None], sparse[:, None], alpha=2)
            hidden.append(doubled.sigmoid_())
            scores.append(hidden[-1] @ query_2)
        context.rows = rows
        context.save_for_backward(dense, weight, query, *hidden)
        return torch.cat(scores)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        dense, weight, query, *hidden = context.saved_tensors
        # Every slope has the factor 4q, which is applied to the small tensors alone.
        query_4 = 4 * query
        weight_4q = weight.T * query_4
        to_dense = dense.new_empty(dense.shape)
        to_projected = dense.new_empty(len(dense), gradient.shape[2], len(query))
        to_weight, to_query = weight.new_zeros(weight_4q.shape), torch.zeros_like(query)
        for number, sigmoids in enumerate(hidden):
            rows = slice(number * context.rows, (number + 1) * context.rows)
            to_query.addmv_(sigmoids.flatten(0, 2).T, gradient[rows].flatten(), alpha=2)
            slopes = torch.ops.aten.sigmoid_backward(gradient[rows, :, :, None], sigmoids)
            torch.sum(slopes, 1, out=to_projected[rows]).mul_(query_4)
            by_order = functools.reduce(torch.add, slopes.unbind(2)).flatten(0, 1)  # [rows * I, Z]
            to_dense[rows].flatten(0, 1).copy_((weight_4q @ by_order.T).T)
            to_weight.addmm_(dense[rows].flatten(0, 1).T, by_order)
        # DDP wants the weight's own strides, which `contiguous` does not give a lone column.
        to_weight = (to_weight * query_4).T.clone(memory_format=torch.contiguous_format)
        return to_dense, to_projected, to_weight, to_query
