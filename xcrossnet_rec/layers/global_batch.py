"""How a layer sees the whole batch when ranks each hold a part of it."""

from collections.abc import Callable

from torch import Tensor, nn


def _one_process(values: Tensor) -> Tensor:
    return values


class GlobalBatchLayer(nn.Module):
    """A layer that needs statistics of the global batch while it trains."""

    def __init__(self) -> None:
        super().__init__()
        self.global_sum: Callable[[Tensor], Tensor] = _one_process
        """A differentiable elementwise sum over the ranks, which the trainer hands in."""
