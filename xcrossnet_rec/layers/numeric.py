"""Embeddings of numbers."""

import torch
from torch import Tensor, nn

_SPAN = 3.0  # standard deviations either side of the mean


class NumericEmbedding(nn.Module):
    """Maps each standardised value to a point on its own learned piecewise-linear curve.

    Unlike buckets, neighbouring values share weights. Beyond the span a curve is flat.
    """

    starts: Tensor

    def __init__(self, values: int, segments: int, width: int) -> None:
        super().__init__()
        self.length = 2 * _SPAN / segments
        self.steps = nn.Parameter(torch.randn(values, segments, width) * 0.01)
        self.register_buffer(
            "starts", torch.arange(segments) * self.length - _SPAN, persistent=False
        )

    def forward(self, dense: Tensor) -> Tensor:
        """`[B, M]` to `[B, M, width]`. The mean, zero, maps to zero."""
        covered = self._covered(dense.T[:, :, None]) - self._covered(0.0)
        return (covered @ self.steps).transpose(0, 1)

    def _covered(self, values: Tensor | float) -> Tensor:
        """The share of each segment that lies below a value."""
        return ((values - self.starts) / self.length).clamp(0, 1)
